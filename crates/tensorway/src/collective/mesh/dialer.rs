//! Opens a rank's connections to the others: channels for bytes, and control links for notices.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::notice::{ChannelReply, Lane, Purpose};
use tensorway_proto::identity::GroupId;
use tensorway_proto::message::Request;

use super::pipe::Pipe;
use crate::collective::control::Control;
use crate::collective::{GroupContext, OffloadResult};
use crate::runtime::wait::{Deadline, FOREVER};
use crate::transport::Usage;
use crate::{ErrorKind, Result, Transfer, Wait};

/// How long a stopped rank may delay the control links to others. It is dialled again later.
const CONTROL_LINK_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Dialer {
    pub context: GroupContext,
    pub id: GroupId,
    pub control: Arc<Control>,
    /// How many of the group's ranks are on this host.
    pub neighbours: usize,
}

impl Dialer {
    /// Opens the channel for messages to a rank on another thread, so that a stopped rank delays no
    /// other call. Each message keeps its own time, and the attempt ends with the group.
    pub fn open_in_background(&self, to: Rank) -> Result<()> {
        let (this, control) = (self.clone(), self.control.clone());
        let wait = Wait::default().interrupt(move || control.state().has_given_up);
        tensorway_sys::thread::spawn("tensorway-dial", move || {
            let opened = this.open(Lane::Messages, to, &wait.start(FOREVER));
            let mut state = this.control.state();
            if !state.has_given_up {
                state.opened.push((to, opened));
                this.control.notify();
            }
        })?;
        Ok(())
    }

    /// Starts to open control links to those of `ranks` whose notices no longer come through rank
    /// 0. Call it again for as long as they are needed.
    pub fn watch(&self, mut ranks: Vec<Rank>) {
        let mut state = self.control.state();
        ranks.sort_unstable();
        ranks.dedup();
        ranks.retain(|&rank| rank != self.control.info.me && state.is_unwatched(rank));
        if ranks.is_empty() || state.is_dialling {
            return;
        }
        let this = self.clone();
        let dial = move || {
            for rank in ranks {
                if this
                    .open_control_link(rank)
                    .is_err_and(|error| error.kind() == ErrorKind::PeerLost)
                {
                    this.control.note_exit(&mut this.control.state(), rank);
                }
            }
            this.control.state().is_dialling = false;
        };
        state.is_dialling = tensorway_sys::thread::spawn("tensorway-dial", dial).is_ok();
    }

    fn open_control_link(&self, to: Rank) -> Result<()> {
        let (network, deadline) =
            (&self.context.network, Wait::default().start(CONTROL_LINK_TIMEOUT));
        let contact = self.control.state().members.roster()[to.index()].clone();
        let (mut link, ..) = network.remote(&contact)?.link(network, &deadline)?;
        link.queue(&Request::Join(self.id));
        link.send(&Purpose::Watch { rank: self.control.info.me }, &deadline)?;
        let mut state = self.control.state();
        if !state.has_given_up {
            let control_link = self.control.add_link(&mut state, (to, false), link);
            drop(state);
            network.running()?.reactor.spawn_boxed(control_link);
        }
        Ok(())
    }

    pub fn open(&self, lane: Lane, to: Rank, deadline: &Deadline) -> Result<Pipe> {
        let (context, contact) =
            (&self.context, self.control.state().members.roster()[to.index()].clone());
        let (mut link, nic, detour) =
            context.network.remote(&contact)?.link(&context.network, deadline)?;
        link.send(&Request::Join(self.id), deadline)?;
        let (transports, info) = (&context.network.running()?.transports, self.control.info);
        let usage = Usage::Group {
            peer: &contact,
            ranks: info.size,
            neighbours: self.neighbours,
            deadline,
        };
        let (mut opened, offer) = transports.open(&mut link, usage)?;
        let (path, mut fallback) = match offer.transport {
            fabric if fabric.is_fabric() => (fabric, None),
            _ => (link.transport(), offer.fallback.clone().or(detour)),
        };
        link.send(&Purpose::Channel { rank: info.me, lane, offer }, deadline)?;
        if let ChannelReply::Socket(reason) = link.receive(deadline)? {
            opened.channel = transports.socket(&mut link)?;
            fallback = Some(format!("the other rank cannot use a ring: {reason}"));
        }
        context.log.record(Transfer {
            time: deadline.elapsed(),
            open_time: deadline.elapsed(),
            nics: opened.nic.or(nic).into_iter().collect(),
            ..path_record(
                &contact.name,
                path.name(),
                fallback,
                format!("channel from {} to {to}", self.control),
            )
        });
        Ok(Pipe::new(to, opened.channel))
    }

    /// Notes which way the group's tensors on devices take.
    pub fn record_offload(&self, result: &OffloadResult) {
        let (path, fallback) = match result {
            OffloadResult::Done(path) => (*path, None),
            OffloadResult::Declined(reason) => ("staged", Some(reason.clone())),
        };
        let label = format!("collectives on GPUs of {}", self.control);
        self.context.log.record(path_record("the other ranks", path, fallback, label));
    }
}

/// An entry of the node's log that tells of a path, and of no bytes.
fn path_record(
    peer: impl Display,
    path: &'static str,
    fallback: Option<String>,
    label: String,
) -> Transfer {
    let (peer, label) = (peer.to_string(), Some(label));
    let (values, nbytes, time, open_time, error, nics) = Default::default();
    Transfer {
        peer,
        path,
        fallback,
        label,
        values,
        nbytes,
        mapped: 0,
        time,
        open_time,
        error,
        nics,
    }
}
