//! Remembers which addresses of other hosts have not answered, so that each costs one wait.
//!
//! No call waits for such an address again. The reactor knocks on it now and then instead, for as
//! long as calls to its host go on, and it is used again once it has answered.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tensorway_proto::identity::HostId;
use tensorway_sys::sync::Mutex;

use super::doors::{Door, Way};
use crate::reactor::{Next, Reactor, Waker};
use crate::transport::tcp;

/// The time between knocks doubles from the first of these to the second.
const REST: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const KNOCK_LIMIT: Duration = Duration::from_secs(3);
/// More than the largest cluster has dead addresses.
const MAX_REMEMBERED: usize = 1 << 16;

struct Entry {
    why: String,
    rest: Duration,
    knock_at: Instant,
}

#[derive(Default)]
pub(super) struct Silence(Arc<Mutex<HashMap<(HostId, IpAddr), Entry>>>);

impl Silence {
    /// Takes note of a connection through `way`, and of the doors that were `passed` for it.
    pub fn note(&self, host: HostId, way: &Way, passed: Vec<(Door, String)>) {
        let mut entries = self.0.lock();
        if entries.len() >= MAX_REMEMBERED {
            entries.clear();
        }
        for (door, why) in passed {
            if let Door::Tcp(way) = door {
                let entry = Entry { why, rest: REST.0, knock_at: Instant::now() + REST.0 };
                entries.entry((host, way.to.ip())).or_insert(entry);
            }
        }
        entries.remove(&(host, way.to.ip()));
    }

    /// What happened when `way` was last tried, unless it has answered since.
    pub fn check(&self, host: HostId, way: &Way, reactor: &Reactor) -> Option<String> {
        let mut entries = self.0.lock();
        let entry = entries.get_mut(&(host, way.to.ip()))?;
        if Instant::now() >= entry.knock_at {
            entry.rest = (2 * entry.rest).min(REST.1);
            entry.knock_at = Instant::now() + entry.rest;
            self.knock(host, way, reactor);
        }
        Some(entry.why.clone())
    }

    fn knock(&self, host: HostId, way: &Way, reactor: &Reactor) {
        let Ok(socket) = tcp::connect(way.to, way.from) else { return };
        let (entries, ip, mut asleep) = (self.0.clone(), way.to.ip(), false);
        reactor.spawn(move |waker: &Waker| {
            if !std::mem::replace(&mut asleep, true) {
                waker.wake_on(&socket, EventFlags::OUT)?;
                return Ok(Next::Sleep(Some(Instant::now() + KNOCK_LIMIT)));
            }
            if matches!(rustix::net::getpeername(&socket), Ok(Some(_))) {
                log::info!("{ip} answers again");
                entries.lock().remove(&(host, ip));
            }
            Ok(Next::Done)
        });
    }
}
