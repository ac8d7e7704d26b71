//! Implements the transport traits for RDMA.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use tensorway_proto::collective::notice::Purpose;
use tensorway_proto::identity::Contact;
use tensorway_proto::message::{decode, to_bytes};
use tensorway_proto::rdma::{RdmaReply, RdmaRequest};
use tensorway_sys::sync::Mutex;

use super::grant::LeaseServer;
use super::open::{self, ChannelAcceptor};
use super::{Control, Lanes, Rdma, doctor};
use crate::host::findings::{PortReport, Problems};
use crate::link::Link;
use crate::memory::{Device, MappedFiles};
use crate::runtime::reactor::Waker;
use crate::runtime::wait::Deadline;
use crate::transport::*;
use crate::{Config, Error, Result};

/// What is kept beside a connection, which `make` makes at first.
fn kept<T: Any + Send>(
    state: &mut TransportState,
    make: impl FnOnce() -> Result<T>,
) -> Result<&mut T> {
    let state = match state {
        Some(state) => state,
        None => state.insert(Box::new(make()?)),
    };
    state.downcast_mut().ok_or_else(|| Error::protocol("requests for two transports"))
}

impl Transport for Arc<Rdma> {
    fn kind(&self) -> TransportKind {
        TransportKind::Rdma
    }

    fn check(&self) -> Result<()> {
        self.check_settings()
    }

    fn examine(&self, config: &Config, problems: &mut Problems) -> Vec<PortReport> {
        doctor::examine(self, config, problems)
    }

    fn advertise(&self, contact: &mut Contact) {
        contact.has_rdma = self.is_installed();
    }

    /// If neither host has a device, TCP is the best path rather than a fallback.
    fn is_expected(&self, peer: &Contact) -> bool {
        self.is_installed() || peer.has_rdma
    }

    fn open(
        &self,
        link: &mut Link,
        usage: Usage,
        last_resort: bool,
    ) -> Result<Option<Opened>, PathError> {
        let Usage::Group { ranks, deadline, .. } = usage else { return Ok(None) };
        let (socket, len) = (link.lend_socket(), channel_len(ranks));
        let mut ask = |ask: RdmaRequest| {
            let request = to_bytes(&(ask, len as u32));
            link.send(&Purpose::SetUp { transport: self.kind(), request }, deadline)?;
            Ok(decode(&link.receive::<Vec<u8>>(deadline)?)?)
        };
        let (channel, port) = open::open(self, (&mut ask, &socket), len, last_resort, deadline)?;
        Ok(Some(Opened { channel, token: None, nic: Some(port) }))
    }

    fn set_up(&self, request: &[u8], link: &Link, state: &mut TransportState) -> Result<Vec<u8>> {
        let (ask, len): (RdmaRequest, u32) = decode(request)?;
        let acceptor = kept(state, || Ok(ChannelAcceptor::default()))?;
        Ok(to_bytes(&acceptor.answer(self, ask, len as usize, &link.lend_socket())))
    }

    fn accept(
        &self,
        _: Option<u64>,
        _: &mut Link,
        state: &mut TransportState,
        _: &Mutex<MappedFiles>,
    ) -> Result<Box<dyn Channel>> {
        kept(state, || Ok(ChannelAcceptor::default()))?.finish()
    }

    fn remote_memory(&self) -> Option<&dyn RemoteMemory> {
        Some(self)
    }

    fn trim(&self) -> usize {
        Rdma::trim(self)
    }
}

impl RemoteMemory for Arc<Rdma> {
    fn read(
        &self,
        read: &Read,
        (mut requester, state): (&mut dyn Requester, &mut TransportState),
        missing: &mut Range<usize>,
        outcome: &mut Outcome,
    ) -> Result<(), PathError> {
        let lanes = kept(state, || Lanes::new(self, requester.link().lend_socket()));
        read.run_on_lanes(lanes.map_err(PathError::Unusable)?, &mut requester, missing, outcome)
    }

    fn gpu_failure(&self, device: &Device) -> Option<String> {
        Rdma::gpu_failure(self, device)
    }

    fn server(&self) -> Box<dyn GrantServer> {
        Box::new(LeaseServer::new(self.clone()))
    }
}

impl Control for &mut dyn Requester {
    fn grant(&mut self, range: &Range<usize>) {
        Requester::grant(*self, range);
    }

    fn ask(&mut self, ask: RdmaRequest, deadline: &Deadline) -> Result<RdmaReply> {
        Ok(decode(&Requester::ask(*self, to_bytes(&ask), deadline)?)?)
    }
}

impl GrantServer for LeaseServer {
    fn serve(&mut self, grant: Option<Grant>) {
        LeaseServer::serve(self, grant);
    }

    fn reply(&mut self, request: &[u8], waker: &Waker) -> Result<Option<GrantReply>> {
        Ok(self.answer(decode(request)?, waker)?.map(|answer| GrantReply {
            bytes: to_bytes(&answer),
            is_lease: matches!(answer, RdmaReply::Leased { .. }),
        }))
    }
}
