//! The calls on non-blocking sockets that need raw pointers: mainly reads and writes of spans.

use std::io;
use std::os::fd::AsRawFd;

use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::fork::Fd;
use crate::region::{Span, SpanMut};

/// The most spans that one call takes.
pub const MAX_SPANS: usize = 1024;

fn counted(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn header(spans: *const libc::iovec, count: usize) -> libc::msghdr {
    // SAFETY: all zeros is an empty message header.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = spans.cast_mut();
    header.msg_iovlen = count.min(MAX_SPANS) as _;
    header
}

/// Sends as much of `spans` as fits.
pub fn send(socket: &Fd, spans: &[Span<'_>]) -> io::Result<usize> {
    let header = header(spans.as_ptr().cast(), spans.len());
    // SAFETY: spans are laid out as iovecs of readable memory.
    counted(unsafe { libc::sendmsg(socket.as_raw_fd(), &header, libc::MSG_NOSIGNAL) })
}

/// Receives what has arrived into `spans`. Zero means that the peer has closed the socket.
pub fn receive(socket: &Fd, spans: &[SpanMut<'_>]) -> io::Result<usize> {
    let mut header = header(spans.as_ptr().cast(), spans.len());
    // SAFETY: spans are laid out as iovecs of writable memory.
    counted(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, 0) })
}

/// How many keep-alive probes in a row a TCP socket's peer has yet to answer.
pub fn unanswered_probes(socket: &Fd) -> io::Result<u8> {
    // The start of `tcp_info`: the state, that of congestion control, retransmissions and probes.
    let mut info = [0u8; 4];
    let (fd, mut len) = (socket.as_raw_fd(), info.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    let result = unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
    };
    counted(result as isize).map(|_| info[3])
}

/// Sends pages by reference, through a pipe, which spares the sender's copy.
///
/// The kernel holds the pages, so freeing them is harmless, but it reads them at any time until
/// the peer has them. Use it from a [`crate::thread::spawn`] thread: it can raise SIGPIPE.
#[derive(Debug)]
pub struct Splicer {
    read: Fd,
    write: Fd,
    held: usize,
}

impl Splicer {
    /// Makes the pipe, of `capacity` bytes.
    pub fn new(capacity: usize) -> io::Result<Self> {
        let (read, write) = Fd::open_many(|adopt| {
            pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
                .map(|(read, write)| (adopt(read), adopt(write)))
        })?;
        pipe::fcntl_setpipe_size(&write, capacity)?;
        Ok(Self { read, write, held: 0 })
    }

    /// The bytes taken but not yet sent.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Takes as much of `spans` as fits.
    pub fn take(&mut self, spans: &[Span<'_>]) -> io::Result<usize> {
        let (pipe, count) = (self.write.as_raw_fd(), spans.len().min(MAX_SPANS));
        // SAFETY: spans are laid out as iovecs, which the write end of a pipe only reads.
        let taken = counted(unsafe {
            libc::vmsplice(pipe, spans.as_ptr().cast(), count, libc::SPLICE_F_NONBLOCK)
        })?;
        self.held += taken;
        Ok(taken)
    }

    /// Sends as much of what is held as fits.
    pub fn flush(&mut self, socket: &Fd) -> io::Result<usize> {
        let sent = pipe::splice(&self.read, None, socket, None, self.held, SpliceFlags::NONBLOCK)?;
        self.held -= sent;
        Ok(sent)
    }
}
