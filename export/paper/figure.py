"""Draws the paper's figures 4 and 5 as one figure, with a row for each face."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from gazecaps.app.geometry import Floats, Image
from gazecaps.app.storage.files import atomic_write
from gazecaps.export.datasets.contact_sheet import draw_gaze_arrow
from gazecaps.export.paper.attention import MASKS, Explanation, compute_eye_mask
from gazecaps.export.paper.face_batch import FaceBatch

_TILE_SIZE_INCHES = 1.35
_TILE_WIDTH_PX = 224
_CAPSULES_PER_ROW = 8
_TRUE_GAZE_BGR = (80, 255, 80)


class _FigureTile(NamedTuple):
    column_title: str
    rgb: Image
    caption: str = ""


def save_explanation_figure(faces: FaceBatch, explanation: Explanation, path: Path) -> None:
    """Save a figure with each face's gaze, Grad-CAM and capsule attention to `path`."""
    rows = [
        [
            *_create_gaze_tiles(faces, explanation, index),
            *_create_attention_tiles(faces, explanation, index),
        ]
        for index in range(len(faces.images))
    ]
    column_count = len(rows[0])
    size_inches = (_TILE_SIZE_INCHES * column_count, (_TILE_SIZE_INCHES + 0.15) * len(rows) + 0.4)
    figure = Figure(size_inches, dpi=120, layout="constrained")
    for index, row_axes in enumerate(figure.subplots(len(rows), column_count, squeeze=False)):
        for axes, tile in zip(row_axes, rows[index], strict=True):
            axes.imshow(tile.rgb, interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_xlabel(tile.caption, fontsize=8, labelpad=2)
            if index == 0:
                axes.set_title(tile.column_title, fontsize=8)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path)


def _create_gaze_tiles(
    faces: FaceBatch, explanation: Explanation, index: int
) -> Iterator[_FigureTile]:
    """Yield the face with its gaze arrows, and the face with its Grad-CAM overlay."""
    height, width, _ = faces.images[index].shape
    size_wh = (_TILE_WIDTH_PX, _TILE_WIDTH_PX * height // width)
    image = cv2.resize(faces.images[index], size_wh, interpolation=cv2.INTER_CUBIC)
    heat_map = cv2.resize(explanation.grad_cam[index], size_wh, interpolation=cv2.INTER_CUBIC)
    grad_cam_overlay = 0.55 * image[..., ::-1] / 255 + 0.45 * _apply_colour_map(heat_map, "jet")

    title = "Estimate"
    if faces.true_gaze_rad is not None:
        title = "Estimate (yellow),\ntruth (green)"
        draw_gaze_arrow(image, faces.true_gaze_rad[index], _TRUE_GAZE_BGR)
    draw_gaze_arrow(image, explanation.gaze[index])
    pitch_deg, yaw_deg = np.degrees(explanation.gaze[index])
    yield _FigureTile(title, image[..., ::-1], f"pitch {pitch_deg:+.0f}°, yaw {yaw_deg:+.0f}°")
    yield _FigureTile("Grad-CAM", grad_cam_overlay)


def _create_attention_tiles(
    faces: FaceBatch, explanation: Explanation, index: int
) -> Iterator[_FigureTile]:
    """Yield each layer's attention, then for each mask the masked face and the differences."""
    if not explanation.layers:
        return
    for name, layer in explanation.layers.items():
        attention_grid = layer.attention[index].reshape(-1, _CAPSULES_PER_ROW)
        yield _FigureTile(f"Attention,\n{name}", _apply_colour_map(attention_grid, "Blues_r"))
    image = faces.images[index]
    eye_mask = compute_eye_mask(faces.crop)
    eye_mask = np.tile(eye_mask, image.shape[1] // eye_mask.shape[1])[..., None]
    for mask, is_masked in zip(MASKS, (eye_mask, ~eye_mask), strict=True):
        masked_image = np.where(is_masked, image.mean((0, 1)), image)
        yield _FigureTile(f"{mask.capitalize()} masked", masked_image[..., ::-1] / 255)
        for name, layer in explanation.layers.items():
            difference_grid = layer.differences[mask][index].reshape(-1, _CAPSULES_PER_ROW)
            caption = f"score {layer.compute_activation_score(mask)[index]:.2f}"
            rgb = _apply_colour_map(difference_grid, "viridis")
            yield _FigureTile(f"Difference,\n{name}", rgb, caption)


def _apply_colour_map(values: Floats, colour_map: str) -> Floats:
    return np.asarray(colormaps[colour_map](values))[..., :3]
