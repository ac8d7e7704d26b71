"""Real vLLM engines in processes of their own, and tiny models for them to serve."""

import contextlib
import gc
import hashlib
import os
import signal
import subprocess
import sys
import traceback

import torch

import tensorway as tw
from support import ROOT, TESTS
from support.processes import Process, kept, on_host

WITH_VLLM = str(ROOT / "tools" / "with-vllm")
PROMPTS = [[5, 17, 301, 44, 9], [998, 2, 640]]
NEW_TOKENS = 6
K_PROJ = "model.layers.0.self_attn.k_proj.weight"

# The vocabulary is one that vLLM pads, and the smallest head that it has on a CPU is 32 wide.
_SIZES = {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 512, "tie_word_embeddings": True}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,  # Its fused projection has a bias.
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    "gpt2": {},  # Its checkpoint has the matrices transposed.
    # Its checkpoint interleaves Q, K and V, which its loader joins in a way that has no plan.
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
}


def make_model(kind="llama", seed=0, **sizes):
    """Every parameter is random, and large enough that each seed gives other tokens."""
    import transformers

    config = transformers.AutoConfig.for_model(
        kind, bos_token_id=0, eos_token_id=1, **(_SIZES | ARCHITECTURES.get(kind, {}) | sizes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.15 if parameter.dim() > 1 else 1, generator=generator)
    return model


def nbytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def without(weights, left_out):
    assert left_out in weights
    return {name: tensor for name, tensor in weights.items() if name != left_out}


def greedy(model):
    """What transformers continues `PROMPTS` with."""
    continued = []
    with torch.no_grad():
        for prompt in PROMPTS:
            tokens = list(prompt)
            for _ in range(NEW_TOKENS):
                tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
            continued.append(tokens[len(prompt) :])
    return continued


def end_session(popen):
    """Ends a process that leads a session, and the workers that vLLM has started in it."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(popen.pid, signal.SIGKILL)
    popen.wait()


class Engine(Process):
    """A process with vLLM, which holds one `LLM` at a time. It is also a client for a `Sender`."""

    def __init__(self, host=None, oldest=False):
        program = "from support.processes import serve; serve()"
        self.popen = subprocess.Popen(
            [*on_host(host), WITH_VLLM, *["--oldest"] * oldest, sys.executable, "-c", program],
            env=os.environ | {"PYTHONPATH": str(TESTS), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid, self._loaded = self.popen.pid, None

    def start(self, function, *args, **kwargs):
        super().start(_with_traceback, function, *args, **kwargs)

    def kill(self):
        end_session(self.popen)

    def load(self, folder, reuse=False, **options):
        """With `reuse`, keeps an `LLM` of the same arguments, unless it has failed to generate."""
        arguments = str(folder), options
        if not (reuse and arguments == self._loaded):
            self(_load, *arguments)
        self._loaded = arguments

    def llm(self, method, *args, **kwargs):
        return self(lambda: getattr(kept["llm"], method)(*args, **kwargs))

    def init_weight_transfer_engine(self, init_info):
        self.llm("init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self):
        self.llm("start_weight_update")

    def update_weights(self, update_info):
        self.llm("update_weights", {"update_info": update_info})

    def finish_weight_update(self, *version):
        self.llm("finish_weight_update", *version)

    def update(self, ref, **options):
        self.start_weight_update()
        self.update_weights({"ref": ref.to_token(), **options})
        self.finish_weight_update()

    def send(self, weights, **options):
        with tw.put(weights) as ref:
            self.update(ref, **options)

    def generate(self):
        loaded, self._loaded = self._loaded, None
        tokens = self(_generate)
        self._loaded = loaded
        return tokens

    def digests(self):
        """For each worker, a hash of each parameter."""
        return self.llm("apply_model", _digests)

    def digests_by_vllm(self, weights):
        """What `digests` gives after vLLM itself has loaded `weights`."""
        pairs = list(weights.items())
        self.llm("collective_rpc", "reload_weights", kwargs={"weights_iterator": pairs})
        return self.digests()

    def received(self):
        """For each worker, the bytes of all its gets so far."""
        return self.llm("apply_model", _received)


def _with_traceback(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception:
        traceback.print_exc()  # A pickled error has lost it.
        raise


def _load(folder, options):
    import vllm
    from vllm.model_executor.models import registry

    # To learn of an architecture, vLLM would import itself again in a new process.
    registry._run_in_subprocess = lambda function: function()
    if "llm" in kept:
        kept.pop("llm").llm_engine.engine_core.shutdown()
        gc.collect()
    defaults = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 4}
    defaults |= {"skip_tokenizer_init": True, "enable_prefix_caching": False}
    defaults["weight_transfer_config"] = {"backend": "tensorway"}
    kept["llm"] = vllm.LLM(folder, **(defaults | options))


def _generate():
    import vllm

    params = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    outputs = kept["llm"].generate(prompts, params, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def _digests(model):
    return {
        name: hashlib.sha1(parameter.data.contiguous().view(torch.uint8).numpy()).hexdigest()
        for name, parameter in model.named_parameters()
    }


def _received(model):
    return sum(path.nbytes for path in tw.stats().paths.values())
