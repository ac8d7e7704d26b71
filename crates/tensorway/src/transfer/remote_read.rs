//! Reads one source's bytes by RDMA, and leaves the rest to TCP if that fails and TCP is allowed.

use std::ops::Range;
use std::sync::Arc;

use tensorway_proto::message::{Piece, Reply, Request};
use tensorway_proto::rdma::{RdmaReply, RdmaRequest};
use tensorway_proto::units::Size;

use super::SourceBatch;
use crate::link::Link;
use crate::memory::{ScatterList, store_hint};
use crate::peer::{Connection, Remote};
use crate::runtime::wait::Deadline;
use crate::transport::rdma::{Control, Lanes, Need, Outcome, PathError, Rdma, Read};
use crate::{Error, ErrorKind, RegionMut, Result};

/// `P` says which pieces of which values a range of `into` is.
pub(crate) struct RemoteRead<'a, P> {
    source: &'a SourceBatch<'a>,
    into: &'a ScatterList<RegionMut>,
    pieces: P,
    missing: Range<usize>,
    outcome: Outcome,
}

impl<'a, P: Fn(&Range<usize>) -> Vec<Piece>> RemoteRead<'a, P> {
    pub fn new(source: &'a SourceBatch<'a>, into: &'a ScatterList<RegionMut>, pieces: P) -> Self {
        Self { source, into, pieces, missing: 0..into.len(), outcome: Outcome::default() }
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

        deadline: &Deadline,
    ) -> Result<()> {
        let (rdma, source) =
            (&self.source.context.network.running()?.rdma, &self.source.refs[0].0.source);
        let read = Read {
            into: self.into,
            pool: &self.source.context.pool,
            hint: store_hint(self.into.len()),
            last_resort: rdma.need(source) == Need::Required,
            deadline,
        };
        let unusable = remote.call(&self.source.context.network, deadline, |connection| {
            self.over(connection, rdma, &read)
        });
        let mut report = self.source.report.lock();
        report.nics.extend(self.outcome.ports.drain(..));
        (report.rdma, report.fallback) =
            (true, self.outcome.fallback.take().or(report.fallback.take()));
        match unusable? {
            Some(why) if to_gpu => report.staging = Some(why.to_string()),
            Some(why) => {
                (report.rdma, report.fallback) = (false, Some(rdma.fall_back(source, why)?))
            }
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
        let mut control = Asking { link, source: self.source, pieces: &self.pieces };
        let unusable = match read.run(lanes, &mut control, &mut self.missing, &mut self.outcome) {
            Ok(()) => None,
            Err(PathError::Unusable(why)) => Some(why),
            Err(PathError::Failed(error)) if error.kind() == ErrorKind::Released => {
                return Err(error);
            }
            Err(PathError::Failed(error)) => {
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
    source: &'a SourceBatch<'a>,
    pieces: &'a P,
}

impl<P: Fn(&Range<usize>) -> Vec<Piece>> Control for Asking<'_, P> {
    fn grant(&mut self, range: &Range<usize>) {
        self.link.queue(&Request::Grant((self.pieces)(range)));
    }

    fn ask(&mut self, ask: RdmaRequest, deadline: &Deadline) -> Result<RdmaReply> {
        self.link.send(&Request::Rdma(ask), deadline)?;
        match self.link.receive(deadline)? {
            Reply::Rdma(answer) => Ok(answer),
            reply => Err(self.source.denied(reply)),
        }
    }
}
