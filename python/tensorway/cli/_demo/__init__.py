"""`tensorway demo`: one plain Ray program, run with Tensorway and without."""

import argparse
import sys

from tensorway.cli._common.errors import require

SUMMARY = "run a plain Ray program that syncs a real model's weights, with and without Tensorway"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a plain Ray program, which trains a model step by step and after each step syncs\n"
        "its weights to two rollout actors. It runs as it is, with Ray's zero-copy option, and\n"
        "under `tensorway run`. The demo fails unless the rollouts' logits differ from the\n"
        "trainer's before each sync and equal them after it."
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
