"""The `pointer` command, which controls the mouse with gaze."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from gazecaps.app.cli.options import add_session_options, open_session, require_live_display

if TYPE_CHECKING:
    from gazecaps.app.session.options import SessionOptions


@click.command()
@click.argument("source", required=False)
@click.option("--profile", metavar="NAME", help="[default: the profile in the window's settings]")
@click.option(
    "--dwell",
    type=click.FloatRange(0.3, 3),
    metavar="SECONDS",
    help="Fixation time that triggers a click.  [default: 0.8]",
)
@click.option("--zoom/--no-zoom", default=None, help="Magnify before each click.  [default: zoom]")
@click.option("--learn", is_flag=True, help="Add each zoomed click to the profile's samples.")
@add_session_options
def pointer(
    source: str | None,
    profile: str | None,
    dwell: float | None,
    zoom: bool | None,
    learn: bool,
    setup: "SessionOptions",
) -> None:
    """Move the mouse with your gaze, and click by dwelling. Calibrate first.

    SOURCE is a camera index or a stream URL. The default is the camera in the window's settings.
    Moving the physical mouse suspends the pointer. To exit, select Stop on the bar or press Ctrl-C.
    """
    from gazecaps.app.calibration.store import ProfileStore
    from gazecaps.app.ui.launch import run_pointer

    if dwell is not None and math.isnan(dwell):  # FloatRange accepts NaN.
        raise click.UsageError("--dwell must be a number of seconds, got nan.")
    require_live_display(
        source,
        f"SOURCE must be a camera or a stream, not a file, got {source}.",
        "the pointer.",
    )
    if profile is not None:
        setup = replace(setup, profile=ProfileStore().load_profile(profile))
    run_pointer(open_session(setup), source, dwell, zoom, learn)
