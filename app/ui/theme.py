"""Colours, icons and the style sheet."""

from functools import cache
from pathlib import Path
from typing import Any

from PyQt6.QtGui import QColor, QIcon, QPalette
from PyQt6.QtWidgets import QApplication

BACKGROUND_COLOUR = "#0d1015"
PANEL_COLOUR = "#161a22"
CONTROL_COLOUR = "#242a36"
TEXT_COLOUR = "#e6e9ef"
MUTED_COLOUR = "#9aa4b5"
ACCENT_COLOUR = "#2dd4bf"
WARNING_COLOUR = "#fb923c"
_HOVER_COLOUR = "#313949"
_DISABLED_COLOUR = "#667083"

STYLE_SHEET = f"""
VideoView {{ font-size: 15px; }}
QToolBar {{ background: {PANEL_COLOUR}; border: none; padding: 4px; spacing: 4px; }}
QToolBar QToolButton {{ border: 1px solid transparent; border-radius: 7px; padding: 3px 7px; }}
QToolBar QToolButton:hover, QToolBar QToolButton:checked {{ background: {_HOVER_COLOUR}; }}
QToolBar QToolButton:focus {{ border-color: {ACCENT_COLOUR}; }}
QToolBar QToolButton#record:checked {{ background: #dc2626; }}
QToolBar QToolButton::menu-indicator {{ image: none; }}
QPushButton {{
    background: {CONTROL_COLOUR}; border: 1px solid {_HOVER_COLOUR};
    border-radius: 7px; padding: 7px 14px;
}}
QPushButton:hover {{ background: {_HOVER_COLOUR}; }}
QPushButton:focus {{ border-color: {TEXT_COLOUR}; }}
QPushButton#primary {{
    background: {ACCENT_COLOUR}; color: {BACKGROUND_COLOUR}; font-weight: bold;
}}
QStatusBar QLabel, QLabel#muted {{ color: {MUTED_COLOUR}; }}
QStatusBar QLabel {{ padding: 0 6px; }}
QDialogButtonBox {{ dialogbuttonbox-buttons-have-icons: 0; }}
QDialogButtonBox QPushButton {{ min-width: 50px; }}
QFileDialog QToolButton {{ background: {MUTED_COLOUR}; border-radius: 4px; padding: 3px; }}
QFileDialog QToolButton:hover, QFileDialog QToolButton:checked {{ background: {TEXT_COLOUR}; }}
QStatusBar::item {{ border: none; }}
QLabel#heading {{ font-size: 26px; font-weight: bold; }}
QLabel#name {{ font-weight: bold; }}
QStatusBar QLabel#timer {{ color: #f87171; font-weight: bold; }}
MessageBanner, QFrame#card {{ background: {CONTROL_COLOUR}; }}
QFrame#card {{ border-radius: 8px; }}
"""


def apply_dark_palette() -> None:
    """Set a dark palette on the whole application, so that dialogs match the main window."""
    palette = QPalette(QColor(CONTROL_COLOUR), QColor(PANEL_COLOUR))
    roles = QPalette.ColorRole
    palette.setColor(roles.Base, QColor(BACKGROUND_COLOUR))
    palette.setColor(roles.HighlightedText, QColor(BACKGROUND_COLOUR))
    palette.setColor(roles.PlaceholderText, QColor(MUTED_COLOUR))
    for role in (roles.Highlight, roles.Accent, roles.Link):
        palette.setColor(role, QColor(ACCENT_COLOUR))
    for role in (roles.WindowText, roles.Text, roles.ButtonText):
        palette.setColor(role, QColor(TEXT_COLOUR))
        palette.setColor(QPalette.ColorGroup.Disabled, role, QColor(_DISABLED_COLOUR))
    QApplication.setPalette(palette)


def load_icon(name: str, colour: str = TEXT_COLOUR) -> QIcon:
    """Return the Material Design icon called `name`, drawn in `colour`."""
    return _load_icon_font().icon(f"mdi.{name}", color=colour, color_disabled=_DISABLED_COLOUR)


@cache
def _load_icon_font() -> Any:
    """Load only the Material Design font.

    `qtawesome.icon` loads twelve fonts, and on Windows installs them for the user.
    """
    from qtawesome import iconic_font

    font_directory = Path(iconic_font.__file__).with_name("fonts")
    font_path = next(font_directory.glob("materialdesignicons6*.ttf"))
    charmap_path = next(font_directory.glob("materialdesignicons6*.json"))
    return iconic_font.IconicFont(("mdi", font_path.name, charmap_path.name, str(font_directory)))
