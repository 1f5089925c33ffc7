"""Compares the four heads: python -m benchmarks.ablation PORTRAITS.npz DATA --frames REPOSITORY

Each head is trained on `fast`'s backbone from random weights, with the same rendered samples.
Repeat the command to resume.
"""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.screen_targets import estimate_labelled_faces
from gazecaps.app.cli.options import EXISTING_DIRECTORY, EXISTING_FILE, PATH_TYPE
from gazecaps.app.gaze.estimator import load_estimator
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH
from gazecaps.app.gaze.normalise import EYES_CROP
from gazecaps.export.evaluation.metrics import get_gaze_ray, score_people
from gazecaps.export.onnx.export import export_onnx
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.training.distributed import DistributedContext, init_distributed
from gazecaps.export.training.initialisation import create_initial_checkpoint
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.rendered_task import FastRenderedTask
from gazecaps.export.training.trainer import Trainer
from gazecaps.models.heads import HEADS


def train_head(
    head: str,
    settings: TrainingSettings,
    portraits: PortraitDataset,
    model_path: Path,
    dist: DistributedContext,
) -> float:
    """Train in the directory of `model_path`, export to it, and return the validation error."""
    initial_checkpoint = create_initial_checkpoint("fast", head, EYES_CROP, "random", settings.seed)
    task = FastRenderedTask(
        initial_checkpoint, settings, portraits, 4, dist.device, auxiliary_until=0
    )
    checkpoint = Trainer(task, model_path.parent, dist).run()
    validation_error_deg = task.compute_validation_error() or np.nan
    export_onnx(checkpoint, model_path)
    return validation_error_deg


def measure_real_errors(
    model_path: Path, data_directory: Path, repositories: Sequence[Path]
) -> list[float]:
    """Return the error per laptop-grid person, then the percentage of frames with a gaze."""
    estimator = load_estimator(model_path)
    faces = estimate_labelled_faces(data_directory, "laptop-grid", repositories, estimator)
    scores = score_people((label, get_gaze_ray(face)) for label, face in faces).values()
    gaze_fraction = sum(score.with_gaze for score in scores) / sum(score.frames for score in scores)
    return [*(score.uncalibrated_deg or np.nan for score in scores), 100 * gaze_fraction]


@click.command()
@click.argument("portraits_path", metavar="PORTRAITS.npz", type=EXISTING_FILE)
@click.argument("data_directory", metavar="DATA", type=EXISTING_DIRECTORY)
@click.option("--frames", "repositories", type=EXISTING_DIRECTORY, multiple=True, required=True)
@click.option("--out", "output_directory", type=PATH_TYPE, default="runs/ablation")
@click.option("--samples", "sample_count", default=100_000)
@click.option("--seeds", "seed_count", default=3)
def main(
    portraits_path: Path,
    data_directory: Path,
    repositories: tuple[Path, ...],
    output_directory: Path,
    sample_count: int,
    seed_count: int,
) -> None:
    portraits = PortraitDataset.load(portraits_path)
    runs_by_head: dict[str, list[list[float]]] = {head: [] for head in HEADS}
    with init_distributed("auto") as dist:
        for seed in range(seed_count):
            settings = TrainingSettings(sample_count, 128, 4e-3, seed=seed, round_samples=16_384)
            for head in HEADS:
                model_path = output_directory / f"{head}-{seed}" / DEFAULT_MODEL_PATH.name
                metrics = [train_head(head, settings, portraits, model_path, dist)]
                metrics += measure_real_errors(model_path, data_directory, repositories)
                runs_by_head[head].append(metrics)
                dist.log_message(f"{head}, seed {seed}: {np.round(metrics, 2)}")
    print("| Head | Rendered, ° | Person b, ° | Person c, ° | With a gaze, % |")
    print("|---|---|---|---|---|")
    for head, runs in runs_by_head.items():
        cells = (
            f"{values.mean():.1f} ({values.min():.1f} to {values.max():.1f})"
            for values in np.transpose(runs)
        )
        print(f"| {head} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
