"""Finds a model file by name, path or fingerprint. Importing this module loads no large library."""

import os
from functools import cache
from pathlib import Path

from gazecaps.app.errors import ModelError
from gazecaps.models.weights import WEIGHTS_DIRECTORY

MODEL_NAMES = ("fast", "paper")
"""The shipped gaze models that can be selected by name. The first is the default."""


def resolve_model_path(model: str | os.PathLike[str]) -> Path:
    """Return the absolute path of the ONNX file that `model` refers to.

    A string in `MODEL_NAMES` selects a shipped model. Any other value is a file path, so a file
    that is called `fast` is selected with `./fast`.

    Raises:
        ModelError: `model` is neither a model name nor an existing file.
    """
    if model in MODEL_NAMES:
        return WEIGHTS_DIRECTORY / f"{model}.onnx"
    path = Path(model)
    if not path.is_file():
        raise ModelError(
            f"model must be {', '.join(MODEL_NAMES)} or an ONNX file, got {os.fspath(model)!r}: "
            "no such model file."
        )
    return path.absolute()


def format_model_name(path: Path) -> str:
    """Return the string that `resolve_model_path` maps to `path`: a model name, or the path."""
    is_named = path.stem in MODEL_NAMES and path == resolve_model_path(path.stem)
    return path.stem if is_named else str(path)


@cache
def find_shipped_model(fingerprint: str) -> Path | None:
    """Return the shipped model file that has `fingerprint`, or None if there is none.

    `fingerprint` is the value that a profile stores. If it joins two fingerprints with "+", the
    first one identifies the model, and the second one the eye model that ran beside it.
    """
    from gazecaps.app.gaze.model_info import read_model_info
    from gazecaps.app.inference.runtime import OnnxNetwork

    model_fingerprint = fingerprint.partition("+")[0]
    architecture = model_fingerprint.partition("-")[0]
    if architecture not in MODEL_NAMES:
        return None
    # Earlier versions of a model are named ARCHITECTURE-VERSION.onnx.
    earlier_paths = sorted(WEIGHTS_DIRECTORY.glob(f"{architecture}-*.onnx"))
    for path in [resolve_model_path(architecture), *earlier_paths]:
        info = read_model_info(OnnxNetwork(path).metadata, path)
        if info.matches_fingerprint(model_fingerprint):
            return path
    return None
