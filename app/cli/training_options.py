"""The options and the run logic that all training commands share."""

import functools
import math
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gazecaps.app.cli.options import CommandFunction, create_device_option
from gazecaps.app.storage.files import lock_outputs

if TYPE_CHECKING:
    from gazecaps.export.training.distributed import DistributedContext
    from gazecaps.export.training.tasks.base import TrainingTask

POSITIVE_INT = click.IntRange(1)
_OPTIONS: dict[str, dict[str, Any]] = {
    "--samples": {"type": POSITIVE_INT, "help": "The number of training samples."},
    "--epochs": {"type": POSITIVE_INT, "help": "The number of epochs, instead of --samples."},
    "--batch": {"type": click.IntRange(2, 65_536), "help": "The batch size, over all processes."},
    "--parts": {
        "type": POSITIVE_INT,
        "help": "Split each batch into this many micro-batches.  [default: one per process]",
    },
    "--round-samples": {
        "type": POSITIVE_INT,
        "help": "Samples per round, for which one pool is rendered. Raise it with --batch.",
    },
    "--learning-rate": {
        "type": click.FloatRange(0, 1, min_open=True),
        "help": "The peak learning rate.",
    },
    "--optimiser": {"type": click.Choice(["muon", "adam"])},
    "--precision": {
        "type": click.Choice(["auto", "float32", "bfloat16", "float16"]),
        "default": "auto",
        "help": "auto uses mixed precision if the hardware supports it.",
    },
    "--seed": {"type": click.IntRange(0, 2**32), "default": 0},
    "--start": {
        "metavar": "WEIGHTS",
        "help": "The initial weights: a checkpoint's path or name, imagenet, or random.  "
        "[default: imagenet, downloaded once, for paper; identity for aligned; else random]",
    },
}


def add_training_options(command: CommandFunction) -> CommandFunction:
    """Add the training options to `command`, which receives them as `overrides` and `dist`."""

    @create_device_option()
    @functools.wraps(command)
    def invoke_command(**arguments: Any) -> Any:
        from gazecaps.export.training.distributed import init_distributed
        from gazecaps.export.training.recipes import TrainingOverrides

        values = {field.name: arguments.pop(field.name) for field in fields(TrainingOverrides)}
        overrides = TrainingOverrides(**values)
        if overrides.samples and overrides.epochs:
            raise click.UsageError(
                "Specify --samples or --epochs, not both. "
                f"Got --samples {overrides.samples} and --epochs {overrides.epochs}."
            )
        if math.isnan(overrides.learning_rate or 0):
            raise click.UsageError("--learning-rate must be a number, got nan.")
        with init_distributed(arguments.pop("device")) as dist:
            return command(overrides=overrides, dist=dist, **arguments)

    decorated: CommandFunction = invoke_command
    for flag, attributes in reversed(_OPTIONS.items()):
        decorated = click.option(flag, **attributes)(decorated)
    return decorated


def train_with_lock(
    task: "TrainingTask[Any]", output_directory: Path, dist: "DistributedContext"
) -> Path:
    """Train `task` with an exclusive lock on its checkpoint, and return the checkpoint path."""
    from gazecaps.export.training.run_directory import CHECKPOINT_FILE_NAME
    from gazecaps.export.training.trainer import Trainer

    checkpoint_path = output_directory / CHECKPOINT_FILE_NAME
    with lock_outputs([checkpoint_path] if dist.is_main_process else []):
        trainer = Trainer(task, output_directory, dist)
        device_name = "GPU (CUDA)" if dist.device.type == "cuda" else "CPU"
        dist.log_message(f"Training on the {device_name}.")
        trainer.run()
    return checkpoint_path


def run_task(task: "TrainingTask[Any]", output_directory: Path, dist: "DistributedContext") -> None:
    """Train `task` into `output_directory`, and print the command that exports the checkpoint."""
    checkpoint_path = train_with_lock(task, output_directory, dist)
    dist.log_message(f"Wrote {checkpoint_path}. Convert it to ONNX with `gazecaps export`.")
