//! The building blocks of schedules. Each writes one rank's moves.
//!
//! Costs are for `n` members and `b` bytes: the steps that follow one another, and the bytes that
//! the busiest member sends. In a reduction, a member's weight is the number of ranks whose elements
//! it has combined when the algorithm starts.

use std::ops::Range;

use super::Rank;
use super::schedule::Buffer::{Input, Output, Scratch};
use super::schedule::{Action, Location};
use super::topology::{Butterfly, Partner, position};

/// A rank's place in a tree.
#[derive(Default)]
pub(super) struct TreeNode {
    pub parent: Option<Rank>,
    /// Each with the weight of its subtree.
    pub children: Vec<(Rank, u32)>,
}

impl TreeNode {
    /// The first member is the root. With one child each, the tree is a chain.
    pub fn of(members: &[Rank], weights: &[u32], me: Rank, children_each: usize) -> Self {
        let (at, parent) = (position(members, me), |child: usize| (child - 1) / children_each);
        let mut subtrees = weights.to_vec();
        for child in (1..members.len()).rev() {
            subtrees[parent(child)] += subtrees[child];
        }
        let everyone = members.iter().copied().zip(subtrees);
        Self {
            parent: (at > 0).then(|| members[parent(at)]),
            children: everyone.skip(at * children_each + 1).take(children_each).collect(),
        }
    }
}

pub(super) struct ScheduleBuilder {
    pub me: Rank,
    /// The bytes of an element, which no move splits.
    pub item: usize,
    pub actions: Vec<(Action, usize)>,
}

impl ScheduleBuilder {
    pub fn send(&mut self, to: Rank, from: Location, len: usize) {
        self.actions.push((Action::Send { to, from }, len));
    }

    pub fn receive(&mut self, from: Rank, into: Location, len: usize) {
        self.actions.push((Action::Receive { from, into }, len));
    }

    pub fn copy(&mut self, from: Location, into: Location, len: usize) {
        self.actions.push((Action::Copy { from, into }, len));
    }

    fn combine(
        &mut self,
        from: Rank,
        (with, into): (Location, Location),
        len: usize,
        counts: [u32; 2],
    ) {
        self.actions.push((Action::Combine { from, with, into, counts }, len));
    }

    /// The `index`th of `count` nearly equal parts of `range`.
    pub fn part(&self, range: &Range<usize>, count: usize, index: usize) -> Range<usize> {
        let items = (range.len() / self.item) as u128;
        let cut =
            |index| range.start + (items * index as u128 / count as u128) as usize * self.item;
        cut(index)..cut(index + 1)
    }

    /// Has a folded rank send its bytes to its neighbour, which does `rounds` for both and replies.
    /// Each round has a partner, and the counts of what the two combine.
    fn in_pairs(
        &mut self,
        (members, weights): (&[Rank], &[u32]),
        (at, len): (Location, usize),
        rounds: impl FnOnce(&mut Self, Vec<(Partner, [u32; 2])>),
    ) {
        match Butterfly::of(members, self.me) {
            Butterfly::Folded(neighbour) => {
                self.send(neighbour, at, len);
                self.receive(neighbour, at, len);
            }
            Butterfly::Member { folded, partners } => {
                let mut held = weights[position(members, self.me)];
                let mut add = |more: u32| {
                    held += more;
                    [held - more, more]
                };
                if let Some(folded) = folded {
                    self.combine(folded, (at, at), len, add(weights[position(members, folded)]));
                }
                let with_counts = |partner: Partner| {
                    let counts = add(weights[partner.covers.clone()].iter().sum());
                    (partner, counts)
                };
                rounds(self, partners.into_iter().map(with_counts).collect());
                folded.into_iter().for_each(|folded| self.send(folded, at, len));
            }
        }
    }

    /// Allreduce by recursive doubling: `log n` steps, `b log n` bytes.
    pub fn doubling_allreduce(&mut self, members: &[Rank], at: Location, len: usize) {
        self.in_pairs((members, &vec![1; members.len()]), (at, len), |this, partners| {
            for (partner, counts) in partners {
                this.send(partner.rank, at, len);
                this.combine(partner.rank, (at, at), len, counts);
            }
        });
    }

    /// Allreduce by halving and then doubling: `2 log n` steps, `2b` bytes.
    pub fn halving_allreduce(&mut self, members: &[Rank], weights: &[u32], range: Range<usize>) {
        self.in_pairs(
            (members, weights),
            (Output.at(range.start), range.len()),
            |this, partners| {
                let (mut kept, mut rounds) = (range, Vec::new());
                for (partner, counts) in partners {
                    let given = this.part(&kept, 2, usize::from(partner.is_above));
                    kept = this.part(&kept, 2, usize::from(!partner.is_above));
                    let at = Output.at(kept.start);
                    this.send(partner.rank, Output.at(given.start), given.len());
                    this.combine(partner.rank, (at, at), kept.len(), counts);
                    rounds.push((partner.rank, kept.clone(), given));
                }
                for (partner, kept, given) in rounds.into_iter().rev() {
                    this.send(partner, Output.at(kept.start), kept.len());
                    this.receive(partner, Output.at(given.start), given.len());
                }
            },
        );
    }

    /// The next and the previous member, and the positions from this one's backwards, without end.
    fn ring(&self, members: &[Rank]) -> (Rank, Rank, impl Fn(usize) -> usize + use<>) {
        let (n, at) = (members.len(), position(members, self.me));
        (members[(at + 1) % n], members[(at + n - 1) % n], move |back| (at + n - back % n) % n)
    }

    /// Leaves each member with its own part of `range` reduced: `n - 1` steps, `b` bytes.
    pub fn ring_reduce_in_place(
        &mut self,
        members: &[Rank],
        weights: &[u32],
        range: &Range<usize>,
    ) {
        let ((next, previous, behind), n) = (self.ring(members), members.len());
        let mut arriving = 0;
        for step in 1..n {
            let [sent, got] = [step, step + 1].map(|back| self.part(range, n, behind(back)));
            let at = Output.at(got.start);
            self.send(next, Output.at(sent.start), sent.len());
            arriving += weights[behind(step)];
            self.combine(previous, (at, at), got.len(), [weights[behind(0)], arriving]);
        }
    }

    /// Passes round the `parts` of the output, of which each member has its own: `n - 1` steps,
    /// `b` bytes.
    pub fn ring_allgather_in_place(&mut self, members: &[Rank], parts: &[Range<usize>]) {
        let (next, previous, behind) = self.ring(members);
        for step in 1..members.len() {
            let (sent, got) = (&parts[behind(step - 1)], &parts[behind(step)]);
            self.send(next, Output.at(sent.start), sent.len());
            self.receive(previous, Output.at(got.start), got.len());
        }
    }

    /// Allgather of `len` bytes of each rank's, which lie `stride` apart in the output.
    pub fn ring_allgather(&mut self, members: &[Rank], len: usize, stride: usize) {
        let (first, own) = (self.actions.len(), Output.at(self.me.index() * stride));
        let starts = members.iter().map(|member| member.index() * stride);
        self.ring_allgather_in_place(
            members,
            &starts.map(|start| start..start + len).collect::<Vec<_>>(),
        );
        // The first send need not wait for the copy, which then finds the input in the cache.
        if let Some((Action::Send { from, .. }, _)) = self.actions.get_mut(first) {
            *from = Input.at(0);
        }
        self.copy(Input.at(0), own, len);
    }

    /// Allgather in which each rank passes on all that it has: `log n` steps, `b` bytes.
    pub fn doubling_allgather(&mut self, n: usize, len: usize) {
        let at = self.me.index();
        self.copy(Input.at(0), Output.at(at * len), len);
        for held in (0..).map(|round| 1 << round).take_while(|&held| held < n) {
            let (to, from, count) = ((at + n - held) % n, (at + held) % n, held.min(n - held));
            let wrapped = |first: usize| {
                let straight = count.min(n - first);
                [(Output.at(first * len), straight * len), (Output.at(0), (count - straight) * len)]
            };
            wrapped(at)
                .into_iter()
                .for_each(|(location, len)| self.send(Rank(to as u32), location, len));
            for (location, len) in wrapped(from) {
                self.receive(Rank(from as u32), location, len);
            }
        }
    }

    /// Reduce-scatter of `len` bytes for each rank, which lie `stride` apart in the input:
    /// `n - 1` steps, `b` bytes.
    pub fn ring_reduce_scatter(&mut self, members: &[Rank], len: usize, stride: usize) {
        let ((next, previous, behind), n) = (self.ring(members), members.len());
        let part = |back| Input.at(members[behind(back)].index() * stride);
        let mut partial = part(1);
        if n == 1 {
            self.copy(partial, Output.at(0), len);
        }
        for step in 1..n {
            self.send(next, partial, len);
            partial = if step + 1 == n { Output.at(0) } else { Scratch.at((step + 1) % 2 * len) };
            self.combine(previous, (part(step + 1), partial), len, [1, step as u32]);
        }
    }

    /// Broadcast down a tree: its depth in steps, and `b` bytes for each child.
    pub fn tree_broadcast(&mut self, branch: &TreeNode, len: usize) {
        let at = if branch.parent.is_some() { Output.at(0) } else { Input.at(0) };
        branch.parent.into_iter().for_each(|parent| self.receive(parent, at, len));
        branch.children.iter().for_each(|&(child, _)| self.send(child, at, len));
    }

    /// Reduce up a tree, into the root's output: its depth in steps, `b` bytes.
    pub fn tree_reduce(&mut self, branch: &TreeNode, len: usize) {
        let (mut partial, into) = match branch.parent {
            Some(_) => (Input.at(0), Scratch.at(0)),
            None => (Output.at(0), Output.at(0)),
        };
        let mut held = 1;
        for &(child, weight) in branch.children.iter().rev() {
            self.combine(child, (partial, into), len, [held, weight]);
            held += weight;
            partial = into;
        }
        branch.parent.into_iter().for_each(|parent| self.send(parent, partial, len));
    }
}
