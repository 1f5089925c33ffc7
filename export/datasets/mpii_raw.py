"""MPIIFaceGaze (Zhang et al. 2017) as uncropped frames, with each camera and screen."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats, compute_look_at_rotation
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.sources.image_io import read_image
from gazecaps.export.datasets.dataset import (
    FrameGeometry,
    GazeDataset,
    PersonSamples,
    build_person_samples,
)
from gazecaps.export.datasets.label_files import (
    LabelLine,
    read_label_lines,
    read_matlab,
    translate_read_errors,
)
from gazecaps.export.evaluation.recordings import PersonRecording, TargetFrame

NAME = "MPIIFaceGaze"
MARKER_PATTERNS = ("p[0-9][0-9]/day[0-9]*", "p[0-9][0-9]/p[0-9][0-9].txt")
LAYOUT = (
    "pXX/dayNN/NNNN.jpg, pXX/Calibration/Camera.mat, and pXX/pXX.txt with 28 fields per line: "
    "path, screen point (2), landmarks (12), head (6), face centre (3), target (3), left or right"
)
CROP = CropSpec("mpii", 224, 224, 960.0, origin="crop_centre")
_EVALUATION_LIST_DIRECTORY = "Evaluation Subset/sample list for eye image"
_FIELD_COUNT = 28


@dataclass(frozen=True, slots=True, eq=False)
class _Annotation:
    """One line of pXX.txt."""

    image_path: Path
    target_px: Floats
    head_rotation_vector: Floats
    face_centre_cam_mm: Floats
    target_cam_mm: Floats


def read_dataset(directory: Path) -> GazeDataset:
    """Read the dataset in `directory` as face crops, positioned by its own head pose labels."""
    return GazeDataset(NAME, CROP, tuple(map(_read_samples, _list_person_directories(directory))))


def read_recordings(directory: Path, with_screens: bool = False) -> list[PersonRecording]:
    """Read each person's uncropped frames and camera, and their screen if `with_screens`."""
    recordings = []
    for person_directory in _list_person_directories(directory):
        camera = _read_camera(person_directory)
        screen = _read_screen(person_directory) if with_screens else None
        frames = [
            TargetFrame(
                image_path=annotation.image_path,
                day=annotation.image_path.parent.name,
                target_px=annotation.target_px,
                target_cam_mm=annotation.target_cam_mm,
            )
            for annotation in _read_annotations(person_directory)
        ]
        if frames:
            recordings.append(PersonRecording(person_directory.name, camera, frames, screen))
    if not recordings:
        raise DataError(f"{directory} contains no labelled images.")
    return recordings


def _list_person_directories(directory: Path) -> list[Path]:
    return sorted(directory.glob("p[0-9][0-9]"))


def _read_samples(person_directory: Path) -> PersonSamples:
    camera = _read_camera(person_directory)
    frames = []
    for annotation in _read_annotations(person_directory):
        centre_mm = annotation.face_centre_cam_mm
        head_x_axis = cv2.Rodrigues(annotation.head_rotation_vector)[0][:, 0]
        norm_from_cam = compute_look_at_rotation(centre_mm, head_x_axis)
        gaze_cam = annotation.target_cam_mm - centre_mm
        frames.append(
            FrameGeometry(annotation.image_path, camera, centre_mm, norm_from_cam, gaze_cam)
        )
    return build_person_samples(person_directory.name, frames, read_image, CROP)


def _read_camera(person_directory: Path) -> Camera:
    path = person_directory / "Calibration/Camera.mat"
    variables = read_matlab(path)
    with translate_read_errors(path):
        matrix = np.asarray(variables["cameraMatrix"], float)
        distortion = np.asarray(variables["distCoeffs"], float)
        camera = Camera(matrix, distortion)
        camera.project_points(np.array([0.0, 0.0, 1.0]))  # Raises if either shape is invalid.
    return camera


def _read_screen(person_directory: Path) -> Screen:
    size_path = person_directory / "Calibration/screenSize.mat"
    size = read_matlab(size_path)
    with translate_read_errors(size_path):
        size_px = (int(size["width_pixel"]), int(size["height_pixel"]))
        size_mm = (float(size["width_mm"]), float(size["height_mm"]))
    if not all(side > 0 for side in (*size_px, *size_mm)):
        raise DataError(f"{size_path}: sizes must be positive, got {size_px} px and {size_mm} mm.")

    pose_path = person_directory / "Calibration/monitorPose.mat"
    pose = read_matlab(pose_path)
    with translate_read_errors(pose_path):
        rotation_vector = np.asarray(pose["rvects"], float).reshape(3)
        cam_from_screen = np.asarray(cv2.Rodrigues(rotation_vector)[0], float)
        corner_cam_mm = np.asarray(pose["tvecs"], float).reshape(3)
    pixel_steps_mm = cam_from_screen.T[:2] * np.divide(size_mm, size_px)[:, None]
    return Screen(size_px, corner_cam_mm, pixel_steps_mm)


def _read_annotations(person_directory: Path) -> list[_Annotation]:
    """Return each image's annotation once, or the rows of the evaluation list if there is one."""
    file_name = f"{person_directory.name}.txt"
    annotations = map(_parse_annotation, read_label_lines(person_directory / file_name))
    annotation_by_path = {annotation.image_path: annotation for annotation in annotations}
    list_directory = person_directory.parent / _EVALUATION_LIST_DIRECTORY
    if not list_directory.is_dir():
        return list(annotation_by_path.values())
    listed_annotations = []
    for line in read_label_lines(list_directory / file_name):
        image_path = line.resolve_file(person_directory, line.fields[0])
        if image_path not in annotation_by_path:
            raise line.create_error(f"{file_name} has no label for {line.fields[0]}")
        listed_annotations.append(annotation_by_path[image_path])
    return listed_annotations


def _parse_annotation(line: LabelLine) -> _Annotation:
    image_name, *number_fields, _ = line.require_field_count(_FIELD_COUNT).fields
    numbers = line.parse_numbers(number_fields)
    head_rotation_vector, _, face_centre_mm, target_mm = numbers[14:].reshape(4, 3)
    if face_centre_mm[2] <= 0:
        raise line.create_error(f"the face centre's z must be positive, got {face_centre_mm[2]:g}")
    image_path = line.resolve_file(line.path.parent, image_name)
    return _Annotation(image_path, numbers[:2], head_rotation_vector, face_centre_mm, target_mm)
