"""Webcam gaze tracking with a capsule network."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gazecaps.app.api import GazeTracker
    from gazecaps.app.errors import GazeCapsError
    from gazecaps.app.results import Event, Face, Gaze, Result

__version__ = "0.1.0"
__all__ = ["Event", "Face", "Gaze", "GazeCapsError", "GazeTracker", "Result"]

# ONNX Runtime reads this variable once, at its first import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # `train` can fetch ImageNet weights.
# The largest accepted image. OpenCV checks a file's header against it before decoding.
MAX_MEGAPIXELS = 250
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_MEGAPIXELS * 10**6))

# A wheel holds app/, models/ and export/ inside this package; a checkout holds them beside it.
if not Path(__file__).with_name("app").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """Import the public class `name` on first use, so that `--help` loads no heavy library."""
    if name not in __all__:
        raise AttributeError(f"module 'gazecaps' has no attribute {name!r}")
    module = {"GazeTracker": "api", "GazeCapsError": "errors"}.get(name, "results")
    return getattr(importlib.import_module(f"gazecaps.app.{module}"), name)
