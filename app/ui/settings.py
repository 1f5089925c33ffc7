"""Persistent storage of the preferences and of the window's view options, in window.ini."""

from dataclasses import asdict

from PyQt6.QtCore import QSettings
from PyQt6.QtGui import QColor

from gazecaps.app.controller.preferences import PREFERENCE_RANGES, Preferences
from gazecaps.app.storage.directories import get_settings_directory


class SettingsStore(QSettings):
    """The application's `PreferenceStore`. A corrupt value is replaced by its default."""

    def __init__(self) -> None:
        super().__init__(str(get_settings_directory() / "window.ini"), QSettings.Format.IniFormat)

    def read_value[Value](self, key: str, default: Value) -> Value:
        """Return the value of `key`, or `default` if it is missing or has another type."""
        try:
            if self.value(key) is None:
                return default
            value = self.value(key, default, type(default))
        except TypeError:
            return default
        return value if isinstance(value, type(default)) else default

    def load_preferences(self) -> Preferences:
        defaults = asdict(Preferences())
        values = {key: self.read_value(key, default) for key, default in defaults.items()}
        for key, (minimum, maximum) in PREFERENCE_RANGES.items():
            if not minimum <= values[key] <= maximum:
                values[key] = defaults[key]
        for key in ("arrow_colour", "dot_colour"):
            colour = QColor(values[key])
            values[key] = colour.name() if colour.isValid() else defaults[key]
        return Preferences(**values)

    def save_preferences(self, preferences: Preferences) -> None:
        for key, value in asdict(preferences).items():
            self.setValue(key, value)
