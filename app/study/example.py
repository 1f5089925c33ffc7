"""Generates a small example study from rendered frames of the demo portrait."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from gazecaps.app.calibration.profile import Display
from gazecaps.app.errors import OutputError
from gazecaps.app.geometry import Image
from gazecaps.app.outputs.csv_file import CsvFile
from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.image_io import write_image
from gazecaps.app.sources.names import open_source
from gazecaps.app.study.log_writer import ScreenContent, StudyLogWriter

GAZE_GRID_VIDEO = Path(__file__).with_name("glances.mp4")
"""One frame per point of a grid on the screen, in row-major order, then one with closed eyes."""
GRID_SIZE = (11, 7)
"""The number of columns and rows."""
EXAMPLE_DISPLAY = Display("", (1500, 1000), (300.0, 200.0))

_FPS = 15
_NOISE_SIDE_PX = 8
_MIN_NOISE_DEVIATION = 30
_REACTION_FRAMES = 3
_BLINK_PERIOD_FRAMES = 47
_BLINK_FRAMES = 2
_FIXATIONS_PER_TRIAL = 9
_CALIBRATION_CELLS = [(column, row) for column in (0, 5, 10) for row in (0, 3, 6)]
_VALIDATION_CELLS = [(2, 1), (8, 1), (5, 4), (2, 5), (8, 5)]

_GridCell = tuple[int, int]
_ScriptFrame = tuple[ScreenContent, _GridCell]
"""The screen content of one frame, and the grid cell that the participant fixates."""


class _ExampleAoi(NamedTuple):
    x_px: int
    y_px: int
    width_px: int
    height_px: int
    fixation_weight: int


_POSTERS = {
    "sunrise.png": {
        "headline": _ExampleAoi(90, 60, 1320, 240, 2),
        "picture": _ExampleAoi(90, 380, 720, 540, 5),
        "price": _ExampleAoi(960, 380, 450, 320, 2),
        "small print": _ExampleAoi(1300, 880, 110, 12, 0),
    },
    "harbour.png": {
        "headline": _ExampleAoi(90, 60, 1320, 240, 3),
        "picture": _ExampleAoi(690, 380, 720, 540, 3),
        "price": _ExampleAoi(90, 600, 450, 320, 1),
    },
}


def get_grid_point_px(column: int, row: int) -> tuple[float, float]:
    """Return the screen position of a grid cell. The grid spans 5% to 95% of each axis."""
    width_px, height_px = EXAMPLE_DISPLAY.size_px
    x_fraction = 0.05 + 0.9 * column / (GRID_SIZE[0] - 1)
    y_fraction = 0.05 + 0.9 * row / (GRID_SIZE[1] - 1)
    return width_px * x_fraction, height_px * y_fraction


def add_sensor_noise(image: Image, rng: np.random.Generator) -> Image:
    """Return `image` with a noisy top left corner, so that it is not flagged as a repeat."""
    noisy = image.copy()
    noisy[:_NOISE_SIDE_PX, :_NOISE_SIDE_PX] = rng.integers(0, 256, (_NOISE_SIDE_PX,) * 2 + (1,))
    return noisy


def has_sensor_noise(image: Image) -> bool:
    """Return whether `add_sensor_noise` was applied to a frame of `GAZE_GRID_VIDEO`."""
    return bool(image[:_NOISE_SIDE_PX, :_NOISE_SIDE_PX, 1].std() > _MIN_NOISE_DEVIATION)


def write_example_study(directory: Path) -> None:
    """Write two stimuli, their AOIs and three participants into a new or empty `directory`."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OutputError(f"{directory} exists and is not empty. Choose another directory.")
    column_decimals: dict[str, int | None] = {"stimulus": None, "aoi": None}
    column_decimals |= dict.fromkeys(("x_px", "y_px", "width_px", "height_px"), 0)
    with closing(CsvFile(directory / "aois.csv", column_decimals)) as table:
        for poster_name, aois in _POSTERS.items():
            write_image(_render_poster(poster_name), directory / "stimuli" / poster_name)
            table.write(
                {"stimulus": poster_name, "aoi": name, **aoi._asdict()}
                for name, aoi in aois.items()
            )
    with open_source(str(GAZE_GRID_VIDEO)) as source:
        grid_images = [frame.image for frame in source]
    for number in (1, 2, 3):
        _write_participant(directory / "participants" / f"p{number}", grid_images, number)


def _write_participant(directory: Path, grid_images: list[Image], number: int) -> None:
    """Write a video and its log. Participant 3 is absent for one trial, and so is excluded."""
    rng = np.random.default_rng(number)
    script = list(_generate_script(rng))
    noise_rng = np.random.default_rng([number, 1])
    log_writer = StudyLogWriter(directory / "log.csv", EXAMPLE_DISPLAY)
    with closing(VideoWriter(directory / "video.mp4")) as video_writer:
        for index, (content, _) in enumerate(script):
            time_s = index / _FPS
            log_writer.set_content(content, time_s)
            _, (column, row) = script[max(index - _REACTION_FRAMES, 0)]
            is_blink = (index + 9 * number) % _BLINK_PERIOD_FRAMES < _BLINK_FRAMES
            image = grid_images[-1 if is_blink else row * GRID_SIZE[0] + column]
            if number == 3 and content == ("trial", "harbour.png"):
                image = np.full_like(image, 150)
            image = add_sensor_noise(image, noise_rng)
            video_writer.write(image, Frame(image, "", index, time_s))
    log_writer.close(len(script) / _FPS)


def _generate_script(rng: np.random.Generator) -> Iterator[_ScriptFrame]:
    yield from _generate_target_frames("calibration", _CALIBRATION_CELLS, rng)
    yield from _generate_target_frames("validation", _VALIDATION_CELLS, rng)
    for poster_name in _POSTERS:
        yield from _generate_trial_frames(poster_name, rng)
    yield from _generate_target_frames("validation", _VALIDATION_CELLS, rng)


def _generate_target_frames(
    kind: str, cells: list[_GridCell], rng: np.random.Generator
) -> Iterator[_ScriptFrame]:
    """Yield one second of frames for each of `cells`, in random order."""
    for index in rng.permutation(len(cells)):
        content = (kind, get_grid_point_px(*cells[index]))
        yield from [(content, cells[index])] * _FPS


def _generate_trial_frames(poster_name: str, rng: np.random.Generator) -> Iterator[_ScriptFrame]:
    """Yield fixations on AOIs that are drawn at random according to their weights."""
    aois = np.array(list(_POSTERS[poster_name].values()))
    probabilities = aois[:, -1] / aois[:, -1].sum()
    cells = [(column, row) for column, row in np.ndindex(GRID_SIZE)]
    cell_points_px = np.array([get_grid_point_px(*cell) for cell in cells])
    for _ in range(_FIXATIONS_PER_TRIAL):
        x_px, y_px, width_px, height_px, _ = rng.choice(aois, p=probabilities)
        point_px = np.array([x_px, y_px]) + rng.uniform(0.25, 0.75, 2) * (width_px, height_px)
        nearest_cell = cells[np.linalg.norm(cell_points_px - point_px, axis=1).argmin()]
        yield from [(("trial", poster_name), nearest_cell)] * int(rng.integers(6, 12))


def _render_poster(poster_name: str) -> Image:
    if poster_name == "sunrise.png":
        background_bgr = (235, 243, 250)
        fill_bgr = (40, 90, 215)
        ground_bgr = (90, 140, 70)
        texts = {"headline": "Sunrise walks", "price": "9.50"}
    else:
        background_bgr = (250, 243, 232)
        fill_bgr = ground_bgr = (140, 90, 30)
        texts = {"headline": "Harbour tours", "price": "24"}
    poster = np.full((1000, 1500, 3), background_bgr, np.uint8)
    for name, aoi in _POSTERS[poster_name].items():
        region = poster[aoi.y_px : aoi.y_px + aoi.height_px, aoi.x_px : aoi.x_px + aoi.width_px]
        if name == "picture":
            _draw_landscape(region, ground_bgr)
        else:
            region[:] = fill_bgr
            _draw_centred_text(region, texts.get(name, ""))
    return poster


def _draw_landscape(image: Image, ground_bgr: tuple[int, int, int]) -> None:
    height, width = image.shape[:2]
    image[:] = np.linspace((240, 200, 150), (150, 205, 255), height)[:, None]
    cv2.circle(image, (width // 2, height * 3 // 5), 120, (90, 220, 255), -1, cv2.LINE_AA)
    image[height * 2 // 3 :] = ground_bgr


def _draw_centred_text(image: Image, text: str) -> None:
    height, width = image.shape[:2]
    font = cv2.FONT_HERSHEY_DUPLEX
    (text_width, text_height), _ = cv2.getTextSize(text, font, 4.2, 8)
    origin = ((width - text_width) // 2, (height + text_height) // 2 - 10)
    cv2.putText(image, text, origin, font, 4.2, (255, 255, 255), 8, cv2.LINE_AA)
