from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gazecaps.app.cli.options import EXISTING_DIRECTORY, PATH_TYPE
from gazecaps.app.cli.training_options import add_training_options, run_task

if TYPE_CHECKING:
    from gazecaps.export.training.distributed import DistributedContext
    from gazecaps.export.training.recipes import TrainingOverrides
    from gazecaps.export.training.tasks.base import TrainingTask


@click.command()
@click.argument("directory", type=EXISTING_DIRECTORY)
@click.option(
    "-o", "--out", type=PATH_TYPE, help="The run directory.  [default: runs/ARCHITECTURE]"
)
@click.option(
    "--architecture",
    type=click.Choice(["aligned", "capsnet", "identity"]),
    default="aligned",
    help="aligned: a classifier of aligned faces. capsnet: the paper's classifier of 32x32 "
    "central crops. identity: the embedding network that `enrol` uses.",
)
@click.option(
    "--head",
    type=click.Choice(["dynamic", "attention", "cnn"]),
    default="dynamic",
    help="For `aligned`: the capsule routing, or cnn for no capsules.",
)
@click.option(
    "--min-images", type=click.IntRange(2), default=2, help="Exclude people with fewer images."
)
@click.option(
    "--augment",
    type=click.Choice(["shift", "shear"]),
    help="The paper's augmentation for its 42 people (shift) or its 158 (shear).  "
    "[default: shift for capsnet, else simulated pose, lighting and occlusion]",
)
@click.option("--validate", is_flag=True, help="Validate on a fifth of the training images.")
@add_training_options
def train(
    directory: Path,
    out: Path | None,
    architecture: str,
    head: str,
    min_images: int,
    augment: str | None,
    validate: bool,
    overrides: "TrainingOverrides",
    dist: "DistributedContext",
) -> None:
    """Train a network to classify the people in DIRECTORY.

    DIRECTORY has one subdirectory per person. A fifth of each person's images, chosen by --seed,
    is held out for `faces evaluate`. `identity` requires a directory of portraits instead.
    Repeat the command to resume a run.
    """
    from gazecaps.export.faces.recipes import create_classification_task, create_embedding_task

    if head != "dynamic" and architecture != "aligned":
        raise click.UsageError(f"--head must be dynamic for `{architecture}`, got {head}.")
    if architecture != "identity":
        task: TrainingTask[Any] = create_classification_task(
            directory, min_images, architecture, head, augment, validate, overrides, dist
        )
    elif augment or validate or min_images > 2:
        raise click.UsageError(
            "--augment, --validate and --min-images do not apply to `identity`, got "
            f"augment={augment}, validate={validate}, min_images={min_images}."
        )
    else:
        task = create_embedding_task(directory, overrides, dist)
    run_task(task, out or Path("runs", architecture), dist)
