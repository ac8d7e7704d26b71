//! Picks the newest of what the units have for each value of a batch, and works out which bytes of
//! which unit go where. Nothing that a unit has said is taken on trust.
//!
//! It works on runs of values, so that a batch of many fields costs little more than one of few.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::ops::Range;

use tensorway_proto::store::{Column, Cutter, Extent, Found, Held, Version};

use crate::{Error, Result};

fn inconsistent() -> Error {
    Error::protocol("an answer that does not fit its question")
}

/// Values of one field, for which one unit has said one thing.
#[derive(Clone)]
struct Run {
    values: Range<usize>,
    held: Held,
    unit: usize,
    /// How many values the unit describes before these.
    before: usize,
}

impl Run {
    /// A value has the version of the tombstones that it has left, and beats them.
    fn rank(&self) -> (Version, bool) {
        match self.held {
            Held::Nothing => (Version::default(), false),
            Held::Tombstone(version) => (version, false),
            Held::Value(version, _) => (version, true),
        }
    }

    fn part(&self, values: Range<usize>) -> Self {
        Self { before: self.before + values.start - self.values.start, values, ..*self }
    }
}

/// Values are numbered field by field, and within a field key by key.
pub(crate) struct Resolution {
    keys: usize,
    fields: usize,
    /// Covers every value, in order.
    newest: Vec<Run>,
}

/// What to read of one unit: ranges of its memory, and of the columns laid end to end.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Moves {
    pub from: Vec<Extent>,
    pub to: Vec<Extent>,
    pub values: usize,
}

/// A unit's runs, which must cover `total` values.
fn runs(unit: usize, found: &Found, keys: usize, total: usize) -> Result<Vec<Run>> {
    let (mut runs, mut end, mut before) = (Vec::with_capacity(found.runs.len()), 0, 0);
    for &(held, count) in &found.runs {
        let values = end..end + count as usize;
        end = values.end;
        if values.is_empty() || end > total || values.start / keys != (end - 1) / keys {
            return Err(inconsistent());
        }
        runs.push(Run { values, held, unit, before });
        before += if matches!(held, Held::Value(..)) { count as usize } else { 0 };
    }
    if end == total { Ok(runs) } else { Err(inconsistent()) }
}

/// The newer of two lists that cover the same values.
fn newer(ours: Vec<Run>, theirs: Vec<Run>) -> Vec<Run> {
    let (mut merged, mut start, mut a, mut b) = (Vec::<Run>::new(), 0, 0, 0);
    while let (Some(our), Some(their)) = (ours.get(a), theirs.get(b)) {
        let end = our.values.end.min(their.values.end);
        let best = if their.rank() > our.rank() { their } else { our };
        match merged.last_mut() {
            Some(last) if last.unit == best.unit && best.values.start < start => {
                last.values.end = end;
            }
            _ => merged.push(best.part(start..end)),
        }
        (a, b) = (a + usize::from(our.values.end == end), b + usize::from(their.values.end == end));
        start = end;
    }
    merged
}

/// Goes once through the sizes and places of one unit's values.
struct Walk<'a> {
    first: (u64, usize),
    rest: std::slice::Iter<'a, (u64, u32)>,
    passed: usize,
    cutter: Cutter<'a>,
}

impl<'a> Walk<'a> {
    fn new(found: &'a Found) -> Self {
        let cutter = Cutter::new(&found.extents);
        Self { first: (0, 0), rest: found.lens.iter(), passed: 0, cutter }
    }

    /// Passes `count` values and gives their bytes, after telling their sizes and extents.
    fn pass(
        &mut self,
        mut count: usize,
        mut sizes: impl FnMut(u64, usize),
        extents: impl FnMut(Extent),
    ) -> Option<u64> {
        let mut bytes = 0u64;
        self.passed += count;
        while count > 0 {
            if self.first.1 == 0 {
                self.first = self.rest.next().map(|&(len, times)| (len, times as usize))?;
            }
            let (len, times) = (self.first.0, self.first.1.min(count));
            bytes = bytes.checked_add(len.checked_mul(times as u64)?)?;
            (self.first.1, count) = (self.first.1 - times, count - times);
            sizes(len, times);
        }
        self.cutter.cut(bytes, extents).then_some(bytes)
    }
}

impl Resolution {
    pub fn new(keys: usize, fields: usize, answers: &[&Found]) -> Result<Self> {
        let total = keys * fields;
        let nothing = Run { values: 0..total, held: Held::Nothing, unit: usize::MAX, before: 0 };
        let mut newest = Vec::from_iter((total > 0).then_some(nothing));
        for (unit, found) in answers.iter().enumerate() {
            newest = newer(newest, runs(unit, found, keys, total)?);
        }
        Ok(Self { keys, fields, newest })
    }

    /// The key and the field of each value that no unit has, and the version of any tombstone about
    /// it.
    pub fn missing(&self) -> impl Iterator<Item = ((usize, usize), Version)> {
        let (missing, keys) = (self.newest.iter().filter(|run| !run.rank().1), self.keys);
        missing.flat_map(move |run| {
            run.values.clone().map(move |value| ((value % keys, value / keys), run.rank().0))
        })
    }

    /// The chosen values, of which none may be missing, and for each unit what fills them.
    pub fn plan(&self, answers: &[&Found]) -> Result<(Vec<Column>, Vec<Moves>)> {
        let column = |_| Column { lens: Vec::with_capacity(self.keys), ..Column::default() };
        let mut columns: Vec<_> = (0..self.fields).map(column).collect();
        let mut walks: Vec<_> = answers.iter().map(|found| Walk::new(found)).collect();
        let mut moves: Vec<_> = answers.iter().map(|_| Moves::default()).collect();
        let (mut known, mut start) = (HashMap::new(), 0u64);
        for &Run { ref values, held, unit, before } in &self.newest {
            let Held::Value(_, form) = held else { return Err(inconsistent()) };
            let form = answers[unit].forms.get(form as usize).ok_or_else(inconsistent)?;
            let (field, walk, moves) =
                (values.start / self.keys, &mut walks[unit], &mut moves[unit]);
            let Column { forms, form_of, lens } = &mut columns[field];
            let index = *known.entry((field, &form.0)).or_insert_with(|| {
                forms.push(form.clone());
                forms.len() as u32 - 1
            });
            form_of.extend(repeat_n(index, values.len()));
            walk.pass(before - walk.passed, |_, _| {}, drop).ok_or_else(inconsistent)?;
            let sizes = |len, times| lens.extend(repeat_n(len, times));
            let len = walk.pass(values.len(), sizes, |part| part.append_to(&mut moves.from));
            let len = len.ok_or_else(inconsistent)?;
            Extent { start, len }.append_to(&mut moves.to);
            start = start.checked_add(len).ok_or_else(inconsistent)?;
            moves.values += values.len();
        }
        Ok((columns, moves))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use tensorway_proto::store::Form;

    fn at(time: u64) -> Version {
        Version { time, unit: 0 }
    }

    fn extents(ranges: &[(u64, u64)]) -> Vec<Extent> {
        ranges.iter().map(|&(start, len)| Extent { start, len }).collect()
    }

    #[test]
    fn the_newest_value_wins_and_neighbours_are_read_as_one() {
        let old = Found {
            runs: vec![(Held::Value(at(1), 0), 3), (Held::Tombstone(at(2)), 1)],
            forms: vec![Form(vec![7])],
            lens: vec![(10, 3)],
            extents: extents(&[(100, 15), (500, 15)]),
            bytes: None,
        };
        let new = Found {
            runs: vec![(Held::Nothing, 2), (Held::Value(at(2), 0), 2)],
            forms: vec![Form(vec![8])],
            lens: vec![(4, 2)],
            extents: extents(&[(0, 8)]),
            bytes: None,
        };
        let (answers, resolution) = ([&old, &new], Resolution::new(4, 1, &[&old, &new]).unwrap());
        let (columns, moves) = resolution.plan(&answers).unwrap();
        assert_eq!((resolution.missing().count(), &columns[0].lens), (0, &vec![10, 10, 4, 4]));
        assert_eq!(columns[0].form_of, [0, 0, 1, 1]);
        assert_eq!(
            moves,
            [
                Moves { from: extents(&[(100, 15), (500, 5)]), to: extents(&[(0, 20)]), values: 2 },
                Moves { from: extents(&[(0, 8)]), to: extents(&[(20, 8)]), values: 2 },
            ]
        );
        let missing: Vec<_> = Resolution::new(4, 1, &[&old]).unwrap().missing().collect();
        assert_eq!(missing, [((3, 0), at(2))]);
    }

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![4 => 0..4u64, 1 => Just(u64::MAX)]
    }

    /// What a unit would say. The size of a value tells its version, and its place tells its number.
    fn answer(unit: usize, times: &[u64], keys: usize) -> Found {
        let mut found = Found { forms: vec![Form(Vec::new())], ..Found::default() };
        for (value, &time) in times.iter().enumerate() {
            let version = Version { time, unit: unit as u64 };
            let held = if time == 0 { Held::Nothing } else { Held::Value(version, 0) };
            match found.runs.last_mut() {
                Some((last, count)) if *last == held && value % keys > 0 => *count += 1,
                _ => found.runs.push((held, 1)),
            }
            found.lens.extend((time > 0).then_some((time, 1)));
            Extent { start: 10 * value as u64, len: time }.append_to(&mut found.extents);
        }
        found
    }

    proptest! {
        #[test]
        fn every_value_comes_from_the_unit_with_its_newest_version(
            first in prop::collection::vec(1..3u64, 12),
            others in prop::collection::vec(prop::collection::vec(0..4u64, 12), 0..4),
        ) {
            let units: Vec<_> = others.into_iter().chain([first]).collect();
            let found: Vec<_> = units.iter().enumerate().map(|(unit, times)| answer(unit, times, 6)).collect();
            let answers: Vec<_> = found.iter().collect();
            let (columns, moves) = Resolution::new(6, 2, &answers).unwrap().plan(&answers).unwrap();
            let (mut expected, mut start) = (Vec::from_iter(units.iter().map(|_| Moves::default())), 0);
            for value in 0..12 {
                let (len, unit) = units.iter().zip(0..).map(|(times, unit)| (times[value], unit)).max().unwrap();
                prop_assert_eq!(columns[value / 6].lens[value % 6], len);
                let moves: &mut Moves = &mut expected[unit];
                Extent { start: 10 * value as u64, len }.append_to(&mut moves.from);
                Extent { start, len }.append_to(&mut moves.to);
                (start, moves.values) = (start + len, moves.values + 1);
            }
            prop_assert_eq!(moves, expected);
        }

        #[test]
        fn an_answer_of_noise_is_an_error_or_moves_as_many_bytes_as_it_describes(
            runs in prop::collection::vec((number(), number()), 0..4),
            lens in prop::collection::vec((number(), number()), 0..4),
            ranges in prop::collection::vec((number(), number()), 0..4),
        ) {
            let found = Found {
                runs: runs.iter().map(|&(form, count)| (Held::Value(at(1), form as u32 / 3), count as u32)).collect(),
                forms: vec![Form(Vec::new())],
                lens: lens.iter().map(|&(len, count)| (len, count as u32)).collect(),
                extents: extents(&ranges),
                bytes: None,
            };
            let moved = Resolution::new(2, 2, &[&found]).and_then(|resolution| resolution.plan(&[&found]));
            if let Ok((columns, moves)) = moved {
                let described: u64 = columns.iter().flat_map(|column| &column.lens).sum();
                prop_assert_eq!(moves[0].from.iter().map(|extent| extent.len).sum::<u64>(), described);
            }
        }
    }
}
