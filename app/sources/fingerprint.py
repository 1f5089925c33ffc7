"""Sampled checksums, which detect that a file has changed without reading all of it."""

import os
import zlib
from pathlib import Path
from typing import Any

_CHUNK_COUNT = 16
_CHUNK_BYTES = 65_536


def compute_file_fingerprint(path: Path) -> str:
    """Return the size of the file and a CRC-32 of evenly spaced chunks, as one string.

    The modification time is not used, because copying a file changes it.
    """
    file_size = path.stat().st_size
    stride = max((file_size - _CHUNK_BYTES) // (_CHUNK_COUNT - 1), _CHUNK_BYTES)
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for offset in range(0, file_size, stride):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_CHUNK_BYTES), checksum)
    return f"{file_size} bytes, {checksum:08x}"


def build_file_record(path: Path, base_directory: Path) -> dict[str, Any] | None:
    """Return the path relative to `base_directory` and the fingerprint of a regular file.

    Return None if `path` is not a regular file. A path on another drive stays absolute.
    """
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` can raise)
        return None
    recorded_path = path.resolve()
    base_directory = base_directory.resolve()
    if recorded_path.drive == base_directory.drive:
        recorded_path = Path(os.path.relpath(recorded_path, base_directory))
    return {"path": recorded_path.as_posix(), "content": compute_file_fingerprint(path)}
