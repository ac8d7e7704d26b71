//! Picks the newest of what the units have for each value of a batch, and works out which bytes of
//! which unit go where. Nothing that a unit has said is taken on trust.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::ops::Range;

use tensorway_proto::store::{Column, Cutter, Extent, Found, Held, Version};

use crate::{Error, Result};

/// Stands for a unit's index where the newest is a note, or there is nothing.
const NO_UNIT: u32 = u32::MAX;

fn inconsistent() -> Error {
    Error::protocol("an answer that does not fit its question")
}

/// Values are numbered field by field, and within a field key by key.
pub(super) struct Choice {
    keys: usize,
    fields: usize,
    newest: Vec<(Version, u32)>,
}

/// What to read of one unit: ranges of its memory, and of the columns laid end to end.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Moves {
    pub from: Vec<Extent>,
    pub to: Vec<Extent>,
    pub values: usize,
}

/// Each run with the values that it is about.
fn runs(found: &Found) -> impl Iterator<Item = (Held, Range<usize>)> {
    found.runs.iter().scan(0, |end: &mut usize, &(held, count)| {
        let start = std::mem::replace(end, *end + count as usize);
        Some((held, start..*end))
    })
}

fn lens(found: &Found) -> impl Iterator<Item = u64> {
    found.lens.iter().flat_map(|&(len, count)| repeat_n(len, count as usize))
}

impl Choice {
    pub fn new(keys: usize, fields: usize, answers: &[&Found]) -> Result<Self> {
        let mut newest = vec![(Version::default(), NO_UNIT); keys * fields];
        for (unit, found) in answers.iter().enumerate() {
            let mut end = 0;
            for (held, values) in runs(found) {
                end = values.end;
                if values.is_empty()
                    || end > newest.len()
                    || values.start / keys != (end - 1) / keys
                {
                    return Err(inconsistent());
                }
                let rival = match held {
                    Held::Nothing => continue,
                    Held::Note(version) => (version, NO_UNIT),
                    Held::Value(version, _) => (version, unit as u32),
                };
                // A value has the version of the notes that it has left, and beats them.
                let beats = |best: &&mut (Version, u32)| (rival.0, best.1) > (best.0, rival.1);
                newest[values].iter_mut().filter(beats).for_each(|best| *best = rival);
            }
            if end != newest.len() {
                return Err(inconsistent());
            }
        }
        Ok(Self { keys, fields, newest })
    }

    /// The key and the field of each value that no unit has, and the version of any note about it.
    pub fn missing(&self) -> impl Iterator<Item = ((usize, usize), Version)> {
        let missing = self.newest.iter().enumerate().filter(|(_, (_, unit))| *unit == NO_UNIT);
        missing.map(|(value, (version, _))| ((value % self.keys, value / self.keys), *version))
    }

    /// The chosen values, of which none may be missing.
    pub fn columns(&self, answers: &[&Found]) -> Result<Vec<Column>> {
        let column =
            Column { forms: Vec::new(), form_of: vec![0; self.keys], lens: vec![0; self.keys] };
        let (mut columns, mut known) = (vec![column; self.fields], HashMap::new());
        for (unit, found) in answers.iter().enumerate() {
            let mut lens = lens(found);
            for (held, values) in runs(found) {
                let Held::Value(_, form) = held else { continue };
                let form = found.forms.get(form as usize).ok_or_else(inconsistent)?;
                let (field, mut index) = (values.start / self.keys, None);
                let column = &mut columns[field];
                for value in values {
                    let len = lens.next().ok_or_else(inconsistent)?;
                    if self.newest[value].1 == unit as u32 {
                        let index = *index.get_or_insert_with(|| {
                            *known.entry((field, &form.0)).or_insert_with(|| {
                                column.forms.push(form.clone());
                                column.forms.len() as u32 - 1
                            })
                        });
                        let key = value - field * self.keys;
                        (column.form_of[key], column.lens[key]) = (index, len);
                    }
                }
            }
        }
        Ok(columns)
    }

    /// For each unit, what fills `columns`.
    pub fn moves(&self, answers: &[&Found], columns: &[Column]) -> Result<Vec<Moves>> {
        let (mut starts, mut end) = (Vec::with_capacity(self.newest.len()), 0u64);
        for &len in columns.iter().flat_map(|column| &column.lens) {
            starts.push(end);
            end = end.checked_add(len).ok_or_else(inconsistent)?;
        }
        let moves = |(unit, found): (usize, &&Found)| {
            let (mut moves, mut cutter) = (Moves::default(), Cutter::new(&found.extents));
            let held = runs(found).filter(|(held, _)| matches!(held, Held::Value(..)));
            for (value, len) in held.flat_map(|(_, values)| values).zip(lens(found)) {
                let whole = if self.newest[value].1 == unit as u32 {
                    moves.values += 1;
                    Extent { start: starts[value], len }.append_to(&mut moves.to);
                    cutter.cut(len, |part| part.append_to(&mut moves.from))
                } else {
                    cutter.cut(len, drop)
                };
                if !whole {
                    return Err(inconsistent());
                }
            }
            Ok(moves)
        };
        answers.iter().enumerate().map(moves).collect()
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
            runs: vec![(Held::Value(at(1), 0), 3), (Held::Note(at(2)), 1)],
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
        let (answers, choice) = ([&old, &new], Choice::new(4, 1, &[&old, &new]).unwrap());
        let columns = choice.columns(&answers).unwrap();
        assert_eq!((choice.missing().count(), &columns[0].lens), (0, &vec![10, 10, 4, 4]));
        assert_eq!(columns[0].form_of, [0, 0, 1, 1]);
        assert_eq!(
            choice.moves(&answers, &columns).unwrap(),
            [
                Moves { from: extents(&[(100, 15), (500, 5)]), to: extents(&[(0, 20)]), values: 2 },
                Moves { from: extents(&[(0, 8)]), to: extents(&[(20, 8)]), values: 2 },
            ]
        );
        let missing: Vec<_> = Choice::new(4, 1, &[&old]).unwrap().missing().collect();
        assert_eq!(missing, [((3, 0), at(2))]);
    }

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![4 => 0..4u64, 1 => Just(u64::MAX)]
    }

    proptest! {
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
            let moved = Choice::new(2, 2, &[&found]).and_then(|choice| {
                let columns = choice.columns(&[&found])?;
                Ok((choice.moves(&[&found], &columns)?, columns))
            });
            if let Ok((moves, columns)) = moved {
                let described: u64 = columns.iter().flat_map(|column| &column.lens).sum();
                prop_assert_eq!(moves[0].from.iter().map(|extent| extent.len).sum::<u64>(), described);
            }
        }
    }
}
