"""A GRPO-shaped loop on TransferQueue: one actor generates, one scores and one trains.

The policy is a table of next-token logits, which learns to count. Samples go through the queue as
jagged tensors and weights as a `tw.Ref`. The driver sees only keys and rewards.

    python examples/grpo.py
"""

from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

import tensorway as tw
import tensorway.transfer_queue

VOCABULARY, PROMPTS, GROUP, STEPS = 10, 16, 8, 30


def log_probs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Of each token after the first."""
    return logits.log_softmax(-1)[tokens[:-1], tokens[1:]]


class Generator:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.logits = torch.empty(VOCABULARY, VOCABULARY)

    def generate(self, step: int, weights: tw.Ref) -> Any:
        """Continues each prompt `GROUP` times."""
        tw.get(weights, out=self.logits, done=True)
        columns = [torch.randint(VOCABULARY, (PROMPTS,)).repeat_interleave(GROUP)]
        for _ in range(8):
            columns.append(torch.multinomial(self.logits[columns[-1]].softmax(-1), 1)[:, 0])
        lengths = torch.randint(3, 10, (PROMPTS * GROUP,))
        rows = [row[:length] for row, length in zip(torch.stack(columns, 1), lengths, strict=True)]
        fields = {
            "tokens": torch.nested.as_nested_tensor(rows, layout=torch.jagged),
            "old_log_probs": torch.nested.as_nested_tensor(
                [log_probs(self.logits, row) for row in rows], layout=torch.jagged
            ),
            "text": NonTensorStack(*(" ".join(map(str, row.tolist())) for row in rows)),
        }
        keys = [f"{prompt}/{sample}" for prompt in range(PROMPTS) for sample in range(GROUP)]
        return tq.kv_batch_put(keys, f"step {step}", TensorDict(fields, len(keys)))


class Scorer:
    def score(self, batch: Any) -> Any:
        """Reads only the text, and adds a field to the same samples."""
        rewards = []
        for text in tq.kv_batch_get_by_meta(batch, "text")["text"]:
            numbers = torch.tensor([int(word) for word in text.split()])
            rewards.append((numbers.diff() % VOCABULARY == 1).float().mean())
        fields = TensorDict({"reward": torch.stack(rewards)}, len(batch))
        return tq.kv_batch_put(batch.keys, batch.partition_id, fields)


class Trainer:
    def __init__(self) -> None:
        self.logits = torch.zeros(VOCABULARY, VOCABULARY, requires_grad=True)

    def weights(self) -> tw.Ref:
        return tw.put(self.logits.detach(), readers=1)

    def train(self, batch: Any) -> float:
        data = tq.kv_batch_get_by_meta(batch, ["tokens", "old_log_probs", "reward"])
        tq.kv_clear(batch.keys, batch.partition_id)
        rewards = data["reward"].view(PROMPTS, GROUP)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        old = data["old_log_probs"]
        advantages = advantages.flatten().repeat_interleave(old.offsets().diff())
        new = torch.cat([log_probs(self.logits, row) for row in data["tokens"].unbind()])
        ratio = (new - old.values()).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        self.logits.data += 30 * torch.autograd.grad(gain, self.logits)[0]
        return float(rewards.mean())


def main() -> list[float]:
    tq.init(OmegaConf.create({"backend": {"storage_backend": "Tensorway"}}))
    remote: Any = ray.remote(num_cpus=0)
    generator, scorer, trainer = (remote(role).remote() for role in (Generator, Scorer, Trainer))
    rewards = []
    try:
        for step in range(STEPS):
            batch = generator.generate.remote(step, trainer.weights.remote())
            rewards.append(ray.get(trainer.train.remote(scorer.score.remote(batch))))
            if step % 5 == 4:
                print(f"step {step + 1}: mean reward {rewards[-1]:.2f}")
    finally:
        tq.close()
    return rewards


if __name__ == "__main__":
    ray.init()
    main()
