"""Atomic writes and file locks."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gazecaps.app.errors import OutputError
from gazecaps.app.storage import files


def simulate_file_in_use(monkeypatch, failure_count):
    """Make `os.replace` fail `failure_count` times, as on Windows while a scanner has the file."""
    original_replace = os.replace
    failures = iter(range(failure_count))

    def replace_unless_in_use(source, target):
        if next(failures, None) is not None:
            raise PermissionError(13, "Access is denied")
        original_replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_in_use)


def test_atomic_write_retries_while_target_is_in_use(tmp_path, monkeypatch):
    path = tmp_path / "sidecar.json"
    path.write_text("old")
    simulate_file_in_use(monkeypatch, failure_count=3)
    with files.atomic_write(path) as partial_path:
        partial_path.write_text("new")
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_write_keeps_target_that_stays_in_use(tmp_path, monkeypatch):
    path = tmp_path / "sidecar.json"
    path.write_text("old")
    simulate_file_in_use(monkeypatch, failure_count=10**9)
    monkeypatch.setattr(files, "_FILE_IN_USE_TIMEOUT_S", 0.05)
    with (
        pytest.raises(PermissionError, match=r"sidecar\.json"),
        files.atomic_write(path) as partial,
    ):
        partial.write_text("new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_lock_file_serialises_updates_and_leaves_no_file(tmp_path):
    path = tmp_path / "counter.txt"
    path.write_text("0")

    def increment_counter(_):
        with files.lock_file(path, timeout_s=60):
            count = int(path.read_text())
            time.sleep(0.001)
            path.write_text(str(count + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment_counter, range(60)))
    assert path.read_text() == "60"
    assert list(tmp_path.iterdir()) == [path]


def test_lock_file_raises_after_timeout(tmp_path):
    path = tmp_path / "table.csv"
    with (
        files.lock_file(path, timeout_s=0),
        pytest.raises(OutputError, match=r"Another run is writing .*table\.csv"),
        files.lock_file(path, timeout_s=0),
    ):
        pass
