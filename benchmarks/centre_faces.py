"""Aligns LFW for the paper's face network: python -m benchmarks.centre_faces LFW OUT

Copies the 42 people with 25 or more images, mapping each face onto the mean training face with a
similarity transform. Training on OUT then shows the effect of alignment alone.
"""

from pathlib import Path

import click
import cv2
import numpy as np

from gazecaps.app.cli.options import EXISTING_DIRECTORY, PATH_TYPE
from gazecaps.app.geometry.head import EYE_CORNERS, MOUTH_CORNERS
from gazecaps.app.sources.image_io import read_image
from gazecaps.export.faces.dataset import (
    find_central_landmarks_px,
    label_by_directory,
    split_train_test,
)

_SUBNASALE = 2
_ALIGNMENT_LANDMARKS = [*EYE_CORNERS.ravel(), *MOUTH_CORNERS, _SUBNASALE]


@click.command()
@click.argument("lfw_directory", metavar="LFW", type=EXISTING_DIRECTORY)
@click.argument("output_directory", metavar="OUT", type=PATH_TYPE)
def main(lfw_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir()
    files = label_by_directory(lfw_directory, min_image_count=25)
    points_by_path = {}  # As complex numbers, for which a similarity transform is linear.
    for path in files:
        landmarks_px = find_central_landmarks_px(read_image(path))
        if landmarks_px is not None:
            points_by_path[path] = landmarks_px[_ALIGNMENT_LANDMARKS, :2] @ [1, 1j]
    train_files, _ = split_train_test(files, seed=0)
    train_points = [points_by_path[path] for path in train_files if path in points_by_path]
    mean_points = np.mean(train_points, 0)
    for path, person in files.items():
        points = points_by_path.get(path)
        gain, shift = (1, 0) if points is None else np.polyfit(points, mean_points, 1)
        matrix = np.array([[gain.real, -gain.imag, shift.real], [gain.imag, gain.real, shift.imag]])
        image = read_image(path)
        aligned = cv2.warpAffine(image, matrix, image.shape[1::-1], flags=cv2.INTER_CUBIC)
        output_path = output_directory / person / path.name
        output_path.parent.mkdir(exist_ok=True)
        cv2.imwrite(str(output_path), aligned, [cv2.IMWRITE_JPEG_QUALITY, 97])


if __name__ == "__main__":
    main()
