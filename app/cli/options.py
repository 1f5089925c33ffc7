"""Command-line options that several commands share."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gazecaps.app.errors import GazeCapsError, ModelError

if TYPE_CHECKING:
    from gazecaps.app.session.options import SessionOptions
    from gazecaps.app.session.session import Session

CommandFunction = Callable[..., Any]
CommandDecorator = Callable[[CommandFunction], CommandFunction]

PATH_TYPE = click.Path(path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)

_INFERENCE_ONLY_DEVICES = ("cuda-graph", "tensorrt", "coreml", "directml")
_MODEL_HELP = "fast, paper, or an ONNX file from `gazecaps export`.  [default: fast]"
_REPEATABLE_HELP = " Repeat the option to compare several."


class _ModelParamType(click.ParamType):  # type: ignore[type-arg]
    """Converts a model name or a file path to the absolute path of an ONNX file."""

    name = "name|file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        from gazecaps.app.gaze.model_lookup import resolve_model_path

        try:
            return resolve_model_path(value)
        except ModelError as error:
            self.fail(str(error), param, ctx)


MODEL_TYPE = _ModelParamType()


def print_warning(message: str) -> None:
    """Print `message` on standard error."""
    click.echo(message, err=True)


def combine_options(*decorators: CommandDecorator) -> CommandDecorator:
    """Return one decorator that applies `decorators`. The help lists options in this order."""

    def apply_decorators(command: CommandFunction) -> CommandFunction:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing outputs.")
worker_options = combine_options(
    click.option(
        "--jobs",
        type=click.IntRange(0, 1024),
        default=1,
        help="Number of worker processes; 0 starts one per core.",
    ),
    click.option("--dask", metavar="ADDRESS", help="Distribute the files over a Dask cluster."),
)


def create_device_option(*extra_devices: str, multiple: bool = False) -> CommandDecorator:
    """Return `--device`, passed as `device`, or as the tuple `devices` if `multiple` is true."""
    help_text = "auto uses an NVIDIA GPU if one works. A named device never falls back."
    return click.option(
        "--device",
        "devices" if multiple else "device",
        type=click.Choice(["auto", "cpu", "cuda", *extra_devices]),
        multiple=multiple,
        default=["auto"] if multiple else "auto",
        help=help_text + _REPEATABLE_HELP if multiple else help_text,
    )


def create_batch_option(multiple: bool = False) -> CommandDecorator:
    """Return `--batch`, passed as `batch_size`, or as the tuple `batch_sizes` if `multiple`."""
    help_text = "Frames of a file per inference call, for `paper` on a GPU."
    return click.option(
        "--batch",
        "batch_sizes" if multiple else "batch_size",
        type=click.IntRange(1, 256),
        multiple=multiple,
        default=[1] if multiple else 1,
        help=help_text + _REPEATABLE_HELP if multiple else help_text,
    )


def create_image_output_option(default: str | None) -> CommandDecorator:
    """Return `-o/--out`, the path of a PNG or JPEG file to write."""

    def validate_suffix(
        _context: click.Context, _option: click.Parameter, path: Path | None
    ) -> Path | None:
        if path and path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise click.BadParameter(f"{path} must end in .png or .jpg.")
        return path

    return click.option(
        "-o",
        "--out",
        type=PATH_TYPE,
        default=default,
        callback=validate_suffix,
        help="Path of the output image.",
    )


def add_lens_options(command: CommandFunction) -> CommandFunction:
    """Add `--fov` and `--camera-file`, and pass `command` a `lens`, or None if neither is given."""

    @click.option(
        "--fov",
        type=click.FloatRange(5, 150),
        metavar="DEGREES",
        help="Horizontal field of view of the camera.  [default: 60 across the longer side]",
    )
    @click.option(
        "--camera-file", type=EXISTING_FILE, help="Camera calibration file, instead of --fov."
    )
    @functools.wraps(command)
    def call_with_lens(fov: float | None, camera_file: Path | None, **arguments: Any) -> Any:
        from gazecaps.app.geometry.camera import create_lens

        if fov is not None and math.isnan(fov):
            raise click.UsageError("--fov must be a number of degrees, got nan.")
        if fov is not None and camera_file:
            raise click.UsageError(
                f"Specify --fov or --camera-file, not both. Got {fov} and {camera_file}."
            )
        return command(lens=create_lens(fov, camera_file), **arguments)

    return call_with_lens


def _parse_integers(
    _context: click.Context, option: click.Parameter, text: str | None
) -> tuple[int, ...] | None:
    """Parse `text` as integers separated by commas, colons or multiplication signs."""
    if not text:
        return None
    fields = re.split(r"\s*[,xX:\N{MULTIPLICATION SIGN}]\s*", text.strip())
    if not all(re.fullmatch("[0-9]{1,6}", field) for field in fields):
        raise click.BadParameter(f"expected {option.metavar} as integers, got {text!r}.")
    return tuple(map(int, fields))


_pipeline_options = combine_options(
    click.option("--exact", is_flag=True, help="Run every network on every frame. Much slower."),
    click.option(
        "--threads", type=click.IntRange(1, 256), help="[default: the core count, at most 4]"
    ),
    click.option(
        "--resolution",
        metavar="WxH",
        callback=_parse_integers,
        help="Resolution to request from a camera.  [default: the profile's, or 1280x720]",
    ),
    click.option(
        "--crop", metavar="X,Y,W,H", callback=_parse_integers, help="Crop each frame, in pixels."
    ),
    click.option("--rotate", metavar="DEGREES", default=0.0, help="Rotate each frame clockwise."),
    click.option("--mirror", is_flag=True, help="Flip each frame, to undo a mirrored camera."),
    click.option(
        "--grid",
        metavar="COLUMNSxROWS",
        callback=_parse_integers,
        help="Treat each tile of a video call as a separate camera.",
    ),
    click.option(
        "--eye",
        type=click.Choice(["left", "right", "both"]),
        help="Use the person's own left or right eye.  [default: the profile's, or both]",
    ),
    add_lens_options,
)


def _pop_session_options(arguments: dict[str, Any]) -> "SessionOptions":
    """Remove the values of the shared options from `arguments`, and build their SessionOptions."""
    from gazecaps.app.session.options import SessionOptions
    from gazecaps.app.sources.framing import Framing

    framing = Framing(
        crop=arguments.pop("crop"),
        rotate_deg=arguments.pop("rotate"),
        grid=arguments.pop("grid") or (1, 1),
        mirror=arguments.pop("mirror"),
    )
    resolution_wh = arguments.pop("resolution")
    if resolution_wh and (len(resolution_wh) != 2 or not all(resolution_wh)):
        raise click.UsageError(
            "--resolution must be WIDTHxHEIGHT with positive values, such as 640x480, "
            f"got {'x'.join(map(str, resolution_wh))}."
        )
    return SessionOptions(
        model=arguments.pop("model", None),
        device=arguments.pop("device", "auto"),
        lens=arguments.pop("lens"),
        exact=arguments.pop("exact"),
        thread_count=arguments.pop("threads"),
        framing=framing,
        resolution_wh=resolution_wh,
        eye=arguments.pop("eye"),
    )


def add_session_options(command: CommandFunction) -> CommandFunction:
    """Add the model, device and pipeline options, and pass them to `command` as `setup`."""

    @click.option("--model", type=MODEL_TYPE, help=_MODEL_HELP)
    @create_device_option(*_INFERENCE_ONLY_DEVICES)
    @_pipeline_options
    @functools.wraps(command)
    def call_with_options(**arguments: Any) -> Any:
        session_options = _pop_session_options(arguments)
        return command(setup=session_options, **arguments)

    return call_with_options


def add_comparison_options(command: CommandFunction) -> CommandFunction:
    """Add the options of `add_session_options`, with `--model` and `--device` repeatable.

    `command` receives the non-empty tuples `models` and `devices` in the order given, where None
    is the default model. Its `setup` contains the remaining options.
    """

    @click.option(
        "--model", "models", type=MODEL_TYPE, multiple=True, help=_MODEL_HELP + _REPEATABLE_HELP
    )
    @create_device_option(*_INFERENCE_ONLY_DEVICES, multiple=True)
    @_pipeline_options
    @functools.wraps(command)
    def call_with_options(models: tuple[Path, ...], **arguments: Any) -> Any:
        session_options = _pop_session_options(arguments)
        return command(setup=session_options, models=models or (None,), **arguments)

    return call_with_options


def open_session(options: "SessionOptions") -> "Session":
    """Load the models, and return a Session that prints its warnings on standard error.

    Loading is slow, so a command validates its other arguments first.
    """
    import cv2

    from gazecaps.app.session.session import Session

    cv2.setNumThreads(1)  # The crops are so small that OpenCV's thread pool only adds latency.
    session = Session(options, print_warning)
    if device_message := session.estimator.model.device_message:
        print_warning(device_message)
    return session


def list_input_files() -> list[Path]:
    """Return the values of `--model` and `--camera-file` for the running command."""
    parameters = click.get_current_context().params
    return [path for name in ("model", "camera_file") if (path := parameters.get(name))]


def require_live_display(source: str | None, file_error_message: str, display_purpose: str) -> None:
    """Raise an error if `source` is a file, or if there is no display for `display_purpose`."""
    from gazecaps.app.sources.names import is_file_name
    from gazecaps.app.ui.startup import has_display

    if source and is_file_name(source):
        raise click.UsageError(file_error_message)
    if not has_display():
        raise GazeCapsError(f"There is no display for {display_purpose}")
