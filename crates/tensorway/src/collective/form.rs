//! Brings the ranks of a group together.
//!
//! Rank 0 publishes one invitation. Each other rank dials rank 0 with it, and gets the roster once
//! all have. An invitation that an earlier group left behind is turned down, and the rank looks
//! again, so a name or a port can be used for one group after another.

use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::notice::Purpose;
use tensorway_proto::identity::{Contact, GroupId, ObjectId};
use tensorway_proto::message::Request;
use tensorway_proto::ticket::Ticket;

use super::Rendezvous;
use super::control::{Control, State};
use super::operation::Seat;
use super::rendezvous::Porch;
use crate::deadline::{Deadline, TICK};
use crate::node::Parts;
use crate::{Error, ErrorKind, Result, random};

/// How long an invitation gets at first to prove that it is not a stopped process's old one.
const FIRST_TRY: Duration = Duration::from_secs(2);

pub(super) struct Forming<'a> {
    pub parts: &'a Parts,
    pub seat: Seat,
    pub name: &'a str,
    pub rendezvous: Rendezvous<'a>,
    pub deadline: Deadline,
}

impl Forming<'_> {
    pub fn form(&self) -> Result<(GroupId, Arc<Control>)> {
        self.rendezvous.check()?;
        let contact = self.parts.contact()?.clone();
        let (id, control, porch) = if self.seat.me == Rank::HUB {
            self.invite(contact)?
        } else {
            self.accept(&contact).map(|(id, control)| (id, control, None))?
        };
        match wait(&control, porch.as_ref(), &self.deadline, is_settled) {
            Ok(()) if !control.state().roster.is_empty() => return Ok((id, control)),
            Ok(()) => {
                let obituary = control.state().obituary(Rank::HUB);
                control.fail(&obituary);
            }
            Err(error) if error.kind() == ErrorKind::Deadline => {
                control.report_overdue(error.during(self.seat.me));
            }
            Err(error) => return Err(error),
        }
        Err(control.error())
    }

    fn invite(&self, contact: Arc<Contact>) -> Result<(GroupId, Arc<Control>, Option<Porch>)> {
        let (id, control) = (GroupId(random::bytes()), Control::new(self.seat, self.name)?);
        control.admit((Rank::HUB, self.seat.size), contact.clone(), None);
        if self.seat.size == 1 {
            return Ok((id, control, None));
        }
        self.parts.groups.register(id, &control);
        let label = Some(self.name.to_owned());
        let invitation = Ticket { source: contact, object: ObjectId(id.0), nbytes: 0, label };
        Ok((id, control, self.rendezvous.publish(self.name, invitation.to_token())?))
    }

    fn accept(&self, contact: &Arc<Contact>) -> Result<(GroupId, Arc<Control>)> {
        let (mut allowance, mut pause) = (FIRST_TRY, Duration::from_millis(1));
        let mut problem = String::new();
        loop {
            let attempt = self.deadline.interrupt().start(allowance.min(self.deadline.left()));
            let tried = match self.rendezvous.look(self.name, &attempt)? {
                Ok(invitation) => self.try_invitation(&invitation, contact, &attempt),
                Err(why) => Err(Error::new(ErrorKind::Unreachable, why)),
            };
            match tried {
                Ok(joined) => return Ok(joined),
                Err(error) if error.kind() == ErrorKind::Deadline => allowance *= 2,
                Err(error) if error.is_disconnection() => problem = format!(" ({error})"),
                Err(error) => return Err(error),
            }
            let paused =
                attempt.check_interrupt().and_then(|()| self.deadline.poll_for(&mut [], pause));
            paused.map_err(|error| error.noting(format_args!("; not joined: rank 0{problem}")))?;
            pause = (2 * pause).min(TICK);
        }
    }

    fn try_invitation(
        &self,
        invitation: &[u8],
        contact: &Arc<Contact>,
        deadline: &Deadline,
    ) -> Result<(GroupId, Arc<Control>)> {
        let no_use = |why: &str| Error::new(ErrorKind::Unreachable, why);
        let Ticket { source, object, label, .. } =
            match Ticket::from_token(&String::from_utf8_lossy(invitation)) {
                Ok(ticket) => ticket,
                Err(error @ tensorway_proto::DecodeError::Version(_)) => {
                    return Err(Error::from(error).during("rank 0's invitation"));
                }
                Err(_) => return Err(no_use("what is at the rendezvous is no invitation")),
            };
        if label.as_deref() != Some(self.name) {
            return Err(no_use(&format!(
                "the invitation is to group {:?}",
                label.unwrap_or_default()
            )));
        }
        let (id, control) = (GroupId(object.0), Control::new(self.seat, self.name)?);
        let stale = || no_use("the invitation is to a group that is no longer forming");
        if let Some(seated) = self.parts.groups.register(id, &control) {
            let other = seated.seat.me;
            if other == self.seat.me || is_settled(&seated.state()) {
                return Err(stale());
            }
            let why = format!("this process is {other} already, and each rank needs its own");
            return Err(Error::new(ErrorKind::Config, why));
        }
        let (network, Seat { me, size }) = (&self.parts.network, self.seat);
        let (mut link, ..) = network.remote(&source)?.link(network, deadline)?;
        link.queue(&Request::Join(id));
        link.send(
            &Purpose::Member { rank: me, size: size as u32, contact: contact.clone() },
            deadline,
        )?;
        let line = control.add_line(&mut control.state(), Rank::HUB, link);
        network.running()?.reactor.spawn(line);
        let is_answered = |state: &State| state.welcomed || state.failure.is_some();
        wait(&control, None, deadline, |state| is_answered(state) || !state.gone.is_empty())?;
        let answered = is_answered(&control.state());
        if answered { Ok((id, control)) } else { Err(stale()) }
    }
}

/// Whether a group has formed, or has failed to.
fn is_settled(state: &State) -> bool {
    !state.roster.is_empty() || state.failure.is_some() || !state.gone.is_empty()
}

fn wait(
    control: &Control,
    porch: Option<&Porch>,
    deadline: &Deadline,
    has_ended: impl Fn(&State) -> bool,
) -> Result<()> {
    loop {
        control.silence_bell();
        if has_ended(&control.state()) {
            return Ok(());
        }
        deadline.check()?;
        let fds = [&control.bell].into_iter().chain(porch.map(|porch| &porch.socket));
        deadline.poll(&mut fds.map(|fd| PollFd::new(fd, PollFlags::IN)).collect::<Vec<_>>())?;
        porch.inspect(|porch| porch.serve());
    }
}
