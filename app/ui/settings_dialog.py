"""The settings dialog, which edits the controller's `Preferences`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PyQt6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QDoubleSpinBox,
    QFileDialog,
    QFormLayout,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from gazecaps.app.calibration.options import DEFAULT_PROFILE
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.controller.preferences import PREFERENCE_RANGES, RESOLUTIONS_WH
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.gaze.model_lookup import MODEL_NAMES
from gazecaps.app.sources.webcam import list_cameras
from gazecaps.app.ui.people_page import PeoplePage
from gazecaps.app.ui.widgets import create_plain_label

# These map a stored value to its label.
_COLOUR_LABELS = {
    "#2dd4bf": "Teal",
    "#f43f5e": "Red",
    "#fb923c": "Orange",
    "#facc15": "Yellow",
    "#60a5fa": "Blue",
    "#e879f9": "Magenta",
    "#ffffff": "White",
}
_DEVICE_LABELS = {"auto": "Automatic", "cpu": "CPU", "cuda": "NVIDIA GPU (CUDA)"}
_EYE_LABELS = {"": "Default", "both": "Both", "left": "Left eye only", "right": "Right eye only"}
_MODEL_LABELS = {"": "Default"} | {name: name for name in MODEL_NAMES}

_MODEL_FILE_LABEL = "ONNX file…"
_DEFAULT_FOV_DEG = 60
_SCALE_SUFFIX = "\N{MULTIPLICATION SIGN}"


class SettingsDialog(QDialog):
    """OK applies the preferences. If that fails, the dialog stays open and displays the error.

    Attributes:
        controls: The input widgets, by field name of `Preferences`.
    """

    def __init__(self, parent: QWidget, controller: ApplicationController) -> None:
        super().__init__(parent)
        self._controller = controller
        self._initial = controller.preferences
        self._value_getters: dict[str, Callable[[], Any]] = {}
        self.controls: dict[str, QWidget] = {}
        self.error_label = create_plain_label()
        self.people_page = PeoplePage(controller)
        self.people_page.enrolment_requested.connect(self._accept_and_enrol)

        self.tabs = QTabWidget()
        self.tabs.setAccessibleName("Settings pages")
        self._add_tracking_page()
        self.tabs.addTab(self.people_page, "People")
        self._add_calibration_page()
        self._add_appearance_page()
        self._add_pointer_page()

        standard_buttons = QDialogButtonBox.StandardButton
        button_box = QDialogButtonBox(standard_buttons.Ok | standard_buttons.Cancel, self)
        button_box.accepted.connect(self.accept)
        button_box.rejected.connect(self.reject)
        layout = QVBoxLayout(self)
        layout.addWidget(self.tabs)
        layout.addWidget(self.error_label)
        layout.addWidget(button_box)
        self.setWindowTitle("Settings")
        self.setMinimumWidth(460)

    def accept(self) -> None:
        values = {name: get_value() for name, get_value in self._value_getters.items()}
        try:
            self._controller.apply_preferences(replace(self._initial, **values))
        except GazeCapsError as error:
            self.error_label.setText(str(error))
        else:
            super().accept()

    def _accept_and_enrol(self, name: str) -> None:
        self.accept()
        if self.result() == QDialog.DialogCode.Accepted:
            self._controller.start_enrolment(name)

    def _add_tracking_page(self) -> None:
        form = self._add_page("Tracking")
        camera_labels = {"": "Default"} | {name: name for name in list_cameras().values()}
        self._add_combo_box(form, "camera", "&Camera", camera_labels)
        self._add_combo_box(form, "resolution", "&Resolution", {s: s for s in RESOLUTIONS_WH})
        self._add_field_of_view_box(form)
        self._add_check_box(form, "camera_mirrored", "Camera is m&irrored")
        self._add_combo_box(form, "eye", "&Eyes", _EYE_LABELS)
        self._add_model_box(form)
        self._add_combo_box(form, "device", "&Device", _DEVICE_LABELS)
        self._add_profile_box(form)
        _add_note(
            form,
            "For another person or desk, type a new profile name, then calibrate. "
            "A profile keeps the resolution at which it was calibrated.",
        )

    def _add_calibration_page(self) -> None:
        form = self._add_page("Calibration")
        self._add_check_box(form, "offer_top_up", "Offer a &top-up on a new day")
        self._add_check_box(form, "learn_from_clicks", "&Learn from clicks at every start")
        _add_note(
            form,
            "Samples from several days keep a profile accurate. While learning is on, each click "
            "that you look at adds small images of your eyes to the profile.",
        )

    def _add_appearance_page(self) -> None:
        form = self._add_page("Appearance")
        smoothing_box = self._add_spin_box(form, "smoothing", "&Smoothing strength", "", 0.25)
        smoothing_box.setSpecialValueText("Off")
        self._add_spin_box(form, "arrow_scale", "&Arrow size", _SCALE_SUFFIX, 0.25)
        self._add_combo_box(form, "arrow_colour", "Arrow &colour", _COLOUR_LABELS)
        self._add_spin_box(form, "dot_scale", "&Dot size", _SCALE_SUFFIX, 0.25)
        self._add_combo_box(form, "dot_colour", "Dot co&lour", _COLOUR_LABELS)
        _add_note(form, "Smoothing affects the display only, not the recorded data.")

    def _add_pointer_page(self) -> None:
        form = self._add_page("Pointer")
        self._add_spin_box(form, "dwell_s", "&Dwell time", " s", 0.1)
        self._add_check_box(form, "zoom", "&Zoom before each click")
        _add_note(form, "Without the zoom, a target must be several centimetres wide.")

    def _add_page(self, title: str) -> QFormLayout:
        page = QWidget()
        self.tabs.addTab(page, title)
        return QFormLayout(page)

    def _add_row(
        self,
        form: QFormLayout,
        name: str,
        label: str,
        control: QWidget,
        get_value: Callable[[], Any],
    ) -> None:
        control.setAccessibleName(label.replace("&", ""))
        form.addRow(label, control)
        self.controls[name] = control
        self._value_getters[name] = get_value

    def _add_check_box(self, form: QFormLayout, name: str, label: str) -> None:
        box = QCheckBox()
        box.setChecked(getattr(self._initial, name))
        self._add_row(form, name, label, box, box.isChecked)

    def _add_combo_box(
        self, form: QFormLayout, name: str, label: str, value_labels: Mapping[str, str]
    ) -> QComboBox:
        """Add a box with `value_labels`, plus the current value if that is not among them."""
        box = QComboBox()
        box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        for value, value_label in value_labels.items():
            box.addItem(value_label, value)
        current_value = getattr(self._initial, name)
        if current_value not in value_labels:
            box.addItem(Path(current_value).name, current_value)
        box.setCurrentIndex(box.findData(current_value))
        self._add_row(form, name, label, box, box.currentData)
        return box

    def _add_spin_box(
        self, form: QFormLayout, name: str, label: str, suffix: str, step: float
    ) -> QDoubleSpinBox:
        box = QDoubleSpinBox()
        box.setDecimals(len(f"{step:g}".partition(".")[2]))
        box.setRange(*PREFERENCE_RANGES[name])
        box.setSingleStep(step)
        box.setSuffix(suffix)
        box.setValue(getattr(self._initial, name))
        self._add_row(form, name, label, box, box.value)
        return box

    def _add_field_of_view_box(self, form: QFormLayout) -> None:
        """Add a spin box whose lowest position means unknown, which is stored as 0."""
        box = self._add_spin_box(form, "fov_deg", "&Field of view", "°", 1)
        box.setMinimum(box.minimum() - 1)
        box.setSpecialValueText(f"Unknown ({_DEFAULT_FOV_DEG}° is assumed)")
        box.setValue(self._initial.fov_deg)
        initial_box_value = box.value()
        previous_value = initial_box_value

        def on_value_changed(value: float) -> None:
            nonlocal previous_value
            stepped_up_from_unknown = previous_value == box.minimum() == value - 1
            previous_value = value
            if stepped_up_from_unknown:
                box.setValue(_DEFAULT_FOV_DEG)

        def get_fov_deg() -> float:
            if box.value() == initial_box_value:
                return self._initial.fov_deg  # The box displays it rounded.
            return 0.0 if box.value() == box.minimum() else box.value()

        box.valueChanged.connect(on_value_changed)
        self._value_getters["fov_deg"] = get_fov_deg

    def _add_model_box(self, form: QFormLayout) -> None:
        box = self._add_combo_box(form, "model", "&Model", _MODEL_LABELS)
        box.addItem(_MODEL_FILE_LABEL, self._initial.model)

        def on_activated(text: str) -> None:
            if text != _MODEL_FILE_LABEL:
                return
            path, _ = QFileDialog.getOpenFileName(self, "Model", "", "Models (*.onnx)")
            if path:
                box.insertItem(box.count() - 1, Path(path).name, path)
            box.setCurrentIndex(box.findData(path or self._initial.model))

        box.textActivated.connect(on_activated)

    def _add_profile_box(self, form: QFormLayout) -> None:
        names = (DEFAULT_PROFILE, *ProfileStore().list_names(), self._initial.profile)
        box = self._add_combo_box(form, "profile", "&Profile", {name: name for name in names})
        box.setEditable(True)
        self._value_getters["profile"] = lambda: box.currentText().strip() or DEFAULT_PROFILE


def _add_note(form: QFormLayout, text: str) -> None:
    form.addRow(create_plain_label(text, "muted"))
