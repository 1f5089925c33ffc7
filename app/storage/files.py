"""Atomic writes, inter-process locks, and checks that protect existing files."""

import io
import itertools
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gazecaps.app.errors import OutputError

_WRITE_LOCK_TIMEOUT_S = 2.0
_FILE_IN_USE_TIMEOUT_S = 3.0
_FILE_IN_USE_RETRY_INTERVAL_S = 0.02


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds.

    If `private` is true, the file and a newly created parent are accessible only to their owner.
    """
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    partial_path = _get_partial_path(path)
    try:
        with lock_file(partial_path, _WRITE_LOCK_TIMEOUT_S, reported_path=path):
            try:
                _delete_file(partial_path)
                partial_path.touch(0o600 if private else 0o666)
                yield partial_path
                replace_file(partial_path, path)
            finally:
                _delete_file(partial_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def lock_outputs(paths: Iterable[Path], overwrite: bool = True) -> Iterator[None]:
    """Lock `paths` against other processes, or raise `OutputError` at once if one is locked.

    Devices and pipes are not locked. Unless `overwrite` is true, an existing file is an error.
    """
    with ExitStack() as stack:
        for path in paths:
            if path.is_file() or not path.exists():
                stack.enter_context(lock_file(path.resolve(), timeout_s=0, reported_path=path))
                check_outputs([path], [], overwrite)  # Another process may have just created it.
        yield


@contextmanager
def lock_file(path: Path, timeout_s: float, reported_path: Path | None = None) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The system releases it if the process exits.

    The lock is not re-entrant. After `timeout_s` without it, raise `OutputError`. Errors name
    `reported_path`, which defaults to `path`.
    """
    reported_path = reported_path or path
    checksum = zlib.crc32(os.fsencode(path.name))  # This keeps the name within any length limit.
    lock_path = path.with_name(f".{checksum:08x}.lock")
    lock = FileLock(lock_path, thread_local=False)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout_s)
    except Timeout:
        raise OutputError(
            f"Another run is writing {reported_path}. Retry later, or specify another path."
        ) from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(reported_path)) from error
    try:
        yield
    finally:
        with suppress(OSError):  # On Windows this fails, and `release` deletes the file.
            lock_path.unlink()
        lock.release()


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target` atomically, retrying while another program has either open."""
    _retry_while_in_use(lambda: source.replace(target))


def delete_with_partial_file(path: Path) -> None:
    """Delete `path`, and any temporary file that an interrupted `atomic_write` left for it."""
    _delete_file(path)
    _delete_file(_get_partial_path(path))


def append_atomically(file: io.FileIO, data: bytes) -> None:
    """Append all of `data` to `file`. If a write fails, truncate the part that was written."""
    written_bytes = 0
    try:
        while written_bytes < len(data):
            written_bytes += file.write(data[written_bytes:])
    except OSError as error:
        if written_bytes and file.seekable():
            file.truncate(file.seek(-written_bytes, io.SEEK_CUR))
        raise OSError(error.errno, error.strerror, str(file.name)) from error


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise `OutputError` if an output is a duplicate, a directory or one of `inputs`.

    Unless `overwrite` is true, any existing output file is also an error.
    """
    output_paths = list(outputs)
    input_paths = [path for path in inputs if path.exists()]
    resolved_paths: set[Path] = set()
    for path in output_paths:
        if path.resolve() in resolved_paths:
            raise OutputError(f"Two outputs have the same path, {path}. Specify distinct paths.")
        resolved_paths.add(path.resolve())
    for path in output_paths:
        if path.is_dir():
            raise OutputError(f"{path} is a directory. Specify a file path.")
        if path.is_file() and any(_is_within(path, input_path) for input_path in input_paths):
            raise OutputError(f"{path} is also an input. Choose another name.")
        if path.is_file() and not overwrite:
            raise OutputError(f"{path} exists. Choose another name, or add --overwrite.")


def find_unused_stem(directory: Path, stem: str, *suffixes: str) -> Path:
    """Return `directory / stem`, with "-2", "-3"... appended until no file has it with a suffix."""
    numbered_stems = (f"{stem}-{number}" for number in itertools.count(2))
    return next(
        directory / candidate
        for candidate in itertools.chain([stem], numbered_stems)
        if not any((directory / (candidate + suffix)).exists() for suffix in suffixes)
    )


def _delete_file(path: Path) -> None:
    _retry_while_in_use(lambda: path.unlink(missing_ok=True))


def _retry_while_in_use(operation: Callable[[], object]) -> None:
    """Call `operation`, and retry it on `PermissionError` for `_FILE_IN_USE_TIMEOUT_S`.

    Windows refuses to rename or delete a file while a virus scanner, the search indexer or a
    synchronisation client has it open.
    """
    deadline_s = time.monotonic() + _FILE_IN_USE_TIMEOUT_S
    while time.monotonic() < deadline_s:
        try:
            operation()
            return
        except PermissionError:
            time.sleep(_FILE_IN_USE_RETRY_INTERVAL_S)
    operation()


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.stem}.partial{path.suffix}")


def _is_within(path: Path, input_path: Path) -> bool:
    """Return whether `path` is the same file as `input_path`, or lies below it."""
    return input_path.resolve() in path.resolve().parents or input_path.samefile(path)
