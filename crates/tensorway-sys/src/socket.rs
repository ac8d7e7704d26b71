//! The calls on non-blocking sockets that need raw pointers: mainly reads and writes of spans.

use std::io;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;

use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::fork::Fd;
use crate::region::{Span, SpanMut};

/// The most vectors that one call takes.
const MAX_VECTORS: usize = 1024;

/// The spans of one system call, with adjacent ones merged. Those may belong to different
/// allocations, so only the kernel may use the result.
pub struct IoVecs<S>(Vec<libc::iovec>, PhantomData<S>);

impl<'a, S: Into<Span<'a>>> FromIterator<S> for IoVecs<S> {
    /// Takes as many of the first spans as one call can.
    fn from_iter<I: IntoIterator<Item = S>>(spans: I) -> Self {
        let mut vectors = Vec::<libc::iovec>::new();
        let _ = spans.into_iter().map(S::into).try_for_each(|span| {
            let (start, iov_len) = (span.as_ptr().expose_provenance(), span.len());
            let has_room = vectors.len() < MAX_VECTORS;
            match vectors.last_mut().filter(|last| last.iov_base.addr() + last.iov_len == start) {
                Some(last) => last.iov_len += iov_len,
                None if has_room => vectors.push(libc::iovec { iov_base: start as _, iov_len }),
                None => return None,
            }
            Some(())
        });
        Self(vectors, PhantomData)
    }
}

impl<S> IoVecs<S> {
    /// How many vectors there are, and how many bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.0.len(), self.0.iter().map(|vector| vector.iov_len).sum())
    }

    fn header(&self) -> libc::msghdr {
        // SAFETY: all zeros is an empty message header.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (self.0.as_ptr().cast_mut(), self.0.len() as _);
        header
    }
}

fn counted(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Sends as much of `spans` as fits.
pub fn send(socket: &Fd, spans: &IoVecs<Span<'_>>) -> io::Result<usize> {
    // SAFETY: the vectors cover borrowed, readable memory.
    counted(unsafe { libc::sendmsg(socket.as_raw_fd(), &spans.header(), libc::MSG_NOSIGNAL) })
}

/// Receives what has arrived into `spans`. Zero means that the peer has closed the socket.
pub fn receive(socket: &Fd, spans: &IoVecs<SpanMut<'_>>) -> io::Result<usize> {
    // SAFETY: the vectors cover borrowed, writable memory.
    counted(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut spans.header(), 0) })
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
    pub fn take(&mut self, spans: &IoVecs<Span<'_>>) -> io::Result<usize> {
        let (pipe, flags) = (self.write.as_raw_fd(), libc::SPLICE_F_NONBLOCK);
        // SAFETY: the write end of a pipe only reads the memory of the vectors.
        let taken =
            counted(unsafe { libc::vmsplice(pipe, spans.0.as_ptr(), spans.0.len(), flags) })?;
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
