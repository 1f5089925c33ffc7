"""The profile and stream options that `run` and `track` share."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from gazecaps.app.cli.options import CommandFunction, add_session_options

if TYPE_CHECKING:
    from gazecaps.app.session.options import SessionOptions

_OUTPUT_OPTION_NAMES = ("format", "smooth", "jsonl", "lsl", "opentrack", "opentrack_gaze", "osc")


def add_output_options(command: CommandFunction) -> CommandFunction:
    """Add the session, profile and stream options.

    `command` receives `setup`, with its profiles loaded, and `outputs`, with no file paths.
    """

    @click.option(
        "--profile",
        "profile_name",
        metavar="NAME",
        help="Apply a calibration: correct the gaze, and map it to the screen.",
    )
    @click.option(
        "--recognise", is_flag=True, help="Name enrolled people, and apply each one's profile."
    )
    @click.option(
        "--format",
        type=click.Choice(["gazecaps", "openface"]),
        default="gazecaps",
        help="Column layout of the table.",
    )
    @click.option("--smooth", is_flag=True, help="Smooth the gaze in tables and streams.")
    @click.option("--jsonl", is_flag=True, help="Print each row as JSON on standard output.")
    @click.option("--lsl", is_flag=True, help="Stream the gaze to the local network over LSL.")
    @click.option("--opentrack", metavar="HOST:PORT", help="Send the head pose to opentrack.")
    @click.option(
        "--opentrack-gaze",
        metavar="WEIGHT",
        default=0.0,
        help="Weight of the eye rotation added to the head pose, 0 to 2. 1 sends the gaze.",
    )
    @click.option("--osc", metavar="HOST:PORT", help="Send the gaze over Open Sound Control.")
    @add_session_options
    @functools.wraps(command)
    def call_with_outputs(
        setup: "SessionOptions", profile_name: str | None, recognise: bool, **arguments: Any
    ) -> Any:
        from gazecaps.app.calibration.store import ProfileStore
        from gazecaps.app.outputs.recording import OutputOptions
        from gazecaps.app.recognition.enrolled_users import load_enrolled_users

        session_options = replace(
            setup,
            profile=None if profile_name is None else ProfileStore().load_profile(profile_name),
            enrolled_users=load_enrolled_users() if recognise else None,
        )
        outputs = OutputOptions(**{name: arguments.pop(name) for name in _OUTPUT_OPTION_NAMES})
        return command(setup=session_options, outputs=outputs, **arguments)

    return call_with_outputs
