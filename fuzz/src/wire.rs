//! The handshake, and the messages that follow it.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorway_proto::collective::call::{self, CALL_HEADER_LEN, Call, Envelope};
use tensorway_proto::collective::notice::{self, Notice, Purpose};
use tensorway_proto::identity::Secret;
use tensorway_proto::message::{self, HEADER_LEN, MAX_FRAME, Reply, Request};
use tensorway_proto::{handshake, ipc, rdma};

/// `good` with the bits of `damage` flipped, and whether that has left it as it was.
fn damaged<const N: usize>(mut good: [u8; N], damage: &[u8]) -> ([u8; N], bool) {
    let before = good;
    if let [at, flips @ ..] = damage {
        good.iter_mut().skip(usize::from(*at)).zip(flips).for_each(|(byte, flip)| *byte ^= flip);
    }
    (good, good == before)
}

/// Each step is accepted if it is intact, and only then.
pub fn handshake(bytes: &[u8]) -> bool {
    let _ = handshake::check_version(bytes);
    let secret = Secret([7; 32]);
    let hello = handshake::hello(&secret, [1; 16]);
    let (challenge, expected) = handshake::challenge(&secret, &hello, [2; 16]).unwrap();
    let proof = handshake::answer(&secret, &hello, &challenge).unwrap();

    let (heard, intact) = damaged(hello, bytes);
    assert_eq!(handshake::challenge(&secret, &heard, [2; 16]).is_some(), intact);
    let (heard, intact) = damaged(challenge, bytes);
    assert_eq!(handshake::answer(&secret, &hello, &heard).is_ok(), intact);
    let (heard, intact) = damaged(proof, bytes);
    assert_eq!(expected.accepts(&heard), intact);
    intact
}

/// A body that starts with a message is accepted only if nothing follows. That message then
/// survives a frame of its own, which is no longer.
pub fn framed<M: Serialize + DeserializeOwned + PartialEq + Debug>(bytes: &[u8]) -> bool {
    let Ok((first, rest)) = postcard::take_from_bytes::<M>(bytes) else {
        assert!(message::decode::<M>(bytes).is_err());
        return false;
    };
    assert_eq!(message::decode::<M>(bytes).is_ok(), rest.is_empty());
    let mut frame = Vec::new();
    message::encode(&first, &mut frame);
    let (header, body) = frame.split_first_chunk().unwrap();
    assert!(body.len() <= bytes.len() - rest.len());
    assert_eq!((message::body_len(*header), message::decode(body)), (Ok(body.len()), Ok(first)));
    true
}

pub fn messages(bytes: &[u8]) -> bool {
    if let Some(Ok(len)) = bytes.first_chunk::<HEADER_LEN>().copied().map(message::body_len) {
        assert!(len <= MAX_FRAME);
    }
    framed::<Request>(bytes) | framed::<Reply>(bytes)
}

pub fn rdma(bytes: &[u8]) -> bool {
    framed::<rdma::RdmaRequest>(bytes) | framed::<rdma::RdmaReply>(bytes)
}

pub fn ipc(bytes: &[u8]) -> bool {
    framed::<ipc::Exported>(bytes)
}

fn headers<D: Serialize + DeserializeOwned + PartialEq + Debug>(bytes: &[u8]) -> Option<D> {
    let mut header = [0; CALL_HEADER_LEN];
    header.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    let description = call::decode_header(&header).ok()?;
    assert_eq!(call::decode_header(&call::encode_header(&description)).as_ref(), Ok(&description));
    Some(description)
}

pub fn collectives(bytes: &[u8]) -> bool {
    let call = headers::<Call>(bytes);
    assert!(call.is_none_or(|call| !call.to_string().contains(char::is_control)));
    call.is_some()
        | headers::<Envelope>(bytes).is_some()
        | framed::<Purpose>(bytes)
        | framed::<notice::ChannelReply>(bytes)
        | framed::<Notice>(bytes)
}
