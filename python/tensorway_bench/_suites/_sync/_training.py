"""A small language model that trains in float32, and a replica that follows it in bfloat16."""

import hashlib

import torch

import tensorway as tw

_VOCABULARY, _WIDTH, _LENGTH = 4096, 256, 64


def _model() -> torch.nn.Module:
    """Its matrices start as GPT-2's do. Their size decides how often a step changes a bfloat16."""
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0) for _ in range(2)]
    embedding = torch.nn.Embedding(_VOCABULARY, _WIDTH)
    head = torch.nn.Linear(_WIDTH, _VOCABULARY, bias=False)
    head.weight = embedding.weight
    model = torch.nn.Sequential(embedding, *layers, head)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.02)
    return model


class _End:
    def __init__(self) -> None:
        tw.configure(transports="tcp")
        self._model = _model()

    def _digest(self) -> bytes:
        """Of the weights as torch itself rounds them."""
        digest = hashlib.sha256()
        for tensor in self._model.state_dict().values():
            digest.update(tensor.bfloat16().view(torch.uint8).numpy().tobytes())
        return digest.digest()


class Trainer(_End):
    def __init__(self) -> None:
        super().__init__()
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-6)
        self._versions = tw.Versions(delta=True)

    def versions(self) -> tw.Versions:
        return self._versions

    def step(self) -> bytes:
        tokens = torch.randint(_VOCABULARY, (_LENGTH + 1,))
        self._optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self._model(tokens[:-1]), tokens[1:])
        torch.autograd.backward(loss)
        self._optimizer.step()
        self._versions.publish(self._model.state_dict())
        return self._digest()


class Replica(_End):
    def __init__(self) -> None:
        super().__init__()
        self._model.bfloat16()

    def follow(self, versions: tw.Versions) -> bytes:
        versions.get(out=self._model.state_dict(), dtype=torch.bfloat16)
        return self._digest()

    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._model.parameters())
