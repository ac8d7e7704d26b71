"""A plain Ray program: a trainer takes steps, and after each, two rollout actors load its weights.

    python program.py FOLDER

It prints one line of JSON, with each sync's time and how far the rollouts were from the trainer.
"""

import json
import logging
import sys
import time
from typing import Any

import ray
import torch

TEXT = "The trainer takes a step, and the rollout actors need its new weights at once."
ROLLOUTS, SYNCS = 2, 6


class Replica:
    def __init__(self, folder: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
        if self.tokens.numel() < 2:
            raise ValueError(f"{folder} has no usable tokenizer")
        model: Any = AutoModelForCausalLM.from_pretrained(folder)
        self.model = model.float().eval()
        # Weights may load as a mapping of the file, and the first sync would pay to unshare it.
        for parameter in self.model.parameters():
            parameter.data = parameter.data.clone()

    @torch.no_grad()
    def logits(self) -> Any:
        return self.model(self.tokens).logits


class Trainer(Replica):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def step(self) -> float:
        loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.detach())

    def weights(self) -> dict[str, torch.Tensor]:
        """Unlike a state dict, this has tied weights once, so every way moves the same bytes."""
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}

    def sizes(self) -> list[int]:
        return [tensor.nbytes for tensor in self.weights().values()]


class Rollout(Replica):
    @torch.no_grad()
    def load(self, weights: dict[str, torch.Tensor]) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.copy_(weights[name])


def main(folder: str) -> None:
    ray.init(log_to_driver=False, logging_level=logging.ERROR)
    remote: Any = ray.remote(num_cpus=0)
    trainer = remote(Trainer).remote(folder)
    rollouts = [remote(Rollout).remote(folder) for _ in range(ROLLOUTS)]

    def gaps() -> list[float]:
        expected, *others = ray.get([actor.logits.remote() for actor in (trainer, *rollouts)])
        return [float((logits - expected).abs().max()) for logits in others]

    syncs = []
    for _ in range(SYNCS):
        loss, before = ray.get(trainer.step.remote()), min(gaps())
        start = time.perf_counter()
        weights = trainer.weights.remote()
        ray.get([rollout.load.remote(weights) for rollout in rollouts])
        seconds = time.perf_counter() - start
        del weights
        syncs.append({"loss": loss, "seconds": seconds, "before": before, "after": max(gaps())})
    print(json.dumps({"sizes": ray.get(trainer.sizes.remote()), "syncs": syncs}))


if __name__ == "__main__":
    main(sys.argv[1])
