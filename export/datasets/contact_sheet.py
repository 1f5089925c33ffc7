"""Draws a grid of training samples, each with its gaze label as an arrow."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from gazecaps.app.geometry import Floats, Image, angles_to_direction
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.sources.image_io import write_image
from gazecaps.export.datasets.dataset import GazeDataset

CONTACT_SHEET_IMAGE_COUNT = 36
_COLUMN_COUNT = 6
_TILE_WIDTH_PX = 224
_ARROW_LENGTH_PX = 110
_CAPTION_HEIGHT_PX = 20


def draw_gaze_arrow(image: Image, angles_rad: Floats, bgr: Sequence[int] = (0, 255, 255)) -> None:
    """Draw an arrow for (pitch, yaw) from the centre of `image`, modifying it in place."""
    centre = np.array(image.shape[1::-1]) // 2
    tip = centre + np.round(_ARROW_LENGTH_PX * angles_to_direction(*angles_rad)[:2]).astype(int)
    cv2.arrowedLine(image, centre.tolist(), tip.tolist(), bgr, 2, cv2.LINE_AA, tipLength=0.2)


def write_contact_sheet(
    images: Image, gaze: Floats | None, path: Path, captions: Sequence[str] = ()
) -> None:
    """Write `images` to `path` as a grid, with an arrow for each row of `gaze` if it is given."""
    width = _TILE_WIDTH_PX
    height = width * images.shape[1] // images.shape[2]
    row_count = math.ceil(len(images) / _COLUMN_COUNT)
    sheet = np.zeros((row_count * height, _COLUMN_COUNT * width, 3), np.uint8)
    for index, image in enumerate(images):
        tile = cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
        if gaze is not None:
            draw_gaze_arrow(tile, gaze[index])
        if captions:
            _draw_caption(tile, captions[index])
        row, column = divmod(index, _COLUMN_COUNT)
        sheet[row * height : (row + 1) * height, column * width : (column + 1) * width] = tile
    write_image(sheet, path)


def write_dataset_contact_sheet(dataset: GazeDataset, path: Path) -> None:
    """Write evenly spaced samples of `dataset`, captioned with their person and angles."""
    rows = select_evenly_spaced_indices(len(dataset), CONTACT_SHEET_IMAGE_COUNT)
    images, gaze = dataset.load_evenly_spaced(CONTACT_SHEET_IMAGE_COUNT)
    captions = [
        f"{dataset.locate_row(row)[0].person:.12}  pitch {pitch:+.0f}  yaw {yaw:+.0f}"
        for row, (pitch, yaw) in zip(rows, np.degrees(gaze), strict=True)
    ]
    write_contact_sheet(images, gaze, path, captions)


def _draw_caption(tile: Image, caption: str) -> None:
    tile[-_CAPTION_HEIGHT_PX:] //= 4
    origin = (4, len(tile) - 6)
    white = (255, 255, 255)
    cv2.putText(tile, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.4, white, 1, cv2.LINE_AA)
