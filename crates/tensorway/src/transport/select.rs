//! Chooses the best transport that both ends allow, and gives the reason for any fallback.
//!
//! Every transport but shared memory and TCP is a fabric. Between hosts a fabric is tried first,
//! and TCP takes over if it fails, unless either end has ruled TCP out.

use tensorway_proto::identity::Contact;
use tensorway_proto::message::ChannelOffer;
use tensorway_sys::sync::Mutex;

use super::{
    Channel, Opened, PathError, RemoteMemory, Transport, TransportKind, TransportState, Usage,
};
use crate::link::Link;
use crate::memory::MappedFiles;
use crate::{Config, Error, ErrorKind, Result};

/// Makes a node's transports, best first.
pub(crate) type MakeTransports = fn(&Config) -> Result<Vec<Box<dyn Transport>>>;

pub(crate) struct Transports {
    all: Vec<Box<dyn Transport>>,
    allowed: Vec<TransportKind>,
}

impl Transports {
    pub fn new(all: Vec<Box<dyn Transport>>, config: &Config) -> Self {
        Self { all, allowed: config.transports.clone() }
    }

    pub fn advertise(&self, contact: &mut Contact) {
        self.all.iter().for_each(|transport| transport.advertise(contact));
    }

    pub fn trim(&self) -> usize {
        self.all.iter().map(|transport| transport.trim()).sum()
    }

    /// The one that a peer has named.
    pub fn get(&self, kind: TransportKind) -> Result<&dyn Transport> {
        let found = self.all.iter().find(|transport| transport.kind() == kind);
        found.map(Box::as_ref).ok_or_else(|| Error::protocol("an unknown transport"))
    }

    /// Whether this node's settings let a value's bytes travel on the link's own socket.
    pub fn may_use_socket(&self, link: &Link) -> bool {
        link.is_local() || self.allowed.contains(&TransportKind::Tcp)
    }

    fn both_allow(&self, peer: &Contact, kind: TransportKind) -> bool {
        self.allowed.contains(&kind) && peer.transports.contains(&kind)
    }

    /// The fabric to try with a peer that is not reached through shared memory. Both ends come to
    /// the same answer.
    fn fabric(&self, peer: &Contact) -> Option<&dyn Transport> {
        self.all.iter().map(Box::as_ref).find(|transport| {
            transport.kind().is_fabric()
                && self.both_allow(peer, transport.kind())
                && (transport.is_expected(peer) || !self.both_allow(peer, TransportKind::Tcp))
        })
    }

    /// That fabric, if TCP may not take over from it.
    pub fn required(&self, peer: &Contact) -> Option<TransportKind> {
        if self.both_allow(peer, TransportKind::Tcp) {
            None
        } else {
            Some(self.fabric(peer)?.kind())
        }
    }

    /// That fabric's one-sided reads.
    pub fn remote_memory(&self, peer: &Contact) -> Option<(TransportKind, &dyn RemoteMemory)> {
        self.fabric(peer).and_then(|fabric| Some((fabric.kind(), fabric.remote_memory()?)))
    }

    /// Takes `why` a fabric has failed with `peer`. Gives the reason for the fallback to TCP, or the
    /// error if there may be none.
    pub fn fall_back(&self, kind: TransportKind, peer: &Contact, why: Error) -> Result<String> {
        let why = why.during(format_args!("{} cannot be used", kind.name().to_uppercase()));
        let whose = if self.allowed.contains(&TransportKind::Tcp) {
            "the peer's"
        } else {
            "this process's"
        };
        match self.required(peer) {
            _ if why.kind() == ErrorKind::Config => Err(why),
            Some(_) => Err(why.noting(format_args!(
                "; or add tcp to {whose} TENSORWAY_TRANSPORTS, which rules it out"
            ))),
            None => Ok(why.to_string()),
        }
    }

    /// Opens the sending end of the best channel. The caller sends the offer to the receiver.
    pub fn open(&self, link: &mut Link, usage: Usage) -> Result<(Opened, ChannelOffer)> {
        let fabric = match usage {
            Usage::Group { peer, .. } if !link.is_local() => {
                self.fabric(peer).map(|fabric| (fabric.kind(), peer))
            }
            _ => None,
        };
        let mut fallback = None;
        for transport in &self.all {
            let kind = transport.kind();
            let peer = fabric.filter(|&(chosen, _)| chosen == kind).map(|(_, peer)| peer);
            if kind.is_fabric() && peer.is_none() {
                continue;
            }
            match (
                transport.open(link, usage, peer.is_some_and(|it| self.required(it).is_some())),
                peer,
            ) {
                (Ok(None), _) => {}
                (Ok(Some(opened)), _) => {
                    let offer = ChannelOffer { transport: kind, token: opened.token, fallback };
                    return Ok((opened, offer));
                }
                (Err(PathError::Unusable(why)), Some(peer)) => {
                    fallback = Some(self.fall_back(kind, peer, why)?)
                }
                (Err(PathError::Unusable(why)), None) => fallback = Some(why.to_string()),
                (Err(PathError::Failed(error)), _) => return Err(error),
            }
        }
        Err(Error::new(ErrorKind::Unreachable, "no transport has a channel to the peer"))
    }

    /// Either end of a channel on the link's own socket, for when the receiver declines an offer.
    pub fn socket(&self, link: &mut Link) -> Result<Box<dyn Channel>> {
        self.get(TransportKind::Tcp)?.accept(None, link, &mut None, &Mutex::default())
    }

    /// Makes the receiving end of what was offered. `mapped` holds the peer's files, for reuse.
    pub fn accept(
        &self,
        offer: &ChannelOffer,
        link: &mut Link,
        state: &mut TransportState,
        mapped: &Mutex<MappedFiles>,
    ) -> Result<Box<dyn Channel>> {
        self.get(offer.transport)?.accept(offer.token, link, state, mapped)
    }
}
