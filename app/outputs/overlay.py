"""Builds the overlay of a result as 2D shapes, which either Qt or OpenCV can paint."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from gazecaps.app.geometry import Floats, Image, compute_look_at_rotation
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.results import Face, Gaze, Result

Rgb = tuple[int, int, int]

_FACE_COLOURS = ((45, 212, 191), (251, 146, 60), (167, 139, 250), (250, 204, 21), (244, 114, 182))
_AXIS_COLOURS = ((248, 113, 113), (74, 222, 128), (96, 165, 250))
_TEXT_OUTLINE_COLOUR = (16, 19, 24)
_SUBPIXEL_BITS = 4

_ARROW_LENGTH_MM = 110.0
_CONE_LENGTH_MM = 22.0
_CONE_RADIUS_MM = 4.2
_SHAFT_RADIUS_MM = 1.3
_RIM_POINT_COUNT = 20
_MIN_ARROW_FRACTION = 0.065
"""The minimum length of an arrow, as a fraction of the image's longer side."""
_MAX_DEPTH_FRACTION = 0.3
"""The maximum length of an arrow or axis, relative to the face's depth. It stays in the frustum."""
_OPACITY_CONFIDENCES = (0.1, 0.5)
_OPACITY_VALUES = (0.45, 1.0)
_SHADING_PASSES = (
    # Radius offset in mm, radius factor, lightness.
    (0.45, 1.0, -0.7),  # Outline.
    (0.0, 1.0, 0.0),  # Body.
    (0.0, 0.4, 0.55),  # Highlight.
)


class OverlayLayer(Enum):
    """A part of the overlay that can be enabled separately. The value is its menu label."""

    ARROWS = "Gaze arrows"
    HEAD = "Head axes"
    LANDMARKS = "Landmarks"
    IDS = "Face numbers"


@dataclass(frozen=True, slots=True)
class OverlayStyle:
    """The adjustable appearance of the overlay."""

    arrow_scale: float = 1.0
    colour: Rgb = _FACE_COLOURS[0]
    """The colour of face 0."""


@dataclass(frozen=True, slots=True, eq=False)
class OverlayShape:
    """A drawing primitive in image coordinates."""

    kind: Literal["polygon", "line", "dots", "text"]
    points_px: Floats
    colour: Rgb
    size_px: float = 0.0
    """The width of a line or dot, or the height of text, which is centred above its one point."""
    text: str = ""
    opacity: float = 1.0


_DEFAULT_STYLE = OverlayStyle()


def _build_arrow_polygons() -> Iterator[tuple[Floats, Floats, float]]:
    """Yield the template of each convex polygon of an arrow along the z axis.

    A template holds the points of two circular rims in the arrow's axes, their offsets in camera
    axes, which move a highlight upwards, and the polygon's lightness.
    """
    angles_rad = np.linspace(0, 2 * np.pi, _RIM_POINT_COUNT, endpoint=False)
    unit_circles = np.tile([np.cos(angles_rad), np.sin(angles_rad)], 2)
    cone_base_mm = _ARROW_LENGTH_MM - _CONE_LENGTH_MM
    # Each rim is its position on the z axis and its radius.
    shaft_rims = ((0.0, 0.45 * _SHAFT_RADIUS_MM), (cone_base_mm, _SHAFT_RADIUS_MM))
    cone_rims = ((cone_base_mm, _CONE_RADIUS_MM), (_ARROW_LENGTH_MM, 0.0))
    for rims in (shaft_rims, cone_rims):
        z_mm, radii_mm = np.repeat(rims, _RIM_POINT_COUNT, 0).T
        for radius_offset_mm, radius_factor, lightness in _SHADING_PASSES:
            xy_mm = unit_circles * (radii_mm * radius_factor + radius_offset_mm)
            offsets_cam_mm = np.outer(radii_mm, (0, -0.6 * (1 - radius_factor), 0))
            yield np.vstack([xy_mm, z_mm]).T, offsets_cam_mm, lightness


_ARROW_POINTS_MM, _ARROW_OFFSETS_CAM_MM, _ARROW_LIGHTNESS = map(
    np.array, zip(*_build_arrow_polygons(), strict=True)
)


def build_overlay_shapes(
    result: Result, layers: Collection[OverlayLayer], style: OverlayStyle = _DEFAULT_STYLE
) -> Iterator[OverlayShape]:
    """Yield the shapes of the enabled `layers` in painting order, from back to front."""
    long_side_px = max(result.frame.pixels.shape)
    palette = (style.colour, *_FACE_COLOURS[1:])
    for face in sorted(result.faces, key=lambda face: -face.origin_cam_mm[2]):
        colour = palette[face.face_id % len(palette)]
        px_per_mm = float(face.camera.focal_px[0] / face.origin_cam_mm[2])
        if OverlayLayer.LANDMARKS in layers:
            dot_colour = _adjust_lightness(colour, 0.5)
            yield OverlayShape("dots", face.landmarks_px, dot_colour, 1.1 * px_per_mm)
        if OverlayLayer.HEAD in layers:
            yield from _build_head_axes(face, px_per_mm)
        id_text = face.face_id if OverlayLayer.IDS in layers else ""
        if label := f"{id_text} {face.person or ''}".strip():
            landmarks_px = face.landmarks_px
            anchor_px = [landmarks_px[:, 0].mean(), landmarks_px[:, 1].min() - long_side_px / 200]
            text_height_px = max(14 * px_per_mm, long_side_px / 60)
            yield OverlayShape("text", np.array([anchor_px]), colour, text_height_px, label)
        if OverlayLayer.ARROWS in layers and face.gaze:
            # The arrows of a small face are enlarged, to stay visible.
            length_factor = max(
                1, _MIN_ARROW_FRACTION * long_side_px / px_per_mm / _ARROW_LENGTH_MM
            )
            width_factor = min(length_factor, 2.0)
            scale = style.arrow_scale * length_factor * np.array([width_factor, width_factor, 1])
            yield from _build_gaze_arrows(face, face.gaze, colour, scale)


def _build_gaze_arrows(
    face: Face, gaze: Gaze, colour: Rgb, scale: Floats
) -> Iterator[OverlayShape]:
    """Yield an arrow per eye of `face`, converging on the `gaze` ray at the camera's distance."""
    origin_cam_mm = face.origin_cam_mm
    target_cam_mm = origin_cam_mm + gaze.direction_cam * np.linalg.norm(origin_cam_mm)
    opacity = float(np.interp(gaze.confidence, _OPACITY_CONFIDENCES, _OPACITY_VALUES))
    # The arrow that crosses the other eye is painted last.
    eyes_cam_mm = face.eyes_cam_mm[::-1] if gaze.direction_cam[0] > 0 else face.eyes_cam_mm
    for eye_cam_mm in eyes_cam_mm:
        scale = scale * min(1, _MAX_DEPTH_FRACTION * eye_cam_mm[2] / _ARROW_LENGTH_MM / scale[2])
        direction_cam = target_cam_mm - eye_cam_mm
        yield from _build_arrow(eye_cam_mm, direction_cam, face.camera, colour, scale, opacity)


def _build_arrow(
    start_cam_mm: Floats,
    direction_cam: Floats,
    camera: Camera,
    colour: Rgb,
    scale: Floats,
    opacity: float,
) -> Iterator[OverlayShape]:
    """Yield the perspective projection of each polygon of one arrow."""
    axes_cam = scale[:, None] * compute_look_at_rotation(direction_cam)
    points_cam_mm = start_cam_mm + _ARROW_POINTS_MM @ axes_cam + scale[0] * _ARROW_OFFSETS_CAM_MM
    polygons_px = camera.project_points(points_cam_mm).astype(np.float32)
    for points_px, lightness in zip(polygons_px, _ARROW_LIGHTNESS.tolist(), strict=True):
        hull_px = np.asarray(cv2.convexHull(points_px), float).reshape(-1, 2)
        # The outline and the highlight fade faster than the body.
        polygon_opacity = opacity**3 if lightness else opacity
        polygon_colour = _adjust_lightness(colour, lightness)
        yield OverlayShape("polygon", hull_px, polygon_colour, opacity=polygon_opacity)


def _build_head_axes(face: Face, px_per_mm: float) -> Iterator[OverlayShape]:
    """Yield three lines from the gaze origin: along the eyes, upwards and forwards."""
    origin_cam_mm = face.origin_cam_mm
    length_mm = min(55.0, _MAX_DEPTH_FRACTION * origin_cam_mm[2])
    axes_cam = face.cam_from_head.T * [[1], [-1], [-1]]
    for axis_cam, colour in zip(axes_cam, _AXIS_COLOURS, strict=True):
        ends_cam_mm = np.array([origin_cam_mm, origin_cam_mm + length_mm * axis_cam])
        yield OverlayShape("line", face.camera.project_points(ends_cam_mm), colour, 1.6 * px_per_mm)


@cache
def _adjust_lightness(colour: Rgb, lightness: float) -> Rgb:
    """Blend `colour` towards black (`lightness` -1) or white (`lightness` 1)."""
    limit = 255 if lightness > 0 else 0
    red, green, blue = (round(value + abs(lightness) * (limit - value)) for value in colour)
    return red, green, blue


def annotate_frame(
    result: Result,
    layers: Collection[OverlayLayer] = (OverlayLayer.ARROWS,),
    style: OverlayStyle = _DEFAULT_STYLE,
) -> Image:
    """Return a BGR copy of the result's frame, with the overlay painted on it."""
    image = result.frame.image.copy()
    paint_shapes(image, build_overlay_shapes(result, layers, style))
    return image


def paint_shapes(image: Image, shapes: Iterable[OverlayShape]) -> None:
    """Paint `shapes` on the BGR `image` in place, with anti-aliasing."""
    for shape in shapes:
        points = np.round(shape.points_px * 2**_SUBPIXEL_BITS).astype(np.int32)
        bgr = shape.colour[::-1]
        thickness = max(round(shape.size_px), 1)
        match shape.kind:
            case "polygon" if shape.opacity < 1:
                _paint_translucent_polygon(image, points, bgr, shape.opacity)
            case "polygon":
                cv2.fillConvexPoly(image, points, bgr, cv2.LINE_AA, _SUBPIXEL_BITS)
            case "line":
                cv2.polylines(image, [points], False, bgr, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
            case "dots":
                segments = list(points[:, None].repeat(2, 1))  # A dot is a zero-length line.
                cv2.polylines(image, segments, False, bgr, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
            case "text":
                _paint_outlined_text(image, shape, bgr)


def _paint_translucent_polygon(
    image: Image, points: NDArray[np.int32], bgr: Rgb, opacity: float
) -> None:
    """Blend a convex polygon into its bounding box. `points` are in fixed-point pixels."""
    left, top, width, height = cv2.boundingRect((points >> _SUBPIXEL_BITS).clip(0))
    region = image[top : top + height + 1, left : left + width + 1]
    if region.size == 0:
        return
    region_origin = np.array([left, top], np.int32) << _SUBPIXEL_BITS
    opaque = region.copy()
    cv2.fillConvexPoly(opaque, points - region_origin, bgr, cv2.LINE_AA, _SUBPIXEL_BITS)
    region[:] = cv2.addWeighted(opaque, opacity, region, 1 - opacity, 0)


def _paint_outlined_text(image: Image, shape: OverlayShape, bgr: Rgb) -> None:
    centre_x, baseline_y = shape.points_px[0]
    left = int(centre_x - shape.size_px / 3 * len(shape.text))
    baseline = int(max(baseline_y, shape.size_px))
    font = cv2.FONT_HERSHEY_SIMPLEX
    font_scale = shape.size_px / 28
    for colour, offset in ((_TEXT_OUTLINE_COLOUR, 1), (_TEXT_OUTLINE_COLOUR, -1), (bgr, 0)):
        position = (left + offset, baseline + offset)
        cv2.putText(image, shape.text, position, font, font_scale, colour, 2, cv2.LINE_AA)
