"""`gazecaps calibrate` and `gazecaps validate`."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gazecaps.app.calibration.options import DEFAULT_PROFILE, CalibrationOptions
from gazecaps.app.cli.options import (
    EXISTING_FILE,
    add_session_options,
    combine_options,
    open_session,
    require_live_display,
)
from gazecaps.app.errors import CalibrationError

if TYPE_CHECKING:
    from gazecaps.app.calibration.fitting import CalibrationResult
    from gazecaps.app.calibration.profile import CalibrationQuality
    from gazecaps.app.controller.live_calibration import CalibrationPurpose, LiveCalibration
    from gazecaps.app.session.options import SessionOptions
    from gazecaps.app.session.session import Session

# The keys of screen_fit.CAMERA_POSITIONS, which is too slow to import for --help.
_CAMERA_POSITION_NAMES = (
    *("top", "bottom", "left", "right"),
    *("top-left", "top-right", "bottom-left", "bottom-right"),
    "elsewhere",
)
_NUMBER_PATTERN = r"\s*(\d+(?:[.,]\d{1,2})?)\s*"
_SIZE_PATTERN = re.compile(f"{_NUMBER_PATTERN}[xX*\N{MULTIPLICATION SIGN}]{_NUMBER_PATTERN}")
_MIN_SIDE = 60
_MAX_SIDE = 100_000


def _parse_size(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[float, float] | None:
    """Parse WIDTHxHEIGHT, in which a number may have a decimal point or a decimal comma."""
    if text is None:
        return None
    if match := _SIZE_PATTERN.fullmatch(text):
        width, height = (float(number.replace(",", ".")) for number in match.groups())
        if min(width, height) >= _MIN_SIDE and max(width, height) <= _MAX_SIDE:
            return width, height
    raise click.BadParameter(
        f"Expected WIDTHxHEIGHT with each side in [{_MIN_SIDE}, {_MAX_SIDE}], got {text!r}."
    )


_from_option = click.option(
    "--from",
    "table_path",
    type=EXISTING_FILE,
    help="A table of file, x_px and y_px; for a video, also start_s and end_s, or time_s.",
)
_slow_option = click.option("--slow", is_flag=True, help="Show each target 1.6 times as long.")
routine_options = combine_options(
    click.option(
        "--thorough", is_flag=True, help="Use seven postures in 88 s, instead of three in 27 s."
    ),
    _slow_option,
    click.option("--still-head", is_flag=True, help="Ask for no head movement."),
    click.option(
        "--screen",
        "number",
        type=click.IntRange(1),
        help="Number of the monitor.  [default: the primary one]",
    ),
    click.option(
        "--screen-mm", callback=_parse_size, metavar="WxH", help="Measured size of the monitor."
    ),
)


@click.command()
@click.argument("source", required=False)
@_from_option
@click.option("--profile", "name", default=DEFAULT_PROFILE, help="Name of the profile to save.")
@click.option("--add", is_flag=True, help="Add the new samples to the stored profile.")
@click.option("--overwrite", is_flag=True, help="Let --from replace a stored profile.")
@routine_options
@click.option(
    "--screen-px", callback=_parse_size, metavar="WxH", help="Screen resolution, for --from."
)
@click.option(
    "--camera-at",
    type=click.Choice(_CAMERA_POSITION_NAMES),
    help="Position of the camera on the screen's edge.  [default: estimated from the gaze]",
)
@add_session_options
def calibrate(
    source: str | None,
    table_path: Path | None,
    number: int | None,
    screen_px: tuple[float, float] | None,
    overwrite: bool,
    setup: "SessionOptions",
    **option_values: Any,
) -> None:
    """Calibrate a person's gaze to the screen, and save it as a profile.

    SOURCE is a camera index or a stream URL. The default is the camera that the window uses.
    With --from, calibration uses recorded frames, and needs no display or camera.
    """
    from gazecaps.app.calibration.store import ProfileExistsError, ProfileStore

    options = CalibrationOptions(**option_values)
    store = ProfileStore()
    profile_path = store.get_path(options.name)
    if table_path and (source or number):
        raise click.UsageError("--from cannot be combined with SOURCE or --screen.")
    if screen_px and not table_path:
        raise click.UsageError("--screen-px requires --from TARGETS.csv.")
    if options.add:
        stored_profile = store.load_profile(options.name)
        store.load_samples(stored_profile)  # If they are missing, fail before any tracking.
        setup = replace(setup, profile=stored_profile)
    elif table_path and profile_path.exists() and not overwrite:
        raise ProfileExistsError(options.name)

    session = open_session(setup)
    if table_path:
        size_px = screen_px and (round(screen_px[0]), round(screen_px[1]))
        result = _fit_from_table(table_path, size_px, options, session)
        profile = store.save_calibration(result, session.estimator, overwrite)
    else:
        outcome = _run_on_screen(session, source, number, options, "calibration")
        if outcome.saved_profile is None:
            raise CalibrationError(outcome.error_message)
        profile = outcome.saved_profile
    click.echo(profile.quality)
    click.echo(f"Saved the profile {options.name!r} in {profile_path}")
    click.echo("It includes small images of the eyes, which `gazecaps profiles erase` deletes.")


@click.command()
@click.argument("source", required=False)
@_from_option
@click.option("--profile", "name", default=DEFAULT_PROFILE, help="Name of the profile to measure.")
@_slow_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@add_session_options
def validate(
    source: str | None,
    table_path: Path | None,
    name: str,
    slow: bool,
    as_json: bool,
    setup: "SessionOptions",
) -> None:
    """Measure a profile's accuracy on new targets, without changing the profile."""
    from gazecaps.app.calibration.fitting import validate_profile
    from gazecaps.app.calibration.recorded_targets import RecordedTargets
    from gazecaps.app.calibration.store import ProfileStore

    if table_path and source:
        raise click.UsageError(f"Specify SOURCE or --from, not both. Got SOURCE {source}.")
    stored_profile = ProfileStore().load_profile(name)
    session = open_session(replace(setup, profile=stored_profile, save_refitted_profiles=False))
    profile = session.options.profile
    assert profile
    if table_path:
        samples, faces = RecordedTargets(table_path, None, None, profile).read_samples(session)
        quality = validate_profile(profile, samples, faces).quality
    else:
        options = CalibrationOptions(name, slow=slow)
        outcome = _run_on_screen(session, source, None, options, "validation")
        if outcome.measurement is None:
            raise CalibrationError(outcome.error_message)
        quality = outcome.measurement.quality
    click.echo(_format_json_report(quality) if as_json else quality)


def _format_json_report(quality: "CalibrationQuality") -> str:
    report = {
        "accuracy_deg": quality.accuracy_deg,
        "precision_deg": quality.precision_deg,
        "distance_mm": quality.distance_mm,
        "targets": quality.target_count,
    }
    return json.dumps(report, indent=2)


def _fit_from_table(
    table_path: Path,
    size_px: tuple[int, int] | None,
    options: CalibrationOptions,
    session: "Session",
) -> "CalibrationResult":
    """Track the files that the table lists, and fit a profile without saving it."""
    from gazecaps.app.calibration.checks import GazeTargetMismatchError, require_target_spread
    from gazecaps.app.calibration.recorded_targets import RecordedTargets
    from gazecaps.app.calibration.store import ProfileStore

    recorded = RecordedTargets(table_path, size_px, options.screen_mm, session.options.profile)
    require_target_spread(recorded.points_px, recorded.display.size_px, f"in {table_path}")
    samples, _ = recorded.read_samples(session)
    collector = recorded.collector
    if collector.lag_s is not None:
        click.echo(f"The gaze lagged {collector.lag_s:.2f} s behind the moving target.")
    context = collector.build_context(
        options.name, recorded.display, options.camera_at, session.capture_settings
    )
    try:
        return ProfileStore().fit_calibration(samples, context, session.estimator, options.add)
    except GazeTargetMismatchError as error:
        if not recorded.has_videos:
            raise
        raise CalibrationError(
            f"The gaze did not follow the targets: {table_path} may not match its video. "
            "Times must be seconds from the video's first frame."
        ) from error


def _run_on_screen(
    session: "Session",
    source: str | None,
    screen_number: int | None,
    options: CalibrationOptions,
    purpose: "CalibrationPurpose",
) -> "LiveCalibration":
    """Show the targets in a full-screen window, and return the outcome once it closes."""
    from gazecaps.app.ui.launch import show_calibration_screen

    require_live_display(
        source, "Files need --from TARGETS.csv.", "the targets. `--from` needs none."
    )
    return show_calibration_screen(session, source, screen_number, options, purpose)
