"""The `run` command, which opens the main window."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gazecaps.app.cli.options import open_session, print_warning
from gazecaps.app.cli.output_options import add_output_options
from gazecaps.app.cli.track import record_sources
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.storage.files import find_unused_stem

if TYPE_CHECKING:
    from gazecaps.app.outputs.recording import OutputOptions
    from gazecaps.app.session.options import SessionOptions


@click.command()
@click.argument("source", required=False)
@click.option("--demo", is_flag=True, help="Play the bundled clip; no camera is needed.")
@click.option("--bubble", is_flag=True, help="Also open a window with only the gaze, for OBS.")
@add_output_options
def run(
    source: str | None, demo: bool, bubble: bool, setup: "SessionOptions", outputs: "OutputOptions"
) -> int:
    """Show gaze arrows in a window.

    SOURCE is a camera index, a video, a stream URL, an image or a directory.
    """
    from gazecaps.app.sources.names import DEMO_CLIP_PATH
    from gazecaps.app.ui.launch import show_window
    from gazecaps.app.ui.startup import has_display

    if demo and source is not None:
        raise click.UsageError(f"Specify SOURCE or --demo, not both. Got SOURCE {source}.")
    if demo:
        source = str(DEMO_CLIP_PATH)
    source_names = None if source is None else _expand_and_check_source(source)
    if has_display():
        show_window(open_session(setup), source_names, outputs, bubble)
        return 0
    if not demo:
        raise GazeCapsError(
            "Cannot open the window: no display is available. Use `gazecaps track` to run headless."
        )

    video_path = find_unused_stem(Path.cwd(), "gazecaps-demo", ".mp4").with_suffix(".mp4")
    outputs = replace(outputs, video=video_path)
    exit_status = record_sources(open_session(setup), [str(DEMO_CLIP_PATH)], outputs)
    click.echo(f"There is no display, so the annotated clip is in {video_path}", err=outputs.jsonl)
    return exit_status


def _expand_and_check_source(source: str) -> list[str]:
    """Expand `source` to source names. Raise `SourceError` if a single source has no frames."""
    from gazecaps.app.sources.names import expand_source_names, open_source

    source_names = expand_source_names([source], print_warning)
    if len(source_names) == 1:
        with open_source(source_names[0]) as opened_source:
            next(iter(opened_source))
    return source_names
