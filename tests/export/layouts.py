"""Writes rendered faces of known gaze in the published layout of each dataset.

The geometry follows each dataset's documentation, and shares no code with the readers.
"""

import json
import shutil
from functools import cache
from typing import NamedTuple

import cv2
import h5py
import numpy as np
from scipy.io import savemat

from gazecaps.app.geometry import angles_to_direction
from gazecaps.export.assets.demo_clip import load_demo_portrait, render_frame
from tests.helpers import write_clip

GAZE_ANGLES_DEG = ((12, -22), (-15, 8), (3, 24))
CAMERA_MATRIX = np.array([[810, 0, 319.5], [0, 810, 239.5], [0, 0, 1]])
FOV_DEG = np.degrees(2 * np.arctan(320 / 810))
DISTANCE_MM = 585
HEAD_ROTATION = cv2.Rodrigues(np.radians([0, 0, 14]))[0]
HEAD_X_AXIS = HEAD_ROTATION[:, 0]
EYES_MM = HEAD_ROTATION @ (0, -28, DISTANCE_MM)
FACE_CENTRE_MM = HEAD_ROTATION @ (0, -8.5, DISTANCE_MM)


class RenderedSample(NamedTuple):
    """A 640x480 frame, and its gaze direction in camera axes."""

    frame: np.ndarray
    gaze: np.ndarray

    def crop_normalised(self, centre_mm=FACE_CENTRE_MM, x_axis=HEAD_X_AXIS, size=224, span_mm=140):
        """Return the normalised crop, and the gaze direction in the crop's axes."""
        focal_px = size * DISTANCE_MM / span_mm
        centre_px = (size - 1) / 2
        crop_camera = np.array([[focal_px, 0, centre_px], [0, focal_px, centre_px], [0, 0, 1]])
        rotation = build_view_rotation(centre_mm, x_axis)
        homography = crop_camera @ rotation @ np.linalg.inv(CAMERA_MATRIX)
        return cv2.warpPerspective(self.frame, homography, (size, size)), rotation @ self.gaze

    def crop_face_box(self, size=224):
        """Return a 170 mm crop without roll, and the gaze relative to the line to the eyes."""
        image, _ = self.crop_normalised(EYES_MM + np.array([0, 20, 0]), (1, 0, 0), size, 170)
        return image, build_view_rotation(EYES_MM, (1, 0, 0)) @ self.gaze


def build_view_rotation(centre_mm, x_axis):
    """Return the rotation whose z axis points at `centre_mm`, with the roll of `x_axis`."""
    z = centre_mm / np.linalg.norm(centre_mm)
    y = np.cross(z, x_axis) / np.linalg.norm(np.cross(z, x_axis))
    return np.array([np.cross(y, z), y, z])


def direction_to_pitch_yaw(direction):
    x, y, z = direction / np.linalg.norm(direction)
    return np.arcsin(-y), np.arctan2(-x, -z)


@cache
def render_samples():
    """Return one RenderedSample for each of GAZE_ANGLES_DEG."""
    portrait = load_demo_portrait(520)
    roll_homography = CAMERA_MATRIX @ HEAD_ROTATION @ np.linalg.inv(CAMERA_MATRIX)
    cam_from_view = build_view_rotation(EYES_MM, HEAD_X_AXIS).T
    samples = []
    for gaze in angles_to_direction(*np.radians(GAZE_ANGLES_DEG).T):
        upright_frame = render_frame(portrait, portrait.head[0], gaze)
        frame = cv2.warpPerspective(upright_frame, roll_homography, (640, 480))
        samples.append(RenderedSample(frame, cam_from_view @ gaze))
    return samples


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def join_numbers(separator, *values):
    return separator.join(f"{value:.6f}" for value in np.hstack(values))


def write_xgaze(root, person_count=4):
    file_names = [f"subject{number:04}.h5" for number in range(person_count)]
    split = {"train": file_names, "test": ["subject0099.h5"]}
    write_lines(root / "train_test_split.json", [json.dumps(split)])
    (root / "train").mkdir()
    images, directions = zip(
        *(sample.crop_normalised() for sample in render_samples()), strict=True
    )
    for name in file_names:
        with h5py.File(root / "train" / name, "w") as file:
            file["face_patch"] = images
            file["face_gaze"] = [direction_to_pitch_yaw(gaze) for gaze in directions]


def write_mpii_raw(root, person_count=3):
    head_rotation_vector = cv2.Rodrigues(HEAD_ROTATION)[0].ravel()
    for number in range(person_count):
        directory = root / f"p{number:02}"
        lines = []
        for index, sample in enumerate(render_samples()):
            name = f"day01/{index:04}.jpg"
            write_image(directory / name, sample.frame)
            target_mm = FACE_CENTRE_MM + 550 * sample.gaze
            values = (np.ones(14), head_rotation_vector, EYES_MM, FACE_CENTRE_MM, target_mm)
            lines.append(f"{name} {join_numbers(' ', *values)} right")
        write_lines(directory / f"{directory.name}.txt", lines)
        (directory / "Calibration").mkdir()
        camera = {"cameraMatrix": CAMERA_MATRIX, "distCoeffs": np.zeros(5)}
        savemat(directory / "Calibration/Camera.mat", camera)


def write_mpii_normalised(root, person_count=3):
    crops = [sample.crop_normalised(size=448) for sample in render_samples()]
    images_nchw = np.array([image.transpose(2, 0, 1) for image, _ in crops], np.float32)
    labels = [[*direction_to_pitch_yaw(gaze), 0.5, -0.5, *range(12)] for _, gaze in crops]
    for number in range(person_count):
        with h5py.File(root / f"p{number:02}.mat", "w") as file:
            file["Data/data"] = images_nchw
            file["Data/label"] = labels


def write_gaze360(root, person_splits=((0, 0), (1, 1), (2, 2), (3, 3))):
    """`person_splits` pairs a person with a split. Each pair also gets a row with no face box."""
    head_box = np.array([0.3, 0.2, 0.2, 0.4])
    face_box = [0.3 + 0.2 * 50 / 300, 0.2 + 0.4 * 70 / 340, 0.2 * 200 / 300, 0.4 * 200 / 340]
    rows = []
    for person, split in person_splits:
        for index, sample in enumerate(render_samples()):
            face_image, gaze = sample.crop_face_box(200)
            head_image = cv2.copyMakeBorder(face_image, 70, 70, 50, 50, cv2.BORDER_CONSTANT)
            frame_number = 10 * split + index
            write_image(root / f"imgs/rec_007/head/{person:06}/{frame_number:06}.jpg", head_image)
            rows.append((person, frame_number, split, gaze * (-1, -1, 1), face_box))
        rows.append((person, 99, split, (0, 0, -1), [-1] * 4))
    keys = ("person_identity", "frame", "split", "gaze_dir", "person_face_bbox")
    metadata = {key: np.array([row[column] for row in rows]) for column, key in enumerate(keys)}
    metadata["recordings"] = np.array(["rec_000", "rec_007"], object)
    metadata["recording"] = [1] * len(rows)
    metadata["person_head_bbox"] = [head_box] * len(rows)
    savemat(root / "metadata.mat", metadata)


def write_eyediap(root, person_count=4):
    world_from_cam = np.diag([1, -1, -1]) @ cv2.Rodrigues(np.array([0.1, 0.2, -0.3]))[0]
    translation_m = np.array([0.05, 0.1, 1.0])
    eyes_world_m = [
        world_from_cam @ (EYES_MM + offset_mm * HEAD_X_AXIS) / 1000 + translation_m
        for offset_mm in (31, -31)
    ]
    head_rotation = (world_from_cam @ HEAD_ROTATION @ np.diag([1, -1, -1])).ravel()
    samples = [render_samples()[min(round(index / 15), 2)] for index in range(46)]
    # All but every 15th frame are black, so a reader that is off by one frame fails.
    frames = [sample.frame * np.uint8(index % 15 == 0) for index, sample in enumerate(samples)]
    targets = [join_numbers(";", 0, 0, (EYES_MM + 550 * sample.gaze) / 1000) for sample in samples]
    tables = {
        "head_pose": [join_numbers(";", head_rotation, 0, 0, 0.4)] * 46,
        "eye_tracking": [join_numbers(";", np.ones(12), *eyes_world_m)] * 46,
        "screen_coordinates": [*targets[:45], "0;0;0;0;0"],
    }
    calibration_lines = ["[resolution]", "640;480"]
    sections = {"intrinsics": CAMERA_MATRIX, "R": world_from_cam, "T": translation_m[:, None]}
    for name, matrix in sections.items():
        calibration_lines += [f"[{name}]", *(join_numbers(";", row) for row in matrix)]

    session = root / "Data/1_A_CS_S"
    write_lines(session / "rgb_vga_calibration.txt", calibration_lines)
    for name, lines in tables.items():
        indexed_lines = [f"{index};{line}" for index, line in enumerate(lines)]
        write_lines(session / f"{name}.txt", ["Frame;a;b", *indexed_lines])
    write_clip(session / "rgb_vga.mov", frames)
    for number in range(2, person_count + 1):
        shutil.copytree(session, root / f"Data/{number}_A_CS_S")
    (root / "Data/1_A_FT_S").mkdir()


def write_rtgene(root, person_numbers=(0, 1, 2, 3, 5)):
    for number in person_numbers:
        directory = root / f"s{number:03}_glasses"
        lines = []
        for index, sample in enumerate(render_samples()):
            image, gaze = sample.crop_face_box()
            write_image(directory / f"inpainted/face/face_{index:06}_rgb.png", image)
            yaw_pitch = join_numbers(", ", direction_to_pitch_yaw(gaze)[::-1])
            lines.append(f"{index}, [0.5, -0.5], [{yaw_pitch}], 1509.1")
        write_lines(directory / "label_combined.txt", [*lines, "7, [0, 0], [0, 0], 1509.2"])


def write_gazehub_mpii(root, person_count=3):
    for number in range(person_count):
        person = f"p{number:02}"
        lines = ["Face Left Right Origin WhichEye 3DGaze 3DHead 2DGaze 2DHead Rmat Smat GazeOrigin"]
        for index, sample in enumerate(render_samples()):
            image, gaze = sample.crop_normalised()
            write_image(root / f"Image/{person}/face/{index}.jpg", image)
            name = f"{person}\\face\\{index}.jpg"
            scaled_gaze = gaze * (1, 1, 1.4)
            vector = join_numbers(",", scaled_gaze)
            yaw_pitch = join_numbers(",", direction_to_pitch_yaw(scaled_gaze)[::-1])
            lines.append(f"{name} l r o left {vector} 0,0,0 {yaw_pitch} 0,0 0,0,0 1,1,1.4 0")
        write_lines(root / f"Label/{person}.label", lines)


def write_gazehub_gaze360(root):
    for person, split in enumerate(("train", "val", "test", "unused")):
        lines = ["Face Left Right Origin 3DGaze 2DGaze"]
        for index, sample in enumerate(render_samples()):
            image, gaze = sample.crop_face_box()
            name = f"{split}/Face/{index}.jpg"
            write_image(root / "Image" / name, image)
            vector = join_numbers(",", gaze * (-1, -1, 1))
            yaw_pitch = join_numbers(",", direction_to_pitch_yaw(gaze)[::-1])
            lines.append(f"{name} l r rec_000/head/{person:06}/000001.jpg {vector} {yaw_pitch}")
        write_lines(root / f"Label/{split}.label", lines)


def write_gazehub_xgaze(root):
    train_lines = ["face gaze head origin cam_index frame_index normmat"]
    for index, sample in enumerate(render_samples()):
        image, gaze = sample.crop_normalised()
        name = f"subject0000/{index}.jpg"
        write_image(root / "Image" / name, image)
        train_lines.append(f"{name} {join_numbers(',', direction_to_pitch_yaw(gaze))} 0,0 o 1 1 0")
    write_lines(root / "Label/train.label", train_lines)
    test_lines = ["face head origin cam_index frame_index normmat", "x 0 o 1 1 0"]
    write_lines(root / "Label/test.label", test_lines)


def write_user_frames(root, person_count=2):
    lines = ["file,person,pitch_deg,yaw_deg,fov_deg"]
    for index, sample in enumerate(render_samples()):
        write_image(root / f"{index}.png", sample.frame)
        values = join_numbers(",", np.degrees(direction_to_pitch_yaw(sample.gaze)), FOV_DEG)
        lines += [f"{index}.png,person {number},{values}" for number in range(person_count)]
    write_image(root / "blank.png", np.zeros((99, 99, 3), np.uint8))
    write_lines(root / "mine.csv", [*lines, "blank.png,person 0,0,0,"])


WRITERS = {
    "xgaze": write_xgaze,
    "mpii_raw": write_mpii_raw,
    "mpii_normalised": write_mpii_normalised,
    "gaze360": write_gaze360,
    "eyediap": write_eyediap,
    "rtgene": write_rtgene,
    "gazehub_mpii": write_gazehub_mpii,
    "gazehub_gaze360": write_gazehub_gaze360,
    "gazehub_xgaze": write_gazehub_xgaze,
    "user_frames": write_user_frames,
}
"""By layout name, a function that writes a small dataset into an existing directory."""
