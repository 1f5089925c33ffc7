"""Writes a table with the gaze and pose columns of OpenFace 2."""

import math
from pathlib import Path

from gazecaps.app.outputs.csv_file import CsvFile
from gazecaps.app.outputs.rows import Row
from gazecaps.app.results import Face, Result

_COLUMN_DECIMALS: dict[str, int | None] = {
    "frame": 0,
    "face_id": 0,
    "timestamp": 3,
    "confidence": 2,
    "success": 0,
    **{f"gaze_{eye}_{axis}": 6 for eye in "01" for axis in "xyz"},
    **{f"gaze_angle_{axis}": 4 for axis in "xy"},
    **{f"pose_T{axis}": 1 for axis in "xyz"},
    **{f"pose_R{axis}": 4 for axis in "xyz"},
    "AU45_c": 0,
    "source": None,
    "person": None,
    "repeated": 0,
}
_NO_FACE_CELLS: Row = dict.fromkeys(_COLUMN_DECIMALS, 0) | {"person": None}


class OpenFaceWriter:
    """Writes one row per face. Both of OpenFace's eyes receive the same gaze vector."""

    def __init__(self, path: Path) -> None:
        self._file = CsvFile(path, _COLUMN_DECIMALS)

    def write(self, result: Result) -> None:
        frame = result.frame
        frame_cells = {
            "frame": frame.index + 1,
            "timestamp": frame.time_s,
            "source": frame.source,
            "repeated": frame.repeated,
        }
        face_cells = [_build_face_cells(face) for face in result.faces] or [_NO_FACE_CELLS]
        self._file.write(cells | frame_cells for cells in face_cells)

    def close(self) -> None:
        self._file.close()


def _build_face_cells(face: Face) -> Row:
    x, y, z = face.gaze.direction_cam.tolist() if face.gaze else [math.nan] * 3
    origin_x_mm, origin_y_mm, origin_z_mm = face.origin_cam_mm.tolist()
    rotation = face.cam_from_head  # OpenFace decomposes it as Rx @ Ry @ Rz.
    return {
        "face_id": face.face_id,
        "confidence": face.gaze.confidence if face.gaze else 0,
        "success": 1,
        "gaze_0_x": x,
        "gaze_0_y": y,
        "gaze_0_z": z,
        "gaze_1_x": x,
        "gaze_1_y": y,
        "gaze_1_z": z,
        "gaze_angle_x": math.atan2(x, -z),
        "gaze_angle_y": math.atan2(y, -z),
        "pose_Tx": origin_x_mm,
        "pose_Ty": origin_y_mm,
        "pose_Tz": origin_z_mm,
        "pose_Rx": math.atan2(-rotation[1, 2], rotation[2, 2]),
        "pose_Ry": math.atan2(rotation[0, 2], math.hypot(rotation[0, 0], rotation[0, 1])),
        "pose_Rz": math.atan2(-rotation[0, 1], rotation[0, 0]),
        "AU45_c": face.blink,
        "person": face.person,
    }
