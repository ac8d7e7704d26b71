"""The engine in the newest vLLM, with one worker."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import tensorway as tw
from support.processes import eventually, kept
from support.transfers import run, sent, since
from support.vllm_engines import K_PROJ, Engine, greedy, make_model, nbytes, without
from tensorway.vllm import Sender

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def engine(newest, folder):
    """A Llama with the weights of seed 0, whose updates have been planned."""
    newest.load(folder(), reuse=True)
    newest.send(make_model().state_dict())
    return newest


@contextlib.contextmanager
def slow_link(host, rate="1mbit"):
    """The tiny model would take 45 s to leave `host`. Gives a function that speeds the link up."""

    def limit(rate):
        run(host, f"tc qdisc replace dev eth0 root tbf rate {rate} burst 64kb latency 50ms")

    limit(rate)
    try:
        yield lambda: limit("200mbit")
    finally:
        run(host, "tc qdisc del dev eth0 root")


def half_of(weights, rank):
    """The rows that a rank of two would hold."""

    def shard(whole):
        offset = (rank * len(whole) // 2, 0)[: whole.dim()]
        return tw.Shard(whole.chunk(2)[rank], offset, whole.shape)

    return {name: shard(whole) for name, whole in weights.items()}


def wait_until_sent(host, before, count):
    eventually(lambda: since(host, before)["eth0"] > count, timeout=120)


def test_tokens_equal_transformers_after_each_of_three_updates(engine):
    seen = [engine.generate()]
    for seed in (1, 2, 3):
        model, before = make_model(seed=seed), engine.received()
        Sender(model, engine).send_weights(version=f"step {seed}")
        seen.append(engine.generate())
        assert seen[-1] == greedy(model) and seen[-1] not in seen[:-1]
        assert engine.received()[0] - before[0] == nbytes(model)
        assert engine.llm("get_weight_version") == f"step {seed}"
    assert engine.digests() == engine.digests_by_vllm(model.state_dict())


def test_vllms_factory_makes_a_sender_for_its_own_source_and_client(engine):
    def train(model):
        from vllm.distributed import weight_transfer

        import tensorway.vllm

        weight_transfer.WeightTransferTrainerFactory.trainer_init(
            tensorway.vllm.TrainerInitInfo(rank=0),
            client=weight_transfer.LLMWeightSyncClient(kept["llm"]),
            source=weight_transfer.ModuleSource(model),
        ).send_weights()

    engine(train, model := make_model(seed=1))
    assert engine.generate() == greedy(model)
    engine(lambda model: Sender(model, kept["llm"]).send_weights("b"), model := make_model(seed=2))
    assert (engine.generate(), engine.llm("get_weight_version")) == (greedy(model), "b")


def test_a_refused_update_leaves_the_engine_serving_its_old_weights(engine, spawn):
    weights, old = make_model(seed=1).state_dict(), engine.digests()
    (released := tw.put(weights)).release()
    refused = [
        (without(weights, K_PROJ), tw.MismatchError, f"{K_PROJ} is missing"),
        (weights | {K_PROJ: torch.ones(3, 256)}, tw.MismatchError, r"has the shape \[3, 256\]"),
        (list(weights.values()), tw.MismatchError, "a dict of torch tensors by name"),
    ]
    for value, kind, text in refused:
        with pytest.raises(kind, match=f"{text}.*still has its old weights"):
            engine.send(value)
    with pytest.raises(tw.ReleasedError, match="still has its old weights"):
        engine.update(released)
    for info in {"ref": "nonsense"}, {"ref": 7}, {"token": "x"}, {"ref": "x", "optional": "all"}:
        engine.start_weight_update()
        with pytest.raises(tw.Error, match="still has its old weights"):
            engine.update_weights(info)
    engine.start_weight_update()
    with pytest.raises(tw.MismatchError, match="no update_weights came"):
        engine.finish_weight_update()

    # The first rank describes the shards of both, so only the get finds that the second has died.
    second = spawn()
    with tw.put(half_of(weights, 0)) as first:
        merged = tw.merge([first, second(tw.put, half_of(weights, 1))])
        second.kill()
        with pytest.raises(tw.PeerLostError, match="still has its old weights"):
            engine.update(merged)
    assert engine.digests() == old and engine.generate() == greedy(make_model())


def test_an_optional_parameter_that_is_left_out_keeps_its_value(engine):
    model, frozen = make_model(seed=1), "model.layers.1.mlp."
    model.model.layers[1].mlp.load_state_dict(make_model().model.layers[1].mlp.state_dict())
    trained = {name: each for name, each in model.named_parameters() if frozen not in name}
    Sender(trained, engine, optional=[f"{frozen}*"]).send_weights()
    assert engine.generate() == greedy(model)


def test_a_sender_ends_the_update_that_a_dead_trainer_has_left_open(engine):
    engine.start_weight_update()
    Sender(model := make_model(seed=1), engine).send_weights()
    assert engine.generate() == greedy(model)


def test_an_engine_generates_while_it_prefetches_and_then_reads_nothing_more(engine):
    model, old = make_model(seed=1), greedy(make_model())
    new, before = greedy(model), sent(1)
    sender = Sender(model, engine)
    with slow_link(1) as speed_up, tw.put(model.state_dict()) as ref:
        with tw.put(None, readers=1) as receipt:
            info = {"prefetch": ref.to_token(), "receipt": receipt.to_token()}
            engine.init_weight_transfer_engine(info)
            wait_until_sent(1, before, 100_000)
            assert engine.generate() == old
            speed_up()
            receipt.wait(120)
        assert engine.generate() == old
        ref.release()
        engine.update(ref)
    assert engine.generate() == new

    sender.send_weights()
    model.load_state_dict(make_model(seed=2).state_dict())
    sender.prefetch(workers=1)
    received = engine.received()
    model.load_state_dict(make_model(seed=3).state_dict())
    sender.send_weights()
    assert engine.generate() == greedy(make_model(seed=2)) and engine.received() == received


def test_an_update_reads_its_own_bytes_if_the_prefetch_was_of_another_or_has_failed(engine):
    with tw.put(make_model(seed=1).state_dict()) as other:
        engine.init_weight_transfer_engine({"prefetch": other.to_token()})
        # These have one name fewer, and so a new plan.
        engine.send(dict((model := make_model(seed=2)).named_parameters()))
        assert engine.generate() == greedy(model)
        engine.update(other)
    assert engine.generate() == greedy(make_model(seed=1))
    with tw.put(None, readers=1) as receipt:
        info = {"prefetch": other.to_token(), "receipt": receipt.to_token()}
        engine.init_weight_transfer_engine(info)
        receipt.wait(120)
    with pytest.raises(tw.ReleasedError, match="still has its old weights"):
        engine.update(other)


def test_an_engine_whose_update_died_midway_generates_only_after_another(engine, spawn):
    def die_midway():
        trainer, old = spawn(host=3), engine.digests()
        ref = trainer(tw.put, make_model(seed=1).state_dict())
        with slow_link(3) as speed_up, ThreadPoolExecutor() as threads:
            before = sent(3)
            updating = threads.submit(engine.update, ref)
            wait_until_sent(3, before, 300_000)
            trainer.kill()
            speed_up()
            with pytest.raises(tw.PeerLostError, match="may be a mix") as caught:
                updating.result()
        assert caught.value.out_touched and engine.digests() != old

    die_midway()
    with pytest.raises(tw.MismatchError, match="may be a mix"):
        engine.send({K_PROJ: torch.ones(64, 256)})
    with pytest.raises(tw.MismatchError, match="is missing"):
        engine.send(without(make_model().state_dict(), K_PROJ), optional=["*"])
    engine.send((model := make_model(seed=2)).state_dict())
    assert engine.generate() == greedy(model)

    die_midway()
    with pytest.raises(tw.Error, match="a mix of two versions"):
        engine.llm("apply_model", lambda model: model.compute_logits(torch.ones(1, 256)))
    with pytest.raises(tw.Error, match=r"a mix of two versions.*has exited"):
        engine.generate()


def test_the_first_update_must_fill_every_part_of_a_fused_parameter(newest, folder):
    """vLLM's own check passes these, and has nothing to go by after a start with dummy weights."""
    newest.load(folder("qwen2"), load_format="dummy")
    weights, old = (model := make_model("qwen2", 1)).state_dict(), newest.generate()
    layer = "model.layers.1"
    for name, text in {
        K_PROJ: "qkv_proj.weight gets only 327680 of its 393216 bytes",
        f"{layer}.self_attn.v_proj.bias": "qkv_proj.bias gets only 1280 of its 1536 bytes",
        f"{layer}.mlp.up_proj.weight": "gate_up_proj.weight gets only",
        "model.norm.weight": "model.norm.weight gets nothing",
    }.items():
        with pytest.raises(tw.MismatchError, match=f"{text}.*still has its old weights"):
            newest.send(without(weights, name))
    assert newest.generate() == old

    newest.send(without(weights, "model.norm.weight") | {"step": 1}, optional=["*.norm.*"])
    with pytest.raises(tw.MismatchError, match=r"model\.norm\.weight gets nothing"):
        newest.send(without(weights, "model.norm.weight"))
    newest.send(weights)
    assert newest.generate() == greedy(model)


@pytest.mark.parametrize("kind", ["gpt2", "falcon"])
def test_transposed_weights_and_those_with_no_plan_land_as_vllm_loads_them(newest, folder, kind):
    newest.load(folder(kind))
    for seed in (1, 2):
        sender = Sender(model := make_model(kind, seed), newest)
        sender.prefetch(workers=1)
        sender.send_weights()
        assert newest.generate() == greedy(model)
    assert newest.digests() == newest.digests_by_vllm(model.state_dict())
    name = next(name for name in model.state_dict() if "c_attn" in name or "query_key" in name)
    with pytest.raises(tw.MismatchError, match=name):
        newest.send(without(model.state_dict(), name))


def test_a_loader_that_scatters_a_dimension_is_still_followed_in_place(newest, folder):
    def interleave_the_columns(model):
        def load(parameter, weight):
            parameter.data.view(256, 2, 128).copy_(weight.view(256, 128, 2).transpose(1, 2))

        model.model.layers[0].self_attn.o_proj.weight.weight_loader = load

    def planned(worker):
        plan = worker.weight_transfer_engine._main.plan
        return plan.whole, max(each.out.dim() for each in plan.slices)

    newest.load(folder(), max_num_seqs=2)
    newest.llm("apply_model", interleave_the_columns)
    weights = make_model(seed=1).state_dict()
    with tw.merge([tw.put(half_of(weights, rank)) for rank in range(2)]) as ref:
        newest.update(ref)
    assert newest.llm("collective_rpc", planned) == [([], 3)]
    assert newest.digests() == newest.digests_by_vllm(weights)


def test_weights_of_any_dtype_are_cast_as_vllm_casts_them(newest, folder):
    newest.load(folder(), dtype="bfloat16", reuse=True)
    weights, before = (model := make_model(seed=1)).state_dict(), sent(1)
    newest.send(weights)
    assert since(1, before)["eth0"] < 0.6 * nbytes(model)
    assert newest.digests() == newest.digests_by_vllm(weights)

    dtypes = [torch.float32, torch.bfloat16, torch.float64]
    named = enumerate(make_model(seed=2).named_parameters())
    weights = {name: each.detach().to(dtypes[at % len(dtypes)]) for at, (name, each) in named}
    newest.send(weights)
    assert newest.digests() == newest.digests_by_vllm(weights)


def test_a_small_step_moves_few_bytes_and_a_replica_that_lags_is_still_right(newest, folder):
    def step():
        for parameter in model.parameters():
            parameter.data[torch.rand(parameter.shape) < 0.01] *= 2

    def share_sent(*calls):
        step()
        before = sent(1)
        for call in calls:
            call()
        share = since(1, before)["eth0"] / (nbytes(model) / 2)
        assert newest.digests() == newest.digests_by_vllm(model.state_dict())
        return share

    newest.load(folder(), dtype="bfloat16", reuse=True)
    sender = Sender(model := make_model(seed=1), newest, delta=True)
    with contextlib.ExitStack() as stack:
        stack.callback(sender.shutdown)
        assert share_sent(sender.send_weights) > 1
        assert share_sent(sender.send_weights) < 0.05
        assert share_sent(sender.prefetch, sender.send_weights) > 1
        assert share_sent(sender.prefetch, sender.send_weights) < 0.05
        step()
        sender.engines.clear()
        sender.send_weights()
        sender.engines.append(newest)
        assert share_sent(sender.send_weights) > 0.9
        assert share_sent(sender.send_weights) < 0.05


def test_experts_may_come_fused_or_apart_and_none_may_be_left_out(newest, folder, tmp_path):
    newest.load(folder("qwen3_moe"))
    Sender(model := make_model("qwen3_moe", 1), newest).send_weights()
    assert newest.generate() == greedy(model)

    # transformers fuses the experts, and gives each its own tensors only in a file.
    (model := make_model("qwen3_moe", 2)).save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    with pytest.raises(tw.MismatchError, match=r"w13_weight gets only.*still has its old weights"):
        newest.send(without(weights, "model.layers.1.mlp.experts.2.up_proj.weight"))
    newest.send(weights)
    assert newest.generate() == greedy(model)
    assert newest.digests() == newest.digests_by_vllm(weights)


def test_a_second_engine_is_left_alone_then_relays_and_then_dies(newest, tmp_path):
    (model := make_model(vocab_size=40_000)).save_pretrained(tmp_path)
    with contextlib.closing(Engine(host=3)) as second:
        second.load(tmp_path, weight_transfer_config=None)
        assert second.generate() == greedy(model)
        assert second(lambda: "tensorway.vllm" in sys.modules)
        assert not second(lambda: "tensorway.vllm._engine" in sys.modules)
        assert second(lambda: tw._runtime.process._node is None)

        for engine in newest, second:
            engine.load(tmp_path, load_format="dummy")
        before = [sent(host) for host in (1, 2, 3)]

        def share_sent_by(*hosts):
            return sum(since(host, before[host - 1])["eth0"] for host in hosts) / nbytes(model)

        # One copy would take 18 s, so the replicas overlap however late the second begins.
        with slow_link(1, "20mbit") as speed_up, ThreadPoolExecutor() as threads:
            sending = threads.submit(Sender(model, [newest, second]).send_weights)
            eventually(lambda: sending.done() or share_sent_by(2, 3) > 0.25, timeout=200)
            speed_up()
            sending.result()
        assert share_sent_by(1) < 1.85
        assert newest.generate() == second.generate() == greedy(model)

        # One replica dies in the middle of the next update, and the other finishes it.
        model, before[0] = make_model(seed=1, vocab_size=40_000), sent(1)
        with slow_link(1, "20mbit") as speed_up, ThreadPoolExecutor() as threads:
            sending = threads.submit(Sender(model, [newest, second]).send_weights)
            eventually(lambda: sending.done() or share_sent_by(1) > 0.1, timeout=200)
            second.kill()
            speed_up()
            with pytest.raises(tw.Error, match=r"1 of 2 engines failed: engines\[1\]"):
                sending.result()
        assert newest.generate() == greedy(model)
