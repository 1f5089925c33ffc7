"""Converts a result to table rows."""

import math
from typing import Any

from gazecaps.app.geometry import compute_pitch_and_yaw
from gazecaps.app.results import Face, Result

Row = dict[str, Any]

COLUMN_DECIMALS: dict[str, int | None] = {
    "source": None,
    "frame": 0,
    "time_s": 6,
    "face_id": 0,
    "confidence": 3,
    **dict.fromkeys(("eye_x_px", "eye_y_px", "origin_x_mm", "origin_y_mm", "origin_z_mm"), 2),
    **dict.fromkeys(("gaze_x", "gaze_y", "gaze_z"), 6),
    **dict.fromkeys(("pitch_deg", "yaw_deg", "head_pitch_deg", "head_yaw_deg", "head_roll_deg"), 3),
    "eye_openness": 3,
    "blink": 0,
    **dict.fromkeys(("screen_x_px", "screen_y_px"), 1),
    "fixation_id": 0,
    "person": None,
    "captured_unix_s": 6,
    "marker": None,
    "marker_time_s": 6,
    "looks_at": None,
    "repeated": 0,
}
"""The columns in order, with their decimal places. None denotes text."""

_EMPTY_ROW: Row = dict.fromkeys(COLUMN_DECIMALS)


def build_rows(result: Result) -> list[Row]:
    """Return one row per face, or one row if there is no face. Unknown values are None."""
    frame = result.frame
    frame_row = _EMPTY_ROW.copy()
    frame_row["source"] = frame.source
    frame_row["frame"] = frame.index
    frame_row["time_s"] = frame.time_s
    frame_row["captured_unix_s"] = frame.captured_unix_s
    if frame.repeated:
        frame_row["repeated"] = 1
    if result.timed_markers:
        frame_row["marker"] = "; ".join(result.markers) or None
        frame_row["marker_time_s"] = result.timed_markers[0].time_s
    return [frame_row | _build_face_cells(face) for face in result.faces] or [frame_row]


def _build_face_cells(face: Face) -> Row:
    """Return the known values of `face`, as Python floats, which are faster than numpy scalars."""
    origin_cam_mm = face.origin_cam_mm
    cells: Row = {
        "face_id": face.face_id,
        "confidence": 0,
        "eye_openness": face.eye_openness,
        "blink": int(face.blink),
        "person": face.person,
        "looks_at": face.looks_at,
    }
    cells["eye_x_px"], cells["eye_y_px"] = face.camera.project_points(origin_cam_mm).tolist()
    cells["origin_x_mm"], cells["origin_y_mm"], cells["origin_z_mm"] = origin_cam_mm.tolist()
    cells["head_pitch_deg"], cells["head_yaw_deg"], cells["head_roll_deg"] = _get_head_deg(face)
    if face.gaze:
        direction = face.gaze.direction_cam.tolist()
        cells["confidence"] = face.gaze.confidence
        cells["gaze_x"], cells["gaze_y"], cells["gaze_z"] = direction
        cells["pitch_deg"], cells["yaw_deg"] = map(math.degrees, compute_pitch_and_yaw(*direction))
    if (screen_px := face.screen_px) is not None:
        cells["screen_x_px"], cells["screen_y_px"] = screen_px.tolist()
    if face.event and face.event.kind == "fixation":
        cells["fixation_id"] = face.event.id
    return cells


def _get_head_deg(face: Face) -> tuple[float, float, float]:
    """Return the head's pitch, yaw and roll in degrees."""
    right_axis, down_axis, back_axis = face.cam_from_head.T.tolist()
    pitch_rad, yaw_rad = compute_pitch_and_yaw(-back_axis[0], -back_axis[1], -back_axis[2])
    roll_rad = math.atan2(right_axis[1], down_axis[1])
    return math.degrees(pitch_rad), math.degrees(yaw_rad), math.degrees(roll_rad)
