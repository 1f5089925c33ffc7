"""Renders a subject at a laptop who looks at a given screen point, for examples and tests."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache

import cv2
import numpy as np

from gazecaps.app.geometry import Floats, Image, compute_look_at_rotation
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.sources.frame import Frame
from gazecaps.app.study import example
from gazecaps.export.assets import demo_clip
from gazecaps.export.synthesis.portraits import PortraitDataset

SCREEN_SIZE_MM = (300.0, 200.0)
EYE_POSITION_MM = (0, 20, 480)
_CAMERA = FieldOfView(60.0).build_camera(*demo_clip.FRAME_SIZE_WH)
_CAMERA_ABOVE_SCREEN_MM = 5
# The point between the eyes in the output of `render_frame`.
_RENDERED_EYES_PX = (319.5, 239.5 - demo_clip.EYES_ABOVE_CENTRE_MM * demo_clip.PX_PER_MM)


def compute_target_mm(screen_point: Sequence[float]) -> Floats:
    """Convert `screen_point`, in fractions of the screen's width and height, to camera axes."""
    x_mm = (0.5 - screen_point[0]) * SCREEN_SIZE_MM[0]
    y_mm = _CAMERA_ABOVE_SCREEN_MM + screen_point[1] * SCREEN_SIZE_MM[1]
    return np.array([x_mm, y_mm, 0])


@cache
def render_subject(
    screen_point: Sequence[float],
    eye_position_mm: Sequence[float] = EYE_POSITION_MM,
    closure: float = 0.0,
) -> Image:
    """Render a 640x480 frame with a 60° field of view, of the subject looking at `screen_point`.

    `eye_position_mm` is in camera axes, and does not change the head's rotation in those axes.
    `closure` runs from 0 (eyes open) to 1.
    """
    portrait = _load_portrait()
    eyes_cam_mm = np.array(eye_position_mm, float)
    view_from_cam = compute_look_at_rotation(eyes_cam_mm)
    default_view_from_cam = compute_look_at_rotation(np.array(EYE_POSITION_MM, float))
    head = view_from_cam @ default_view_from_cam.T @ portrait.head[0]
    gaze = view_from_cam @ (compute_target_mm(screen_point) - eyes_cam_mm)
    image = demo_clip.render_frame(portrait, head, gaze / np.linalg.norm(gaze), closure)

    pixel_steps_mm = view_from_cam[:2] / demo_clip.PX_PER_MM
    homography = _CAMERA.compute_homography(
        eyes_cam_mm, pixel_steps_mm, np.array(_RENDERED_EYES_PX)
    )
    return cv2.warpPerspective(
        image, homography, demo_clip.FRAME_SIZE_WH, borderMode=cv2.BORDER_REPLICATE
    )


def main() -> None:
    """Overwrite the example study's video: one frame for each grid point, then one blink."""
    images = []
    for row, column in np.ndindex(example.GRID_SIZE[::-1]):
        point_px = example.get_grid_point_px(column, row)
        images.append(render_subject(tuple(np.divide(point_px, example.EXAMPLE_DISPLAY.size_px))))
    images.append(render_subject((0.5, 0.5), closure=1.0))
    with closing(VideoWriter(example.GAZE_GRID_VIDEO)) as writer:
        for index, image in enumerate(images):
            writer.write(image, Frame(image, "gaze grid", index, index / demo_clip.FPS))


@cache
def _load_portrait() -> PortraitDataset:
    return demo_clip.load_demo_portrait(demo_clip.PORTRAIT_SPAN_MM)
