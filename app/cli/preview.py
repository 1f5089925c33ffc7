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
@click.argument("dataset_path", metavar="DATASET", type=EXISTING_PATH)
@create_image_output_option("preview.png")
@overwrite_option
@add_lens_options
def preview(dataset_path: Path, out: Path, overwrite: bool, lens: "Lens | None") -> None:
    """Validate a dataset, and draw a contact sheet of its labels.

    Before training, check that the faces are upright and that each arrow points where the eyes
    look.
    """
    from gazecaps.export.datasets.contact_sheet import write_dataset_contact_sheet
    from gazecaps.export.datasets.layouts import open_dataset

    check_outputs([out], [dataset_path], overwrite)
    dataset = open_dataset(dataset_path, lens)
    write_dataset_contact_sheet(dataset, out)
    click.echo(f"{dataset.summary}\nWrote {out}.")
