//! Hands each proven connection to the part of the node that it asks for.

use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use tensorway_proto::identity::Contact;
use tensorway_proto::message::Request;

use super::Parts;
use crate::object::ObjectServer;
use crate::runtime::reactor::{Next, Waker};
use crate::store::UnitServer;
use crate::{Error, Result};

impl Parts {
    /// How peers reach this node. The first call starts to listen.
    pub fn contact(&self) -> Result<&Arc<Contact>> {
        let rdma = &self.network.running()?.rdma;
        self.network.contact(|| {
            let hosts = Arc::new((
                self.objects.clone(),
                self.groups.clone(),
                self.stores.clone(),
                rdma.clone(),
            ));
            Box::new(move |link| {
                let (hosts, mut waiting) = (hosts.clone(), Some(link));
                Box::new(move |waker: &Waker| {
                    let Some(mut link) = waiting.take() else { return Ok(Next::Done) };
                    let (objects, groups, stores, rdma) = &*hosts;
                    waker.spawn(match link.try_receive()? {
                        Some(Request::Introduce(reader)) => {
                            Box::new(ObjectServer::new(link, reader, objects.clone(), rdma.clone()))
                        }
                        Some(Request::Join(group)) => {
                            Box::new(groups.receive(group, link, rdma.clone()))
                        }
                        Some(Request::Store(unit)) => {
                            let (unit, may_use_tcp) = (stores.unit(unit), rdma.may_fall_back());
                            Box::new(UnitServer::new(link, unit, objects.clone(), may_use_tcp))
                        }
                        Some(_) => {
                            return Err(Error::protocol("a request without an introduction"));
                        }
                        None => {
                            waker.wake_on(waiting.insert(link).socket(), EventFlags::IN)?;
                            return Ok(Next::Sleep(None));
                        }
                    });
                    Ok(Next::Done)
                })
            })
        })
    }
}
