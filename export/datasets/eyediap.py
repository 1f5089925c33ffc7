"""EYEDIAP (Funes Mora et al. 2014): every 15th frame of the sessions with a screen target."""

from functools import partial
from pathlib import Path

import av
import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats, Image, compute_look_at_rotation
from gazecaps.app.geometry.camera import Camera
from gazecaps.export.datasets.dataset import (
    FrameGeometry,
    GazeDataset,
    PersonSamples,
    build_person_samples,
)
from gazecaps.export.datasets.face_boxes import BOX_CROP
from gazecaps.export.datasets.label_files import read_label_lines, translate_read_errors

NAME = "EYEDIAP"
MARKER_PATTERNS = ("Data/*_[AB]_[CD]S_[SM]", "*_[AB]_[CD]S_[SM]")
LAYOUT = (
    "Data/<person>_<A,B>_<CS,DS>_<S,M>/ with rgb_vga.mov, rgb_vga_calibration.txt ([intrinsics], "
    "[R], [T]), and head_pose.txt, eye_tracking.txt and screen_coordinates.txt, whose lines below "
    "the header contain a frame index and 12, 18 and 5 numbers, separated by semicolons"
)
_FRAME_STRIDE = 15


def read_dataset(directory: Path) -> GazeDataset:
    """Read each screen-target session in `directory` as one part."""
    sessions = sorted(path for pattern in MARKER_PATTERNS for path in directory.glob(pattern))
    return GazeDataset(NAME, BOX_CROP, tuple(map(_read_session, sessions)))


def _read_session(directory: Path) -> PersonSamples:
    camera, world_from_cam, translation_m = _read_calibration(directory / "rgb_vga_calibration.txt")
    head_poses = _read_frame_table(directory / "head_pose.txt", value_count=12)
    eye_positions = _read_frame_table(directory / "eye_tracking.txt", value_count=18)
    targets = _read_frame_table(directory / "screen_coordinates.txt", value_count=5)
    frames = []
    for index in sorted(head_poses.keys() & eye_positions.keys() & targets.keys()):
        # The head and eyes are in world axes, but the target is in camera axes.
        eyes_world_m = eye_positions[index][12:].reshape(2, 3)
        head_x_axis_cam = head_poses[index][0:9:3] @ world_from_cam
        target_cam_mm = 1000 * targets[index][2:]
        if not (eyes_world_m.any(1).all() and target_cam_mm.any() and head_x_axis_cam.any()):
            continue  # A missing measurement is stored as zeros.
        centre_cam_mm = 1000 * (eyes_world_m.mean(0) - translation_m) @ world_from_cam
        if centre_cam_mm[2] <= 0:
            raise DataError(
                f"{directory}, frame {index}: the eye centre's z must be positive, "
                f"got {centre_cam_mm[2]:g} mm."
            )
        norm_from_cam = compute_look_at_rotation(centre_cam_mm, head_x_axis_cam)
        gaze_cam = target_cam_mm - centre_cam_mm
        frames.append(FrameGeometry(index, camera, centre_cam_mm, norm_from_cam, gaze_cam))
    load_frame = partial(_decode_frame, directory / "rgb_vga.mov")
    if frames:
        load_frame(frames[-1].frame_key)  # Detects a truncated video before training starts.
    return build_person_samples(directory.name.split("_")[0], frames, load_frame, BOX_CROP)


def _read_calibration(path: Path) -> tuple[Camera, Floats, Floats]:
    """Return the camera, and its rotation and translation (in metres) in world axes."""
    sections: dict[str, list[float]] = {}
    current_section: list[float] = []
    for line in read_label_lines(path, r"[\s;]+"):
        if line.fields[0].startswith("["):
            current_section = sections[line.fields[0]] = []
        else:
            current_section.extend(line.parse_numbers(line.fields).tolist())
    with translate_read_errors(path):
        camera = Camera(np.reshape(sections["[intrinsics]"], (3, 3)))
        return camera, np.reshape(sections["[R]"], (3, 3)), np.reshape(sections["[T]"], 3)


def _read_frame_table(path: Path, value_count: int) -> dict[int, Floats]:
    """Return the values of every 15th frame by frame index, skipping lines with empty fields."""
    values_by_frame = {}
    for line_index, line in enumerate(read_label_lines(path, r"\s*;\s*")):
        is_header = line_index == 0 and not line.fields[0].isdigit()
        if is_header or len(line.fields) == 1 or not all(line.fields):
            continue
        frame_index, *values = line.parse_numbers(line.require_field_count(1 + value_count).fields)
        if frame_index % _FRAME_STRIDE == 0:
            values_by_frame[int(frame_index)] = np.array(values)
    return values_by_frame


def _decode_frame(path: Path, index: int) -> Image:
    with translate_read_errors(path), av.open(f"file:{path}") as container:
        stream = container.streams.video[0]
        assert stream.average_rate
        assert stream.time_base
        ticks_per_frame = 1 / (stream.average_rate * stream.time_base)
        target_pts = (stream.start_time or 0) + index * ticks_per_frame
        container.seek(round(target_pts), stream=stream)
        for frame in container.decode(stream):
            if frame.pts is not None and frame.pts > target_pts - ticks_per_frame / 2:
                return frame.to_ndarray(format="bgr24")
    raise DataError(f"{path} ends before frame {index}, which has a label.")
