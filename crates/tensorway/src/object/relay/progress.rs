//! What a reader has so far of a sequence of bytes, as those who follow it see it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorway_proto::identity::ObjectId;
use tensorway_proto::message::Reply;
use tensorway_sys::sync::Mutex;

use crate::runtime::reactor::Waker;

#[derive(Default)]
struct State {
    ready: u64,
    closed: bool,
    /// Whether the bytes come from yet another reader.
    is_indirect: bool,
    /// How many bytes each follower has, and when it said so.
    followers: HashMap<ObjectId, (u64, Instant)>,
    /// The connections that wait for more.
    sleepers: Vec<Waker>,
}

/// Whatever reads the bytes holds one of these, so their owner knows when it has them to itself.
#[derive(Clone, Default)]
pub(crate) struct RelayProgress(Arc<Mutex<State>>);

impl RelayProgress {
    pub fn ready(&self) -> u64 {
        self.0.lock().ready
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().closed
    }

    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn is_followed(&self) -> bool {
        !self.0.lock().followers.is_empty()
    }

    /// Whether any follower still lacks some of the ready bytes, and has been heard within `time`.
    pub fn is_needed(&self, time: Duration) -> bool {
        let state = self.0.lock();
        state.followers.values().any(|&(has, heard)| has < state.ready && heard.elapsed() < time)
    }

    /// What to tell a follower that has waited for more bytes than it `has`.
    pub fn answer(&self, has: u64) -> Reply {
        let State { ready, is_indirect, .. } = *self.0.lock();
        if is_indirect && ready <= has { Reply::Behind(ready) } else { Reply::Ready(ready) }
    }

    pub fn set_indirect(&self, is_indirect: bool) {
        self.0.lock().is_indirect = is_indirect;
    }

    /// Notes what a follower has, and says how much is ready. If that is no more, `waker` is woken
    /// at the next change.
    pub fn follow(&self, follower: ObjectId, has: u64, waker: Option<&Waker>) -> u64 {
        let mut state = self.0.lock();
        state.followers.insert(follower, (has, Instant::now()));
        if state.ready <= has {
            state.sleepers.extend(waker.cloned());
        }
        state.ready
    }

    pub fn advance(&self, ready: usize) {
        self.change(|state| state.ready = ready as u64);
    }

    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        change(&mut state);
        let sleepers = std::mem::take(&mut state.sleepers);
        drop(state);
        sleepers.iter().for_each(Waker::wake);
    }
}
