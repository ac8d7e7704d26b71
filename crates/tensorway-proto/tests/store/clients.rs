//! Clients that make random calls through the real client code, and record what they see.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use tensorway_proto::store::client::{self, InDoubtWrite, Isolation, Network};
use tensorway_proto::store::*;

use crate::history::{Access, Event};
use crate::world::{MS, Process, SECOND, World};

/// The keys of a group are always written together. Each has both fields, or neither.
const GROUPS: [&[&str]; 4] = [&["a"], &["b"], &["c", "d"], &["e", "f", "g"]];
const FIELDS: [&str; 2] = ["x", "y"];

#[derive(Debug)]
pub struct TimedOut;

pub struct Client {
    world: Rc<RefCell<World>>,
    number: usize,
    view: Arc<View>,
    deadline: u64,
    connections: BTreeMap<UnitId, Caller>,
    failed: BTreeSet<UnitId>,
    last: WriteId,
    doubt: Option<InDoubtWrite>,
}

impl Network for Client {
    type Error = TimedOut;

    fn view(&self) -> Arc<View> {
        self.view.clone()
    }

    fn distance(&self, unit: UnitId) -> u8 {
        if self.failed.contains(&unit) { u8::MAX } else { (unit as usize + self.number) as u8 % 3 }
    }

    async fn ask(
        &mut self,
        requests: Vec<(UnitId, StoreRequest)>,
    ) -> Result<Vec<Option<StoreReply>>, TimedOut> {
        let units: Vec<_> = requests.iter().map(|(unit, _)| *unit).collect();
        for (unit, request) in requests {
            let (me, world) = (Process::Client(self.number), &mut self.world.borrow_mut());
            let id = *self.connections.entry(unit).or_insert_with(|| world.connect(me, unit));
            world.send(id, request);
        }
        let mut replies = Vec::new();
        for unit in units {
            replies.push(self.receive(unit).await?);
        }
        Ok(replies)
    }

    async fn pause(&mut self) -> Result<(), TimedOut> {
        self.hang_up();
        let until = self.now() + self.draw(100 * MS);
        self.sleep_until(until).await;
        self.refresh();
        if self.draw(3) == 0 {
            self.failed.clear();
        }
        if self.now() < self.deadline { Ok(()) } else { Err(TimedOut) }
    }
}

/// Gives way until the next event of this client.
async fn next_event() {
    let mut is_first = true;
    std::future::poll_fn(|_| {
        if std::mem::take(&mut is_first) { Poll::Pending } else { Poll::Ready(()) }
    })
    .await
}

impl Client {
    pub fn new(world: &Rc<RefCell<World>>, number: usize) -> Self {
        let (connections, failed, deadline, doubt) = Default::default();
        let (view, last) = (
            world.borrow().authority.view().clone(),
            WriteId { session: number as u64, number: 0 },
        );
        Self { world: world.clone(), number, view, deadline, connections, failed, last, doubt }
    }

    fn now(&self) -> u64 {
        self.world.borrow().now
    }

    fn draw(&self, limit: u64) -> u64 {
        self.world.borrow_mut().draw(limit)
    }

    async fn sleep_until(&self, time: u64) {
        let (me, now) = (Process::Client(self.number), self.now());
        let until = time.max(self.world.borrow().blocked_until(me, me));
        self.world.borrow_mut().wake_in(until.saturating_sub(now), self.number);
        while self.now() < until {
            next_event().await;
        }
    }

    fn learn(&mut self, view: Arc<View>) {
        if view.epoch > self.view.epoch {
            self.view = view;
        }
    }

    /// Asks one process for its view, if that can be reached.
    fn refresh(&mut self) {
        let unit = self.draw(self.view.units.len() as u64 + 1) as UnitId;
        let world = self.world.borrow();
        let (asked, view) = match world.alive().find(|(id, _)| *id == unit) {
            Some((_, found)) => (Process::Unit(unit), found.view().clone()),
            None => (Process::Authority, world.authority.view().clone()),
        };
        let is_reached = world.blocked_until(Process::Client(self.number), asked) <= world.now;
        drop(world);
        if is_reached {
            self.learn(view);
        }
    }

    async fn receive(&mut self, unit: UnitId) -> Result<Option<StoreReply>, TimedOut> {
        let (id, epoch, mut poll_at) = (self.connections[&unit], self.view.epoch, 0);
        let reply = loop {
            if let Some(reply) = self.world.borrow_mut().inbox.remove(&id) {
                break reply;
            } else if self.now() >= self.deadline {
                return Err(TimedOut);
            } else if self.now() >= poll_at {
                if poll_at > 0 {
                    self.refresh();
                    if self.view.epoch > epoch || self.view.status(unit) != Status::Member {
                        break None;
                    }
                }
                poll_at = self.deadline.min(self.now() + 250 * MS);
                let delay = poll_at - self.now();
                self.world.borrow_mut().wake_in(delay, self.number);
            }
            next_event().await;
        };
        match reply {
            Some(StoreReply::Stale(view)) => self.learn(view),
            Some(reply) => return Ok(Some(reply)),
            None => {
                self.failed.insert(unit);
                self.connections.remove(&unit);
                self.world.borrow_mut().hang_up(id);
            }
        }
        Ok(None)
    }

    fn hang_up(&mut self) {
        std::mem::take(&mut self.connections)
            .into_values()
            .for_each(|id| self.world.borrow_mut().hang_up(id));
    }

    async fn begin(&mut self, timeout: u64) -> Result<(), TimedOut> {
        self.hang_up();
        (self.deadline, self.failed) = (self.now() + timeout, BTreeSet::new());
        if let Some(doubt) = self.doubt {
            client::settle(self, doubt).await?;
            self.doubt = None;
        }
        Ok(())
    }

    /// Puts `value` in some fields of the keys, or deletes the keys if there are no fields.
    async fn write(
        &mut self,
        keys: &[String],
        fields: &[&str],
        value: u64,
    ) -> Result<(), TimedOut> {
        loop {
            self.last.number += 1;
            let mut put = None;
            if !fields.is_empty() {
                let mut holders = self.view.members().to_vec();
                holders.sort_by_key(|&unit| self.distance(unit));
                holders.truncate(self.view.copies());
                let blob = u128::from(value) << 64 | u128::from(self.draw(1 << 39));
                let values = Arc::new(Column {
                    lens: vec![0; keys.len() * fields.len()],
                    ..Column::default()
                });
                let stage = Stage {
                    blob,
                    values,
                    index_bytes: 0,
                    is_optional: false,
                    delivery: Delivery::Written,
                };
                self.ask(
                    holders
                        .iter()
                        .map(|&unit| (unit, StoreRequest::Stage(stage.clone())))
                        .collect(),
                )
                .await?;
                let fields =
                    fields.iter().map(|&name| name.to_owned()).zip((0..).step_by(keys.len()));
                put = Some(Put { blob, holders, fields: fields.collect(), is_restored: false });
            }
            let (write, mut doubt) = (Write { id: self.last, keys: keys.into(), put }, None);
            let reply = client::write(self, write, &mut doubt).await;
            self.doubt = doubt;
            if let StoreReply::Written(Some(_)) = reply? {
                return Ok(());
            }
            self.pause().await?;
        }
    }

    /// Each key's value in the first field, once a holder has been found to have it.
    async fn get(&mut self, keys: &[String]) -> Result<Vec<u64>, TimedOut> {
        let mut isolation =
            if self.draw(4) == 0 { Isolation::BRIEFLY_HELD } else { Isolation::Snapshot };
        'again: loop {
            let (Records { sources, rows }, view) =
                client::look_up(self, Some(keys), isolation).await?;
            assert_eq!(view.lost_shards, [0; 0]);
            let mut values = Vec::new();
            for Row { entries, .. } in rows {
                let entries =
                    entries.iter().map(|&(source, slot)| (&sources[source as usize], slot));
                let mut found = entries.filter_map(|(source, slot)| {
                    Some((
                        source,
                        source.fields.iter().find(|field| field.0 == FIELDS[0])?.1 + slot,
                    ))
                });
                let Some((source, cell)) = found.next() else {
                    values.push(0);
                    continue;
                };
                assert!(found.next().is_none(), "a field has two values");
                let mut cells = Cells::none(source.blob);
                cells.push(cell);
                let (read, mut is_read) =
                    (StoreRequest::Read { cells: vec![cells], inline: true }, false);
                for &holder in &source.holders {
                    is_read = is_read
                        || self.ask(vec![(holder, read.clone())]).await? == [Some(StoreReply::Ok)];
                }
                if !is_read {
                    isolation = Isolation::BRIEFLY_HELD;
                    self.pause().await?;
                    continue 'again;
                }
                values.push((source.blob >> 64) as u64);
            }
            return Ok(values);
        }
    }

    /// What one random call has done to each key, and whether it succeeded.
    async fn call(&mut self, timeout: u64, value: u64, kind: u64) -> (Vec<(String, Access)>, bool) {
        let chosen = 1 + self.draw(15);
        let groups = GROUPS.iter().enumerate().filter(|(at, _)| chosen >> at & 1 == 1 || kind >= 9);
        let groups: Vec<_> = groups.map(|(_, group)| *group).collect();
        let keys: Vec<_> = groups.concat().into_iter().map(str::to_owned).collect();
        if self.begin(timeout).await.is_err() {
            return (Vec::new(), false);
        }
        let accesses = match kind {
            0..4 | 11 => {
                let (fields, value) =
                    if matches!(kind, 0 | 11) { (&[][..], 0) } else { (&FIELDS[..], value) };
                // A put of one field leaves the other where it was.
                let fields = if kind == 1 { &fields[..1] } else { fields };
                let is_done = self.write(&keys, fields, value).await.is_ok();
                let access =
                    if is_done { Access::Wrote(value) } else { Access::MayHaveWritten(value) };
                return (keys.into_iter().map(|key| (key, access)).collect(), is_done);
            }
            9 => {
                let isolation =
                    if self.draw(2) == 0 { Isolation::None } else { Isolation::Held(1000) };
                client::look_up(self, None, isolation).await.map(|(Records { rows, .. }, _)| {
                    keys.iter()
                        .map(|key| Access::Saw(rows.iter().any(|row| row.key == *key)))
                        .collect()
                })
            }
            _ => self.get(&keys).await.map(|values| {
                let mut rest = &values[..];
                for group in groups {
                    let own = rest.split_off(..group.len()).unwrap();
                    // A key that is missing fails the get, so that promises nothing of the others.
                    assert!(
                        own.contains(&0) || own.iter().all(|&it| it == own[0]),
                        "a put shows in part"
                    );
                }
                values.into_iter().map(Access::Read).collect::<Vec<_>>()
            }),
        };
        let is_done = accesses.is_ok();
        (keys.into_iter().zip(accesses.unwrap_or_default()).collect(), is_done)
    }

    /// Makes calls until `busy_until`. Once `is_calm`, it reads all keys and deletes them, and
    /// neither may fail.
    pub async fn run(mut self, busy_until: u64, is_calm: impl Fn() -> bool) -> Vec<Event> {
        let (mut history, mut open) = (Vec::<Event>::new(), Vec::new());
        let mut last_calls = vec![11, 10];
        for count in 1.. {
            let is_busy = self.now() < busy_until;
            // Clients act in bursts at the same moments, so that their calls overlap.
            let idle = if self.draw(4) == 0 { 500 * MS - self.now() % (500 * MS) } else { 0 };
            self.hang_up();
            self.sleep_until(self.now() + idle + self.draw(MS)).await;
            let (timeout, kind) = match is_busy {
                true => ([2 * MS, 300 * MS, 20 * SECOND][self.draw(3) as usize], self.draw(10)),
                false if !is_calm() => continue,
                false => match last_calls.pop() {
                    Some(kind) => (30 * SECOND, kind),
                    None => break,
                },
            };
            let began = self.now() as i64;
            let (accesses, is_done) =
                self.call(timeout, count << 8 | self.number as u64, kind).await;
            assert!(is_done || is_busy, "a call failed although every fault has ended");
            open.extend(accesses.into_iter().map(|(key, access)| (key, began, access)));
            if is_done {
                let ended = self.now() as i64;
                history
                    .extend(open.drain(..).map(|(key, began, access)| (key, began, ended, access)));
            }
        }
        history
    }
}
