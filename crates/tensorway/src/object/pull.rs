//! Reads one source's bytes by RDMA, and leaves the rest to TCP if that fails and TCP is allowed.

use std::ops::Range;
use std::sync::Arc;

use tensorway_proto::message::{Piece, Reply, Request};
use tensorway_proto::rdma::{Answer, Ask};
use tensorway_proto::units::Size;

use super::open::Share;
use crate::deadline::Deadline;
use crate::memory::{Chain, stores_for};
use crate::node::Parts;
use crate::peer::{Connection, Link, Remote};
use crate::transport::rdma::{Control, Halt, Lanes, Need, Outcome, Rdma, Read};
use crate::{Error, ErrorKind, RegionMut, Result};

/// `P` says which pieces of which values a range of `into` is.
pub(super) struct Pull<'a, P> {
    share: &'a Share<'a>,
    into: &'a Chain<RegionMut>,
    pieces: P,
    missing: Range<usize>,
    outcome: Outcome,
}

impl<'a, P: Fn(&Range<usize>) -> Vec<Piece>> Pull<'a, P> {
    pub fn new(share: &'a Share<'a>, into: &'a Chain<RegionMut>, pieces: P) -> Self {
        Self { share, into, pieces, missing: 0..into.len(), outcome: Outcome::default() }
    }

    /// How many of the first bytes are in place, and whether any may have been written.
    pub fn progress(&self) -> (usize, bool) {
        (self.missing.start, self.outcome.touched)
    }

    /// If this succeeds with bytes still missing, they are to come over TCP.
    /// With `to_gpu`, they are to come through host memory, by whatever way.
    pub fn run(
        &mut self,
        (remote, to_gpu): (&Arc<Remote>, bool),
        parts: &Parts,
        deadline: &Deadline,
    ) -> Result<()> {
        let (rdma, source) = (&parts.network.running()?.rdma, &self.share.refs[0].0.source);
        let read = Read {
            into: self.into,
            pool: &parts.pool,
            stores: stores_for(self.into.len()),
            last_resort: rdma.need(source) == Need::Required,
            deadline,
        };
        let unusable =
            remote.call(&parts.network, deadline, |connection| self.over(connection, rdma, &read));
        let mut taken = self.share.taken.lock();
        taken.nics.extend(self.outcome.ports.drain(..));
        (taken.rdma, taken.fallback) =
            (true, self.outcome.fallback.take().or(taken.fallback.take()));
        match unusable? {
            Some(why) if to_gpu => taken.staging = Some(why.to_string()),
            Some(why) => (taken.rdma, taken.fallback) = (false, Some(rdma.fall_back(source, why)?)),
            None => {}
        }
        Ok(())
    }

    /// Gives why RDMA could not finish. That is no error of the connection, which is kept.
    fn over(
        &mut self,
        connection: &mut Connection,
        rdma: &Rdma,
        read: &Read,
    ) -> Result<Option<Error>> {
        let Connection { link, lanes, .. } = connection;
        let lanes = match lanes {
            Some(lanes) => lanes,
            None => match Lanes::new(rdma, link.socket().clone()) {
                Ok(new) => lanes.insert(Box::new(new)),
                Err(why) => return Ok(Some(why)),
            },
        };
        let mut control = Asking { link, share: self.share, pieces: &self.pieces };
        let unusable = match read.run(lanes, &mut control, &mut self.missing, &mut self.outcome) {
            Ok(()) => None,
            Err(Halt::Unusable(why)) => Some(why),
            Err(Halt::Failed(error)) if error.kind() == ErrorKind::Released => return Err(error),
            Err(Halt::Failed(error)) => {
                let landed = Size(self.missing.start as u64);
                return Err(error.noting(format_args!(" with {landed} received")));
            }
        };
        link.send(&Request::Finish, read.deadline)?;
        Ok(unusable)
    }
}

struct Asking<'a, P> {
    link: &'a mut Link,
    share: &'a Share<'a>,
    pieces: &'a P,
}

impl<P: Fn(&Range<usize>) -> Vec<Piece>> Control for Asking<'_, P> {
    fn grant(&mut self, range: &Range<usize>) {
        self.link.queue(&Request::Grant((self.pieces)(range)));
    }

    fn ask(&mut self, ask: Ask, deadline: &Deadline) -> Result<Answer> {
        self.link.send(&Request::Rdma(ask), deadline)?;
        match self.link.receive(deadline)? {
            Reply::Rdma(answer) => Ok(answer),
            reply => Err(self.share.denied(reply)),
        }
    }
}
