//! Hands each authenticated connection to the part of the node that it asks for.

use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use tensorway_proto::message::Request;

use crate::Error;
use crate::collective::Groups;
use crate::object::{ObjectServer, Objects};
use crate::peer::Dispatch;
use crate::runtime::reactor::{Next, Waker};
use crate::store::{Stores, UnitServer};

pub(super) fn to(objects: Arc<Objects>, groups: Arc<Groups>, stores: Arc<Stores>) -> Dispatch {
    let servers = Arc::new((objects, groups, stores));
    Arc::new(move |link, rdma| {
        let (servers, rdma, mut waiting) = (servers.clone(), rdma.clone(), Some(link));
        Box::new(move |waker: &Waker| {
            let Some(mut link) = waiting.take() else { return Ok(Next::Done) };
            let (objects, groups, stores) = &*servers;
            waker.spawn(match link.try_receive()? {
                Some(Request::Introduce(reader)) => {
                    Box::new(ObjectServer::new(link, reader, objects.clone(), rdma.clone()))
                }
                Some(Request::Join(group)) => Box::new(groups.receive(group, link, rdma.clone())),
                Some(Request::Store(unit)) => Box::new(UnitServer::new(
                    link,
                    unit,
                    objects.clone(),
                    stores.clone(),
                    rdma.may_fall_back(),
                )),
                Some(_) => return Err(Error::protocol("a request without an introduction")),
                None => {
                    waker.wake_on(waiting.insert(link).socket(), EventFlags::IN)?;
                    return Ok(Next::Sleep(None));
                }
            });
            Ok(Next::Done)
        })
    })
}
