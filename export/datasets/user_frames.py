"""A user's frames with the label table that `evaluate` reads. The tracker locates each face."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from tqdm import tqdm

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import FACE_CROP, compute_crop_centre_mm
from gazecaps.app.geometry import Image, compute_look_at_rotation
from gazecaps.app.geometry.camera import FieldOfView, Lens
from gazecaps.app.geometry.head import estimate_head
from gazecaps.app.storage.tables import TableRow
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.export.datasets.dataset import FrameGeometry, GazeDataset, build_person_samples
from gazecaps.export.evaluation.labels import GazeLabel, load_frame, read_labels


def read_dataset(table_path: Path, default_lens: Lens) -> GazeDataset:
    """Read the frames that `table_path` lists. A row's `fov_deg` overrides `default_lens`."""
    load_image = partial(load_frame, directories=[table_path.parent])
    frames_by_person = defaultdict(list)
    no_face_count = 0
    labels = read_labels(table_path)
    for label in tqdm(labels, "Finding faces", unit=" frames", disable=None, delay=1):
        lens = FieldOfView(label.fov_deg) if label.fov_deg else default_lens
        if frame := _locate_nearest_face(load_image(label.row), label, lens):
            frames_by_person[label.person].append(frame)
        else:
            no_face_count += 1
    if not frames_by_person:
        raise DataError(f"No face was found in any of the {len(labels)} frames of {table_path}.")
    parts = tuple(
        build_person_samples(person, frames, load_image, FACE_CROP)
        for person, frames in frames_by_person.items()
    )
    exclusion_note = f"{no_face_count} with no face" if no_face_count else ""
    return GazeDataset(table_path.name, FACE_CROP, parts, exclusion_note)


def _locate_nearest_face(
    image: Image, label: GazeLabel, lens: Lens
) -> FrameGeometry[TableRow] | None:
    camera = lens.build_camera(*image.shape[1::-1])
    heads = [estimate_head(face.landmarks_px, camera) for face in find_faces(image)]
    if not heads:
        return None
    head = min(heads, key=lambda head: head.eyes_cam_mm[0, 2])
    gaze_cam = label.compute_true_direction(head.origin_cam_mm)
    if gaze_cam is None:
        raise DataError(f"{label.row.location}: a screen target requires the column screen_w_mm.")
    centre_mm = compute_crop_centre_mm(head.landmarks_cam_mm, FACE_CROP)
    norm_from_cam = compute_look_at_rotation(centre_mm, head.cam_from_head[:, 0])
    return FrameGeometry(label.row, camera, centre_mm, norm_from_cam, gaze_cam)
