//! Remembers which addresses of other hosts have not answered, so that each costs one wait.
//!
//! No call waits for such an address again. The reactor probes it now and then instead, for as long
//! as calls to its host go on, and it is used again once it has answered.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tensorway_proto::identity::HostId;
use tensorway_sys::sync::Mutex;

use super::route::{Route, TcpRoute};
use crate::link::tcp;
use crate::runtime::reactor::{Next, Reactor, Waker};

/// The time between probes doubles from the first of these to the second.
const BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// More than the largest cluster has dead addresses.
const MAX_REMEMBERED: usize = 1 << 16;

struct Unreachable {
    why: String,
    interval: Duration,
    probe_at: Instant,
}

#[derive(Default)]
pub(super) struct Backoff(Arc<Mutex<HashMap<(HostId, IpAddr), Unreachable>>>);

impl Backoff {
    /// Takes note of a connection through `tcp_route`, and of the routes that were `passed` for it.
    pub fn note(&self, host: HostId, tcp_route: &TcpRoute, passed: Vec<(Route, String)>) {
        let mut entries = self.0.lock();
        if entries.len() >= MAX_REMEMBERED {
            entries.clear();
        }
        for (route, why) in passed {
            if let Route::Tcp(tcp_route) = route {
                let entry =
                    Unreachable { why, interval: BACKOFF.0, probe_at: Instant::now() + BACKOFF.0 };
                entries.entry((host, tcp_route.to.ip())).or_insert(entry);
            }
        }
        entries.remove(&(host, tcp_route.to.ip()));
    }

    /// What happened when `tcp_route` was last tried, unless it has answered since.
    pub fn check(&self, host: HostId, tcp_route: &TcpRoute, reactor: &Reactor) -> Option<String> {
        let mut entries = self.0.lock();
        let entry = entries.get_mut(&(host, tcp_route.to.ip()))?;
        if Instant::now() >= entry.probe_at {
            entry.interval = (2 * entry.interval).min(BACKOFF.1);
            entry.probe_at = Instant::now() + entry.interval;
            self.probe(host, tcp_route, reactor);
        }
        Some(entry.why.clone())
    }

    fn probe(&self, host: HostId, tcp_route: &TcpRoute, reactor: &Reactor) {
        let Ok(socket) = tcp::connect(tcp_route.to, tcp_route.from) else { return };
        let (entries, ip, mut asleep) = (self.0.clone(), tcp_route.to.ip(), false);
        reactor.spawn(move |waker: &Waker| {
            if !std::mem::replace(&mut asleep, true) {
                waker.wake_on(&socket, EventFlags::OUT)?;
                return Ok(Next::Sleep(Some(Instant::now() + PROBE_TIMEOUT)));
            }
            if matches!(rustix::net::getpeername(&socket), Ok(Some(_))) {
                log::info!("{ip} answers again");
                entries.lock().remove(&(host, ip));
            }
            Ok(Next::Done)
        });
    }
}
