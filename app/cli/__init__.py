"""The command line. Each command imports large libraries only when it runs."""

import io
import os
import sys
from itertools import takewhile
from typing import NoReturn

import click

from gazecaps import __version__
from gazecaps.app.cli import (
    bench,
    calibrate,
    doctor,
    evaluate,
    explain,
    export,
    faces,
    plot,
    pointer,
    preview,
    profiles,
    reproduce,
    run,
    study,
    track,
    train,
)
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.sources.url_redaction import is_url, redact_url, redact_urls

_EXTRA_BY_PACKAGE = {
    "distributed": "dask",
    "pylsl": "lsl",
    "h5py": "train",
    "huggingface_hub": "train",
    "onnx": "train",
    "onnxscript": "train",
    "safetensors": "train",
    "tensorboard": "train",
    "torch": "train",
}
_GROUP_OPTIONS = ("-h", "--help", "--version")
_INTERRUPTED_EXIT_STATUS = 130


@click.group(
    commands=[
        bench.bench,
        calibrate.calibrate,
        calibrate.validate,
        doctor.doctor,
        evaluate.evaluate,
        explain.explain,
        export.export,
        faces.faces,
        plot.plot,
        pointer.pointer,
        preview.preview,
        profiles.profiles,
        reproduce.reproduce,
        run.run,
        study.study,
        track.track,
        train.train,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="gazecaps")
def cli() -> None:
    """Webcam gaze tracking. Without a command, opens the window on the default camera."""


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command and exit. An expected failure prints one line and exits non-zero."""
    arguments = _insert_default_command(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A legacy code page cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _reject_split_url(arguments)
        sys.exit(cli.main(arguments, "gazecaps", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as help_request:
        help_request.show()
        sys.exit(help_request.exit_code)
    except click.ClickException as error:
        message = error.format_message()
        for url in filter(is_url, arguments):  # The arguments delimit a URL that contains spaces.
            message = message.replace(url, redact_url(url))
        _exit_with_error(message, error.exit_code)
    except click.Abort:
        sys.exit(_INTERRUPTED_EXIT_STATUS)
    except GazeCapsError as error:
        _exit_with_error(str(error))
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        _exit_with_error(f"{prefix}{error.strerror or error}.")
    except ModuleNotFoundError as error:
        package = (error.name or "").split(".")[0]
        if package not in _EXTRA_BY_PACKAGE:
            raise
        _exit_with_error(
            f"This command requires {package}. In the gazecaps directory, run: "
            f'pip install ".[{_EXTRA_BY_PACKAGE[package]}]"'
        )


def _insert_default_command(arguments: list[str]) -> list[str]:
    """Return `arguments` with `run` prepended if no command is specified."""
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in _GROUP_OPTIONS):
        return ["run", *arguments]
    return arguments


def _reject_split_url(arguments: list[str]) -> None:
    """Raise UsageError if the shell has split a URL at a space in its password.

    The URL fragments in `arguments` would otherwise appear unredacted in error messages.
    """
    for index, argument in enumerate(arguments):
        if not is_url(argument):
            continue
        later_words = takewhile(lambda word: not word.startswith("--"), arguments[index + 1 :])
        remainder = next((word for word in later_words if "@" in word), "")
        if remainder and not is_url(remainder) and not os.path.exists(remainder):  # noqa: PTH110
            raise click.UsageError(
                "A URL argument contains an unquoted space. Quote the URL, or encode it as %20."
            )


def _exit_with_error(message: str, exit_status: int = 1) -> NoReturn:
    click.echo(f"Error: {redact_urls(message)}", err=True)
    sys.exit(exit_status)
