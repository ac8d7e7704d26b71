//! Groups of 1,024 ranks on virtual time, with seeded delays, deaths and freezes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tensorway_proto::collective::Rank;
use tensorway_proto::collective::membership::{Membership, Progress, ROLL_CALL, Transmit};
use tensorway_proto::collective::notice::{Cause, Failure, Notice};
use tensorway_proto::identity::{Contact, HostId, Name, PeerId, Secret};

const SIZE: usize = 1024;
const SEEDS: u8 = 8;
const MAX_DELAY: Duration = Duration::from_millis(40);
/// How many collectives each rank has completed when a test's fault comes.
const COMPLETED: u64 = 7;
const HUB: Rank = Rank::COORDINATOR;

enum Event {
    Join(Arc<Contact>),
    Notice(Notice),
    Closed,
}

struct Simulation {
    ranks: Vec<Membership>,
    progress: Vec<Progress>,
    /// The ranks that each has a control link with.
    links: Vec<BTreeSet<Rank>>,
    /// Ranks that have died or are frozen, and so handle nothing.
    stopped: BTreeSet<Rank>,
    /// Each with its sender and its receiver, by the time of its arrival and then in order.
    events: BTreeMap<(Instant, usize), (Rank, Rank, Event)>,
    last_arrival: HashMap<(Rank, Rank), Instant>,
    sent: usize,
    now: Instant,
    random: TestRng,
}

fn contact(pid: u32) -> Arc<Contact> {
    Arc::new(Contact {
        id: PeerId(u128::from(pid).to_le_bytes()),
        secret: Secret([0; 32]),
        name: Name { host: "node".into(), pid },
        host: HostId::of("node"),
        transports: Vec::new(),
        endpoints: Vec::new(),
        striped: false,
        has_rdma: false,
    })
}

fn overdue() -> Failure {
    Failure {
        cause: Cause::Deadline,
        message: "late".into(),
        ranks: Vec::new(),
        completed: COMPLETED,
    }
}

impl Simulation {
    /// Every rank but those that are `absent` has asked to join.
    fn forming(seed: u8, absent: &[Rank]) -> Self {
        let mut this = Self {
            ranks: Rank::all(SIZE).map(|rank| Membership::new(rank, SIZE)).collect(),
            progress: vec![Progress::default(); SIZE],
            links: vec![BTreeSet::new(); SIZE],
            stopped: absent.iter().copied().collect(),
            events: BTreeMap::new(),
            last_arrival: HashMap::new(),
            sent: 0,
            now: Instant::now(),
            random: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]),
        };
        this.ranks[0].admit(HUB, SIZE, contact(0)).unwrap();
        for rank in Rank::all(SIZE).skip(1).filter(|rank| !absent.contains(rank)) {
            this.post(rank, HUB, Event::Join(contact(rank.0)));
        }
        this.run();
        this
    }

    /// A group whose ranks are all within their next collective.
    fn running(seed: u8) -> Self {
        let mut this = Self::forming(seed, &[]);
        this.act(HUB, |hub, _, _| hub.seal());
        this.run();
        let next = COMPLETED + 1;
        this.progress.fill(Progress { entered: next, begun: next, completed: COMPLETED });
        this.sent = 0;
        this
    }

    /// Different ranks other than rank 0, in order.
    fn pick<const N: usize>(&mut self) -> [Rank; N] {
        let mut picked = BTreeSet::new();
        while picked.len() < N {
            picked.insert(Rank(1 + self.random.next_u32() % (SIZE as u32 - 1)));
        }
        Vec::from_iter(picked).try_into().unwrap()
    }

    /// Delays an event, but never past a later one on the same link.
    fn post(&mut self, from: Rank, to: Rank, event: Event) {
        let delay = MAX_DELAY.mul_f64(f64::from(self.random.next_u32()) / f64::from(u32::MAX));
        let last = self.last_arrival.entry((from, to)).or_insert(self.now);
        *last = (self.now + delay).max(*last);
        self.sent += 1;
        self.events.insert((*last, self.sent), (from, to, event));
    }

    fn link(&mut self, a: Rank, b: Rank) {
        self.links[a.index()].insert(b);
        self.links[b.index()].insert(a);
    }

    /// Has a rank do something, and sends what comes of it.
    fn act(&mut self, rank: Rank, action: impl FnOnce(&mut Membership, Progress, Instant)) {
        action(&mut self.ranks[rank.index()], self.progress[rank.index()], self.now);
        while let Some(Transmit { to, notice }) = self.ranks[rank.index()].poll_transmit() {
            let links = &self.links[rank.index()];
            let receivers = to.map_or_else(|| links.iter().copied().collect(), |to| vec![to]);
            for receiver in receivers {
                self.post(rank, receiver, Event::Notice(notice.clone()));
            }
        }
    }

    fn kill(&mut self, rank: Rank) {
        self.stopped.insert(rank);
        for other in std::mem::take(&mut self.links[rank.index()]) {
            self.post(rank, other, Event::Closed);
        }
    }

    /// Runs until nothing more can happen, and says how long that took.
    fn run(&mut self) -> Duration {
        let started = self.now;
        loop {
            let timeout = self.ranks[0].poll_timeout().filter(|_| !self.stopped.contains(&HUB));
            let next = self.events.first_key_value().map(|((at, _), _)| *at);
            if let Some(timeout) = timeout.filter(|&at| next.is_none_or(|next| at < next)) {
                self.now = timeout;
                self.act(HUB, |hub, _, now| assert!(hub.handle_timeout(now)));
                continue;
            }
            let Some(((at, _), (from, to, event))) = self.events.pop_first() else {
                return self.now - started;
            };
            self.now = at;
            match event {
                _ if self.stopped.contains(&to) => {}
                Event::Join(contact) => {
                    self.link(from, to);
                    self.act(to, |hub, _, _| drop(hub.admit(from, SIZE, contact)));
                }
                Event::Notice(notice) => {
                    self.act(to, |it, at, now| it.handle(from, notice, at, now))
                }
                Event::Closed => {
                    self.links[to.index()].remove(&from);
                    self.act(to, |it, progress, _| it.handle_disconnect(from, progress));
                }
            }
        }
    }

    fn live(&self) -> impl Iterator<Item = &Membership> {
        Rank::all(SIZE)
            .filter(|rank| !self.stopped.contains(rank))
            .map(|it| &self.ranks[it.index()])
    }

    /// The distinct messages with which the live ranks have failed.
    fn failures(&self) -> BTreeSet<Option<&str>> {
        self.live().map(|rank| rank.failure().map(|failure| failure.message.as_str())).collect()
    }
}

#[test]
fn every_rank_gets_the_same_roster_in_whatever_order_they_come() {
    for seed in 0..SEEDS {
        let group = Simulation::running(seed);
        let is_in_order =
            |it: &Membership| it.roster().iter().map(|c| c.name.pid).eq(0..SIZE as u32);
        assert!(group.live().all(is_in_order));
        assert_eq!(group.failures(), [None].into());
    }
}

#[test]
fn a_rank_that_dies_while_the_group_forms_may_come_again() {
    let mut group = Simulation::forming(0, &[]);
    group.kill(Rank(5));
    group.run();
    assert!(!group.ranks[0].is_full());
    group.stopped.clear();
    group.post(Rank(5), HUB, Event::Join(contact(5000)));
    group.run();
    group.act(HUB, |hub, _, _| hub.seal());
    group.run();
    assert!(group.live().all(|it| it.roster()[5].name.pid == 5000 && it.gone().is_empty()));
}

#[test]
fn a_forming_that_fails_tells_every_rank_why() {
    let mut group = Simulation::forming(0, &[Rank(3), Rank(900)]);
    group.act(Rank(8), |it, progress, now| it.report_overdue(overdue(), progress, now));
    group.run();
    assert_eq!(group.failures(), [Some("late; not joined: rank 3, rank 900")].into());
    assert!(group.live().all(|it| it.failure().unwrap().ranks == [Rank(3), Rank(900)]));

    let mut group = Simulation::forming(0, &[]);
    group.post(Rank(9), HUB, Event::Join(contact(5000)));
    group.run();
    let claim = "node pid 9 and node pid 5000 both claim to be rank 9";
    assert!(group.failures().iter().all(|failure| failure.unwrap().starts_with(claim)));
}

#[test]
fn every_rank_hears_of_deaths_and_of_the_last_collective_that_the_dead_can_have_finished() {
    for seed in 0..SEEDS {
        let mut group = Simulation::running(seed);
        let [a, late, b, c] = group.pick();
        group.progress[late.index()].begun = COMPLETED;
        [a, b, c].into_iter().for_each(|victim| group.kill(victim));
        // To rank 0, to the late rank, back to rank 0, and to all.
        assert!(group.run() <= 4 * MAX_DELAY);
        for rank in group.live() {
            let gone = rank.gone().iter().map(|(&rank, how)| (rank, how.announced, how.completed));
            assert!(gone.eq([a, b, c].map(|victim| (victim, false, COMPLETED))));
        }
        assert_eq!(group.failures(), [None].into());
        assert!(group.sent < 3 * 3 * SIZE, "{} notices", group.sent);
    }
}

#[test]
fn a_rank_that_leaves_and_then_exits_is_known_to_have_left() {
    for seed in 0..SEEDS {
        let mut group = Simulation::running(seed);
        let leaver = if seed == 0 { HUB } else { group.pick::<1>()[0] };
        group.act(leaver, |it, progress, _| it.leave(progress));
        group.kill(leaver);
        group.run();
        let knows = |it: &Membership| it.gone()[&leaver].announced && it.gone().len() == 1;
        assert!(group.live().all(knows));
        assert_eq!(group.failures(), [None].into());
    }
}

#[test]
fn a_roll_call_names_the_late_and_the_frozen_on_every_rank() {
    for seed in 0..SEEDS {
        let mut group = Simulation::running(seed);
        let [first, late, frozen, second] = group.pick();
        group.progress[late.index()].entered = COMPLETED;
        group.stopped.insert(frozen);
        for waiting in [first, second] {
            group.act(waiting, |it, progress, now| it.report_overdue(overdue(), progress, now));
        }
        assert!(group.run() <= ROLL_CALL + 3 * MAX_DELAY);
        assert!(group.live().all(|it| it.failure().unwrap().ranks == [late, frozen]));
        let [late, frozen] = [late, frozen].map(|rank| format!("{rank} (node pid {})", rank.0));
        let expected =
            format!("late; not called by: {late}; not answering, as if stopped: {frozen}");
        assert_eq!(group.failures(), [Some(expected.as_str())].into());
    }
}

#[test]
fn a_roll_call_that_all_answer_ends_early_and_blames_the_network() {
    let mut group = Simulation::running(0);
    group.act(HUB, |it, progress, now| it.report_overdue(overdue(), progress, now));
    assert!(group.run() < ROLL_CALL);
    let expected = "late; every rank has called it, so a link is slow or cut";
    assert_eq!(group.failures(), [Some(expected)].into());
}

#[test]
fn without_rank_zero_news_spreads_along_the_links_between_waiting_ranks() {
    for seed in 0..SEEDS {
        let mut group = Simulation::running(seed);
        group.kill(HUB);
        group.run();
        // Each rank waits for its partners in a recursive doubling.
        for (rank, bit) in (1..SIZE as u32).flat_map(|rank| (0..10).map(move |bit| (rank, bit))) {
            if rank ^ (1 << bit) != 0 {
                group.link(Rank(rank), Rank(rank ^ (1 << bit)));
            }
        }
        let [victim, failing] = group.pick();
        group.kill(victim);
        group.act(failing, |it, _, _| it.fail(overdue()));
        group.run();
        assert!(group.live().all(|rank| rank.gone().keys().eq([&HUB, &victim])));
        assert_eq!(group.failures(), [Some("late")].into());

        let (mut newcomer, progress) = (Membership::new(Rank(1), SIZE), group.progress[1]);
        for notice in group.ranks[failing.index()].history() {
            newcomer.handle(failing, notice, progress, group.now);
        }
        assert!(newcomer.failure().is_some() && newcomer.gone().contains_key(&HUB));
    }
}
