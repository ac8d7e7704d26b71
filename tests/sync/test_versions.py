"""`tw.Versions` and `tw.Stream`."""

import asyncio
import itertools
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch

import tensorway as tw
from support.processes import eventually, kept
from support.samples import MIB, is_noise, noise

# So that test processes need not import this module, and with it torch or Ray.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def weights(version, size=1000):
    return {name: np.full(size, version, np.int32) for name in "abc"}


def live():
    return sorted(
        ref.label for ref in tw.stats().refs if ref.nbytes and "mine" in (ref.label or "")
    )


def test_a_replica_gets_the_latest_or_waits_for_a_newer_one(peer):
    with tw.Versions(keep=2, label="mine") as versions:
        peer.start(versions.get)
        assert versions.publish(weights(0)) == 0
        assert peer.result()[0] == 0
        assert [versions.publish(weights(5), version=5), versions.publish(weights(6))] == [5, 6]
        assert live() == ["mine 5", "mine 6"]
        number, value = peer(versions.get, after=0)
        assert number == 6 and (value["c"] == 6).all()
        with pytest.raises(tw.DeadlineError, match="a version after 6"):
            peer(versions.get, after=6, timeout=0.05)
        peer.start(lambda: asyncio.run(versions.get_async(after=6)))
        versions.publish(weights(7), copy=False)
        assert (peer.result()[1]["a"] == 7).all()
        with pytest.raises(tw.ConfigError, match="7 has been published"):
            versions.publish(weights(7), version=7)
        with pytest.raises(TypeError, match=r"see tensorway\.merge"):
            versions.publish([versions.latest()[1]])
        with pytest.raises(tw.ConfigError, match="can cast only"):
            versions.get(after=7, dtype="int8")
        with pytest.raises(tw.ConfigError, match="only the process that made"):
            peer(versions.publish, weights(8))
        peer.start(versions.latest, after=7)
    with pytest.raises(tw.ReleasedError):
        peer.result()
    assert live() == []


@pytest.mark.parametrize("copy", [True, False])
def test_a_replica_never_has_a_mix_however_fast_the_trainer_steps(spawn, copy):
    def train():
        buffers = [{name: torch.zeros(MIB) for name in "abc"} for _ in range(2)]
        for version in itertools.count():
            for tensor in buffers[version % 2].values():
                tensor.fill_(version)
            kept["versions"].publish(buffers[version % 2], copy=copy)
            kept["stop"].wait(0 if copy else 0.02)

    def start():
        kept.update(versions=tw.Versions(), stop=threading.Event())
        threading.Thread(target=train).start()
        return kept["versions"]

    versions, version = spawn()(start), None
    out = {name: torch.zeros(MIB) for name in "abc"}
    for _ in range(40):
        version, _ = versions.get(out=out, after=version)
        assert all((tensor == version).all() for tensor in out.values())


def test_a_late_replica_fetches_from_one_that_has_republished(spawn):
    trainer, replica = spawn(), spawn()

    def publish(value, **options):
        kept["versions"] = tw.Versions()
        kept["versions"].publish(value, **options)
        return kept["versions"]

    def republish(versions):
        version, value = versions.get()
        return publish(value, version=version, copy=False)

    first = trainer(publish, weights(9), version=9)
    second = replica(republish, first)
    trainer.kill()
    with pytest.raises(tw.PeerLostError):
        first.get()
    version, value = second.get()
    assert version == 9 and (value["b"] == 9).all()


def test_a_trainer_can_wait_for_its_replicas_and_withdraw_what_it_has_lent(spawn):
    replica, value = spawn(), weights(0)
    with tw.Versions() as versions:
        ref = tw.put(value, copy=False, readers=1)
        versions.publish(ref)
        assert replica(versions.get, done=True)[0] == 0
        ref.wait(0)
        value["a"][:] = 1
        with pytest.raises(tw.DeadlineError, match="a version after 0"):
            replica(versions.get, timeout=1)
        replica.start(versions.get)
        versions.publish(value, copy=False)
        version, landed = replica.result()
        assert version == 1 and (landed["a"] == 1).all()


def test_a_shard_that_serves_two_versions_outlives_the_first():
    frozen = tw.put({"frozen": np.ones(3)})
    with tw.Versions() as versions:
        heads = [tw.put({"head": np.full(3, step)}) for step in range(2)]
        for head in heads:
            versions.publish(tw.merge([frozen, head]))
        assert {key: value.sum() for key, value in versions.get()[1].items()} == {
            "frozen": 3,
            "head": 3,
        }
        heads[0].wait(0)
    frozen.wait(0)


def test_a_version_lives_on_while_a_replica_has_its_ref(peer, spawn):
    rank = spawn()
    with tw.Versions(label="mine") as versions:
        versions.publish(weights(0))
        peer(lambda: kept.update(ref=versions.latest()[1]))
        for version in 1, 2, 3:
            versions.publish(weights(version))
        assert live() == ["mine 0", "mine 3"]
        assert peer(lambda: tw.get(kept.pop("ref"))["a"][0]) == 0
        eventually(lambda: live() == ["mine 3"])

        # A pickle cannot be counted, so it holds its version until the replica hands on the next.
        for version in 3, 5:
            ref = peer(lambda: versions.latest()[1])
            versions.publish(weights(version + 1))
            versions.publish(weights(version + 2))
            assert rank(tw.get, ref)["a"][0] == version
            expected = [f"mine {version}", f"mine {version + 2}"]
            eventually(lambda expected=expected: live() == expected)
        peer.kill()
        eventually(lambda: live() == ["mine 7"])


def test_a_version_lives_on_while_ray_has_its_ref(actors):
    from support.cluster import run

    engine, rank, _ = actors
    with tw.Versions(label="mine") as versions:
        versions.publish(weights(0))
        ref = run(engine, lambda versions: versions.latest()[1], versions)
        versions.publish(weights(1))
        assert run(rank, tw.get, ref["a"])[0] == 0
        del ref
        eventually(lambda: live() == ["mine 1"])


def test_a_frozen_replica_keeps_a_version_only_for_the_publishers_timeout(spawn):
    trainer, replica = spawn(timeout="1s"), spawn()

    def start():
        kept["versions"] = tw.Versions(label="mine")
        kept["versions"].publish(weights(0))
        return kept["versions"]

    replica(lambda versions: kept.update(ref=versions.latest()[1]), trainer(start))
    replica.freeze()
    trainer(lambda: kept["versions"].publish(weights(1)))
    eventually(lambda: trainer(live) == ["mine 1"])


def test_slow_replicas_neither_fill_the_pool_nor_keep_a_lent_version(spawn):
    def train():
        with tw.Versions() as versions:
            refs = []
            for version in range(12):
                versions.publish(weights(version, 4 * MIB))
                refs.append(versions.latest()[1])
            lent = weights(12)
            versions.publish(lent, copy=False)
            refs.append(versions.latest()[1])
            versions.publish(weights(13))
            lent["a"] += 1
            for ref in refs[0], refs[12]:
                ref.wait(0)
            return tw.get(refs[11]["a"][0]).item()

    assert spawn(pool_limit="256MiB")(train) == 11


def test_a_frozen_rank_holds_up_neither_the_publisher_nor_the_other_ranks(spawn):
    frozen, healthy = spawn(), spawn()

    def put_shards(name):
        return [tw.put({name: np.full(9, step)}, label="mine") for step in range(4)]

    steps = zip(frozen(put_shards, "a"), healthy(put_shards, "b"), strict=True)
    merged = [tw.merge(shards) for shards in steps]
    frozen.freeze()
    with tw.Versions() as versions:
        assert [versions.publish(ref) for ref in merged] == [0, 1, 2, 3]
        eventually(lambda: len(healthy(live)) == 1)
        frozen.thaw()
        eventually(lambda: len(frozen(live)) == 1)


SIZES = [MIB // 3, 0, MIB, 5 * MIB, 7, MIB // 2, MIB // 2, MIB // 2, 2 * MIB] * 3


def test_a_stream_holds_two_buckets_and_lets_its_iterator_reuse_memory(spawn, peer):
    stream, held = tw.Stream(readers=2, bucket="2 MiB", label="mine"), []

    def tensors():
        scratch = np.zeros(max(SIZES), np.uint8)
        for seed, size in enumerate(SIZES):
            scratch[:size] = noise(seed, size)
            yield seed, scratch[:size]
            held.append(sum(ref.nbytes for ref in tw.stats().refs if "mine" in (ref.label or "")))

    def iterate():
        return [(name, is_noise(array, name, SIZES[name])) for name, array in stream.items()]

    def receive():
        out = {seed: np.zeros(size, np.uint8) for seed, size in enumerate(SIZES)}
        stream.receive(out)
        return [(name, is_noise(array, name, SIZES[name])) for name, array in out.items()]

    other = spawn()
    other.start(iterate)
    peer.start(receive)
    stream.send(tensors())
    assert other.result() == peer.result() == [(seed, True) for seed in range(len(SIZES))]
    assert 2 * MIB < max(held) <= 4 * MIB and live() == []
    with pytest.raises(tw.ConfigError, match="sends once"):
        stream.send([])
    with pytest.raises(tw.ReleasedError, match="has moved on"):
        next(stream.items())


def send_in_a_thread(tensors, **options):
    stream = tw.Stream(**options)
    threading.Thread(target=stream.send, args=[tensors], kwargs={"timeout": 30}).start()
    return stream


@pytest.mark.parametrize("bucket", [1, "1MiB"])
@pytest.mark.parametrize("names", ["named_parameters", "state_dict"])
def test_a_stream_lands_in_a_model_with_tied_weights(names, bucket):
    def model():
        layers = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        layers[1].weight = layers[0].weight
        return layers

    trainer, replica = model(), model()
    send_in_a_thread(getattr(trainer, names)(), bucket=bucket).receive(replica.state_dict())
    torch.testing.assert_close(replica.state_dict(), trainer.state_dict(), rtol=0, atol=0)


def test_a_bucket_counts_the_tensors_within_a_value():
    def layers():
        for number in range(8):
            yield number, weights(number, MIB // 12)
            held.append(sum(ref.nbytes for ref in tw.stats().refs if "mine" in (ref.label or "")))

    held = []
    stream = send_in_a_thread(layers(), bucket="1MiB", label="mine")
    assert [layer["c"][-1] for _, layer in stream.items()] == list(range(8))
    assert max(held) <= 2 * MIB


def test_a_stream_says_what_went_wrong_and_whether_out_was_touched(spawn):
    def failing():
        yield from weights(1).items()
        raise OSError("the disk")

    reader, other = spawn(), dict(zip("abd", weights(0).values(), strict=True))
    for out, tensors, error, message, touched in [
        (weights(0), failing(), tw.ReleasedError, "finished or failed|released", True),
        (weights(0), [("a", weights(1)["a"])], tw.MismatchError, r"out\['b'\] is not in the", True),
        ({}, weights(1).items(), tw.MismatchError, r"out\['a'\] is missing", False),
        (other, weights(1), tw.MismatchError, r"\['c'\] is missing; out\['d'\] is not in", False),
        (weights(0, 5), weights(1), tw.MismatchError, r"out\['a'\] is int32 \[5\]", False),
    ]:
        stream = tw.Stream(bucket=1)
        with ThreadPoolExecutor() as threads:
            sending = threads.submit(stream.send, tensors, timeout=30)
            with pytest.raises(error, match=message) as caught:
                reader(stream.receive, out)
            assert caught.value.out_touched == touched
            if not touched:
                assert [name for name, _ in stream.items()] == list("abc")
        assert str(sending.exception() or "") == ("the disk" if error is tw.ReleasedError else "")
    with pytest.raises(tw.DeadlineError, match="0 of 1 readers"):
        tw.Stream().send(weights(1), timeout=0.1)


def _read_until(stream, stop, then):
    got = []
    for name, array in stream.items(timeout=30):
        got.append(is_noise(array, name, MIB))
        if name == stop:
            then()
    return got


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), tw.PeerLostError, "died or failed"),
        (lambda: 1 / 0, tw.PeerLostError, "died or failed"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), tw.DeadlineError, "timed out"),
    ],
    ids=["killed", "raised", "frozen"],
)
def test_the_other_readers_finish_and_the_sender_names_the_one_that_did_not(
    spawn, peer, fault, error, message
):
    stream, other = tw.Stream(readers=2, bucket=MIB, label="mine"), spawn()
    for process in other, peer:
        process(live)  # Its imports must not count against the timeout.
    other.start(_read_until, stream, None, None)
    peer.start(_read_until, stream, 2, fault)
    who = f"pid {peer.pid} {message} at bucket 3; 1 of 2 readers have finished: .*pid {other.pid}$"
    with pytest.raises(error, match=who):
        timeout = 3 if error is tw.DeadlineError else 60
        stream.send(((seed, noise(seed, MIB)) for seed in range(9)), timeout=timeout)
    assert other.result() == [True] * 9 and live() == []


def test_a_stream_goes_on_without_a_reader_that_never_comes():
    stream = tw.Stream(readers=2, bucket=MIB)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(_read_until, stream, None, None)
        with pytest.raises(tw.DeadlineError, match="1 never came; 1 of 2 readers have finished"):
            stream.send(((seed, noise(seed, MIB)) for seed in range(9)), timeout=1)
    assert reading.result() == [True] * 9


def test_a_sender_that_dies_is_named(spawn):
    def send():
        stream = tw.Stream(bucket=1)
        tensors = (("a", np.ones(9)) if step else ("first", np.ones(9)) for step in range(1 << 30))
        threading.Thread(target=stream.send, args=[tensors], daemon=True).start()
        return pickle.dumps(stream)

    sender = spawn()
    items = pickle.loads(sender(send)).items(dtype="float16")
    assert next(items)[0] == "first"
    sender.kill()
    with pytest.raises(tw.PeerLostError, match=f"pid {sender.pid}"):
        list(items)


def test_a_forked_child_neither_publishes_nor_closes(spawn):
    def trainer():
        with tw.Versions() as versions:
            versions.publish(weights(4))
            if not (child := os.fork()):
                try:
                    versions.close()
                    versions.publish(weights(5))
                except tw.ConfigError:
                    os._exit(0)
                finally:
                    os._exit(1)
            return os.waitpid(child, 0)[1], versions.get(timeout=5)[1]["a"][0]

    assert spawn()(trainer) == (0, 4)


def test_a_sender_ends_once_its_last_tensor_is_read_however_large():
    stream = tw.Stream(bucket=1024)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(stream.send, {"a": np.ones(9), "head": np.ones(999)}, timeout=10)
        assert [name for name, _ in itertools.islice(stream.items(), 2)] == ["a", "head"]
        sending.result()


def test_a_stream_refuses_to_drop_a_tensor():
    stream = send_in_a_thread({"a": np.ones(3)})
    with pytest.raises(tw.MismatchError, match=r"out\['a'\] is None"):
        stream.receive({"a": None})
    assert dict(stream.items())["a"].tolist() == [1] * 3
