"""Reads tables that label each frame with a gaze direction or a screen target."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats, Image, angles_to_direction
from gazecaps.app.sources.image_io import decode_image, read_image
from gazecaps.app.storage.name_normalisation import normalise_name
from gazecaps.app.storage.tables import TableRow, read_table

DEFAULT_PERSON = "all"
"""The person of every row in a table that has no `person` column."""
_CAMERA_ABOVE_SCREEN_MM = 5.0


@dataclass(frozen=True, slots=True, eq=False)
class GazeLabel:
    """One row of a label table. It has either `direction_cam` or `screen_point`."""

    row: TableRow
    person: str
    run: str
    fov_deg: float | None
    direction_cam: Floats | None = None
    screen_point: Floats | None = None
    """The target's x and y from the screen's top left corner, both in screen widths."""
    screen_w_mm: float | None = None

    def compute_true_direction(self, origin_cam_mm: Floats) -> Floats | None:
        """Return the true gaze in camera axes, or None for a target on a screen of unknown size.

        The screen is assumed to lie in the plane z = 0, centred 5 mm below the camera.
        """
        if self.screen_point is None or self.screen_w_mm is None:
            return self.direction_cam
        x_mm, y_mm = self.screen_point * self.screen_w_mm
        target_cam_mm = np.array([self.screen_w_mm / 2 - x_mm, y_mm + _CAMERA_ABOVE_SCREEN_MM, 0])
        return target_cam_mm - origin_cam_mm


def read_labels(table_path: Path) -> list[GazeLabel]:
    """Read a label table. Person names that differ only in case take their first spelling."""
    first_spellings: dict[str, str] = {}
    labels = []
    for row in read_table(table_path, ("file", "blob")):
        label = _parse_label(row)
        person = first_spellings.setdefault(normalise_name(label.person), label.person)
        labels.append(replace(label, person=person))
    return labels


def load_frame(row: TableRow, directories: Sequence[Path]) -> Image:
    """Load the row's `file`, or its git `blob`, from the first of `directories` that has it."""
    if row.has_value("file") or "blob" not in row.cells:
        name = row.get_text("file").replace("\\", "/")
        for directory in directories:
            if (directory / name).is_file():
                return read_image(directory / name)
    else:
        name = row.get_text("blob")
        content = read_git_blob(name, directories)
        if content is not None:
            return decode_image(content, f"{row.location}: {name}")
    searched = " or ".join(map(str, directories))
    raise DataError(
        f"{row.location}: {name} is not in {searched}. Pass its location with --frames."
    )


def read_git_blob(object_id: str, repositories: Sequence[Path]) -> bytes | None:
    """Return the blob's content from the first of `repositories` that has it, or None."""
    if not re.fullmatch(r"[0-9a-fA-F]{40,64}", object_id):
        return None
    for repository in repositories:
        command = ["git", "-C", str(repository), "cat-file", "blob", object_id]
        process = subprocess.run(command, capture_output=True, check=False)
        if process.returncode == 0:
            return process.stdout
    return None


def _parse_label(row: TableRow) -> GazeLabel:
    label = GazeLabel(
        row,
        person=row.get_text("person") if "person" in row.cells else DEFAULT_PERSON,
        run=row.get_text("run") if "run" in row.cells else "",
        fov_deg=row.parse_number("fov_deg", 5, 150) if row.has_value("fov_deg") else None,
    )
    if "pitch_deg" in row.cells:
        pitch_deg = row.parse_number("pitch_deg", -90, 90)
        yaw_deg = row.parse_number("yaw_deg", -180, 180)
        return replace(label, direction_cam=angles_to_direction(*np.radians([pitch_deg, yaw_deg])))
    if "x_px" not in row.cells:
        raise DataError(
            f"{row.location}: expected the columns pitch_deg and yaw_deg, "
            "or x_px, y_px and screen_w_px."
        )
    target_px = np.array([row.parse_number("x_px"), row.parse_number("y_px")])
    width_px = row.parse_number("screen_w_px", 100, 1e5)
    width_mm = row.parse_number("screen_w_mm", 30, 1e5) if row.has_value("screen_w_mm") else None
    return replace(label, screen_point=target_px / width_px, screen_w_mm=width_mm)
