"""The Shortcuts and About dialogs."""

from collections.abc import Iterator, Sequence

from PyQt6.QtGui import QKeySequence
from PyQt6.QtWidgets import QDialog, QDialogButtonBox, QGridLayout, QMessageBox, QWidget

from gazecaps import __version__
from gazecaps.app.ui.actions import ActionRegistry
from gazecaps.app.ui.theme import ACCENT_COLOUR, load_icon
from gazecaps.app.ui.widgets import create_plain_label

_ABOUT_HTML = f"""<h3>GazeCaps {__version__}</h3>
<p>Webcam gaze tracking with a capsule network. No frame and no telemetry leaves this computer.</p>
<p>The code and the weights are under the Apache License 2.0. This window uses PyQt6 (GPL-3.0) and
the Material Design Icons (Apache-2.0). The file NOTICE credits the networks and the data.</p>"""
# The menus listed in each column of the Shortcuts dialog. The first one names the column.
_MENUS_BY_COLUMN = (("File", "Help"), ("Playback",), ("View",), ("Gaze",))


def show_shortcuts(parent: QWidget, actions: ActionRegistry) -> None:
    """Open a dialog that lists the keyboard shortcut of every menu action."""
    dialog = QDialog(parent)
    dialog.setWindowTitle("Shortcuts")
    grid = QGridLayout(dialog)
    grid.setHorizontalSpacing(16)
    for index, menu_titles in enumerate(_MENUS_BY_COLUMN):
        column = 2 * index
        grid.addWidget(create_plain_label(menu_titles[0], "name", wrap=False), 0, column)
        for row, (text, shortcut) in enumerate(_list_shortcuts(actions, menu_titles), start=1):
            grid.addWidget(create_plain_label(text, wrap=False), row, column)
            grid.addWidget(create_plain_label(shortcut, "muted", wrap=False), row, column + 1)
    buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Close, dialog)
    buttons.rejected.connect(dialog.reject)
    grid.addWidget(buttons, grid.rowCount(), 0, 1, grid.columnCount())
    open_transient_dialog(dialog)


def show_about(parent: QWidget) -> None:
    """Open a dialog with the version and the licences."""
    dialog = QMessageBox(QMessageBox.Icon.NoIcon, "About GazeCaps", _ABOUT_HTML, parent=parent)
    dialog.setIconPixmap(load_icon("eye-outline", ACCENT_COLOUR).pixmap(56, 56))
    open_transient_dialog(dialog)


def open_transient_dialog(dialog: QDialog) -> None:
    """Open `dialog` without blocking the event loop, and delete it when it closes."""
    dialog.finished.connect(dialog.deleteLater)
    dialog.open()


def _list_shortcuts(
    actions: ActionRegistry, menu_titles: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield (action text, shortcut text) for each action in the menus that has a shortcut."""
    for title in menu_titles:
        for action in actions.menus[title].actions():
            if action.text() == "Marker":  # A submenu with one action for each digit.
                yield action.text(), "1 to 9"
            elif shortcut := action.shortcut().toString(QKeySequence.SequenceFormat.NativeText):
                yield action.text(), shortcut
