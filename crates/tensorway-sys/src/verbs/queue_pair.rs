//! A reliable connection, which holds the memory of posted work until that work has ended.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::{io, ptr};

use super::completion::{Completion, CompletionQueue, Failure};
use super::device::{Device, Gid, LinkLayer, Port};
use super::ffi;
use super::library::{Handle, check};
use super::memory::{Registered, Remote};
use crate::fork::Fd;

/// A packet is sent again after 4.096 µs × 2^16 = 268 ms, so a dead link shows in about 2 s.
const ACK_TIMEOUT: u8 = 16;
/// Soft-RoCE takes 7, the most, to mean for ever.
const RETRIES: u8 = 6;
/// A send that finds no receive posted is tried again every 0.64 ms, without end.
const NOT_READY_DELAY: u8 = 12;
const NOT_READY_RETRIES: u8 = 7;
/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;
/// The work ids of the two queues, each of which completes in order.
const OUTGOING: u64 = 0;
const INCOMING: u64 = 1;

/// How much work may be posted at once. A pair with none only lets its peer read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Depths {
    /// Reads and sends.
    pub outgoing: u8,
    /// Receives.
    pub incoming: u8,
}

/// What one end must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The port's global address.
    pub gid: Ipv6Addr,
    /// The port's address within an InfiniBand subnet.
    pub lid: u16,
    /// Whether the port needs a global header on every packet.
    pub global: bool,
    /// The port's bytes in a packet.
    pub mtu: u16,
    /// The queue pair's number.
    pub number: u32,
    /// The sequence number of its first packet.
    pub sequence: u32,
    /// How many reads it can answer at once.
    pub reads: u8,
}

/// One end of a reliable connection. After any failure it is of no more use.
///
/// Once it is dropped, the device touches none of the memory that was posted to it.
pub struct QueuePair {
    device: Arc<Device>,
    handle: Handle<ffi::Qp>,
    completions: CompletionQueue,
    outgoing: VecDeque<Registered>,
    incoming: VecDeque<Registered>,
    depths: Depths,
    address: Address,
    port: u8,
    gid_index: u8,
    max_message: u32,
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

impl QueuePair {
    /// Makes an end on `port` of `device`. Receives may be posted before it is connected.
    pub fn new(device: &Arc<Device>, port: &Port, gid: Gid, depths: Depths) -> io::Result<Self> {
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let both = u16::from(depths.outgoing) + u16::from(depths.incoming);
        let completions = CompletionQueue::new(device, both)?;
        let mut wanted = ffi::QpInitAttr {
            qp_context: ptr::null_mut(),
            send_cq: completions.handle.get(),
            recv_cq: completions.handle.get(),
            srq: ptr::null_mut(),
            cap: ffi::QpCap {
                max_send_wr: depths.outgoing.max(1).into(),
                max_recv_wr: depths.incoming.max(1).into(),
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ffi::QPT_RC,
            // With this set, mlx5 returns a read of up to 32 bytes inside its completion, and the CPU
            // copies it to the target, which faults on a GPU. So each request asks to be signalled.
            sq_sig_all: 0,
        };
        let domain = device.domain()?;
        // SAFETY: the domain and the completion queue are live, and outlive the pair.
        let handle = Handle::new(unsafe { (device.verbs.ibv_create_qp)(domain, &mut wanted) })?;
        let address = Address {
            gid: gid.address,
            lid: port.lid,
            global: port.needs_global_route || port.link_layer == LinkLayer::Ethernet,
            mtu: port.mtu,
            // SAFETY: the library has just made it.
            number: unsafe { (*handle.get()).qp_num },
            // Random, so that late packets of an earlier pair with this number are dropped.
            sequence: u32::from_ne_bytes(random) & NUMBER_MASK,
            reads: device.attributes.max_qp_rd_atom.clamp(1, 16) as u8,
        };
        let mut pair = Self {
            device: device.clone(),
            handle,
            completions,
            outgoing: VecDeque::new(),
            incoming: VecDeque::new(),
            depths,
            address,
            port: port.number,
            gid_index: gid.index,
            max_message: port.max_message,
        };
        let initial = ffi::QpAttr {
            qp_state: ffi::QPS_INIT,
            port_num: port.number,
            qp_access_flags: ffi::ACCESS_REMOTE_READ,
            ..Default::default()
        };
        pair.modify(initial, ffi::QP_PKEY_INDEX | ffi::QP_PORT | ffi::QP_ACCESS_FLAGS)?;
        Ok(pair)
    }

    fn modify(&mut self, mut attributes: ffi::QpAttr, fields: i32) -> io::Result<()> {
        self.device.ensure_ours()?;
        // SAFETY: the pair is live, and the attributes have the header's layout.
        check(unsafe {
            let fields = fields | ffi::QP_STATE;
            (self.device.verbs.ibv_modify_qp)(self.handle.get(), &mut attributes, fields)
        })
    }

    /// What the other end must pass to [`Self::connect`].
    pub fn address(&self) -> Address {
        self.address
    }

    /// The most bytes in one read or send.
    pub fn max_message(&self) -> usize {
        self.max_message as usize
    }

    /// Points this end at the other. No packet is sent, so success does not prove a path.
    pub fn connect(&mut self, peer: &Address) -> io::Result<()> {
        let own = self.address;
        let mtu = own.mtu.min(peer.mtu);
        if !mtu.is_power_of_two() || mtu < 256 || (peer.number | peer.sequence) > NUMBER_MASK {
            return Err(invalid("not the address of a queue pair"));
        }
        let other_subnet = own.gid.segments()[..4] != peer.gid.segments()[..4];
        let route = ffi::AhAttr {
            // RoCE v2 takes its UDP source port from the flow label. With none, the kernel
            // derives one from the two numbers, which spreads pairs over equal-cost paths.
            grh: ffi::GlobalRoute {
                dgid: ffi::Gid(peer.gid.octets()),
                sgid_index: self.gid_index,
                hop_limit: 64,
                traffic_class: 0,
                flow_label: 0,
            },
            dlid: peer.lid,
            is_global: (own.global || peer.global || other_subnet).into(),
            port_num: self.port,
            ..Default::default()
        };
        let receiving = ffi::QpAttr {
            qp_state: ffi::QPS_RTR,
            ah_attr: route,
            path_mtu: mtu.ilog2() - 7,
            dest_qp_num: peer.number,
            rq_psn: peer.sequence,
            max_dest_rd_atomic: own.reads,
            min_rnr_timer: NOT_READY_DELAY,
            ..Default::default()
        };
        let fields = ffi::QP_AV | ffi::QP_PATH_MTU | ffi::QP_DEST_QPN | ffi::QP_RQ_PSN;
        self.modify(receiving, fields | ffi::QP_MAX_DEST_RD_ATOMIC | ffi::QP_MIN_RNR_TIMER)?;
        let reads = self.device.attributes.max_qp_init_rd_atom.min(peer.reads.into()).max(1);
        let sending = ffi::QpAttr {
            qp_state: ffi::QPS_RTS,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: NOT_READY_RETRIES,
            sq_psn: own.sequence,
            max_rd_atomic: reads as u8,
            ..Default::default()
        };
        let fields = ffi::QP_TIMEOUT | ffi::QP_RETRY_CNT | ffi::QP_RNR_RETRY | ffi::QP_SQ_PSN;
        self.modify(sending, fields | ffi::QP_MAX_QP_RD_ATOMIC)
    }

    /// The reads and sends that have not ended.
    pub fn in_flight(&self) -> usize {
        self.outgoing.len()
    }

    /// Whether another read or send may be posted.
    pub fn has_room(&self) -> bool {
        self.outgoing.len() < self.depths.outgoing.into()
    }

    /// Starts to fill `into` from the peer's memory.
    pub fn read(&mut self, into: Registered, from: Remote) -> io::Result<()> {
        self.post(ffi::WR_RDMA_READ, into, from, 0)
    }

    /// Starts to send `bytes`, which may be none, and `word` to the peer's oldest receive.
    pub fn send(&mut self, bytes: Registered, word: u32) -> io::Result<()> {
        self.post(ffi::WR_SEND_WITH_IMM, bytes, Remote { address: 0, key: 0 }, word)
    }

    fn post(&mut self, opcode: u32, memory: Registered, at: Remote, word: u32) -> io::Result<()> {
        self.device.ensure_ours()?;
        let mut entry = memory.entry(&self.device, opcode == ffi::WR_RDMA_READ)?;
        // Soft-RoCE takes longer messages than it declares, which hardware would refuse.
        if entry.length > self.max_message {
            return Err(invalid("the message is longer than the port allows"));
        }
        if !self.has_room() {
            return Err(invalid("the send queue is full"));
        }
        let mut work = ffi::SendWr {
            wr_id: OUTGOING,
            next: ptr::null_mut(),
            // Some devices take an entry of no bytes to mean 2 GiB.
            num_sge: (entry.length > 0).into(),
            sg_list: &mut entry,
            opcode,
            send_flags: ffi::SEND_SIGNALED,
            imm_data: word.to_be(),
            remote_addr: at.address,
            rkey: at.key,
            other_operations: [0; 9],
        };
        // SAFETY: the request is read during the call, and its memory is held until it ends.
        check(unsafe {
            let post = (*self.device.context.get()).post_send;
            post(self.handle.get(), &mut work, &mut ptr::null_mut())
        })?;
        self.outgoing.push_back(memory);
        Ok(())
    }

    /// Offers `into` for one message.
    pub fn receive(&mut self, into: Registered) -> io::Result<()> {
        self.device.ensure_ours()?;
        let mut entry = into.entry(&self.device, true)?;
        if self.incoming.len() >= self.depths.incoming.into() {
            return Err(invalid("the receive queue is full"));
        }
        let num_sge = (entry.length > 0).into();
        let mut work =
            ffi::RecvWr { wr_id: INCOMING, next: ptr::null_mut(), sg_list: &mut entry, num_sge };
        // SAFETY: the request is read during the call, and its memory is held until it ends.
        check(unsafe {
            let post = (*self.device.context.get()).post_recv;
            post(self.handle.get(), &mut work, &mut ptr::null_mut())
        })?;
        self.incoming.push_back(into);
        Ok(())
    }

    /// Takes the next work that has ended, and lets go of its memory. Never waits.
    pub fn poll(&mut self) -> io::Result<Option<Completion>> {
        let Some(ended) = self.completions.poll()? else { return Ok(None) };
        if ended.status != ffi::WC_SUCCESS {
            return Err(io::Error::other(Failure(ended.status)));
        }
        let completion = match ended.wr_id {
            OUTGOING => self.outgoing.pop_front().map(|_| Completion::Done),
            _ => self.incoming.pop_front().map(|memory| Completion::Received {
                len: memory.len().min(ended.byte_len as usize),
                word: u32::from_be(ended.imm_data),
            }),
        };
        completion.map(Some).ok_or_else(|| io::Error::other("work ended that was never posted"))
    }

    /// Has [`Self::events`] become readable when more work ends. Work that ended before this call
    /// does not count, so [`Self::poll`] once more before sleeping.
    pub fn arm(&mut self) -> io::Result<()> {
        self.completions.arm()
    }

    /// The descriptor to sleep on, unless the pair was made with no depth.
    pub fn events(&self) -> Option<&Fd> {
        self.completions.fd()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the pair is live and ours, and is not used again.
        let destroy = || unsafe { (self.device.verbs.ibv_destroy_qp)(self.handle.get()) };
        if self.device.generation.is_current() && destroy() != 0 {
            // The device may still use the memory, so nobody else may have it.
            self.outgoing.drain(..).chain(self.incoming.drain(..)).for_each(std::mem::forget);
        }
    }
}

impl std::fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "QueuePair({} on {}:{})", self.address.number, self.device.name(), self.port)
    }
}
