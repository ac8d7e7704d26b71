//! Checks with Porcupine that the calls on each key of a store are linearizable.

use std::collections::BTreeMap;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

/// What a call did to one key. Every put has a value of its own, and 0 stands for no value.
#[derive(Clone, Copy, Debug)]
pub enum Access {
    Wrote(u64),
    /// The call failed. Its end is that of the caller's next call that succeeded.
    MayHaveWritten(u64),
    Read(u64),
    /// A listing, or a question of presence.
    Saw(bool),
}

/// A key, when the call began and ended, and what it did.
pub type Event = (String, i64, i64, Access);

#[derive(Clone)]
struct Register;

impl Model for Register {
    /// The values that the key may have, in order.
    type State = Vec<u64>;
    type Op = Access;
    type Metadata = ();

    fn init() -> Vec<u64> {
        vec![0]
    }

    fn step(state: &Vec<u64>, access: &Access) -> (bool, Vec<u64>) {
        let mut state = state.clone();
        match *access {
            Access::Wrote(value) => state = vec![value],
            Access::MayHaveWritten(value) => state.push(value),
            Access::Read(value) => state.retain(|&may| may == value),
            Access::Saw(is_there) => state.retain(|&may| (may != 0) == is_there),
        }
        state.sort_unstable();
        state.dedup();
        (!state.is_empty(), state)
    }
}

/// Names a key whose calls are not linearizable, if there is one.
pub fn check(history: &[Event]) -> Result<(), String> {
    let mut keys = BTreeMap::<_, Vec<Operation<Register>>>::new();
    for &(ref key, call_time, return_time, op) in history {
        let operation = Operation { client_id: None, call_time, return_time, op, metadata: None };
        keys.entry(key).or_default().push(operation);
    }
    keys.into_iter().try_for_each(|(key, operations)| {
        match check_operations_timeout(&operations, Duration::from_secs(300)) {
            CheckResult::Ok => Ok(()),
            CheckResult::Illegal => Err(format!("the calls on {key:?} are not linearizable")),
            CheckResult::Unknown => Err(format!("the check of {key:?} took too long")),
        }
    })
}
