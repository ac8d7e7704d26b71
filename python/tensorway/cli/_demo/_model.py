"""Finds the model's files: in a folder, in the local cache, or else on the Hub."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from tensorway.cli._common.errors import CommandError, one_line

_WANTED = ["*.json", "*.safetensors", "*.model", "*.txt"]
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def locate(model: str, say: Callable[[str], None]) -> Path:
    """The folder that holds `model`. The network is used only if the cache cannot serve it."""
    if Path(model).is_dir():
        if not Path(model, "config.json").is_file():
            raise CommandError(f"{model} holds no model: it has no config.json")
        return Path(model).resolve()

    with suppress(OSError, ValueError):
        folder = _snapshot(model, offline=True)
        if _is_complete(folder):
            return folder

    say(f"Downloading {model}")
    try:
        folder = _snapshot(model, offline=False)
    except Exception as error:  # The Hub's client passes its HTTP library's errors through.
        raise CommandError(
            f"{model} is not a folder, is not cached and cannot be downloaded: {one_line(error)}"
        ) from error
    if not _is_complete(folder):
        raise CommandError(f"cannot get a config, a tokenizer and safetensors weights for {model}")
    return folder


def _snapshot(model: str, *, offline: bool) -> Path:
    # Subfolders hold exports for other runtimes, often larger than the model itself.
    return Path(
        snapshot_download(
            model, allow_patterns=_WANTED, ignore_patterns="*/*", local_files_only=offline
        )
    )


def _is_complete(folder: Path) -> bool:
    """An interrupted download leaves a snapshot with files missing."""
    index = folder / "model.safetensors.index.json"
    weights = {"model.safetensors"}
    if index.is_file():
        weights = set(json.loads(index.read_text())["weight_map"].values())
    present = {file.name for file in folder.iterdir()}
    return present >= {"config.json", *weights} and not present.isdisjoint(_TOKENIZERS)
