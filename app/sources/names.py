"""Source names: camera indices, URLs, paths and wildcards, and how each is opened."""

import glob
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from gazecaps.app.errors import SourceError
from gazecaps.app.sources.frame import Source
from gazecaps.app.sources.image_io import UNSUPPORTED_IMAGE_SUFFIXES
from gazecaps.app.sources.image_source import ImageFileSource
from gazecaps.app.sources.listing import IMAGE_SUFFIXES, list_media, sort_naturally
from gazecaps.app.sources.url_redaction import is_url, redact_urls
from gazecaps.app.sources.video import VideoSource
from gazecaps.app.sources.webcam import WebcamSource

DEMO_CLIP_PATH = Path(__file__).with_name("demo.mp4")
_MAX_PATHS_IN_WARNING = 5


def parse_camera_index(name: str) -> int | None:
    """Return the camera index in `name`, or None. An existing path takes precedence over digits.

    >>> parse_camera_index("1"), parse_camera_index("/dev/video2"), parse_camera_index("1.mp4")
    (1, 2, None)
    """
    match = re.fullmatch(r"(?:/dev/video|camera )?([0-9]{1,2})", name)
    if match is None or (name.isdigit() and Path(name).exists()):
        return None
    return int(match[1])


def format_camera_name(camera_index: int) -> str:
    """Return a source name for `camera_index` that cannot be confused with a path."""
    return f"camera {camera_index}"


def is_file_name(name: str) -> bool:
    return parse_camera_index(name) is None and not is_url(name)


def expand_wildcards(names: Iterable[str]) -> list[str]:
    """Replace each glob pattern in `names` by its matches, since Windows shells do not.

    Raises:
        SourceError: A path does not exist, or a pattern matches nothing.
    """
    expanded = []
    for name in names:
        # `Path.exists` raises for a name with "*" on Windows.
        if not is_file_name(name) or (name and os.path.exists(name)):  # noqa: PTH110
            expanded.append(name)
            continue
        pattern = name.replace("[", "[[]")
        matches = glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not matches:
            raise SourceError(f"{redact_urls(name)}: no such file or directory.")
        expanded += map(str, sort_naturally(map(Path, matches)))
    return expanded


def expand_source_names(
    names: Iterable[str], on_warning: Callable[[str], None] = warnings.warn
) -> list[str]:
    """Replace wildcards by their matches, and directories by the media files below them.

    `on_warning` receives one message for each directory in which files were skipped.
    """
    expanded = []
    for name in expand_wildcards(names):
        if not is_file_name(name) or not Path(name).is_dir():
            expanded.append(name)
            continue
        media_paths, skipped_paths = list_media(Path(name))
        if not media_paths:
            raise SourceError(f"{name} contains no images or videos.")
        if skipped_paths:
            on_warning(_format_skipped_warning(skipped_paths, name))
        expanded += map(str, media_paths)
    return expanded


def open_source(name: str, threads: int = 1, camera_wh: tuple[int, int] | None = None) -> Source:
    """Open the camera, stream, video or image that `name` denotes.

    `threads` is the decoder's thread count, and `camera_wh` the resolution to request of a camera.
    """
    if (camera_index := parse_camera_index(name)) is not None:
        return WebcamSource(camera_index, camera_wh)
    suffix = Path(name).suffix.lower()
    if not is_url(name) and suffix in IMAGE_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES:
        return ImageFileSource(name)
    return VideoSource(name, threads)


def _format_skipped_warning(paths: list[Path], directory: str) -> str:
    """List a few of `paths`, starting with the first file of each suffix."""
    first_path_by_suffix = {path.suffix.lower(): path for path in reversed(paths)}
    ordered_paths = list(dict.fromkeys([*sort_naturally(first_path_by_suffix.values()), *paths]))
    listed_paths = ordered_paths[:_MAX_PATHS_IN_WARNING]
    listing = ", ".join(str(path.relative_to(directory)) for path in listed_paths)
    if len(paths) > len(listed_paths):
        listing += f" and {len(paths) - len(listed_paths)} more"
    return f"Skipped in {directory} (not a readable image or video): {listing}."
