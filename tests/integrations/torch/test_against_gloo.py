"""Seeded calls through torch.distributed, whose results must be Gloo's and torch's own."""

import functools
import math
import random

import pytest
import torch
import torch.distributed as dist

from support import torch_versions

pytest_plugins = ["support.torch_ranks"]

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64]
COUNTS = [0, 1, 2, 7, 64, 255, 1000, 4097] * 3 + [33_333, 150_001]

FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def ops_of(dtype):
    if dtype.is_complex:
        return ["SUM"]
    extra = ["AVG"] if dtype.is_floating_point else ["BAND", "BOR", "BXOR"]
    return ["SUM", "PRODUCT", "MIN", "MAX", *extra]


class Case:
    """Every rank can work out every rank's input, and so what the result has to be."""

    def __init__(self, seed, rank, size, dtype, op):
        draw = random.Random(seed)
        self.seed, self.rank, self.size, self.dtype, self.op_name = seed, rank, size, dtype, op
        self.op = getattr(dist.ReduceOp, op)
        self.count, self.root = draw.choice(COUNTS), draw.randrange(size)
        self.is_async = draw.random() < 0.5
        self.has_nans = dtype.is_floating_point and draw.random() < 0.5
        self.splits = [[draw.randint(0, self.count) for _ in range(size)] for _ in range(size)]
        self.input = functools.cache(self._input)

    def _input(self, rank, part=0):
        """Integers overflow. Floats are small whole numbers, so that order does not matter."""
        source = torch.Generator().manual_seed(self.seed * 100 + rank * 10 + part)
        if self.dtype in INTEGERS:
            low, high = torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max
            return torch.randint(low, high, [self.count], generator=source, dtype=self.dtype)
        numbers = torch.randint(-3, 4, [2, self.count], generator=source).float()
        if self.has_nans:
            numbers[0, rank::7], numbers[0, rank::11] = math.nan, math.inf * (-1) ** rank
        if self.dtype is torch.bool:
            return numbers[0] > 0
        return torch.complex(*numbers) if self.dtype.is_complex else numbers[0].to(self.dtype)

    def inputs(self, part=0):
        return [self.input(rank, part) for rank in range(self.size)]

    def parts(self):
        return [self.input(self.rank, part).clone() for part in range(self.size)]

    def mine(self):
        return self.input(self.rank).clone()

    def room(self, parts=1):
        return torch.ones(parts * self.count, dtype=self.dtype)

    def reduced(self, part=0):
        total = functools.reduce(FOLDS[self.op_name], self.inputs(part))
        return total / self.size if self.op_name == "AVG" else total

    def gloo_is_right(self, call):
        """Gloo has no int16, counts in bools, and lets the order decide on a NaN in min and max.

        In an older torch it has no `all_to_all` either.
        """
        if self.dtype is torch.int16 or (call is all_to_all and torch_versions.IS_OLD):
            return False
        if call not in REDUCTIONS:
            return True
        is_count = self.dtype is torch.bool and self.op_name == "SUM"
        return not is_count and not (self.has_nans and self.op_name in ("MIN", "MAX"))


# Each makes a call with `run`, and gives its output and what that has to be.


def all_reduce(case, run):
    run(dist.all_reduce, out := case.mine(), case.op)
    return out, case.reduced()


def reduce(case, run):
    run(dist.reduce, out := case.mine(), op=case.op, group_dst=case.root)
    return (out, case.reduced()) if case.rank == case.root else (out[:0], out[:0])


def reduce_scatter(case, run):
    run(dist.reduce_scatter, out := case.room(), case.parts(), case.op)
    return out, case.reduced(case.rank)


def reduce_scatter_single(case, run):
    run(torch_versions.reduce_scatter_single, out := case.room(), torch.cat(case.parts()), case.op)
    return out, case.reduced(case.rank)


def broadcast(case, run):
    run(dist.broadcast, out := case.mine(), group_src=case.root)
    return out, case.input(case.root)


def all_gather(case, run):
    run(dist.all_gather, outs := [case.room() for _ in range(case.size)], case.mine())
    return torch.cat(outs), torch.cat(case.inputs())


def all_gather_single(case, run):
    run(torch_versions.all_gather_single, out := case.room(case.size), case.mine())
    return out, torch.cat(case.inputs())


def gather(case, run):
    outs = [case.room() for _ in range(case.size)] if case.rank == case.root else None
    run(dist.gather, case.mine(), outs, group_dst=case.root)
    return (torch.cat(outs), torch.cat(case.inputs())) if outs else (case.room(0), case.room(0))


def scatter(case, run):
    parts = case.parts() if case.rank == case.root else None
    run(dist.scatter, out := case.room(), parts, group_src=case.root)
    return out, case.input(case.root, case.rank)


def all_to_all(case, run):
    run(dist.all_to_all, outs := [case.room() for _ in range(case.size)], case.parts())
    return torch.cat(outs), torch.cat(case.inputs(case.rank))


def all_to_all_single(case, run):
    sent, received = case.splits[case.rank], [splits[case.rank] for splits in case.splits]
    tensor = torch.cat([part[:count] for part, count in zip(case.parts(), sent, strict=True)])
    out = torch.ones(sum(received), dtype=case.dtype)
    run(dist.all_to_all_single, out, tensor, received, sent)
    pairs = zip(case.inputs(case.rank), received, strict=True)
    return out, torch.cat([part[:count] for part, count in pairs])


REDUCTIONS = [all_reduce, reduce, reduce_scatter, reduce_scatter_single]
MOVES = [broadcast, all_gather, all_gather_single, gather, scatter, all_to_all, all_to_all_single]
# torch hands these to a backend as complex numbers, which Gloo does not take.
NOT_AS_REAL = [reduce, reduce_scatter, reduce_scatter_single, gather]


def bits(tensor):
    """Which NaN comes out of a sum is up to the processor."""
    if tensor.is_floating_point():
        tensor = tensor.masked_fill(tensor.isnan(), math.nan)
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def compare(rank, size):
    gloo = dist.new_group(backend="gloo")
    calls = [(call, dtype, op) for call in REDUCTIONS for dtype in DTYPES for op in ops_of(dtype)]
    calls += [(call, dtype, "SUM") for call in MOVES for dtype in DTYPES]
    wrong, compared = [], 0
    for index, (call, dtype, op) in enumerate(calls):
        case = Case(1000 * size + index, rank, size, dtype, op)

        def run(group, function, *args, is_async=case.is_async, **kwargs):
            if work := function(*args, **kwargs, group=group, async_op=is_async):
                work.wait()

        name = f"{call.__name__} {op} of {case.count} x {dtype}, seed {case.seed}"
        ours, expected = call(case, functools.partial(run, None))
        if not torch.equal(bits(ours), bits(expected)):
            wrong.append(f"{name}: not torch's")
        if case.gloo_is_right(call) and not (dtype.is_complex and call in NOT_AS_REAL):
            compared += 1
            if not torch.equal(bits(ours), bits(call(case, functools.partial(run, gloo))[0])):
                wrong.append(f"{name}: not Gloo's")
    return wrong, compared


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_collective_gives_the_bits_that_gloo_and_torch_give(make_world, size):
    for wrong, compared in make_world(size)(compare, size):
        assert wrong == []
        assert compared > 250


def with_lists(rank, group):
    """What each call with two tensors for each rank puts in its outputs, unless it is refused."""

    def pair():
        return [torch.tensor([3, 5 + rank]), torch.tensor([6 + rank, 12])]

    def room(count):
        return [torch.zeros(2, dtype=torch.int64) for _ in range(count)]

    def options(kind, **fields):
        made = getattr(torch._C._distributed_c10d, f"{kind}Options")()
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    def at_root(lists):
        return lists if rank == 0 else []

    ops = [getattr(dist.ReduceOp, op) for op in FOLDS if op != "AVG"]
    calls = [("allreduce", pair(), options("Allreduce", reduceOp=op)) for op in ops]
    calls += [
        ("allreduce", pair()[:1] * 2),
        ("allreduce", [tensor.to_sparse() for tensor in pair()]),
        ("allreduce", [torch.ones(2), torch.ones(3)]),
        ("broadcast", pair(), options("Broadcast", rootRank=1, rootTensor=1)),
        ("broadcast", pair()[:1], options("Broadcast", rootTensor=1)),
        ("allgather", [room(6), room(6)], pair()),
        ("allgather", [room(3), room(3)], pair()),
        ("reduce", pair(), options("Reduce")),
        ("gather", at_root([room(3), room(3)]), pair(), options("Gather")),
        ("scatter", pair(), at_root([room(3), room(3)]), options("Scatter")),
        ("reduce_scatter", pair(), [room(3), room(3)], options("ReduceScatter")),
        ("send", pair(), (rank + 1) % 3, 0),
        ("recv", pair(), (rank + 1) % 3, 0),
    ]
    found = []
    for name, outputs, *rest in calls:
        try:
            getattr(group, name)(outputs, *rest).wait()
        except RuntimeError:
            found.append((name, "refused"))
        else:
            flat = [t for entry in outputs for t in (entry if isinstance(entry, list) else [entry])]
            found.append((name, [tensor.to_dense().tolist() for tensor in flat]))
    return found


def test_lists_of_tensors_give_what_gloo_gives_or_are_refused_as_gloo_refuses_them(make_world):
    def check(rank):
        assert with_lists(rank, dist.group.WORLD) == with_lists(
            rank, dist.new_group(backend="gloo")
        )

    make_world(3)(check)


def test_an_average_of_the_largest_and_smallest_bfloat16_is_that_number(make_world):
    def check(rank):
        info = torch.finfo(torch.bfloat16)
        for repeats in 1, 50_000:
            numbers = torch.tensor([info.max, -3e38, info.tiny, 2**-133] * repeats).bfloat16()
            dist.all_reduce(mean := numbers.clone(), dist.ReduceOp.AVG)
            assert torch.equal(mean, numbers)

    for size in 2, 3, 4:
        make_world(size)(check)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_rounding_loses_no_more_than_on_gloo_and_is_the_same_on_every_rank(make_world, size):
    def measure(rank):
        gloo, found = dist.new_group(backend="gloo"), {}
        for dtype in FLOATS[:3]:
            for count in 2000, 300_000:
                source = torch.Generator().manual_seed(count)
                inputs = torch.randn(size, count, generator=source).to(dtype)
                for op, exact in ("SUM", inputs.double().sum(0)), ("AVG", inputs.double().mean(0)):
                    ours, theirs = inputs[rank].clone(), inputs[rank].clone()
                    dist.all_reduce(ours, getattr(dist.ReduceOp, op))
                    dist.all_reduce(theirs, getattr(dist.ReduceOp, op), gloo)
                    errors = [(got - exact).abs().mean().item() for got in (ours, theirs)]
                    found[dtype, count, op] = *errors, bits(ours).numpy().tobytes()
        return found

    first, *others = make_world(size)(measure)
    assert all(other == first for other in others)
    for case, (ours, theirs, _) in first.items():
        # Another order of additions rounds other elements, which moves the mean a little.
        assert ours <= 1.1 * theirs, case
