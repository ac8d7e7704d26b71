"""Settings, limits, statistics and the log. Each test has a process whose settings are new."""

import datetime
import logging
import os

import numpy as np
import pytest
from processes import eventually, kept
from samples import MIB, is_noise, noise

import tensorway as tw


def start_log():
    kept["log"] = []
    handler = logging.Handler()
    handler.emit = lambda record: kept["log"].append((record.levelname, record.getMessage()))
    logging.getLogger("tensorway").addHandler(handler)


def logged(process, level, text):
    """Waits for the messages that hold `text`."""

    def matches():
        return [line for name, line in kept["log"] if name == level and text in line]

    return eventually(lambda: process(matches))


def test_a_wrong_setting_is_named_and_changes_nothing(spawn):
    process = spawn(pool_limit="64MiB")
    wrong = {
        "transports": "pigeon",
        "timeout": -1,
        "pool_limit": "lots",
        "threads": 0,
        "log": "loud",
        "colour": "red",
    }
    for name, value in wrong.items():
        with pytest.raises(tw.ConfigError, match=name):
            process(tw.configure, **{"pool_limit": "1MiB", name: value})
    assert process(tw.stats).pool.limit == 64 * MIB


def test_a_wrong_variable_fails_the_first_call_and_not_the_import(spawn):
    process = spawn(timeout="soon")
    assert process(lambda: tw.__version__)
    with pytest.raises(tw.ConfigError, match=r'TENSORWAY_TIMEOUT.*"soon".*such as 30s'):
        process(tw.put, 0)


def test_a_misspelt_variable_is_a_warning(spawn):
    process = spawn(timout="3s")
    process(start_log)
    process(tw.stats)
    assert logged(process, "WARNING", "TENSORWAY_TIMOUT")


def test_configure_overrides_a_variable_and_only_some_settings_change_later(spawn):
    process = spawn(threads=1, timeout="1h")
    process(tw.configure, threads=3, transports=["tcp"])
    ref = process(tw.put, 0)
    assert process(tw.stats).threads == 3
    with pytest.raises(tw.ConfigError, match="first put or get"):
        process(tw.configure, threads=2)
    process(tw.configure, timeout=datetime.timedelta(milliseconds=50))
    with pytest.raises(tw.DeadlineError):
        process(ref.wait)
    assert tw.get(ref) == 0 and tw.stats().transfers[-1].path == "tcp"


def test_peers_with_no_transport_in_common_are_unreachable(spawn):
    ref = spawn(transports="shm")(tw.put, 0)
    with pytest.raises(tw.UnreachableError, match="TENSORWAY_TRANSPORTS"):
        spawn(transports="tcp")(tw.get, ref)


def test_a_full_pool_refuses_a_put_or_a_get_and_then_recovers(spawn):
    process = spawn(pool_limit="10MiB")
    held = process(lambda: tw.put(noise(1, 8 * MIB)))
    with pytest.raises(tw.CapacityError, match=r"'next' \(4 MiB\).*TENSORWAY_POOL_LIMIT"):
        process(lambda: tw.put(noise(2, 4 * MIB), label="next"))
    with tw.put(noise(3, 4 * MIB)) as ref:
        with pytest.raises(tw.CapacityError, match="the pool is full"):
            process(tw.get, ref)
        assert is_noise(process(tw.get, ref, out=np.empty(4 * MIB, np.uint8)), 3, 4 * MIB)
        held.release()
        assert is_noise(process(tw.get, ref), 3, 4 * MIB)


def test_stats_list_live_refs_and_trim_gives_their_memory_back(spawn):
    process = spawn()
    copied = process(lambda: tw.put(noise(4, 4 * MIB), label="old", readers=2))
    process(lambda: tw.put(noise(5, MIB), copy=False))
    copied.done()
    stats = process(tw.stats)
    assert [(ref.label, ref.nbytes, ref.lent, ref.readers_left) for ref in stats.refs] == [
        ("old", 4 * MIB, False, 1),
        (None, MIB, True, None),
    ]
    assert stats.refs[0].age > stats.refs[1].age > 0 and stats.pool.used == 4 * MIB
    assert process(tw.trim) == 0
    copied.done()
    assert process(tw.trim) == stats.pool.reserved and process(tw.stats).pool.reserved == 0


def test_stats_and_the_log_record_each_transfer(peer):
    peer(start_log)
    peer(tw.configure, log="debug")
    same_host = peer(os.readlink, "/proc/self/ns/net") == os.readlink("/proc/self/ns/net")
    with tw.put(noise(6, MIB), label="first") as ref, tw.put(noise(7, 24)) as other:
        peer(tw.get, [ref, other])
    with pytest.raises(tw.ReleasedError):
        peer(tw.get, ref)
    good, bad = peer(tw.stats).transfers
    assert (good.label, good.values, good.nbytes, good.error) == ("first", 2, MIB + 24, None)
    assert good.path == ("shm" if same_host else "tcp") and good.peer.endswith(f"pid {os.getpid()}")
    assert 0 < good.open_seconds < good.seconds and "released" in bad.error
    assert logged(peer, "DEBUG", "first")


def test_a_fallback_has_a_reason_in_stats_and_in_the_log(spawn):
    def use_up_descriptors():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with pytest.raises(OSError):
            while True:
                os.dup(0)

    source, reader = spawn(), spawn()
    small, large = source(lambda: (tw.put(0), tw.put(noise(8, 8 * MIB), copy=False)))
    reader(start_log)
    reader(tw.get, small)
    source(use_up_descriptors)
    assert is_noise(reader(tw.get, large), 8, 8 * MIB)
    reason = reader(tw.stats).transfers[-1].fallback
    assert "ulimit -n" in reason and logged(reader, "WARNING", reason)


def test_refs_that_pile_up_are_a_warning_and_released_ones_are_not(spawn):
    process = spawn(pool_limit="16MiB")
    process(start_log)
    process(lambda: [tw.put(noise(9, MIB)).release() for _ in range(50)])
    assert process(lambda: kept["log"]) == []
    process(lambda: [tw.put(noise(9, MIB), label=f"step {step}") for step in range(9)])
    (warning,) = logged(process, "WARNING", "unreleased refs keep growing")
    assert "step 0" in warning


@pytest.mark.parametrize(
    ("package", "version", "module"),
    [("torch", "2.9.1+cpu", "tensorway._values.tensors"), ("ray", "2.9.3", "tensorway.ray")],
)
def test_an_old_release_of_torch_or_ray_is_refused_clearly(spawn, package, version, module):
    def pretend():
        import importlib

        importlib.import_module(package).__version__ = version
        importlib.import_module(module)

    with pytest.raises(
        tw.ConfigError, match=rf"needs {package} 2\.\d\d or later, and this is 2\.9"
    ):
        spawn()(pretend)
