from pathlib import Path
from typing import TYPE_CHECKING

import click

from gazecaps.app.cli.options import EXISTING_PATH, PATH_TYPE, add_lens_options
from gazecaps.app.cli.training_options import add_training_options

if TYPE_CHECKING:
    from gazecaps.app.geometry.camera import Lens
    from gazecaps.export.training.distributed import DistributedContext
    from gazecaps.export.training.recipes import TrainingOverrides


@click.command()
@click.argument("table", type=click.IntRange(1, 5))
@click.argument("dataset_paths", metavar="[DATASET]...", type=EXISTING_PATH, nargs=-1)
@click.option(
    "-o",
    "--out",
    type=PATH_TYPE,
    default="runs/tables",
    help="The directory for the runs and the JSON.",
)
@click.option(
    "--protocol",
    type=click.Choice(["leave-one-out", "3-fold", "4-fold", "official"]),
    help="For tables 2 and 5.  [default: the paper's for each dataset]",
)
@add_training_options
@add_lens_options
def reproduce(
    table: int,
    dataset_paths: tuple[Path, ...],
    out: Path,
    protocol: str | None,
    overrides: "TrainingOverrides",
    dist: "DistributedContext",
    lens: "Lens | None",
) -> None:
    """Reproduce a table of the GazeCaps paper, and print it beside the published values.

    \b
    1  activation scores      4  parameters and FLOPs
    2  the four heads         5  error within each dataset
    3  error across datasets

    If ETH-XGaze is among several datasets, it is used for pre-training, as in the paper.
    Repeat the command to resume. Tables share their finished runs.
    """
    from gazecaps.export.datasets.layouts import open_dataset
    from gazecaps.export.paper.experiments import ExperimentRunner
    from gazecaps.export.paper.report import format_table, save_table

    datasets = [open_dataset(path, lens) for path in dataset_paths]
    for dataset in datasets:
        dist.log_message(dataset.summary)
    cells = ExperimentRunner(datasets, out, protocol, overrides, dist).compute_table(table)
    if dist.is_main_process:
        click.echo(format_table(cells))
        click.echo(f"Wrote {save_table(table, cells, out)}.")
