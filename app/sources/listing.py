"""Recursive listing of the images and videos in a directory."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import av
from natsort import natsorted, ns

from gazecaps.app.sources.containers import open_container, select_video_stream
from gazecaps.app.sources.image_io import UNSUPPORTED_IMAGE_SUFFIXES


def _parse_suffixes(extensions: str) -> frozenset[str]:
    return frozenset(f".{extension}" for extension in extensions.split())


IMAGE_SUFFIXES = _parse_suffixes(
    "jpg jpeg jpe jfif jp2 png apng gif bmp tif tiff webp avif pbm pgm ppm pnm"
)
VIDEO_SUFFIXES = _parse_suffixes(
    "mp4 m4v mov mkv webm avi mpg mpeg mts m2ts mxf wmv ogv flv 3gp h264 264 h265 hevc mjpg mjpeg"
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES | VIDEO_SUFFIXES
_NON_VIDEO_SUFFIXES = _parse_suffixes("csv json txt partial")
# Without a whitelist, FFmpeg renders text files as video, and follows playlists.
_PROBED_FORMATS = "mov,matroska,avi,mpeg,mpegts,mxf,asf,ogg,flv,dv,dhav,ivf,nut,rm,yuv4mpegpipe"


def list_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the non-hidden files below `directory` that have one of `suffixes`, sorted."""
    return sort_naturally(
        path
        for path in _walk_directory(directory)
        if path.suffix.lower() in suffixes and path.is_file()
    )


def list_media(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the media files below `directory`, and the paths that were skipped.

    A file with an unknown suffix is probed for a video stream.
    """
    media_paths: list[Path] = []
    skipped_paths: list[Path] = []
    for path in sort_naturally(_walk_directory(directory)):
        if path.is_file() and (path.suffix.lower() in MEDIA_SUFFIXES or _has_video_stream(path)):
            media_paths.append(path)
        else:
            skipped_paths.append(path)
    return media_paths, skipped_paths


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths` case-insensitively, comparing runs of digits as numbers."""
    return natsorted(paths, alg=ns.PATH | ns.IGNORECASE)


def _walk_directory(root: Path) -> Iterator[Path]:
    """Yield non-hidden files, then unreadable directories. Each symlink target is visited once."""
    visited = {root.resolve()}
    errors: list[OSError] = []
    for parent, directory_names, file_names in os.walk(
        root, onerror=errors.append, followlinks=True
    ):
        yield from (Path(parent, name) for name in file_names if not name.startswith("."))
        visible_names = sorted(name for name in directory_names if not name.startswith("."))
        directory_names.clear()  # `os.walk` descends into the names that this list holds.
        for name in visible_names:
            directory = Path(parent, name)
            target = directory.resolve()
            if target not in visited and not _is_symlink_overlapping(directory, root):
                visited.add(target)
                directory_names.append(name)
    yield from (Path(error.filename) for error in errors)


def _is_symlink_overlapping(path: Path, root: Path) -> bool:
    """Return whether `path` is a symlink to a descendant or an ancestor of `root`."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    return target.is_relative_to(root.resolve()) or root.resolve().is_relative_to(target)


def _has_video_stream(path: Path) -> bool:
    if path.suffix.lower() in _NON_VIDEO_SUFFIXES:
        return False
    try:
        with open_container(f"file:{path}", {"format_whitelist": _PROBED_FORMATS}) as container:
            return select_video_stream(container) is not None
    except av.FFmpegError:
        return False
