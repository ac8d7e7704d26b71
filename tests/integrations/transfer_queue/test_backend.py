"""The backend of TransferQueue, and stores whose units are Ray actors."""

import asyncio
import contextlib
import importlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict
from transfer_queue.storage.simple_storage import SimpleStorageUnit
from transfer_queue.utils.zmq_utils import process_zmq_server_info

import tensorway as tw
import tensorway.ray
from support.cluster import node, run
from support.processes import eventually, has_ended, is_stopped
from support.queues import every_kind, in_full, jagged, running, store_of
from support.samples import MIB
from support.stores import filled, pid_of, used

KEYS = ["a", "b", "c"]


def test_a_wrong_config_is_named_and_leaves_no_controller(cluster):
    backend = importlib.import_module("tensorway.transfer_queue")
    config = {"backend": {"storage_backend": "Tensorway", "Tensorway": {"nodes": ["nowhere"]}}}
    with pytest.raises(tw.ConfigError, match="no live node has 'nowhere'"):
        tq.init(OmegaConf.create(config))
    with pytest.raises(ValueError, match="Failed to look up"):
        ray.get_actor("TransferQueueController", namespace="transfer_queue")
    # A controller takes seconds to start, so these do without one.
    for options, message in [
        ({"size": 1}, "no option 'size'; its options are capacity, nodes"),
        ({"wait": "yes"}, "wait is 'yes'"),
        ({"timeout": "soon"}, "timeout"),
        ({"nodes": 2}, "nodes is 2"),
        ({"copies": 0}, "copies is 0"),
        ({"copies": True}, "copies is True"),
        ({"spill": ["/tmp"]}, "spill is"),
        ("64GiB", "must be a mapping"),
    ]:
        with pytest.raises(tw.ConfigError, match=message):
            backend._startup._start(OmegaConf.create({"backend": {"Tensorway": options}}))


def test_units_run_on_the_nodes_named_and_end_with_their_store(far_actor):
    with pytest.raises(tw.ConfigError, match=r"unit on .* could not start: .*spill to /proc/x"):
        tensorway.ray.start_store(nodes="host1", spill="/proc/x")
    with tensorway.ray.start_store("4MiB", nodes="host2") as store:
        store.put({"a": filled(1, MIB)})
        assert run(far_actor, lambda: store.get("a").sum()) == MIB
        assert run(far_actor, lambda: tw.stats().transfers[-1].path) == "shm"
        (unit,) = store.stats()
    eventually(lambda: has_ended(pid_of(unit)))


@pytest.mark.slow
def test_a_node_that_joins_gets_a_unit_and_the_copies_that_outlive_the_first(cluster, hosts):
    with contextlib.ExitStack() as stack:
        named = stack.enter_context(tensorway.ray.start_store("4MiB", nodes=["host1"]))
        store = stack.enter_context(tensorway.ray.start_store("4MiB"))
        store.put({"a": filled(1, MIB)})
        before = store.stats()
        stack.enter_context(node(cluster, host=3))
        eventually(lambda: len(store.stats()) == len(before) + 1, 120)
        for unit in before:
            eventually(lambda: sum(unit.values for unit in store.stats()) == 2)
            os.kill(pid_of(unit), signal.SIGKILL)
            eventually(lambda dead=unit: dead.name not in [unit.name for unit in store.stats()])
        assert store.get("a").sum() == MIB and len(named.stats()) == 1
        # Their nodes are alive, and so get new ones.
        eventually(lambda: len(store.stats()) == len(before) + 1, 120)


@pytest.mark.slow
def test_a_store_starts_without_a_dead_node_that_ray_still_lists(cluster, hosts, caplog):
    with node(cluster, host=4):
        pass
    with tensorway.ray.start_store("4MiB", nodes=["host1", "host4"]) as store:
        store.put({"a": filled(1, MIB)})
        assert store.get("a").sum() == MIB and len(store.stats()) == 1
    assert "(198.18.0.4) could not start" in caplog.text


class TestARunningQueue:
    """They share one controller and two units, which the last tests end."""

    @pytest.fixture(scope="class")
    @classmethod
    def config(cls, far_actor):
        sampler = tq.GRPOGroupNSampler(n_samples_per_prompt=2)
        with running(sampler, capacity="8MiB", nodes=["host1", "host2"]) as config:
            yield config

    @pytest.fixture
    def client(self, config):
        client = tq.get_client()
        yield client
        for partition in client.get_partition_list():
            client.clear_partition(partition)
        assert not any(used(store_of(config)))

    def test_every_field_and_its_schema_are_as_on_the_default_backend(self, config, client):
        unit = SimpleStorageUnit.options(num_cpus=0).remote(
            config=dict(config.backend.SimpleStorage)
        )
        default = tq.TransferQueueClient("default", config.controller.zmq_info)
        zmq_info = process_zmq_server_info({"unit": unit})
        default.initialize_storage_manager("SimpleStorage", {"zmq_info": zmq_info})
        seen = []
        for name, each in ("theirs", default), ("ours", client):
            each.put(every_kind(), each.kv_retrieve_meta(KEYS, name, create=True))
            metas = [each.kv_retrieve_meta(keys, name) for keys in (KEYS, ["c", "a", "c"], ["b"])]
            seen.append([(meta.field_schema, in_full(each.get_data(meta))) for meta in metas])
        default.close()
        ray.kill(unit)
        assert seen[1] == seen[0]

    def test_a_nested_tensordict_comes_back_as_one(self, client):
        data = TensorDict({"inner": {"x": torch.randn(3, 2)}}, 3)
        tq.kv_batch_put(KEYS, "p", data)
        assert in_full(tq.kv_batch_get(KEYS, "p")) == in_full(data)

    def test_a_process_that_never_imported_us_attaches_and_writes_to_both_nodes(
        self, config, client, spawn, cluster
    ):
        rows = [torch.randn(n * 50_000) for n in (1, 2, 3)]
        tq.kv_batch_put(KEYS[:2], "p", TensorDict({"x": jagged(rows[:2])}, 2))

        def work():
            ray.init(cluster, _node_ip_address="198.18.0.2", log_to_driver=False)
            tq.init()
            tq.kv_put("c", "p", {"x": rows[2]})
            return [row.clone() for row in tq.kv_batch_get(KEYS, "p")["x"].unbind()]

        far = spawn(host=2)
        assert all(map(torch.equal, far(work), rows))
        far.kill()
        assert used(store_of(config)) == [1_200_000, 1_200_000]
        assert all(map(torch.equal, tq.kv_batch_get(KEYS, "p")["x"].unbind(), rows))

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_streaming_loader_gets_the_samplers_groups(self, config, client, workers):
        meta = client.get_meta(["x"], 8, "p", mode="insert")
        meta.reorder(sorted(range(8), key=meta.global_indexes.__getitem__))
        rows = {index: torch.full((index + 1,), index) for index in meta.global_indexes}
        client.put(TensorDict({"x": jagged(rows.values())}, 8), meta)
        dataset = tq.StreamingDataset(config, 2, 2, ["x"], "p", f"task {workers}", 0)
        data, meta = next(iter(tq.StreamingDataLoader(dataset, num_workers=workers)))
        first, second = meta.global_indexes
        assert second == first + 1
        assert in_full(data["x"]) == in_full(jagged([rows[first], rows[second]]))
        if dataset._tq_client:
            dataset._tq_client.close()

    def test_a_parser_changes_what_is_stored_and_not_the_callers_data(self, client):
        def parse(fields):
            fields["x"] += 1
            fields["url"] = [torch.zeros(len(url)) for url in fields["url"]]
            return fields

        data = TensorDict({"x": torch.zeros(3), "url": NonTensorStack("a", "bb", "ccc")}, 3)
        tq.kv_batch_put(KEYS, "p", data, data_parser=parse)
        with pytest.raises(tw.MismatchError, match=r"given \['url', 'x'\], but gave \['x'\]"):
            tq.kv_batch_put(KEYS, "p", data, data_parser=lambda fields: {"x": fields["x"]})
        got = tq.kv_batch_get(KEYS, "p")
        assert got["x"].tolist() == [1] * 3 and not data["x"].any()
        assert got["url"].offsets().tolist() == [0, 1, 3, 6]

    def test_a_batch_that_does_not_fit_leaves_no_field_behind(self, config, client):
        data = TensorDict({"small": torch.ones(3), "large": torch.ones(3, MIB)}, 3)
        with pytest.raises(tw.CapacityError) as caught:
            tq.kv_batch_put(KEYS, "p", data)
        assert (caught.value.used, caught.value.wanted) == (0, 12 * MIB + 12)
        assert client.kv_retrieve_meta(KEYS, "p").field_names == []

    def test_a_sample_cleared_since_its_lookup_raises_transfer_queues_own_error(self, client):
        meta = client.put(TensorDict({"x": torch.ones(2)}, 2), partition_id="p")
        client.clear_samples(meta[1])
        gone = str(meta.global_indexes[1])
        with pytest.raises(tq.StorageKeyNotFoundError, match=f"field 'x' of '{gone}'") as caught:
            client.get_data(meta)
        assert caught.value.keys == [gone]

    @pytest.mark.parametrize("partition", ["p", "another"])
    def test_a_stale_lookup_never_reads_the_sample_that_took_its_index(self, client, partition):
        put = client.put(
            TensorDict({"x": torch.ones(1)}, 1), client.kv_retrieve_meta(["a"], "p", True)
        )
        found = client.kv_retrieve_meta(["a"], "p")
        client.put(TensorDict({"x": torch.full((1,), 2.0), "y": torch.ones(1)}, 1), found.copy())
        assert client.get_data(put)["x"].tolist() == [2]
        client.clear_samples(put)
        taken = []
        while put.global_indexes[0] not in taken:
            new = client.put(TensorDict({"x": torch.full((1,), 3.0)}, 1), partition_id=partition)
            taken += new.global_indexes
        for stale in put, found:
            with pytest.raises(tq.StorageKeyNotFoundError):
                client.get_data(stale)
        if partition != "p":
            client.clear_samples(found)
        assert client.get_data(new)["x"].tolist() == [3]

    @pytest.mark.parametrize("parser", [None, lambda fields: fields])
    def test_rows_of_one_length_keep_their_ragged_dimension(self, client, tmp_path, parser):
        values, offsets = torch.arange(45).reshape(3, 15), torch.tensor([0, 5, 10, 15])
        ids = torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=2)
        tq.kv_batch_put(KEYS, "p", TensorDict({"ids": ids}, 3), data_parser=parser)
        for _ in range(2):
            assert torch.equal(tq.kv_batch_get(KEYS, "p")["ids"].values(), values)
            assert torch.equal(tq.kv_batch_get("b", "p")["ids"].offsets(), offsets[:2])
            tq.save_checkpoint(tmp_path / "saved")
            tq.load_checkpoint(tmp_path / "saved")

    def test_a_checkpoint_beside_a_writer_has_each_samples_own_data(self, client, tmp_path):
        stop = threading.Event()

        def write():
            for n in itertools.count():
                row = torch.full((1, 1000), n)
                tq.kv_batch_put([str(n)], "p", TensorDict({"x": row, "y": row}, 1))
                if n >= 8:
                    tq.kv_clear(str(n - 8), "p")
                if stop.is_set():
                    return

        with ThreadPoolExecutor() as threads:
            writer = threads.submit(write)
            try:
                eventually(lambda: len(tq.kv_list().get("p", ())) >= 8)
                for n in range(4):
                    tq.save_checkpoint(tmp_path / str(n))
            finally:
                stop.set()
            writer.result()
        for n in range(4):
            tq.load_checkpoint(tmp_path / str(n))
            # The one sample that was being put or cleared has no fields, as it had none then.
            metas = {key: client.kv_retrieve_meta([key], "p") for key in tq.kv_list()["p"]}
            samples = {
                key: client.get_data(meta) for key, meta in metas.items() if meta.field_names
            }
            assert len(samples) >= 8
            for key, sample in samples.items():
                assert all((sample[field].values() == int(key)).all() for field in "xy")

    def test_a_damaged_file_of_the_controller_leaves_the_queue_as_it_was(self, client, tmp_path):
        tq.kv_put("saved", "p", {"x": torch.tensor(1)})
        tq.save_checkpoint(tmp_path / "saved")
        tq.kv_clear("saved", "p")
        tq.kv_put("live", "p", {"x": torch.tensor(2)})
        state = tmp_path / "saved" / "controller_state.pkl"
        state.write_bytes(state.read_bytes()[:-20])
        with pytest.raises(tw.MismatchError, match=r"damaged: .*controller_state\.pkl"):
            tq.load_checkpoint(tmp_path / "saved")
        assert tq.kv_batch_get("live", "p")["x"].tolist() == [2]

    def test_the_event_loop_runs_while_a_unit_is_frozen(self, config, client, tmp_path):
        data, manager = TensorDict({"x": torch.ones(2)}, 2), client.storage_manager
        kept, cleared = (client.put(data, partition_id="p") for _ in range(2))
        pid = pid_of(store_of(config).stats()[0])

        async def main():
            os.kill(pid, signal.SIGSTOP)
            rescue = threading.Timer(20, os.kill, (pid, signal.SIGCONT))
            rescue.start()
            calls = [manager.put_data(data, kept), manager.get_data(kept)]
            calls += [manager.clear_data(cleared), manager.save_checkpoint(str(tmp_path))]
            eventually(lambda: is_stopped(pid))
            tasks = list(map(asyncio.ensure_future, calls))
            done, _ = await asyncio.wait(tasks, timeout=0.2)
            rescue.cancel()
            os.kill(pid, signal.SIGCONT)
            return done, await asyncio.gather(*tasks)

        done, (_, got, *_) = asyncio.run(main())
        assert not done and in_full(got) == in_full(data)

    def test_a_checkpoint_has_the_data_even_if_asked_not_to(self, config, client, tmp_path):
        tq.kv_batch_put(KEYS, "p", every_kind())
        before = in_full(tq.kv_batch_get(KEYS, "p"))
        tq.save_checkpoint(tmp_path / "saved", include_storage=False)
        client.clear_partition("p")
        tq.kv_put("later", "q", {"y": torch.ones(5)})
        tq.load_checkpoint(tmp_path / "saved")
        assert in_full(tq.kv_batch_get(KEYS, "p")) == before and "q" not in tq.kv_list()

    def test_samples_outlive_a_unit_and_close_ends_the_other(self, config, tmp_path):
        client = tq.get_client()
        meta = client.put(TensorDict({"x": torch.ones(1, MIB)}, 1), partition_id="p")
        near, far = map(pid_of, store_of(config).stats())
        os.kill(near, signal.SIGKILL)
        tq.save_checkpoint(tmp_path / "saved")
        tq.load_checkpoint(tmp_path / "saved")
        assert client.get_data(meta)["x"].values().sum() == MIB
        tq.close()
        eventually(lambda: has_ended(far))
