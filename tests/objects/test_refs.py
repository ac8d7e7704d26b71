"""How long a value lives, and how its ref travels."""

import contextlib
import datetime
import gc
import pickle
import random
import threading

import cloudpickle
import numpy as np
import pytest

import tensorway as tw
from support.samples import MIB, is_noise, noise


def test_the_last_reader_releases_a_value(peer):
    ref = tw.put(noise(1, MIB), readers=3, label="shared")
    assert is_noise(peer(tw.get, ref, done=True), 1, MIB)
    peer(tw.get, ref)
    peer(ref.done)
    with pytest.raises(tw.DeadlineError, match="'shared'"):
        ref.wait(timeout=0.05)
    assert is_noise(tw.get(ref, done=True), 1, MIB)
    peer(ref.wait, timeout=30)
    with pytest.raises(tw.ReleasedError, match=r"'shared' \(1 MiB\).*has been released"):
        peer(tw.get, ref)


def test_any_process_may_release_and_twice_is_harmless(peer):
    ref = peer(lambda: tw.put(noise(2, MIB)))
    ref.release()
    ref.release()
    assert peer(tw.stats).refs == [] and peer(tw.stats).pool.used == 0
    with pytest.raises(tw.ReleasedError):
        tw.get(ref)


def test_a_ttl_releases_a_value():
    brief, lasting = tw.put(1, ttl=0.05), tw.put(2, ttl=datetime.timedelta(days=400))
    brief.wait(timeout=30)
    with pytest.raises(tw.ReleasedError):
        tw.get(brief)
    with lasting:
        assert tw.get(lasting) == 2


def test_a_with_block_releases_even_on_an_error():
    with pytest.raises(ZeroDivisionError), tw.put(np.ones(3)) as ref:
        raise ZeroDivisionError
    with pytest.raises(tw.ReleasedError):
        tw.get(ref)


def test_a_token_still_reads_after_its_ref_is_dropped(peer):
    token = tw.put(noise(3, MIB), copy=False, readers=1).to_token()
    gc.collect()
    assert is_noise(peer(lambda: tw.get(tw.Ref.from_token(token), done=True)), 3, MIB)


def test_a_ref_is_a_small_value_whatever_it_names():
    with tw.put([np.ones(1) for _ in range(5000)], label="many") as ref, tw.put(0) as other:
        for twin in pickle.loads(pickle.dumps(ref)), tw.Ref.from_token(f" '{ref.to_token()}'\n"):
            assert (twin, hash(twin), twin.label, twin.nbytes) == (ref, hash(ref), "many", 40_000)
        assert ref != other and len(cloudpickle.dumps(ref, 5)) == len(pickle.dumps(ref, 5)) < 1000
        with pytest.raises(TypeError):
            iter(ref)


@pytest.mark.parametrize(
    "damage",
    [
        lambda token: token[:-3],
        lambda token: token[3:],
        lambda token: token[:30] + token[29:],
        lambda token: token[:40] + "AB"[token[40] == "A"] + token[41:],
        lambda token: token + "é",
        lambda token: "",
        lambda token: token[:40] + "\udc80" + token[40:],
    ],
)
def test_a_damaged_token_is_a_mismatch_that_does_not_quote_it(damage):
    with tw.put(0) as ref, pytest.raises(tw.MismatchError, match="not a valid token") as raised:
        tw.Ref.from_token(damage(ref.to_token()))
    assert ref.to_token()[50:60] not in str(raised.value)


def test_noise_in_the_token_of_a_part_is_refused_or_changes_nothing():
    draw = random.Random(1)
    with tw.put({"w": noise(0, 9)}) as ref:
        part = ref["w"][2::3]
        token = part.to_token()
        for _ in range(3000):
            at, junk = draw.randrange(len(token)), draw.choices(token + ".:= é\0", k=3)
            damaged = token[:at] + "".join(junk[: draw.randrange(4)]) + token[at + 2 :]
            with contextlib.suppress(tw.MismatchError):
                assert tw.Ref.from_token(damaged) == part


@pytest.mark.parametrize(
    "option",
    [{"readers": 0}, {"ttl": -1}, {"ttl": float("nan")}, {"label": "x" * 2000}],
    ids="".join,
)
def test_a_wrong_option_of_put_is_named(option):
    with pytest.raises(tw.ConfigError, match=next(iter(option))):
        tw.put(0, **option)


def test_get_says_what_it_takes():
    with tw.put(0) as ref:
        with pytest.raises(TypeError, match=r"not str; see Ref\.from_token"):
            tw.get(ref.to_token())
        with pytest.raises(tw.ConfigError, match="timeout is 'soon'"):
            tw.get(ref, timeout="soon")


@pytest.mark.parametrize(
    ("kind", "builtin"),
    [
        (tw.PeerLostError, ConnectionError),
        (tw.UnreachableError, ConnectionError),
        (tw.DeadlineError, TimeoutError),
        (tw.ReleasedError, LookupError),
        (tw.CapacityError, MemoryError),
        (tw.MismatchError, ValueError),
        (tw.ConfigError, ValueError),
    ],
)
def test_an_error_survives_pickling(kind, builtin):
    error = kind("what happened")
    error.out_touched = True
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), twin.out_touched) == (kind, "what happened", True)
    assert isinstance(twin, tw.Error) and isinstance(twin, builtin)


def test_a_wait_with_no_time_still_hears_that_the_value_has_gone(spawn):
    source = spawn()
    ref = source(tw.put, 1)
    ref.release()
    source.freeze()
    threading.Timer(0.02, source.thaw).start()
    ref.wait(0)
    with pytest.raises(tw.ReleasedError):
        tw.get(ref)
