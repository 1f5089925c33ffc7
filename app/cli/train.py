"""The `train` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gazecaps.app.cli.options import (
    EXISTING_DIRECTORY,
    EXISTING_FILE,
    EXISTING_PATH,
    PATH_TYPE,
    add_lens_options,
)
from gazecaps.app.cli.training_options import (
    POSITIVE_INT,
    add_training_options,
    run_task,
    train_with_lock,
)

if TYPE_CHECKING:
    from gazecaps.app.geometry.camera import Lens
    from gazecaps.export.datasets.dataset import GazeDataset
    from gazecaps.export.training.data.fine_tuning_data import FineTuningData
    from gazecaps.export.training.distributed import DistributedContext
    from gazecaps.export.training.recipes import TrainingOverrides
    from gazecaps.export.training.tasks.base import TrainingTask
    from gazecaps.export.training.tasks.fine_tuning_task import FineTuningTask


@click.command()
@click.argument("data", type=EXISTING_PATH, required=False)
@click.option(
    "--profile", metavar="NAME", help="Fine-tune `fast` on this profile's samples instead of DATA."
)
@click.option(
    "-o",
    "--out",
    "output_directory",
    type=PATH_TYPE,
    help="The run's directory.  [default: runs/ARCHITECTURE]",
)
@click.option(
    "--architecture",
    type=click.Choice(["fast", "paper"]),
    help="[default: fast on portraits, paper on a dataset]",
)
@click.option(
    "--head",
    type=click.Choice(["capsules", "mlp", "transformer", "dynamic"]),
    default="capsules",
    help="The GazeCaps head, or one of the paper's baselines.",
)
@click.option(
    "--passes", type=POSITIVE_INT, default=4, help="How many times each rendered sample is used."
)
@click.option("--steady", is_flag=True, help="Make a trained `fast` robust to crop jitter.")
@click.option(
    "--teacher",
    type=EXISTING_DIRECTORY,
    help="The directory of Intel's gaze model, which labels the portraits for `fast`.",
)
@click.option(
    "--labelled", type=EXISTING_FILE, help="With --teacher, a CSV of labelled frames to add."
)
@click.option(
    "--without", multiple=True, metavar="PERSON", help="Exclude this person from --labelled."
)
@add_training_options
@add_lens_options
def train(
    data: Path | None,
    profile: str | None,
    output_directory: Path | None,
    architecture: str | None,
    head: str,
    passes: int,
    steady: bool,
    teacher: Path | None,
    labelled: Path | None,
    without: tuple[str, ...],
    overrides: "TrainingOverrides",
    dist: "DistributedContext",
    lens: "Lens | None",
) -> None:
    """Train a gaze model on a dataset, or on faces rendered from portraits.

    DATA is a public dataset's directory, a CSV of labelled frames, a directory of photographs of
    people who look into the lens, or the portraits.npz of an earlier run. Each has its own default
    settings. On labelled frames, --architecture fast fine-tunes the default model and exports it.
    Repeat the command to resume an interrupted run.
    """
    from gazecaps.export.datasets.layouts import find_dataset
    from gazecaps.export.training import recipes
    from gazecaps.export.training.data.pseudo_label_data import PseudoLabelSources

    _check_option_combinations(data, profile, steady, teacher, labelled, without)
    dataset = None
    if data and not (_is_label_table(data) and architecture == "fast"):
        dataset = find_dataset(data, lens)
    has_portraits = data is not None and not _is_label_table(data) and not dataset
    architecture = architecture or ("paper" if dataset else "fast")
    if (steady or teacher) and not (has_portraits and architecture == "fast"):
        raise click.UsageError(
            "--steady and --teacher require portraits and --architecture fast, "
            f"got DATA {data} and --architecture {architecture}."
        )

    if not has_portraits and architecture == "fast":
        crops = _load_fine_tuning_data(data, profile, lens)
        fine_tuning_task = recipes.build_fine_tuning_task(crops, head, overrides, dist)
        _run_fine_tuning(fine_tuning_task, output_directory or Path("runs", "mine"), dist)
        return
    if data is None:
        raise click.UsageError(
            f"--profile requires --architecture fast, got {architecture}. "
            "A profile stores only eye crops."
        )

    task: TrainingTask[Any]
    if teacher:
        output_directory = output_directory or Path("runs", "taught")
        sources = PseudoLabelSources(teacher, labelled, without, lens)
        task = recipes.build_pseudo_label_task(
            data, output_directory, head, passes, sources, overrides, dist
        )
    elif steady:
        output_directory = output_directory or Path("runs", "steady")
        task = recipes.build_consistency_task(data, output_directory, head, passes, overrides, dist)
    else:
        output_directory = output_directory or Path("runs", architecture)
        if dataset is None:
            task = recipes.build_rendered_task(
                data, output_directory, architecture, head, passes, overrides, dist
            )
        else:
            task = _build_dataset_task(dataset, head, overrides, dist)
    run_task(task, output_directory, dist)


def _check_option_combinations(
    data: Path | None,
    profile: str | None,
    steady: bool,
    teacher: Path | None,
    labelled: Path | None,
    without: tuple[str, ...],
) -> None:
    if (data is None) == (profile is None):
        raise click.UsageError(
            f"Specify either DATA or --profile, got DATA={data} and --profile={profile}."
        )
    if labelled and not teacher:
        raise click.UsageError("--labelled requires --teacher.")
    if without and not labelled:
        raise click.UsageError("--without requires --labelled.")
    if steady and teacher:
        raise click.UsageError("Specify --steady or --teacher, not both.")


def _is_label_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() != ".npz"


def _load_fine_tuning_data(
    data: Path | None, profile: str | None, lens: "Lens | None"
) -> "FineTuningData":
    from gazecaps.export.training.data import fine_tuning_data

    if data is None:
        assert profile is not None
        return fine_tuning_data.load_profile_data(profile)
    if _is_label_table(data):
        return fine_tuning_data.load_table_data(data, lens)
    return fine_tuning_data.load_dataset_data(data)


def _build_dataset_task(
    dataset: "GazeDataset", head: str, overrides: "TrainingOverrides", dist: "DistributedContext"
) -> "TrainingTask[Any]":
    from gazecaps.export.datasets.protocols import split_for_validation
    from gazecaps.export.training.recipes import build_supervised_task

    fold = split_for_validation(dataset)
    dist.log_message(
        f"{dataset.summary} Training on {len(fold.train)}, validating on {len(fold.test)}."
    )
    return build_supervised_task(fold.train, fold.test, head, overrides, dist)


def _run_fine_tuning(
    task: "FineTuningTask", output_directory: Path, dist: "DistributedContext"
) -> None:
    """Train `task`, report its validation error before and after, and export the model."""
    from gazecaps.export.checkpoint import Checkpoint
    from gazecaps.export.onnx.export import export_onnx

    validation_groups = ", ".join(dict.fromkeys(task.validation_crops.name.tolist()))
    dist.log_message(
        f"Training on {len(task.training_crops)} frames, "
        f"validating on {len(task.validation_crops)}: {validation_groups:.200}."
    )
    checkpoint_path = train_with_lock(task, output_directory, dist)
    before_deg = task.compute_initial_error()
    after_deg = task.compute_validation_error()
    dist.log_message(f"Validation error: {before_deg:.2f}° before, {after_deg:.2f}° after.")
    if not dist.is_main_process:
        return
    model_path = output_directory / "model.onnx"
    export_onnx(Checkpoint.load(checkpoint_path), model_path)
    if after_deg < before_deg:
        dist.log_message(f"Wrote {model_path}. Use it with --model {model_path}.")
    else:
        dist.log_message(f"Wrote {model_path}. Fine-tuning did not reduce the error.")
