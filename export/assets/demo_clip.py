"""Renders the clip that `run --demo` plays.

The portrait is NASA's photograph of Eileen Collins, which scikit-image ships.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch

from gazecaps.app.geometry import Floats, Image, angles_to_direction, angles_to_rotation
from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.export.synthesis.fields import BatchRng
from gazecaps.export.synthesis.framing import build_half_grid
from gazecaps.export.synthesis.portraits import PortraitDataset, PortraitPreprocessor
from gazecaps.export.synthesis.renderer import draw_face, join_halves
from gazecaps.export.synthesis.scene import build_posed_scene

FPS = 30
GAZE_ANGLES_DEG = ((0, 0), (3, 22), (-14, 14), (-14, -16), (4, -24), (15, -8), (13, 14), (0, 0))
"""The gaze pitch and yaw during each second of the clip."""
FRAME_SIZE_WH = (640, 480)
PX_PER_MM = 1.35
EYES_ABOVE_CENTRE_MM = 28.0
PORTRAIT_SPAN_MM = 520.0
"""The width of a portrait texture that fills the frame."""
_SACCADE_DURATION_S = 0.13


def load_demo_portrait(span_mm: float) -> PortraitDataset:
    """Prepare the demo portrait for rendering, with a texture that is `span_mm` wide."""
    from skimage import data

    photograph = np.ascontiguousarray(data.astronaut()[..., ::-1])
    return PortraitPreprocessor(span_mm)(photograph, "astronaut")


def render_frame(
    portrait: PortraitDataset, head: Floats, gaze: Floats, closure: float = 0.0
) -> Image:
    """Render `portrait` as a 640x480 BGR image.

    `head` is a rotation matrix, `gaze` a unit vector, and `closure` runs from 0 (eyes open) to 1.
    The random seed is fixed, so that the eyes have the same appearance in every frame.
    """
    batch_rng = BatchRng(np.random.default_rng(3), 1, torch.device("cpu"))
    u_px, v_px = build_half_grid(*FRAME_SIZE_WH, batch_rng.device)
    half_offsets_px = batch_rng.to_field([[-1, 1]]) * FRAME_SIZE_WH[0] / 4
    x_mm, y_mm = torch.broadcast_tensors(
        (u_px + half_offsets_px) / PX_PER_MM, v_px / PX_PER_MM + EYES_ABOVE_CENTRE_MM
    )
    scene = build_posed_scene(portrait, head[None], gaze[None], closure)
    halves, _ = draw_face(scene, x_mm, y_mm, batch_rng)
    return join_halves(halves)[0].numpy()


def main() -> None:
    """Overwrite the shipped demo clip."""
    with closing(VideoWriter(DEMO_CLIP_PATH, quality=23)) as writer:
        for frame in _render_clip_frames():
            writer.write(frame.image, frame)


def _render_clip_frames() -> Iterator[Frame]:
    """Yield frames with a saccade at the start of each second, and a slow head rotation."""
    portrait = load_demo_portrait(PORTRAIT_SPAN_MM)
    duration_s = len(GAZE_ANGLES_DEG)
    key_times_s = [
        second + offset_s for second in range(duration_s) for offset_s in (_SACCADE_DURATION_S, 1)
    ]
    key_pitch_rad, key_yaw_rad = np.radians(np.repeat(GAZE_ANGLES_DEG, 2, axis=0)).T
    for index in range(duration_s * FPS):
        time_s = index / FPS
        pitch_rad = np.interp(time_s, key_times_s, key_pitch_rad)
        yaw_rad = np.interp(time_s, key_times_s, key_yaw_rad)
        phase = 2 * np.pi * time_s / duration_s
        head_rotation = angles_to_rotation(0.035 * np.sin(2 * phase), 0.09 * np.sin(phase), 0.0)
        head = head_rotation @ portrait.head[0]
        image = render_frame(portrait, head, angles_to_direction(pitch_rad, yaw_rad))
        yield Frame(image, "demo", index, time_s)
