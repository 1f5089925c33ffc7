"""The user's directories for settings and captures. `GAZECAPS_HOME` overrides both."""

import os
from pathlib import Path

import platformdirs


def get_settings_directory() -> Path:
    """Return the directory of settings, profiles and enrolled faces."""
    return _get_home_override() or platformdirs.user_config_path("gazecaps", appauthor=False)


def get_captures_directory() -> Path:
    """Return the directory of the window's snapshots and recordings."""
    home = _get_home_override()
    return home / "captures" if home else platformdirs.user_videos_path() / "GazeCaps"


def _get_home_override() -> Path | None:
    home = os.environ.get("GAZECAPS_HOME")
    return Path(home).expanduser() if home else None
