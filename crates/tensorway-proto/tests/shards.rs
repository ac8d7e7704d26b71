//! Plans over random tilings are carried out on made-up bytes, and compared with plain indexing.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorway_proto::layout::Layout;
use tensorway_proto::shards::{Axis, Builder, Index, Memo, Pick, Read, Refusal, Shard, Window};

const ITEM: usize = 2;

#[derive(Clone, Debug)]
struct Piece {
    offset: Vec<usize>,
    shape: Vec<usize>,
    transposed: bool,
}

fn strides(shape: &[usize], transposed: bool) -> Vec<usize> {
    let stride = |dim: usize| if transposed { &shape[..dim] } else { &shape[dim + 1..] };
    (0..shape.len()).map(|dim| stride(dim).iter().product()).collect()
}

fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    let Some((&last, outer)) = shape.split_last() else { return vec![Vec::new()] };
    let extend = |index: Vec<usize>| (0..last).map(move |at| [&index[..], &[at]].concat());
    indices(outer).into_iter().flat_map(extend).collect()
}

fn dot(index: &[usize], strides: &[usize]) -> usize {
    index.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

/// Splits one piece after another, unevenly and perhaps into an empty one, or replicates it.
fn tile(whole: &[usize], moves: &[(usize, usize, usize, bool)]) -> Vec<Piece> {
    let offset = vec![0; whole.len()];
    let mut pieces = vec![Piece { offset, shape: whole.into(), transposed: false }];
    for &(which, dim, at, transposed) in moves.iter().filter(|_| !whole.is_empty()) {
        let (which, dim) = (which % pieces.len(), dim % whole.len());
        let mut rest = Piece { transposed, ..pieces[which].clone() };
        let at = at % (rest.shape[dim] + 1);
        (pieces[which].shape[dim], rest.offset[dim]) = (at, rest.offset[dim] + at);
        rest.shape[dim] -= at;
        pieces.push(rest);
    }
    let twin = |&(which, .., transposed): &(usize, usize, usize, bool)| Piece {
        transposed: !transposed,
        ..pieces[which % pieces.len()].clone()
    };
    let replicas: Vec<_> = moves.iter().step_by(3).map(twin).collect();
    [pieces, replicas].concat()
}

fn index(whole: &[usize], pieces: &[Piece]) -> Result<Index, Vec<Refusal>> {
    let mut builder = Builder::new(1);
    for Piece { offset, shape, transposed } in pieces {
        let strides = &strides(shape, *transposed);
        let (dtype, replica) = ("u16", None);
        builder.add(Shard {
            tensor: 0,
            buffer: 7,
            dtype,
            whole,
            offset,
            shape,
            strides,
            start: 0,
            replica,
        });
        builder.end_source();
    }
    builder.finish()
}

/// Each element is its own place in the whole.
fn bytes_of(whole: &[usize], Piece { offset, shape, transposed }: &Piece) -> Vec<u8> {
    let mut elements = vec![0u16; shape.iter().product()];
    for index in indices(shape) {
        let global = dot(&index, &strides(whole, false)) + dot(offset, &strides(whole, false));
        elements[dot(&index, &strides(shape, *transposed))] = global as u16;
    }
    elements.into_iter().flat_map(u16::to_le_bytes).collect()
}

fn places(layout: &Layout, lowest: usize) -> Vec<usize> {
    let each = layout.walk(0..layout.len()).flat_map(|runs| {
        (0..runs.run * runs.count).map(move |byte| {
            runs.first.wrapping_add_signed((byte / runs.run) as isize * runs.step) + byte % runs.run
        })
    });
    each.map(|at| lowest + at).collect()
}

fn shapes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..7usize, 0..6)
}

fn moves() -> impl Strategy<Value = Vec<(usize, usize, usize, bool)>> {
    prop::collection::vec(any::<(usize, usize, usize, bool)>(), 0..12)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 600, ..Default::default() })]

    #[test]
    fn a_plan_writes_each_wanted_byte_once_and_no_other(
        whole in shapes(), moves in moves(), crop in any::<[(u8, u8, u8); 5]>(),
        (transposed, turn) in any::<(bool, usize)>(), slabs in 1..5usize,
    ) {
        let pieces = tile(&whole, &moves);
        let axis = |(&len, (start, count, step)): (&usize, (u8, u8, u8))| {
            let (start, step) = (usize::from(start) % len.max(1), 1 + usize::from(step % 5 / 2));
            let most = (len - start).div_ceil(step);
            Axis { start, count: most - usize::from(count) % most.max(1), step, stride: 0 }
        };
        let mut axes: Vec<_> = whole.iter().zip(crop).map(axis).collect();
        let shape: Vec<_> = axes.iter().map(|axis| axis.count).collect();
        // Every other element of the target is not the window's.
        let landed: Vec<_> = strides(&shape, transposed).iter().map(|at| 2 * ITEM * at).collect();
        axes.iter_mut().zip(&landed).for_each(|(axis, &stride)| axis.stride = stride as isize);

        let mut expected = vec![Vec::new(); 2 * ITEM * shape.iter().product::<usize>()];
        for at in indices(&shape) {
            let global: Vec<_> = at.iter().zip(&axes).map(|(at, a)| a.start + at * a.step).collect();
            let element = (dot(&global, &strides(&whole, false)) as u16).to_le_bytes();
            (0..ITEM).for_each(|byte| expected[dot(&at, &landed) + byte].push(element[byte]));
        }
        let mut written = vec![Vec::new(); expected.len()];
        let (index, window) = (index(&whole, &pieces).unwrap(), Window { item: ITEM, axes, cast: None });
        for (origin, slab) in window.slabs(slabs).unwrap() {
            let mut memo = Memo::default();
            let carry_out = |pick: Pick| {
                let Read { buffer, copy } = index.read(0, (&slab, &mut memo), pick).unwrap();
                let bytes = bytes_of(&whole, &pieces[pick.source as usize]);
                let from = places(&copy.from.layout_within(bytes.len()).unwrap(), copy.from.first);
                let to = places(&copy.to, (origin + copy.at) as usize);
                assert_eq!((buffer, from.len()), (7, to.len()));
                from.into_iter().zip(to).for_each(|(from, to)| written[to].push(bytes[from]));
            };
            index.plan(0, &slab, |owners, _, _| owners[turn % owners.len()], carry_out).unwrap();
        }
        prop_assert_eq!(written, expected);
    }

    #[test]
    fn shards_are_accepted_only_if_they_tile(
        whole in prop::collection::vec(1..6usize, 1..4), moves in moves(),
        (which, dim, change) in any::<(usize, usize, u8)>(),
    ) {
        let mut pieces = tile(&whole, &moves);
        let (which, dim) = (which % pieces.len(), dim % whole.len());
        match change % 3 {
            0 => pieces[which].offset[dim] += 1,
            1 => pieces[which].shape[dim] += 1,
            _ => pieces[which].shape[dim] /= 2,
        }
        let mut holders = std::collections::HashMap::<_, std::collections::HashSet<_>>::new();
        for Piece { offset, shape, .. } in &pieces {
            for index in indices(shape) {
                let global: Vec<_> = index.iter().zip(offset).map(|(a, b)| a + b).collect();
                holders.entry(global).or_default().insert((offset, shape));
            }
        }
        let all = indices(&whole);
        let tiles = holders.len() == all.len()
            && all.iter().all(|index| holders.get(index).is_some_and(|boxes| boxes.len() == 1));
        prop_assert_eq!(index(&whole, &pieces).is_ok(), tiles);
    }
}

#[test]
fn a_window_that_leaves_its_tensor_has_no_plan() {
    let index = index(&[4], &tile(&[4], &[(0, 0, 2, false)])).unwrap();
    let axes = vec![Axis { start: 1, count: 4, step: 1, stride: 2 }];
    let window = Window { item: ITEM, axes, cast: None };
    assert_eq!(index.plan(0, &window, |owners, _, _| owners[0], drop), None);
}
