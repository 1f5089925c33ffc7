"""Locates a study's input files, and names the cause if one is misnamed."""

import re
from collections.abc import Collection
from pathlib import Path

from gazecaps.app.errors import DataError
from gazecaps.app.sources.listing import MEDIA_SUFFIXES, sort_naturally

_VIDEO_SUFFIXES = MEDIA_SUFFIXES | {".ts"}
_SPREADSHEET_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}


def list_participant_directories(study_directory: Path) -> list[Path]:
    """Return the directories in STUDY/participants in natural order, or raise `DataError`."""
    parent = study_directory / "participants"
    entries = parent.iterdir() if parent.is_dir() else ()
    directories = [
        path for path in entries if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
    ]
    if not directories:
        raise DataError(
            f"{parent} must contain one directory per participant, with a video and log.csv."
        )
    return sort_naturally(directories)


def find_table(directory: Path, stem: str) -> Path | None:
    """Return `stem`.csv in `directory`, or None. Raise `DataError` if it is misnamed."""
    return _find_file(directory, stem, {".csv"}, f"{stem}.csv")


def find_video(directory: Path) -> Path | None:
    """Return video.* in `directory`. Raise `DataError` if it is misnamed.

    Return None if there is none, or if it is an empty file or a broken link.
    """
    path = _find_file(directory, "video", _VIDEO_SUFFIXES, "video.mp4, video.webm or similar")
    return path if path and path.is_file() and path.stat().st_size else None


def _find_file(
    directory: Path, stem: str, suffixes: Collection[str], expected_name: str
) -> Path | None:
    similar_name = re.compile(rf"{stem.removesuffix('s')}s?(?![a-z])", re.IGNORECASE)
    similar_paths = sorted(
        path for path in directory.iterdir() if similar_name.match(path.name) and not path.is_dir()
    )
    matches = [
        path
        for path in similar_paths
        if path.stem.lower() == stem and path.suffix.lower() in suffixes
    ]
    if len(matches) > 1:
        names = " and ".join(path.name for path in matches)
        raise DataError(f"{directory} contains {names}. Keep only one of them.")
    if matches:
        return matches[0]
    for path in similar_paths:
        suffix = path.suffix.lower()
        if ".csv" in suffixes and suffix in _SPREADSHEET_SUFFIXES:
            raise DataError(f"{path} is a spreadsheet. Save it as {expected_name}, in CSV UTF-8.")
        if suffix in suffixes or (".csv" in suffixes and path.name.lower().startswith(f"{stem}.")):
            raise DataError(f"{path} is not read. Rename it to {expected_name}.")
    return None
