from pathlib import Path
from typing import TYPE_CHECKING

import click

from gazecaps.app.cli.options import (
    EXISTING_PATH,
    add_lens_options,
    create_image_output_option,
    overwrite_option,
)
from gazecaps.app.storage.files import check_outputs

if TYPE_CHECKING:
    from gazecaps.app.geometry.camera import Lens


@click.command()
@click.argument("sources", metavar="[SOURCE]...", type=EXISTING_PATH, nargs=-1)
@click.option(
    "--checkpoint", default="paper", help="paper, fast, or a checkpoint that `train` wrote."
)
@create_image_output_option("explain.png")
@overwrite_option
@add_lens_options
def explain(
    sources: tuple[Path, ...], checkpoint: str, out: Path, overwrite: bool, lens: "Lens | None"
) -> None:
    """Draw the capsules' attention and Grad-CAM.

    Each SOURCE is an image, a video, a directory of them, or a dataset. The default is the demo
    clip. The figure has a row for each of the first six faces.
    """
    from gazecaps.app.sources.names import DEMO_CLIP_PATH
    from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
    from gazecaps.export.paper import attention, face_batch, figure, report

    checkpoint_path = find_checkpoint(checkpoint)
    check_outputs([out], [*sources, checkpoint_path], overwrite)
    loaded_checkpoint = Checkpoint.load(checkpoint_path)
    faces = face_batch.load_faces(sources or [DEMO_CLIP_PATH], loaded_checkpoint.crop, lens)
    explanation = attention.explain_predictions(loaded_checkpoint, faces)
    figure.save_explanation_figure(faces, explanation, out)
    if explanation.layers:
        click.echo(report.format_table(report.build_activation_cells([explanation])))
    click.echo(f"Wrote {out}.")
