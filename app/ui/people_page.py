"""The settings page that lists, enrols and deletes people."""

from PyQt6.QtCore import pyqtSignal
from PyQt6.QtWidgets import QHBoxLayout, QLineEdit, QListWidget, QMessageBox, QVBoxLayout, QWidget

from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.recognition.people import load_people, validate_person_name
from gazecaps.app.ui.widgets import create_plain_label, create_push_button

_DESCRIPTION = (
    "Enrolment stores small images of a face on this computer. With Gaze > Recognise people, "
    "that face is then labelled with its name and uses the profile of that name."
)
_FORGET_QUESTION = "Delete this person's face images and profile?"


class PeoplePage(QWidget):
    enrolment_requested = pyqtSignal(str)
    """Emitted with a valid name when Enrol is clicked."""

    def __init__(self, controller: ApplicationController) -> None:
        super().__init__()
        self._controller = controller
        self.name_list = QListWidget()
        self.name_list.setAccessibleName("Enrolled people")
        self.name_list.setMaximumHeight(130)
        self.name_edit = QLineEdit()
        self.name_edit.setAccessibleName("Name to enrol")
        self.name_edit.setPlaceholderText("Name")
        self.enrol_button = create_push_button("Enrol", self._request_enrolment)
        self.forget_button = create_push_button("Forget", self._forget_selected_person)
        self.message_label = create_plain_label(_DESCRIPTION, "muted")

        button_row = QHBoxLayout()
        button_row.addWidget(self.name_edit)
        button_row.addWidget(self.enrol_button)
        button_row.addWidget(self.forget_button)
        layout = QVBoxLayout(self)
        layout.addWidget(self.name_list)
        layout.addLayout(button_row)
        layout.addWidget(self.message_label)
        layout.addStretch()

        self.name_list.currentTextChanged.connect(self.name_edit.setText)
        self.name_list.currentRowChanged.connect(
            lambda row: self.forget_button.setEnabled(row >= 0)
        )
        self._reload_names()

    def _reload_names(self) -> None:
        self.name_list.clear()
        self.forget_button.setEnabled(False)
        try:
            self.name_list.addItems(person.name for person in load_people())
        except GazeCapsError as error:
            self.message_label.setText(str(error))

    def _request_enrolment(self) -> None:
        try:
            self.enrolment_requested.emit(validate_person_name(self.name_edit.text()))
        except GazeCapsError as error:
            self.message_label.setText(str(error))

    def _forget_selected_person(self) -> None:
        item = self.name_list.currentItem()
        if item is None:
            return
        answer = QMessageBox.question(self, "Forget", _FORGET_QUESTION)
        if answer != QMessageBox.StandardButton.Yes:
            return
        try:
            self._controller.forget_person(item.text())
        except (GazeCapsError, OSError) as error:
            self.message_label.setText(str(error))
        self._reload_names()
