"""GRPO on a Hugging Face model: FSDP2 trains, and a vLLM server generates.

The model learns to add small numbers. After each step, the server's workers read the new weights
straight from the trainer's shards. Start the server, and then the trainer:

    VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
        --dtype float32 --load-format dummy --weight-transfer-config '{"backend": "tensorway"}'
    torchrun --nproc-per-node 2 examples/grpo_vllm.py

The trainer runs on the CPU, and needs only torch, transformers and Tensorway.
"""

import argparse
import json
import random
import re
import time
import urllib.request
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tensorway.vllm

PROMPTS, GROUP, NEW_TOKENS = 4, 6, 3
"""In a step, each rank has `GROUP` answers made to each of its `PROMPTS`."""


@dataclass
class Rollout:
    prompt: list[int]
    answer: list[int]
    log_probs: list[float]
    """Of the answer's tokens, as vLLM computed them."""
    reward: float


def call(server: str, route: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server + route, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)


def score(text: str, total: int) -> float:
    """1 if the first number is right."""
    return float(re.findall(r"\d+", text)[:1] == [str(total)])


def generate(server: str, tokenizer: Any, dice: random.Random) -> list[Rollout]:
    a, b = dice.randint(1, 4), dice.randint(1, 5)
    prompt = tokenizer.encode(f"{a} + {b} =")
    request = {"prompt": prompt, "n": GROUP, "max_tokens": NEW_TOKENS, "temperature": 1.0}
    request |= {"seed": dice.getrandbits(31), "logprobs": 0, "return_token_ids": True}
    return [
        Rollout(prompt, c["token_ids"], c["logprobs"]["token_logprobs"], score(c["text"], a + b))
        for c in call(server, "/v1/completions", request)["choices"]
    ]


def train(model: Any, rollouts: list[Rollout]) -> torch.Tensor:
    """Computes the gradients. Returns the mean reward, and the mean gap to vLLM's log-probs."""
    rewards = torch.tensor([each.reward for each in rollouts]).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)

    tokens = padded([each.prompt + each.answer for each in rollouts])
    old = padded([[0.0] * len(each.prompt) + each.log_probs for each in rollouts])[:, 1:]
    mask = padded([[False] * len(r.prompt) + [True] * len(r.answer) for r in rollouts])[:, 1:]
    logits = model(tokens, use_cache=False).logits[:, :-1][mask]
    new = logits.float().log_softmax(-1).gather(1, tokens[:, 1:][mask][:, None])[:, 0]
    advantage = advantages.view(-1, 1).expand_as(mask)[mask]
    ratio = (new - old[mask]).exp()
    loss: Any = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    loss.backward()
    return torch.stack([rewards.mean(), (new.detach() - old[mask]).abs().mean()])


def main(server: str, steps: int, dtype: str) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    name = call(server, "/v1/models")["data"][0]["root"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (ranks,))
    # The master weights are float32, and the forward pass rounds them as the server's are rounded.
    precision = MixedPrecisionPolicy(getattr(torch, dtype), torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)

    # A step changes nearly every element in float32, and few in 16 bits.
    sender = tensorway.vllm.Sender(model, server, delta=dtype != "float32")

    dice = random.Random(rank)
    for step in range(1, steps + 1):
        started = time.monotonic()
        if rank == 0:
            call(server, "/pause", {})  # This also empties the prefix cache.
        sender.send_weights(version=str(step))
        if rank == 0:
            call(server, "/resume", {})
        dist.barrier()
        synced = time.monotonic() - started

        rollouts = [each for _ in range(PROMPTS) for each in generate(server, tokenizer, dice)]
        means = train(model, rollouts) / ranks
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(means)
        if rank == 0:
            reward, gap = means.tolist()
            print(f"step {step}: sync {synced:.2f} s, reward {reward:.2f}, log-prob gap {gap:.1e}")
    sender.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--dtype", default="float32", help="the same as the server's")
    main(**vars(parser.parse_args()))
