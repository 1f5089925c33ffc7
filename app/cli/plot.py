"""The `plot` command."""

from pathlib import Path

import click

from gazecaps.app.cli.options import EXISTING_FILE, create_image_output_option, overwrite_option
from gazecaps.app.errors import DataError
from gazecaps.app.storage.files import check_outputs


@click.command()
@click.argument("recording_path", metavar="RECORDING", type=EXISTING_FILE)
@create_image_output_option(None)
@click.option(
    "--picture",
    "background_path",
    type=EXISTING_FILE,
    help="An image that was displayed full screen, to use as the background.",
)
@click.option("--source", help="The source to plot.  [default: the one with the most rows]")
@click.option(
    "--face",
    "face_ids",
    type=int,
    multiple=True,
    help="A face id to plot; repeatable.  [default: all ids of the main subject]",
)
@overwrite_option
def plot(
    recording_path: Path,
    out: Path | None,
    background_path: Path | None,
    source: str | None,
    face_ids: tuple[int, ...],
    overwrite: bool,
) -> None:
    """Plot a recording's time series, scan path and heat map.

    RECORDING is a CSV file from `track` or the window. By default the figure is saved next to it.
    """
    from gazecaps.app.analysis.plots import plot_recording
    from gazecaps.app.analysis.recording_reader import read_recording
    from gazecaps.app.sources.image_io import read_image

    output_path = out or recording_path.with_suffix(".png")
    check_outputs([output_path], filter(None, (recording_path, background_path)), overwrite)
    recording = read_recording(recording_path, source, face_ids)
    if background_path and not recording.has_screen_points:
        raise DataError(
            f"{recording_path} has no screen points, which --picture requires. "
            "Track the source with --profile."
        )
    background = read_image(background_path) if background_path else None
    plot_recording(recording, background, output_path)
    click.echo(f"Wrote {output_path}: {recording.title}.")
    if recording.omitted_description:
        click.echo(f"Omitted {recording.omitted_description}.")
