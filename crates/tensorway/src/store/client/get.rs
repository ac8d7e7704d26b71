//! Looks a batch of values up, and reads them from their nearest holders straight into their targets.

use std::collections::{BTreeMap, HashMap, HashSet};

use tensorway_proto::store::client::{Isolation, Network};
use tensorway_proto::store::{
    BlobId, Cells, Column, Extent, Found, Records, Source, Status, StoreReply, StoreRequest, UnitId,
};

use super::call::Call;
use super::connection::{UnitConnection, wrong_answer};
use super::map::{Mapping, Mappings};
use super::read::{InvalidRead, Read, read_all};
use crate::memory::{ScatterList, find_overlap};
use crate::runtime::wait::Deadline;
use crate::{Error, ErrorKind, RegionMut, Result, Target};

/// An error spells out this many keys. It carries them all.
const MAX_SPELLED: usize = 8;

/// The values that a call is about. They are numbered field by field, and within a field key by key.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub keys: &'a [String],
    pub fields: &'a [String],
    /// For some first keys, a time after which the key counts as missing if it was created then.
    pub created_by: &'a [u64],
    pub mapping: Mapping,
}

/// A value's source, by its index, and its number in that blob.
type Place = (u32, u32);

impl Wanted<'_> {
    /// Where each value is, if the store has it.
    fn locate(self, records: &Records) -> Vec<Option<Place>> {
        let mut places = Vec::with_capacity(self.keys.len() * self.fields.len());
        for field in self.fields {
            let first = |source: &Source| {
                source.fields.iter().find(|(name, _)| name == field).map(|it| it.1)
            };
            let firsts: Vec<_> = records.sources.iter().map(first).collect();
            places.extend(records.rows.iter().enumerate().map(|(key, row)| {
                let is_same = self.created_by.get(key).is_none_or(|&time| row.created <= time);
                let place = |&(source, slot): &(u32, u32)| {
                    Some((source, firsts[source as usize]?.saturating_add(slot)))
                };
                row.entries.iter().find_map(place).filter(|_| is_same)
            }));
        }
        places
    }

    /// Makes `error` about some values. `say` is given their names.
    fn about(self, values: &[usize], say: impl FnOnce(String) -> Error) -> Error {
        let spell = |&value: &usize| {
            let key = format!("'{}'", self.keys[value % self.keys.len()].escape_debug());
            match &self.fields[value / self.keys.len()] {
                field if field.is_empty() => key,
                field => format!("field '{}' of {key}", field.escape_debug()),
            }
        };
        let mut spelled = values.iter().take(MAX_SPELLED).map(spell).collect::<Vec<_>>().join(", ");
        if values.len() > MAX_SPELLED {
            spelled += &format!(" and {} more", values.len() - MAX_SPELLED);
        }
        let mut keys: Vec<_> = values.iter().map(|value| value % self.keys.len()).collect();
        keys.sort_unstable();
        keys.dedup();
        say(spelled).about_keys(keys.into_iter().map(|key| self.keys[key].clone()).collect())
    }

    /// The error for values that cannot be had because of `cause`.
    fn unavailable(self, values: &[usize], cause: Error) -> Error {
        self.about(values, |names| match cause.kind() {
            ErrorKind::PeerLost => cause.during(format_args!("lost {names}")),
            ErrorKind::Unreachable => {
                cause.during(format_args!("no unit that answers has {names}"))
            }
            _ => cause,
        })
    }

    /// Says that a failure of the whole store is about all the values.
    pub fn blame(self, error: Error) -> Error {
        let is_total = error.is_disconnection() || error.kind() == ErrorKind::Released;
        if !is_total || !error.keys().is_empty() || self.keys.is_empty() {
            return error;
        }
        self.unavailable(&(0..self.keys.len() * self.fields.len()).collect::<Vec<_>>(), error)
    }
}

/// The blobs that units have turned out not to have, although the directory says so.
#[derive(Default)]
struct AbsentBlobs {
    not_yet: HashSet<(UnitId, BlobId)>,
    /// What `not_yet` was found in: the epoch, and how many units had failed.
    as_of: (u64, usize),
    damaged: HashMap<(UnitId, BlobId), String>,
}

pub(crate) fn lost_records() -> Error {
    Error::new(
        ErrorKind::PeerLost,
        "all the units that had a part of the directory have exited at once",
    )
}

impl Call<'_> {
    /// The best holder of a blob, or why none will do.
    fn holder(&self, source: &Source, absent: &AbsentBlobs) -> Result<UnitId> {
        let failure = |unit: UnitId| {
            let lost = |why: &str| {
                Some(self.unit(unit).ok()?.annotate(Error::new(ErrorKind::PeerLost, why)))
            };
            if self.view.status(unit) == Status::Dead {
                lost("the process has exited")
            } else if let Some(why) = absent.damaged.get(&(unit, source.blob)) {
                lost(&format!("its disk has failed: {why}"))
            } else if absent.not_yet.contains(&(unit, source.blob)) {
                lost("it has not made its copy")
            } else {
                self.failures.get(&unit).cloned()
            }
        };
        let cost = |&unit: &UnitId| {
            let has_damage = absent.damaged.keys().any(|(other, _)| *other == unit);
            (self.view.status(unit) != Status::Member, has_damage, self.distance(unit))
        };
        let holders = || source.holders.iter().copied();
        holders().filter(|&unit| failure(unit).is_none()).min_by_key(cost).ok_or_else(|| {
            let first =
                holders().filter_map(failure).min_by_key(|why| why.kind() == ErrorKind::PeerLost);
            first.unwrap_or_else(|| Error::protocol("a record with no holder"))
        })
    }

    /// Fails if a value is lost or cannot be reached. Otherwise gives the holder of each source that
    /// has one of the values.
    fn holders(
        &self,
        wanted: Wanted,
        records: &Records,
        places: &[Option<Place>],
        absent: &AbsentBlobs,
    ) -> Result<Vec<UnitId>> {
        let holders: Vec<_> =
            records.sources.iter().map(|source| self.holder(source, absent)).collect();
        let (mut values, mut cause) = (Vec::new(), None::<Error>);
        for (value, place) in places.iter().enumerate() {
            let key = value % wanted.keys.len();
            let why = match place {
                Some((source, _)) => holders[*source as usize].as_ref().err().cloned(),
                None => self.view.may_have_lost(&wanted.keys[key]).then(lost_records),
            };
            values.extend(why.is_some().then_some(value));
            cause = cause.or(why);
        }
        match cause {
            Some(cause) => Err(wanted.unavailable(&values, cause)),
            None => Ok(holders.into_iter().map(|holder| holder.unwrap_or(0)).collect()),
        }
    }

    /// Whether the store has each value. One that it has lost is an error.
    pub fn contains(&mut self, wanted: Wanted) -> Result<Vec<bool>> {
        let records = self.look_up(Some(wanted.keys), Isolation::None)?;
        let places = wanted.locate(&records);
        // It is enough that a holder may be alive.
        self.failures.clear();
        self.holders(wanted, &records, &places, &AbsentBlobs::default())?;
        Ok(places.iter().map(Option::is_some).collect())
    }

    /// Gets the values that `pinned` names, or else the latest. `touched` is set once a target may have
    /// been written.
    pub fn get(
        &mut self,
        (wanted, pinned): (Wanted, Option<&Records>),
        mut land: impl FnMut(&[Column], Mappings) -> Option<Vec<Vec<Target>>>,
        touched: &mut bool,
    ) -> Result<()> {
        let (mut isolation, mut absent) = (Isolation::Snapshot, AbsentBlobs::default());
        loop {
            let found =
                pinned.is_none().then(|| self.look_up(Some(wanted.keys), isolation)).transpose()?;
            let Some(records) = pinned.or(found.as_ref()) else { return Err(wrong_answer()) };
            // A copy may have been finished since its source failed.
            if let now = (self.view.epoch, self.failures.len())
                && std::mem::replace(&mut absent.as_of, now) != now
            {
                absent.not_yet.clear();
            }
            let places = wanted.locate(records);
            let holders = self.holders(wanted, records, &places, &absent)?;
            let Some(places) = places.iter().copied().collect::<Option<Vec<_>>>() else {
                let missing: Vec<_> =
                    (0..places.len()).filter(|&value| places[value].is_none()).collect();
                let say = |names| {
                    Error::new(ErrorKind::Missing, format!("the store does not have {names}"))
                };
                return Err(wanted.about(&missing, say));
            };
            let units: Vec<_> =
                places.iter().map(|&(source, _)| holders[source as usize]).collect();
            if let Some(found) =
                self.find(records, (&places, &units), &mut absent, pinned.is_some())?
            {
                // The leases now keep the values, so writers may go on.
                self.resume()?;
                let (columns, mut moves) = arrange(wanted, &units, found)?;
                let (mappings, mapped) = self.map(wanted.mapping, &columns, &mut moves)?;
                let targets = land(&columns, mappings)
                    .ok_or_else(|| Error::new(ErrorKind::Interrupted, "interrupted"))?;
                let into = scatter_targets(&columns, targets)?;
                mapped.skip(&mut moves, &into);
                *touched = true;
                if self.read(&mut moves, &into, &mut absent)? {
                    return Ok(());
                }
            }
            isolation = Isolation::BRIEFLY_HELD;
            self.connections.clear();
            self.wait()?;
        }
    }

    /// Has each holder describe and lease its values. `None` if any could not.
    fn find(
        &mut self,
        records: &Records,
        (places, holders): (&[Place], &[UnitId]),
        absent: &mut AbsentBlobs,
        is_pinned: bool,
    ) -> Result<Option<BTreeMap<UnitId, Found>>> {
        let mut asked = BTreeMap::<UnitId, Vec<Cells>>::new();
        let mut rest = places;
        for run in holders.chunk_by(|a, b| a == b) {
            let all = asked.entry(run[0]).or_default();
            for run in rest.split_off(..run.len()).unwrap_or_default().chunk_by(|a, b| a.0 == b.0) {
                let mut cells = Cells::none(records.sources[run[0].0 as usize].blob);
                run.iter().for_each(|&(_, cell)| cells.push(cell));
                all.push(cells);
            }
        }
        let ((units, cells), context): ((Vec<_>, Vec<_>), _) =
            (asked.into_iter().unzip(), self.context);
        let request = |index: usize, connection: &mut UnitConnection, deadline: &Deadline| {
            connection.map(context, deadline)?;
            Ok(StoreRequest::Read {
                cells: cells[index].clone(),
                inline: connection.may_carry(context)?,
            })
        };
        let mut all = BTreeMap::new();
        for ((&unit, cells), reply) in
            units.iter().zip(&cells).zip(self.exchange(&units, request, |_, _, _| Ok(()))?)
        {
            match reply {
                Some(StoreReply::Found(found)) => drop(all.insert(unit, found)),
                Some(StoreReply::NotYet(blobs)) => {
                    absent.not_yet.extend(blobs.into_iter().map(|blob| (unit, blob)))
                }
                // Nothing has been overwritten, so the unit was expelled before it had made its copy.
                Some(StoreReply::Freed)
                    if is_pinned || self.view.status(unit) != Status::Member =>
                {
                    absent.not_yet.extend(cells.iter().map(|cells| (unit, cells.blob)))
                }
                Some(StoreReply::Freed) | None => {}
                Some(_) => return Err(wrong_answer()),
            }
        }
        Ok((all.len() == units.len()).then_some(all))
    }

    /// False if the values must be read anew.
    fn read(
        &mut self,
        moves: &mut Moves,
        into: &ScatterList<RegionMut>,
        absent: &mut AbsentBlobs,
    ) -> Result<bool> {
        let (step, mut reads, count) = (self.step(moves.keys().copied()), Vec::new(), moves.len());
        for (&unit, connection) in &mut self.connections {
            let Some(Move { found, to, mapped }) = moves.remove(&unit) else { continue };
            let mut part = ScatterList::default();
            to.iter().for_each(|to| part.push_range(into, to.start as usize..to.end() as usize));
            reads.push(Read {
                unit,
                connection,
                values: found.values.lens.len(),
                found,
                into: part,
                mapped,
            });
        }
        if reads.len() < count {
            return Ok(false);
        }
        match read_all(self.context, reads, &step.deadline) {
            Ok(Ok(())) => return Ok(true),
            Ok(Err(InvalidRead::Revoked)) => {}
            Ok(Err(InvalidRead::Damaged(unit, blob, why))) => {
                drop(absent.damaged.insert((unit, blob), why))
            }
            Err(error) if step.was_overtaken(&error) => {}
            Err(error) => {
                let has_failed = |(_, it): &(&UnitId, &UnitConnection)| {
                    Some(it.client.unit.0.source.id) == error.failed_source()
                };
                let Some((&unit, _)) = self.connections.iter().find(has_failed) else {
                    return Err(error);
                };
                self.note_failure(unit, error, false)?;
            }
        }
        Ok(false)
    }
}

/// What one holder has found, and where its bytes go in the columns laid end to end.
pub(super) struct Move {
    pub found: Found,
    pub to: Vec<Extent>,
    pub mapped: (u64, Option<String>),
}

pub(super) type Moves = BTreeMap<UnitId, Move>;

/// Describes each field, from the holder of each value and what the holders have found. Nothing that
/// a unit has said is taken on trust.
fn arrange(
    wanted: Wanted,
    holders: &[UnitId],
    found: BTreeMap<UnitId, Found>,
) -> Result<(Vec<Column>, Moves)> {
    let inconsistent = || Error::protocol("an answer that does not fit its question");
    let mut cursors = BTreeMap::<UnitId, (usize, Vec<Extent>)>::new();
    let (mut columns, mut end) = (vec![Column::default(); wanted.fields.len()], 0u64);
    for (column, holders) in columns.iter_mut().zip(holders.chunks(wanted.keys.len().max(1))) {
        let (Column { forms, form_of, lens }, mut known) = (column, HashMap::new());
        for run in holders.chunk_by(|a, b| a == b) {
            let (theirs, (next, to)) = (&found[&run[0]].values, cursors.entry(run[0]).or_default());
            let (range, start) = (*next..*next + run.len(), end);
            *next = range.end;
            let own = theirs.form_of.get(range.clone()).zip(theirs.lens.get(range));
            let (their_forms, their_lens) = own.ok_or_else(inconsistent)?;
            for same in their_forms.chunk_by(|a, b| a == b) {
                let form = theirs.forms.get(same[0] as usize).ok_or_else(inconsistent)?;
                let index = *known.entry(&form.0).or_insert_with(|| {
                    forms.push(form.clone());
                    forms.len() as u32 - 1
                });
                form_of.resize(form_of.len() + same.len(), index);
            }
            lens.extend(their_lens);
            end = their_lens
                .iter()
                .try_fold(end, |sum, &len| sum.checked_add(len))
                .ok_or_else(inconsistent)?;
            Extent { start, len: end - start }.append_to(to);
        }
    }
    let mut to = |unit| cursors.remove(&unit).unwrap_or_default().1;
    Ok((
        columns,
        found
            .into_iter()
            .map(|(unit, found)| (unit, Move { found, to: to(unit), mapped: (0, None) }))
            .collect(),
    ))
}

/// Checks the targets, and lays them end to end.
fn scatter_targets(
    columns: &[Column],
    targets: Vec<Vec<Target>>,
) -> Result<ScatterList<RegionMut>> {
    let fits = |(column, targets): (&Column, &Vec<Target>)| {
        let wanted = column.lens.iter().try_fold(0u64, |sum, &len| sum.checked_add(len));
        wanted == Some(targets.iter().map(|target| target.len() as u64).sum())
    };
    if columns.len() != targets.len() || !columns.iter().zip(&targets).all(fits) {
        return mismatch("the output does not have as many bytes as what is to land there");
    }
    check_apart(targets.iter().flatten(), &[])?;
    Ok(ScatterList::of(targets.into_iter().flatten()))
}

/// Refuses targets that share memory. A caller that will fill some by itself passes those too.
/// Errors call the targets by their `names`, if they have any.
pub fn check_apart<'a>(
    targets: impl Iterator<Item = &'a Target> + Clone,
    names: &[String],
) -> Result<()> {
    if let Some(at) = targets.clone().position(|target| target.layout().may_overlap_itself()) {
        let name = names.get(at).map_or("the output", String::as_str);
        return mismatch(&format!(
            "{name} has elements that share memory, as an expanded tensor does"
        ));
    }
    match find_overlap(targets).map(|(a, b)| (names.get(a), names.get(b))) {
        Some((Some(a), Some(b))) => mismatch(&format!("{a} and {b} share memory")),
        Some(_) => mismatch("two parts of the output share memory"),
        None => Ok(()),
    }
}

fn mismatch<T>(why: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Mismatch, why))
}
