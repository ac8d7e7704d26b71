//! A rank's channels to and from the others.
//!
//! A channel carries bytes one way, and its sender opens it on first use. The receiver's reactor
//! answers, so opening one never waits for the other rank's program, and two ranks never race.

mod accept;
pub(crate) mod dialer;
pub(crate) mod pipe;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::notice::Lane;

pub(crate) use accept::Groups;

use super::control::Control;
use super::engine::staging::Wake;
use crate::collective::GroupContext;
use crate::runtime::cpu::Placement;
use crate::runtime::wait::{Deadline, SpinTime};
use crate::transport::{Direction, Interest};
use crate::{Error, Result};
use dialer::Dialer;
use pipe::{Pipe, StepError};

/// How long to spin without giving up the core, if every rank of the host can have one.
const EAGER_SPIN: Duration = Duration::from_micros(20);
/// About a round trip on a fast network.
const MIN_SPIN_TIME: Duration = Duration::from_micros(50);

pub(super) struct Mesh {
    pub dialer: Dialer,
    control: Arc<Control>,
    /// Whether the host has more of the ranks than cores.
    pub is_crowded: bool,
    /// As long as it pays to retry any of the channels.
    pub spin_time: SpinTime,
    /// By lane.
    send_pipes: [BTreeMap<Rank, Pipe>; 2],
    receive_pipes: [BTreeMap<Rank, Pipe>; 2],
    /// The ranks whose channel for collectives is needed here, and which have not opened it.
    expected: BTreeSet<Rank>,
    /// The channels for messages that are being opened, or why one could not be.
    opening: BTreeMap<Rank, Option<Error>>,
}

impl Mesh {
    pub fn new(context: GroupContext, control: Arc<Control>, neighbours: usize) -> Self {
        let dialer = Dialer { context, control: control.clone(), neighbours };
        let is_crowded =
            std::thread::available_parallelism().is_ok_and(|cores| cores.get() < neighbours);
        let without_yield = if is_crowded { Duration::ZERO } else { EAGER_SPIN };
        let placement = match control.info.me {
            _ if is_crowded => Placement::Any,
            Rank::COORDINATOR => Placement::Stays,
            _ => Placement::Moves,
        };
        let spin_time =
            SpinTime { without_yield, contended: without_yield, total: MIN_SPIN_TIME, placement };
        let (send_pipes, receive_pipes, expected, opening) = Default::default();
        Self {
            dialer,
            control,
            is_crowded,
            spin_time,
            send_pipes,
            receive_pipes,
            expected,
            opening,
        }
    }

    /// Takes over the channels that other ranks and other threads have opened.
    pub fn collect(&mut self) {
        let mut state = self.control.state();
        for (lane, rank, pipe) in state.arrivals.drain(..) {
            self.spin_time.total = self.spin_time.total.max(pipe.spin_time());
            self.receive_pipes[lane as usize].insert(rank, pipe);
            if lane == Lane::Collectives {
                self.expected.remove(&rank);
            }
        }
        for (rank, opened) in state.opened.drain(..) {
            match opened {
                Ok(pipe) => {
                    self.spin_time.total = self.spin_time.total.max(pipe.spin_time());
                    self.send_pipes[Lane::Messages as usize].insert(rank, pipe);
                }
                Err(error) => _ = self.opening.insert(rank, Some(error)),
            }
        }
    }

    /// Wakes the thread that drives the group.
    pub fn waker(&self) -> impl Wake + use<> {
        let control = Arc::downgrade(&self.control);
        move || control.upgrade().iter().for_each(|control| control.notify())
    }

    pub fn close(&mut self) {
        self.collect();
        (self.send_pipes, self.receive_pipes) = Default::default();
    }

    /// `None` until that rank has opened it.
    pub fn receive_pipe(&mut self, lane: Lane, from: Rank) -> Option<&mut Pipe> {
        let receive_pipe = self.receive_pipes[lane as usize].get_mut(&from);
        if receive_pipe.is_none() && lane == Lane::Collectives {
            self.expected.insert(from);
        }
        receive_pipe
    }

    /// Whether a collective waits for a channel that `rank` has not opened.
    pub fn expects(&self, rank: Rank) -> bool {
        self.expected.contains(&rank)
    }

    /// The ranks that a collective may be waiting for.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        let pipes =
            [&self.send_pipes, &self.receive_pipes].map(|pipes| &pipes[Lane::Collectives as usize]);
        let blocked = pipes.into_iter().flatten().filter(|(_, pipe)| pipe.is_blocked());
        blocked.map(|(rank, _)| rank).chain(&self.expected).copied()
    }

    pub fn receive_pipes(&mut self, lane: Lane) -> impl Iterator<Item = (Rank, &mut Pipe)> {
        self.receive_pipes[lane as usize].iter_mut().map(|(&rank, pipe)| (rank, pipe))
    }

    /// The channel for collectives to a rank.
    pub fn send_pipe(&mut self, to: Rank) -> Result<&mut Pipe, StepError> {
        self.send_pipes[Lane::Collectives as usize].get_mut(&to).ok_or(StepError::Unopened(to))
    }

    /// Opens the channel for collectives to a rank.
    pub fn open(&mut self, to: Rank, deadline: &Deadline) -> Result<()> {
        let send_pipe = self.dialer.open(Lane::Collectives, to, deadline)?;
        self.send_pipes[Lane::Collectives as usize].insert(to, send_pipe);
        Ok(())
    }

    /// The channel for messages to a rank, or `None` while it is being opened.
    pub fn message_pipe(&mut self, to: Rank) -> Result<Option<&mut Pipe>, StepError> {
        let send_pipe = self.send_pipes[Lane::Messages as usize].get_mut(&to);
        if send_pipe.is_none() {
            match self.opening.entry(to) {
                Entry::Vacant(entry) => {
                    self.dialer.open_in_background(to)?;
                    entry.insert(None);
                }
                Entry::Occupied(entry) => {
                    entry.get().clone().map_or(Ok(()), |error| Err(StepError::Link(to, error)))?;
                }
            }
        }
        Ok(send_pipe)
    }

    /// What to sleep on for the lanes that are in use, or `None` if there is work already.
    pub fn prepare_to_sleep(&mut self, in_use: [bool; 2]) -> Option<Vec<Interest<'_>>> {
        let (mut interests, mut may_sleep) = (Vec::new(), true);
        for (pipes, direction) in
            [(&mut self.send_pipes, Direction::Send), (&mut self.receive_pipes, Direction::Receive)]
        {
            let used = pipes.iter_mut().zip(in_use).filter(|(_, in_use)| *in_use);
            for pipe in used.flat_map(|(pipes, _)| pipes.values_mut()) {
                may_sleep &= pipe.prepare_to_sleep(direction, &mut interests);
            }
        }
        may_sleep.then_some(interests)
    }
}
