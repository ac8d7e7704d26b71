"""An engine with two tensor-parallel workers, and a trainer that FSDP2 shards over two ranks."""

import pytest
import torch

import tensorway as tw
from support.processes import kept
from support.torch_ranks import World
from support.transfers import sent, since
from support.vllm_engines import greedy, make_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def put_shards(rank, seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = make_model(seed=seed)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    kept["ref"] = tw.put(model.state_dict())
    return kept["ref"]


def own_bytes(model):
    """Without the rows that vLLM pads the vocabulary with, which only makes the test stricter."""
    padding = model.model.embed_tokens.shard_indices.num_org_vocab_padding * 256 * 4
    return sum(parameter.nbytes for parameter in model.parameters()) - padding


def refusal(model):
    with pytest.raises(tw.Error) as caught:
        model.compute_logits(torch.ones(1, 256))
    return str(caught.value)


def test_two_workers_read_their_own_slices_and_fail_together(newest, folder, spawn, tmp_path):
    engine = newest
    engine.load(folder(), tensor_parallel_size=2, load_format="dummy")
    trainer = World([spawn(), spawn()], "gloo", tmp_path / "store", 120)
    own = engine.llm("apply_model", own_bytes)
    for seed in (1, 2, 3):
        with tw.merge(trainer(put_shards, seed)) as ref:
            received, before = engine.received(), sent(1)
            engine.update(ref)
            on_the_wire = since(1, before)["eth0"]
        assert [now - then for now, then in zip(engine.received(), received, strict=True)] == own
        assert sum(own) < on_the_wire < 1.02 * sum(own)
        assert engine.generate() == greedy(model := make_model(seed=seed))

    # Only the second worker's request is bad, and the first must not take new weights alone.
    old, weights = engine.digests(), make_model(seed=4).state_dict()
    with tw.put(weights) as ref:
        engine.start_weight_update()
        with pytest.raises(RuntimeError, match=r"worker 1: .*still has its old weights"):
            engine.update_weights([{"ref": ref.to_token()}, {"ref": None}])
    assert engine.digests() == old and engine.generate() == greedy(model)

    # Only the second worker's read fails, and the first must not serve its new weights.
    def lose_the_connection(worker):
        from tensorway.vllm import _receiver

        def fail_once(*args):
            _receiver.read_slices = read_slices
            raise tw.PeerLostError("connection closed")

        if worker.rank == 1:
            read_slices, _receiver.read_slices = _receiver.read_slices, fail_once

    engine.llm("collective_rpc", lose_the_connection)
    with pytest.raises(RuntimeError, match=r"worker 1: connection closed.*may be a mix"):
        engine.send(weights)
    assert ["a mix of two" in text for text in engine.llm("apply_model", refusal)] == [True, True]
    engine.send(weights)
    assert engine.generate() == greedy(make_model(seed=4))
    assert engine.digests() == engine.digests_by_vllm(weights)
