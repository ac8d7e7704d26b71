//! Chooses an algorithm by size and layout. Every rank makes the same choice.

use std::ops::Range;

use super::Rank;
use super::algorithms::{ScheduleBuilder, TreeNode};
use super::schedule::Buffer::{Input, Output, Scratch};
use super::schedule::{Pass, Schedule};
use super::topology::{Topology, position};

/// All that a schedule depends on, apart from the group. Lengths are one rank's bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Shape {
    /// Within the output, or else from the input into it. Ranks may differ in that.
    AllReduce {
        len: usize,
        in_place: bool,
    },
    /// From the root's input to the others' outputs.
    Broadcast {
        len: usize,
        root: Rank,
    },
    /// From the others' inputs into the root's output.
    Reduce {
        len: usize,
        root: Rank,
    },
    AllGather {
        len: usize,
    },
    ReduceScatter {
        len: usize,
    },
    Gather {
        len: usize,
        root: Rank,
    },
    Scatter {
        len: usize,
        root: Rank,
    },
    /// The bytes for each rank, and from each.
    AllToAll {
        sends: Vec<usize>,
        receives: Vec<usize>,
    },
}

/// The sizes at which algorithms change. Tests shrink them.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Up to this many bytes, the count of steps matters more than the bytes sent.
    pub small: usize,
    /// A ring or a chain pays once it has this many bytes for each member.
    pub pipelined: usize,
    /// A rank's share of a segment on one host, where it should stay in the core's own cache.
    pub local_segment: usize,
    /// The same between hosts, where it must cover the network's delay.
    pub network_segment: usize,
}

impl Tuning {
    /// Part of the wire format, since all ranks must agree on it.
    pub const DEFAULT: Self = Self {
        small: 16 << 10,
        pipelined: 64 << 10,
        local_segment: 128 << 10,
        network_segment: 1 << 20,
    };
}

/// Makes one rank's schedules.
pub struct Planner<'a> {
    /// The group.
    pub topology: &'a Topology,
    /// The rank.
    pub me: Rank,
    /// The bytes of an element, at least 1.
    pub item: usize,
    /// The thresholds.
    pub tuning: Tuning,
}

impl Planner<'_> {
    /// The schedule for `shape`.
    pub fn plan(&self, shape: &Shape) -> Schedule {
        let (me, n, order) = (self.me, self.topology.size(), self.topology.order());
        let is_small = |len: usize| len <= self.tuning.small;
        let others = (1..n).map(|distance| Rank(((me.index() + distance) % n) as u32));
        match *shape {
            Shape::AllReduce { len, in_place } => {
                let load = |w: &mut ScheduleBuilder, len| {
                    w.copy(Input.at(0), Output.at(0), if in_place { 0 } else { len });
                };
                if self.pipeline_pays(n, len) && !is_small(len) {
                    return self.in_segments(len, n, |w, len| {
                        load(w, len);
                        self.by_host(w, len);
                    });
                }
                self.whole(is_small(len), |w| {
                    load(w, len);
                    match is_small(len) {
                        true => w.doubling_allreduce(order, Output.at(0), len),
                        false => w.halving_allreduce(order, &vec![1; n], 0..len),
                    }
                })
            }
            Shape::Broadcast { len, root } => {
                self.whole(false, |w| w.tree_broadcast(&self.branch(root, len), len))
            }
            Shape::Reduce { len, root } => {
                let branch = self.branch(root, len);
                self.in_segments(len, 1, |w, len| w.tree_reduce(&branch, len))
            }
            Shape::AllGather { len } if n > 2 && is_small(len) => {
                self.whole(false, |w| w.doubling_allgather(n, len))
            }
            Shape::AllGather { len } => {
                self.in_segments(len, 1, |w, segment| w.ring_allgather(order, segment, len))
            }
            Shape::ReduceScatter { len } if n > 2 && is_small(n * len) => self.whole(true, |w| {
                w.copy(Input.at(0), Scratch.at(0), n * len);
                w.doubling_allreduce(order, Scratch.at(0), n * len);
                w.copy(Scratch.at(me.index() * len), Output.at(0), len);
            }),
            Shape::ReduceScatter { len } => {
                self.in_segments(len, 1, |w, segment| w.ring_reduce_scatter(order, segment, len))
            }
            Shape::Gather { len, root } if me == root => self.whole(false, |w| {
                others.for_each(|rank| w.receive(rank, Output.at(rank.index() * len), len));
                w.copy(Input.at(0), Output.at(me.index() * len), len);
            }),
            Shape::Gather { len, root } => self.whole(false, |w| w.send(root, Input.at(0), len)),
            Shape::Scatter { len, root } if me == root => self.whole(false, |w| {
                others.for_each(|rank| w.send(rank, Input.at(rank.index() * len), len));
                w.copy(Input.at(me.index() * len), Output.at(0), len);
            }),
            Shape::Scatter { len, root } => {
                self.whole(false, |w| w.receive(root, Output.at(0), len))
            }
            Shape::AllToAll { ref sends, ref receives } => self.whole(false, |w| {
                let (from, into) = (starts(sends), starts(receives));
                for rank in others {
                    w.send(rank, Input.at(from[rank.index()]), sends[rank.index()]);
                    w.receive(rank, Output.at(into[rank.index()]), receives[rank.index()]);
                }
                w.copy(Input.at(from[me.index()]), Output.at(into[me.index()]), sends[me.index()]);
            }),
        }
    }

    fn pipeline_pays(&self, members: usize, len: usize) -> bool {
        members <= 2 || len / members >= self.tuning.pipelined
    }

    fn pass(
        &self,
        span: Range<usize>,
        segment: usize,
        write: impl FnOnce(&mut ScheduleBuilder),
    ) -> Pass {
        let mut writer = ScheduleBuilder { me: self.me, item: self.item, actions: Vec::new() };
        write(&mut writer);
        Pass::new(writer.actions, span, segment)
    }

    fn whole(&self, fits_in_agreement: bool, write: impl FnOnce(&mut ScheduleBuilder)) -> Schedule {
        Schedule::new(vec![self.pass(0..0, 0, write)], self.item, fits_in_agreement)
    }

    /// Covers `len` bytes in segments of `shares` shares. `write` is given a segment's length.
    fn in_segments(
        &self,
        len: usize,
        shares: usize,
        write: impl Fn(&mut ScheduleBuilder, usize),
    ) -> Schedule {
        let Tuning { local_segment, network_segment, .. } = self.tuning;
        let share = if self.topology.hosts().len() == 1 { local_segment } else { network_segment };
        let segment = shares * (share / self.item).max(1) * self.item;
        let even = len - len % segment;
        let passes = [(0..even, segment), (even..len, len - even)]
            .into_iter()
            .filter(|(span, _)| !span.is_empty())
            .map(|(span, segment)| self.pass(span, segment, |w| write(w, segment)));
        Schedule::new(passes.collect(), self.item, false)
    }

    /// Allreduce in two levels. Each host's ranks reduce a part each, the owners of the same bytes
    /// on all hosts allreduce those, and each host passes the results round.
    fn by_host(&self, w: &mut ScheduleBuilder, len: usize) {
        let (hosts, local) = (self.topology.hosts(), self.topology.neighbours(self.me));
        let split = |w: &ScheduleBuilder, range: &Range<usize>, count: usize| -> Vec<_> {
            (0..count).map(|index| w.part(range, count, index)).collect()
        };
        let parts = split(w, &(0..len), local.len());
        w.ring_reduce_in_place(local, &vec![1; local.len()], &(0..len));
        let weights: Vec<_> = hosts.iter().map(|host| host.len() as u32).collect();
        // Hosts with other counts of ranks cut the bytes elsewhere, so a part may have several sets
        // of owners.
        let all_parts: Vec<_> = hosts.iter().map(|host| split(w, &(0..len), host.len())).collect();
        let mut left = parts[position(local, self.me)].clone();
        while hosts.len() > 1 && !left.is_empty() {
            let mut range = left.clone();
            let owner = |(host, parts): (&Vec<Rank>, &Vec<Range<usize>>)| {
                let index = parts.partition_point(|part| part.end <= range.start);
                range.end = range.end.min(parts[index].end);
                host[index]
            };
            let owners: Vec<_> = hosts.iter().zip(&all_parts).map(owner).collect();
            left.start = range.end;
            if self.pipeline_pays(owners.len(), range.len()) {
                w.ring_reduce_in_place(&owners, &weights, &range);
                w.ring_allgather_in_place(&owners, &split(w, &range, owners.len()));
            } else {
                w.halving_allreduce(&owners, &weights, range);
            }
        }
        w.ring_allgather_in_place(local, &parts);
    }

    /// A tree in two levels: one rank of each host, and under each the rest of its host.
    fn branch(&self, root: Rank, len: usize) -> TreeNode {
        let among = |mut members: Vec<(Rank, u32)>| {
            let at = members.iter().position(|&(rank, _)| rank == root);
            members.rotate_left(at.unwrap_or(0));
            let children_each = if self.pipeline_pays(members.len(), len) { 1 } else { 2 };
            let (members, weights): (Vec<_>, Vec<_>) = members.into_iter().unzip();
            TreeNode::of(&members, &weights, self.me, children_each)
        };
        let below =
            among(self.topology.neighbours(self.me).iter().map(|&rank| (rank, 1)).collect());
        if below.parent.is_some() {
            return below;
        }
        let leader = |host: &Vec<Rank>| {
            (if host.contains(&root) { root } else { host[0] }, host.len() as u32)
        };
        let mut branch = among(self.topology.hosts().iter().map(leader).collect());
        branch.children.extend(below.children);
        branch
    }
}

fn starts(lens: &[usize]) -> Vec<usize> {
    lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect()
}
