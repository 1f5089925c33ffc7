import json
from pathlib import Path

import click

from gazecaps.app.cli.options import (
    EXISTING_DIRECTORY,
    EXISTING_PATH,
    create_image_output_option,
    overwrite_option,
)
from gazecaps.app.storage.files import check_outputs


@click.command()
@click.argument("directory", type=EXISTING_DIRECTORY)
@click.argument("runs", metavar="RUN...", type=EXISTING_PATH, nargs=-1, required=True)
@create_image_output_option("faces.png")
@click.option(
    "--all", "use_all_images", is_flag=True, help="Score every image, for a directory of new ones."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@overwrite_option
def evaluate(
    directory: Path,
    runs: tuple[Path, ...],
    out: Path,
    use_all_images: bool,
    as_json: bool,
    overwrite: bool,
) -> None:
    """Score networks on the test images that `faces train` held out.

    Each RUN is a run directory or its checkpoint. The output image plots their accuracy under
    rotation, inversion and blur.
    """
    from gazecaps.export.faces.metrics import evaluate_run
    from gazecaps.export.faces.plots import plot_robustness

    check_outputs([out], [directory, *(run for run in runs if run.is_file())], overwrite)
    reports = {str(run): evaluate_run(directory, run, use_all_images) for run in runs}
    plot_robustness(reports, out)
    if as_json:
        click.echo(json.dumps(reports, indent=2))
        return
    click.echo("people    images  accuracy  top five  inverted  run")
    for run, report in reports.items():
        accuracies = "".join(
            f"{report[key]:>10.1%}" for key in ("accuracy", "top_five", "inverted")
        )
        click.echo(f"{report['people']:>6}{report['pictures']:>10}{accuracies}  {run}")
    click.echo(f"Wrote {out}.")
