//! Threads that stay out of the host program's way.

use std::io;
use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

/// Starts a thread that takes no asynchronous signal, so that Ctrl-C reaches the program's own
/// threads and a write to a closed socket is an error rather than a SIGPIPE.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Builder::new().name(name.to_owned()).spawn(|| {
        let mut signals = MaybeUninit::uninit();
        // SAFETY: `sigfillset` initialises the set, and the mask is this thread's alone.
        unsafe {
            libc::sigfillset(signals.as_mut_ptr());
            for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT] {
                libc::sigdelset(signals.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
        }
        run();
    })
}
