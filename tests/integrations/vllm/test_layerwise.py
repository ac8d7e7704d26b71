"""Models with no load plan: any in the oldest vLLM, and one with LoRA in the newest."""

import contextlib

import pytest

import tensorway as tw
from support.processes import kept
from support.vllm_engines import K_PROJ, Engine, greedy, make_model, without
from tensorway.vllm import Sender

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def oldest(hosts):
    with contextlib.closing(Engine(oldest=True)) as engine:
        yield engine


@pytest.mark.parametrize("release", ["newest", "oldest"])
def test_whole_tensors_are_loaded_and_a_gap_stops_the_engine(release, folder, request):
    engine = request.getfixturevalue(release)
    engine.load(folder("qwen2"), enable_lora=release == "newest")
    for seed in (1, 2, 3):
        sender = Sender(model := make_model("qwen2", seed), engine)
        if seed > 1:
            sender.prefetch(workers=1)
        received = engine.received()
        sender.send_weights()
        assert (engine.received() == received) == (seed > 1)
        assert engine.generate() == greedy(model)

    # vLLM keeps the rest of the layer, and the next update must not be mixed with that.
    weights = make_model("qwen2", 4).state_dict()
    for name in K_PROJ, K_PROJ.replace("weight", "bias"):
        with pytest.raises(tw.MismatchError, match=r"qkv_proj\S+ gets only.*may be a mix"):
            engine.send(without(weights, name))
        engine.send((model := make_model("qwen2", len(name))).state_dict())
        assert engine.generate() == greedy(model)
    assert engine.digests() == engine.digests_by_vllm(model.state_dict())

    with pytest.raises(tw.MismatchError, match=r"model\.norm\.weight gets nothing"):
        engine.send(without(weights, "model.norm.weight"))
    with pytest.raises(tw.Error, match="a mix of two versions"):
        engine.generate()


def test_the_oldest_vllm_has_its_own_call_for_trainers(oldest, folder):
    def train(model):
        llm = kept["llm"]
        (engine,) = llm.collective_rpc(lambda worker: type(worker.weight_transfer_engine))
        llm.start_weight_update()
        engine.trainer_send_weights(model.named_parameters(), {"client": llm})
        llm.finish_weight_update()

    oldest.load(folder())
    oldest(train, model := make_model(seed=1))
    assert oldest.generate() == greedy(model)
    oldest(lambda model: Sender(model, kept["llm"]).send_weights("2"), model := make_model(seed=2))
    assert oldest.generate() == greedy(model)

    oldest.start_weight_update()
    with pytest.raises(tw.ConfigError, match="may be a mix"):
        oldest.update_weights({"ref": 7})
    with pytest.raises(tw.Error, match="a mix of two versions"):
        oldest.generate()
