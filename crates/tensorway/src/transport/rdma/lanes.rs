//! A reader's queue pairs to one source: made, proved, lost and made again.
//!
//! A new lane carries nothing until it has read one byte. So a dead link, which takes two seconds
//! to fail, delays nobody while another lane works.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use tensorway_proto::rdma::MAX_LANES;
use tensorway_sys::fork::Fd;
use tensorway_sys::verbs::Depths;

use super::connect::{self, FAILOVER_TIMEOUT, RETRY_TIMEOUT, TRIES};
use super::fabric::{End, Fabric};
use super::pairing::Pair;
use super::{Control, PathError, Rdma};
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, Result};

/// As many reads as a NIC works on at once.
const DEPTHS: Depths = Depths { outgoing: 16, incoming: 0 };
/// How often gets look for ports that have come or gone, with and without a link missing.
const REVIEW_SOON: Duration = Duration::from_secs(1);
const REVIEW_LATER: Duration = Duration::from_secs(30);

pub(super) struct Lane {
    pub end: End,
    pub pair: Pair,
    pub proved: bool,
}

pub(crate) struct Lanes {
    pub(super) fabric: Arc<Fabric>,
    pub(super) slots: [Option<Lane>; MAX_LANES],
    /// Silent between answers, unless the source has gone.
    socket: Arc<Fd>,
    review_at: Instant,
    /// The links that have failed and not come back, oldest first.
    lost: Vec<(Pair, String)>,
    /// Why the latest review made no lane.
    refusal: Option<Error>,
}

impl Lanes {
    pub fn new(rdma: &Rdma, socket: Arc<Fd>) -> Result<Self> {
        Ok(Self {
            fabric: rdma.fabric()?,
            slots: Default::default(),
            socket,
            review_at: Instant::now(),
            lost: Vec::new(),
            refusal: None,
        })
    }

    fn open(&self) -> impl Iterator<Item = &Lane> {
        self.slots.iter().flatten()
    }

    /// A bit for each open lane.
    pub(super) fn mask(&self) -> u8 {
        self.slots.iter().enumerate().map(|(index, lane)| u8::from(lane.is_some()) << index).sum()
    }

    pub(super) fn any_proved(&self) -> bool {
        self.open().any(|lane| lane.proved)
    }

    /// Why a link is missing, if one is.
    pub(super) fn degraded(&self) -> Option<String> {
        self.lost.first().map(|(_, why)| why.clone())
    }

    /// Makes sure that a lane works. `tried` lists the links that have failed since this get last moved,
    /// and `last_resort` says that no other transport is allowed.
    pub(super) fn prepare(
        &mut self,
        control: &mut dyn Control,
        tried: &mut Vec<Pair>,
        last_resort: bool,
        deadline: &Deadline,
    ) -> Result<(), PathError> {
        self.check_probes(tried);
        let mut due = Instant::now() >= self.review_at || (last_resort && self.mask() == 0);
        let started = Instant::now();
        let mut waiting_since = started;
        loop {
            let failures = tried.len();
            if due {
                self.review(control, tried, last_resort, deadline)?;
                waiting_since = Instant::now();
            }
            while !self.any_proved() && self.mask() != 0 {
                let doubtful =
                    self.open().all(|lane| self.fabric.link_failure(&lane.pair).is_some());
                if doubtful && !last_resort && waiting_since.elapsed() >= RETRY_TIMEOUT {
                    return Err(self.unusable());
                }
                if self.arm(tried) && !self.check_probes(tried) {
                    self.sleep(deadline)?;
                    self.check_probes(tried);
                }
            }
            if self.any_proved() {
                return Ok(());
            }
            // This fails if the source has gone, which is the more useful error.
            self.wait(Duration::ZERO, deadline)?;
            if tried.len() == failures || !last_resort && started.elapsed() >= FAILOVER_TIMEOUT {
                return Err(self.unusable());
            }
            due = true;
        }
    }

    fn unusable(&self) -> PathError {
        self.refusal.clone().map_or_else(|| connect::no_link(self.degraded()), PathError::Unusable)
    }

    /// Opens the lanes that the ports now call for, and closes those that they no longer do.
    fn review(
        &mut self,
        control: &mut dyn Control,
        tried: &mut Vec<Pair>,
        last_resort: bool,
        deadline: &Deadline,
    ) -> Result<(), PathError> {
        (self.review_at, self.refusal) = (Instant::now() + REVIEW_SOON, None);
        let (fabric, ask) = (self.fabric.clone(), &mut |ask| control.ask(ask, deadline));
        let ports = match connect::ports(&fabric, ask) {
            Ok(ports) => ports,
            Err(PathError::Unusable(why)) => {
                (self.slots, self.refusal) = (Default::default(), Some(why));
                return Ok(());
            }
            Err(failed) => return Err(failed),
        };
        let resting = |pair: &Pair| fabric.link_failure(pair).is_some_and(|(_, resting)| resting);
        let mut wanted = ports.plan(|pair| tried.contains(pair) || resting(pair));
        if wanted.is_empty() && last_resort && !self.any_proved() {
            wanted = ports.plan(|pair| tried.iter().filter(|&one| one == pair).count() >= TRIES);
        }
        // Links that other connections have found dead are missing here too.
        for pair in ports.plan(|_| false) {
            if let Some((why, true)) = fabric.link_failure(&pair)
                && self.lost.iter().all(|(lost, _)| *lost != pair)
            {
                self.lost.push((pair, why));
            }
        }
        let settled = !wanted.is_empty()
            && wanted.iter().all(|pair| self.open().any(|lane| lane.proved && lane.pair == *pair));
        for slot in &mut self.slots {
            // A stand-in stays until those that replace it have been proved.
            slot.take_if(|lane| !wanted.contains(&lane.pair) && (settled || !lane.proved));
        }
        for pair in wanted {
            let free = self.slots.iter().position(Option::is_none);
            let Some(slot) = free.filter(|_| self.open().all(|lane| lane.pair != pair)) else {
                continue;
            };
            let end = fabric.end(&pair.ours, DEPTHS).map_err(PathError::Unusable);
            match end.and_then(|mut end| connect::connect(&mut end, &pair, slot, ask).map(|()| end))
            {
                Ok(end) => self.slots[slot] = Some(Lane { end, pair, proved: false }),
                Err(PathError::Unusable(why)) => {
                    self.note_lost(&pair, &why, tried);
                    self.refusal = Some(why).filter(|why| why.kind() == ErrorKind::Capacity);
                }
                Err(failed) => return Err(failed),
            }
        }
        let soon = !self.lost.is_empty() || self.open().any(|lane| lane.proved && !settled);
        self.review_at = Instant::now() + if soon { REVIEW_SOON } else { REVIEW_LATER };
        Ok(())
    }

    fn note_lost(&mut self, pair: &Pair, why: &dyn std::fmt::Display, tried: &mut Vec<Pair>) {
        let why = pair.failure(why);
        self.fabric.note_failure(pair, &why);
        if self.lost.iter().all(|(lost, _)| lost != pair) {
            self.lost.push((pair.clone(), why));
        }
        tried.push(pair.clone());
    }

    /// Closes a lane, after which its device writes nothing more. The link is not to blame.
    pub(super) fn close(&mut self, slot: usize) -> Option<Pair> {
        self.review_at = Instant::now();
        self.slots[slot].take().map(|lane| lane.pair)
    }

    /// Closes a lane whose link has failed.
    pub(super) fn lose(&mut self, slot: usize, why: &std::io::Error, tried: &mut Vec<Pair>) {
        // A source that has closed the connection has closed its queue pairs too.
        let mut socket = [PollFd::new(&*self.socket, PollFlags::RDHUP)];
        let abandoned = rustix::event::poll(&mut socket, Some(&Timespec::default())) == Ok(1);
        if let Some(pair) = self.close(slot).filter(|_| !abandoned) {
            self.note_lost(&pair, why, tried);
        }
    }

    /// Looks at the lanes that are being proved, and says whether any has been settled.
    pub(super) fn check_probes(&mut self, tried: &mut Vec<Pair>) -> bool {
        let mut settled = false;
        for slot in 0..MAX_LANES {
            let Some(lane) = self.slots[slot].as_mut().filter(|lane| !lane.proved) else {
                continue;
            };
            match lane.end.pair.poll() {
                Ok(None) => continue,
                Ok(Some(_)) => {
                    lane.proved = true;
                    self.fabric.note_success(&lane.pair);
                    self.lost.retain(|(lost, _)| *lost != lane.pair);
                }
                Err(error) => self.lose(slot, &error, tried),
            }
            settled = true;
        }
        settled
    }

    /// Asks every lane to wake [`Self::sleep`]. False if one could not, and so was lost.
    pub(super) fn arm(&mut self, tried: &mut Vec<Pair>) -> bool {
        let open = self.mask();
        for slot in 0..MAX_LANES {
            if let Some(Err(error)) = self.slots[slot].as_mut().map(|lane| lane.end.pair.arm()) {
                self.lose(slot, &error, tried);
            }
        }
        open == self.mask()
    }

    /// Sleeps briefly, or until work ends on a lane. Fails if the source has gone.
    pub(super) fn sleep(&self, deadline: &Deadline) -> Result<()> {
        self.wait(RETRY_TIMEOUT, deadline)
    }

    fn wait(&self, longest: Duration, deadline: &Deadline) -> Result<()> {
        let events = self.open().filter_map(|lane| lane.end.pair.events());
        let mut fds: Vec<_> = [&*self.socket]
            .into_iter()
            .chain(events)
            .map(|fd| PollFd::new(fd, PollFlags::IN))
            .collect();
        deadline.poll_for(&mut fds, longest)?;
        if fds[0].revents().is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::PeerLost, "connection closed"))
        }
    }
}
