//! The store's protocol under seeded faults, on virtual time.
//!
//! `STORE_FAULTS` sets how many are injected, and `STORE_SEED` the first seed.

mod clients;
mod history;
mod world;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use clients::Client;
use history::{Access, Event, check};
use tensorway_proto::store::Status;
use world::{MS, Process, SECOND, World};

const CLIENTS: usize = 4;
const BUSY: u64 = 40 * SECOND;

/// Whether every live unit is a member, and has all the copies that it should.
fn has_recovered(world: &World) -> bool {
    let view = world.authority.view();
    view.members().len() == world.alive().count()
        && world.alive().all(|(id, unit)| {
            view.status(id) == Status::Member
                && unit.view().epoch == view.epoch
                && unit.latest_view().epoch == view.epoch
                && unit.holder.missing.is_empty()
        })
}

/// Faults overlap freely, but no more units die between recoveries than a value has spare copies.
fn inject(world: &mut World, copies: u32) {
    let units: Vec<_> = world.alive().map(|(id, _)| id).collect();
    let mut everyone: Vec<_> = units.iter().map(|&id| Process::Unit(id)).collect();
    everyone.extend((0..CLIENTS).map(Process::Client).chain([Process::Authority]));
    let victim = units[world.draw(units.len() as u64) as usize];
    let [one, other] = [0; 2].map(|_| everyone[world.draw(everyone.len() as u64) as usize]);
    let until = world.now + world.draw(2) * world.draw(7 * SECOND) + world.draw(SECOND);
    let mut cut = |a: Process, b: Process| {
        world.cuts.extend((a != b).then_some(((a.min(b), a.max(b)), until)));
    };
    match until % 9 {
        0 => everyone.iter().for_each(|&it| cut(it, Process::Unit(victim))),
        // The unit keeps its clients, so only fencing keeps them from its old records.
        1 => everyone
            .iter()
            .filter(|&&it| it < Process::Client(0))
            .for_each(|&it| cut(it, Process::Unit(victim))),
        2 => cut(one, other),
        3 => world.frozen.extend([(Process::Unit(victim), until)]),
        4 => world.frozen.extend([(one, until)]),
        5 => world.late_until = until,
        6..9 if copies > 1 && has_recovered(world) => {
            let (survivor, ticks) =
                (units[world.draw(units.len() as u64) as usize], world.draw(2) * 40);
            world.units[survivor as usize].as_mut().unwrap().0.holder.full_for = ticks;
            let spare = units.len().min(copies as usize) - 1;
            for &unit in units.iter().cycle().skip(victim as usize).take(spare) {
                world.kill(unit);
                world.add_unit();
            }
        }
        _ => world.reset_any(),
    }
}

/// Gives the number of faults and the history.
fn simulate(seed: u64) -> (u64, Vec<Event>) {
    let copies = [2, 2, 2, 3, 1][seed as usize % 5];
    let world = Rc::new(RefCell::new(World::new(seed, copies)));
    for _ in 0..2 + seed / 5 % 5 {
        world.borrow_mut().add_unit();
    }
    while !has_recovered(&world.borrow()) {
        world.borrow_mut().step();
    }
    let is_calm = Cell::new(false);
    let start = |number| Some(Box::pin(Client::new(&world, number).run(BUSY, || is_calm.get())));
    let mut clients: Vec<_> = (0..CLIENTS).map(start).collect();
    (0..CLIENTS).for_each(|client| world.borrow_mut().wake_in(0, client));
    let (mut history, mut faults, mut next_fault) = (Vec::new(), 0, SECOND);
    while clients.iter().any(Option::is_some) {
        let woken = world.borrow_mut().step();
        if let Some(slot) = woken.map(|client| &mut clients[client])
            && let Some(client) = slot
            && let Poll::Ready(events) =
                client.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            history.extend(events);
            *slot = None;
        }
        let world = &mut *world.borrow_mut();
        if (next_fault..BUSY).contains(&world.now) {
            inject(world, copies);
            // The next strikes in the middle of a burst of calls, or of the recovery from this one.
            let burst = (world.now / (500 * MS) + 1 + world.draw(8)) * 500 * MS;
            next_fault = world.draw(3 * MS) + if world.draw(5) == 0 { world.now } else { burst };
            faults += 1;
        }
        is_calm.set(is_calm.get() || world.now > BUSY + 20 * SECOND && has_recovered(world));
        assert!(world.now < BUSY + 600 * SECOND, "the store never recovered");
    }
    let world = &mut *world.borrow_mut();
    let ends = world.now + 10 * SECOND;
    while world.now < ends {
        world.step();
    }
    for (_, unit) in world.alive() {
        assert_eq!(
            (unit.holder.held.len(), unit.holder.missing.len(), unit.index_bytes()),
            (0, 0, 0)
        );
    }
    (faults, history)
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn calls_are_linearizable_and_nothing_is_lost_or_left_behind() {
    let (mut faults, mut accesses) = (0, 0);
    for seed in setting("STORE_SEED", 0).. {
        let simulated = std::panic::catch_unwind(|| simulate(seed));
        let (count, history) = simulated.unwrap_or_else(|_| panic!("with STORE_SEED={seed}"));
        check(&history).unwrap_or_else(|violation| panic!("{violation}, with STORE_SEED={seed}"));
        (faults, accesses) = (faults + count, accesses + history.len());
        if faults >= setting("STORE_FAULTS", 2000) {
            return println!("{faults} faults, and {accesses} accesses to keys");
        }
    }
}

#[test]
fn the_checker_finds_an_old_value_and_a_write_that_lands_late() {
    let history = |accesses: &[Access]| {
        let event = |(at, &access): (i64, _)| ("key".to_owned(), 2 * at, 2 * at + 1, access);
        check(&(0..).zip(accesses).map(event).collect::<Vec<_>>())
    };
    use Access::*;
    assert!(history(&[Wrote(1), MayHaveWritten(2), Read(2), Wrote(0), Saw(false)]).is_ok());
    assert!(history(&[Wrote(1), Wrote(0), Read(1)]).is_err());
    assert!(history(&[Wrote(1), MayHaveWritten(2), Read(1), Read(2)]).is_err());
    assert!(history(&[Wrote(1), Wrote(2), Saw(false)]).is_err());
}
