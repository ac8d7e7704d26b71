"""`tensorway demo`: a trainer's weights go to two rollout actors, three ways."""

import argparse
import sys

from tensorway.cli._common.errors import require

SUMMARY = "sync a real model's weights from a trainer to two rollout actors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Starts a local Ray, trains a model step by step, and after each step syncs its weights\n"
        "to two rollout actors: through Ray's object store, gloo and Tensorway in turn. It fails\n"
        "unless the rollouts' logits differ from the trainer's before each sync and equal them\n"
        "after it."
    )
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a causal language model and its tokenizer: a name on the Hugging Face Hub, or a "
        "folder (default: %(default)s)",
    )
    parser.add_argument(
        "--download-only",
        action="store_true",
        help="only fetch the model, so that a later run needs no network",
    )


def run(arguments: argparse.Namespace) -> None:
    require("demo", "ray", "rich", "torch", "transformers")
    from tensorway.cli._demo._model import locate

    folder = locate(arguments.model, lambda text: print(text, file=sys.stderr))
    if not arguments.download_only:
        from tensorway.cli._demo import _driver

        _driver.run(arguments.model, folder)
