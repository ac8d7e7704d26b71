"""Gives a test process a device: a real GPU, or one of the two doubles."""

import contextlib
import threading

import torch

import tensorway as tw

DEVICE = None
"""The type of this process's device."""


def install(library):
    """`library` is a build of the stand-in driver, or ``None`` for a real GPU."""
    global DEVICE
    DEVICE = "toy" if library else "cuda"
    if library:
        from support.doubles import device

        device.install(library)


def module():
    return torch.get_device_module(DEVICE)


def driver():
    return module().driver


def breaches():
    return driver()["breaches"] if DEVICE == "toy" else 0


def sample(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def to_device(tensor):
    return tensor.to(DEVICE)


def assert_same(got, expected):
    got = got.detach().cpu()
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    bits = [each.contiguous().view(-1).view(torch.uint8) for each in (got, expected)]
    assert torch.equal(*bits)


def delay(seconds=0.2):
    """Has the current stream do nothing for a while."""
    if DEVICE == "cuda":
        torch.cuda._sleep(int(seconds * 2e9))
    else:
        module().current_stream().queue(lambda: threading.Event().wait(seconds))


@contextlib.contextmanager
def side_stream():
    with module().stream(stream := module().Stream()):
        yield stream


def block():
    """Stops the current stream of a double until the result is set."""
    module().current_stream().queue((gate := threading.Event()).wait)
    return gate


def used():
    """The bytes of the tensors that are alive on the device."""
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    module().current_stream().synchronize()
    return module().used


def free(tensor):
    if DEVICE == "cuda":
        tensor.untyped_storage().resize_(0)
    else:
        module().free(tensor)


@contextlib.contextmanager
def room_for(nbytes):
    """Leaves the device about this much memory."""
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    else:
        module().capacity = used() + nbytes
    try:
        yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
        else:
            module().capacity = 1 << 40


def latest():
    """The path of the latest transfer, and why it was no better."""
    return tw.stats().transfers[-1].path, tw.stats().transfers[-1].fallback


def put(count, seed=0, **options):
    return tw.put(to_device(sample(count, seed)), **options)


def check(ref, count, seed=0, **options):
    assert_same(tw.get(ref, **options), sample(count, seed))
    return latest()
