//! Runs every rank's schedule on simulated channels that hold little and move at random.
//!
//! A cell stands for a byte. Combining adds cells, and marks the sum with its count of ranks, so a
//! contribution that is lost, doubled, misplaced or miscounted shows.

use std::collections::{HashMap, HashSet, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::plan::{Planner, Shape, Tuning};
use tensorway_proto::collective::schedule::{Action, Cursor, Location, Schedule};
use tensorway_proto::collective::topology::{AgreementStep, Topology};

const KINDS: usize = 8;
const TINY: Tuning = Tuning { small: 6, pipelined: 4, local_segment: 6, network_segment: 10 };

fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 31).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    x ^ x >> 29
}

fn cell(rank: usize, at: usize) -> u64 {
    mix((rank as u64) << 32 | at as u64)
}

fn mark(count: u32) -> u64 {
    if count == 1 { 0 } else { mix(count.into()) }
}

#[derive(Clone, Debug)]
struct Case {
    kind: usize,
    hosts: Vec<usize>,
    item: usize,
    items: usize,
    root: usize,
    tuning: Tuning,
    /// The elements that a channel holds.
    room: usize,
    seed: u64,
}

struct Member {
    schedule: Schedule,
    cursor: Cursor,
    buffers: [Vec<u64>; 3],
    expected: Vec<u64>,
    sent: usize,
    /// The longest chain of messages that has reached it.
    steps: usize,
}

impl Case {
    fn members(&self) -> Vec<Member> {
        let (n, len) = (self.hosts.len(), self.items * self.item);
        let (root, topology) = (self.root % n, Topology::new(&self.hosts));
        let cells = |rank, from: usize, len: usize| -> Vec<u64> {
            (from..from + len).map(|at| cell(rank, at)).collect()
        };
        let sums = |from: usize| -> Vec<u64> {
            let sum = |at| (0..n).fold(0u64, |sum, rank| sum.wrapping_add(cell(rank, at)));
            (from..from + len).map(|at| sum(at).wrapping_add(mark(n as u32))).collect()
        };
        let total = sums(0);
        let gathered = || (0..n).flat_map(|rank| cells(rank, 0, len)).collect();
        let split = |from: usize, to| cell(from, to) as usize % (self.items + 1) * self.item;
        let member = |me: usize| {
            let (is_root, root_rank) = (me == root, Rank(root as u32));
            let only = |wanted: bool, len| if wanted { len } else { 0 };
            // The input's length, whether the output starts as the rank's own, and the result.
            let (shape, input, in_place, expected) = match self.kind {
                0 => {
                    let in_place = mix(self.seed ^ me as u64).is_multiple_of(2);
                    let input = only(!in_place, len);
                    (Shape::AllReduce { len, in_place }, input, in_place, total.clone())
                }
                1 => {
                    let copy = cells(root, 0, only(!is_root, len));
                    (Shape::Broadcast { len, root: root_rank }, only(is_root, len), false, copy)
                }
                2 => {
                    let total = total[..only(is_root, len)].to_vec();
                    (Shape::Reduce { len, root: root_rank }, only(!is_root, len), true, total)
                }
                3 => (Shape::AllGather { len }, len, false, gathered()),
                4 => (Shape::ReduceScatter { len }, n * len, false, sums(me * len)),
                5 => {
                    let all = if is_root { gathered() } else { Vec::new() };
                    (Shape::Gather { len, root: root_rank }, len, false, all)
                }
                6 => {
                    let own = cells(root, me * len, len);
                    (Shape::Scatter { len, root: root_rank }, only(is_root, n * len), false, own)
                }
                _ => {
                    let sends: Vec<_> = (0..n).map(|to| split(me, to)).collect();
                    let receives = (0..n).map(|from| split(from, me)).collect();
                    let part = |from| {
                        cells(from, (0..me).map(|to| split(from, to)).sum(), split(from, me))
                    };
                    let input = sends.iter().sum();
                    (
                        Shape::AllToAll { sends, receives },
                        input,
                        false,
                        (0..n).flat_map(part).collect(),
                    )
                }
            };
            let (item, tuning) = (self.item, self.tuning);
            let schedule =
                Planner { topology: &topology, me: Rank(me as u32), item, tuning }.plan(&shape);
            let output =
                if in_place { cells(me, 0, expected.len()) } else { vec![0; expected.len()] };
            let mut cursor = Cursor::default();
            cursor.rewind(&schedule);
            let buffers = [cells(me, 0, input), output, vec![0; schedule.scratch]];
            Member { schedule, cursor, buffers, expected, sent: 0, steps: 0 }
        };
        (0..n).map(member).collect()
    }

    /// Runs the case, checks every result, and gives the members as they ended.
    fn run(&self) -> Vec<Member> {
        let mut members = self.members();
        let mut channels = HashMap::<(usize, usize), VecDeque<(u64, usize)>>::new();
        let mut seed = self.seed;
        while members.iter().any(|member| !member.cursor.is_finished()) {
            let mut possible = false;
            for (me, member) in members.iter_mut().enumerate() {
                let mut queue = 0;
                while queue < member.cursor.queues() {
                    seed = mix(seed);
                    possible |= self.step(me, member, queue, &mut channels, seed);
                    queue += 1;
                }
            }
            assert!(possible, "deadlock in {self:?}");
        }
        assert!(channels.values().all(VecDeque::is_empty), "bytes left over in {self:?}");
        for (me, member) in members.iter().enumerate() {
            assert!(member.buffers[1] == member.expected, "rank {me} is wrong in {self:?}");
            let input = member.buffers[0].iter().enumerate();
            assert!(input.into_iter().all(|(at, &value)| value == cell(me, at)), "{self:?}");
        }
        members
    }

    /// Does a random part of what is possible, and says whether anything was.
    fn step(
        &self,
        me: usize,
        member: &mut Member,
        queue: usize,
        channels: &mut HashMap<(usize, usize), VecDeque<(u64, usize)>>,
        dice: u64,
    ) -> bool {
        let Some(ready) = member.cursor.ready(&member.schedule, queue) else { return false };
        let mut unused = VecDeque::new();
        let (channel, unit) = match ready.action {
            Action::Send { to, .. } => (channels.entry((me, to.index())).or_default(), 1),
            Action::Receive { from, .. } => (channels.entry((from.index(), me)).or_default(), 1),
            Action::Combine { from, .. } => {
                (channels.entry((from.index(), me)).or_default(), self.item)
            }
            Action::Copy { .. } => (&mut unused, 1),
        };
        let most = match ready.action {
            Action::Send { .. } => self.room * self.item - channel.len(),
            Action::Copy { .. } => usize::MAX,
            _ => channel.len(),
        };
        let most = most.min(ready.len) / unit;
        let len =
            unit * if self.seed == 0 { most } else { most.min(dice as usize % (2 * most + 1)) };
        for at in 0..len {
            let read =
                |location: Location| member.buffers[location.buffer as usize][location.offset + at];
            let mut arrival = || {
                let (value, steps) = channel.pop_front().unwrap();
                member.steps = member.steps.max(steps);
                value
            };
            let (into, value) = match ready.action {
                Action::Send { from, .. } => {
                    channel.push_back((read(from), member.steps + 1));
                    member.sent += 1;
                    continue;
                }
                Action::Receive { into, .. } => (into, arrival()),
                Action::Combine { with, into, counts: [ours, theirs], .. } => {
                    assert_eq!((with.offset % self.item, into.offset % self.item), (0, 0));
                    let sum = read(with).wrapping_add(arrival());
                    let unmarked = sum.wrapping_sub(mark(ours)).wrapping_sub(mark(theirs));
                    (into, unmarked.wrapping_add(mark(ours + theirs)))
                }
                Action::Copy { from, into } => (into, read(from)),
            };
            member.buffers[into.buffer as usize][into.offset + at] = value;
        }
        member.cursor.advance(&member.schedule, queue, len);
        most > 0
    }
}

fn hosts(most: usize) -> impl Strategy<Value = Vec<usize>> {
    (1..=most, 1..=most).prop_flat_map(|(ranks, hosts)| prop::collection::vec(0..hosts, ranks))
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded(3000))]
    #[test]
    fn every_collective_ends_with_the_right_bytes(
        (kind, hosts, root) in (0..KINDS, hosts(13), 0..13usize),
        (item, items) in (1..4usize, prop_oneof![0..8usize, 0..200usize]),
        (room, seed) in (1..9usize, 1..u64::MAX),
    ) {
        Case { kind, hosts, item, items, root, tuning: TINY, room, seed }.run();
    }
}

proptest! {
    #![proptest_config(seeded(24))]
    #[test]
    fn reductions_and_broadcasts_are_right_for_up_to_1024_ranks(
        (kind, hosts, root) in (0..3usize, hosts(1024), 0..1024usize),
        (items, seed) in (prop_oneof![1..7usize, 7..100usize], 1..u64::MAX),
    ) {
        Case { kind, hosts, item: 1, items, root, tuning: TINY, room: 16, seed }.run();
    }

    #[test]
    fn an_agreement_reaches_every_rank_from_every_other(hosts in hosts(1024)) {
        let (n, topology) = (hosts.len(), Topology::new(&hosts));
        let mut words: Vec<VecDeque<_>> = Rank::all(n).map(|me| topology.agreement(me).into()).collect();
        prop_assert!(words.iter().all(|words| words.len() <= 2 * n.ilog2() as usize + 2));
        let mut known: Vec<_> = (0..n).map(|me| HashSet::from([me])).collect();
        let mut told = HashMap::new();
        for _ in 0..=2 * n.ilog2() + 2 {
            for me in 0..n {
                while let Some(&word) = words[me].front() {
                    match word {
                        AgreementStep::SendTo(to) => assert!(told.insert((me, to.index()), known[me].clone()).is_none()),
                        AgreementStep::ReceiveFrom(from) => match told.remove(&(from.index(), me)) {
                            Some(theirs) => known[me].extend(theirs),
                            None => break,
                        },
                    }
                    words[me].pop_front();
                }
            }
        }
        prop_assert!(told.is_empty() && known.iter().all(|known| known.len() == n));
    }
}

fn plain(kind: usize, ranks: usize, per_host: usize, items: usize, tuning: Tuning) -> Case {
    let hosts = (0..ranks).map(|rank| rank / per_host).collect();
    Case { kind, hosts, item: 1, items, root: 5, tuning, room: 1 << 20, seed: 0 }
}

#[test]
fn every_collective_is_right_for_1024_ranks() {
    let rings = Tuning { small: 0, pipelined: 1, ..TINY };
    plain(0, 1024, 8, 1024, rings).run();
    plain(3, 1024, 8, 1, TINY).run();
    for kind in 1..KINDS {
        plain(kind, 1024, 8, 1, rings).run();
    }
}

#[test]
fn a_small_collective_takes_a_logarithm_of_steps() {
    for (kind, ranks) in (0..5).flat_map(|kind| [(kind, 64), (kind, 100)]) {
        let members = plain(kind, ranks, 4, 1, Tuning::DEFAULT).run();
        let steps = members.iter().map(|member| member.steps).max().unwrap();
        assert!(steps <= 2 * ranks.ilog2() as usize + 2, "{steps} steps for {kind} on {ranks}");
    }
}

#[test]
fn a_large_collective_sends_the_least_bytes_and_needs_no_more_scratch_than_two_segments() {
    let (n, len) = (8, 9600);
    let least = [2 * len * (n - 1) / n, len, len, len * (n - 1), len * (n - 1)];
    for (kind, least) in least.into_iter().enumerate() {
        for per_host in [1, n] {
            for member in plain(kind, n, per_host, len, TINY).run() {
                assert!(member.sent <= least, "{} bytes for {kind}", member.sent);
                assert!(member.schedule.scratch <= 2 * TINY.network_segment);
            }
        }
    }
}
