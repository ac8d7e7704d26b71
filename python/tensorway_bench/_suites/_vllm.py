"""An update of vLLM's weights on the CPU, from a trainer in another process on its host.

vLLM's own backends between processes need GPUs, except ``sparse_disk``, which takes only patches.
That leaves its ``reload_weights``, from a file or from tensors sent with the call. ``inproc`` needs
the trainer inside the worker, so it is the limit here and not a rival.
"""

import math
import tempfile
import time
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tensorway.cli._common.errors import CommandError, why_missing
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Result, Skipped
from tensorway_bench._harness._sampling import Contender, take_turns
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._harness._targets import Speed

_RIVALS = ("reload_file", "reload_rpc")
_NOTES = {
    "tensorway": "Sender.send_weights, which lends",
    "reload_file": "save_file to /dev/shm, then reload_weights",
    "reload_rpc": "reload_weights, with the tensors as an argument",
    "inproc": "reload_weights of tensors that the worker has already",
}
# A Llama with the sizes of Qwen2.5-0.5B.
_MODEL = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864}
_MODEL |= {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
_QUICK_MODEL = _MODEL | {"vocab_size": 1024, "num_hidden_layers": 1}


def _shapes(sizes: dict[str, int]) -> dict[str, tuple[int, ...]]:
    width, inner = sizes["hidden_size"], sizes["intermediate_size"]
    keys = width // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (sizes["vocab_size"], width)}
    for at in range(sizes["num_hidden_layers"]):
        shapes |= {f"layers.{at}.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in (shapes | {"norm": (width,)}).items()}


def _case(sizes: dict[str, int]) -> Case:
    return Case(2 * sum(map(math.prod, _shapes(sizes).values())))


def _weights(sizes: dict[str, int], version: int) -> dict[str, Any]:
    import numpy as np
    import torch

    bits = np.random.default_rng(version).bit_generator
    return {
        name: torch.from_numpy(bits.random_raw(math.prod(shape) // 4))
        .view(torch.bfloat16)
        .view(shape)
        for name, shape in _shapes(sizes).items()
    }


def _checksum(worker: Any) -> int:
    import torch

    total = 0
    for parameter in worker.get_model().parameters():
        total = zlib.crc32(parameter.data.view(torch.uint8).numpy(), total)
    return total


def _keep_versions(worker: Any, sizes: dict[str, int]) -> None:
    worker.bench_versions = [_weights(sizes, version) for version in range(2)]


def _reload_kept(worker: Any, version: int) -> None:
    worker.reload_weights(weights_iterator=worker.bench_versions[version].items())


class _Trainer:
    """Has two versions of the weights, and an `LLM` whose one worker is another process."""

    def __init__(self, sizes: dict[str, int]) -> None:
        import transformers
        import vllm

        self._folder = tempfile.TemporaryDirectory(prefix="tensorway-bench-", dir="/dev/shm")
        config: Any = transformers.AutoConfig.for_model("llama", tie_word_embeddings=True, **sizes)
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(self._folder.name)
        self._llm = vllm.LLM(
            self._folder.name,
            dtype="bfloat16",
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=64,
            enforce_eager=True,
            distributed_executor_backend="mp",
            weight_transfer_config={"backend": "tensorway"},
        )
        self._llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        self._llm.collective_rpc(_keep_versions, args=(sizes,))
        self._versions = [_weights(sizes, version) for version in range(2)]
        self._checksums = []
        for version in range(2):
            self._send("inproc", version)
            self._checksums.append(self._llm.collective_rpc(_checksum))
        self._version = 1
        self.release = f"vLLM {vllm.__version__}"

    def _send(self, peer: str, version: int) -> None:
        from safetensors.torch import save_file

        from tensorway.vllm import Sender

        weights, call = self._versions[version], self._llm.collective_rpc
        if peer == "tensorway":
            Sender(weights, self._llm).send_weights()
        elif peer == "reload_file":
            save_file(weights, Path(self._folder.name, "model.safetensors"))
            call("reload_weights", kwargs={"weights_path": self._folder.name})
        elif peer == "reload_rpc":
            call("reload_weights", kwargs={"weights_iterator": list(weights.items())})
        else:
            call(_reload_kept, args=(version,))

    def turn(self, peer: str) -> list[float]:
        self._version ^= 1
        started = time.perf_counter()
        self._send(peer, self._version)
        seconds = time.perf_counter() - started
        Path(self._folder.name, "model.safetensors").unlink(missing_ok=True)
        if self._llm.collective_rpc(_checksum) != self._checksums[self._version]:
            raise CommandError("the worker's parameters differ from those that vLLM loads itself")
        return [seconds]

    def note(self, peer: str) -> str:
        return f"{_NOTES[peer]}; {self.release}"

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
        self._folder.cleanup()


# The scheduler stays in the trainer's process, which spares `reload_rpc` a hop.
_ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
_ENV["VLLM_LOGGING_LEVEL"] = "ERROR"


def _run(plan: Plan) -> Iterator[Result]:
    if 1 not in plan.host_counts:
        return
    if why_missing("bench", "vllm"):
        yield from (Skipped(peer, "vllm not installed") for peer in plan.peers)
        return
    sizes = _QUICK_MODEL if plan.quick else _MODEL
    plan.say("starting vLLM")
    with Process(partial(_Trainer, sizes), env=_ENV) as trainer:
        plan.say(str(_case(sizes)))
        contenders = [
            Contender(
                peer,
                "warm",
                partial(trainer.call, _Trainer.turn, peer),
                partial(trainer.call, _Trainer.note, peer),
                warm_ups=1,
            )
            for peer in plan.peers
        ]
        yield from take_turns(1, _case(sizes), contenders, plan.repeats)


SUITE = Suite(
    name="vllm",
    summary="an update of vLLM's weights on the CPU, if vLLM is installed",
    peers=tuple(_NOTES),
    sizes=(),
    quick_sizes=(),
    targets=(Speed(1, _case(_MODEL), "tensorway", _RIVALS, 3),),
    run=_run,
)
