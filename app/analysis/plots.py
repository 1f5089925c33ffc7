"""Plots a recording as one figure with a time series, a scan path and a heat map."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gazecaps.app.analysis.heat_map import HeatMap
from gazecaps.app.analysis.recording_reader import GazeRecording
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.storage.files import atomic_write

_MAX_NUMBERED_FIXATIONS = 40
_MAX_MARKER_LABELS = 110


@dataclass(frozen=True, slots=True, eq=False)
class _PlotCoordinates:
    """Gaze points and axis limits, in screen pixels if available and otherwise in degrees."""

    points: Floats
    top_left: Floats
    bottom_right: Floats
    axis_labels: tuple[str, str]


def plot_recording(recording: GazeRecording, background: Image | None, path: Path) -> None:
    """Save the figure to `path`. `background` is the BGR image that the screen displayed."""
    coordinates = _select_coordinates(recording, background)
    figure = Figure((12, 7.5), dpi=110, layout="constrained")
    axes = figure.subplot_mosaic("TT;PH", height_ratios=(2, 3))
    figure.suptitle(recording.title, parse_math=False)
    _plot_time_series(axes["T"], recording, coordinates)
    _configure_spatial_axes(axes["P"], "Scan path", coordinates, background)
    _configure_spatial_axes(axes["H"], "Heat map", coordinates, background)
    _plot_scan_path(axes["P"], recording, coordinates)
    _plot_heat_map(axes["H"], recording, coordinates)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path)


def _select_coordinates(recording: GazeRecording, background: Image | None) -> _PlotCoordinates:
    if not recording.has_screen_points:
        yaw_pitch_deg = recording.angles_deg[:, ::-1]
        (left, bottom), (right, top) = _compute_limits(yaw_pitch_deg)
        labels = ("yaw, ° (to the person's right)", "pitch, °")
        return _PlotCoordinates(
            yaw_pitch_deg, np.array([left, top]), np.array([right, bottom]), labels
        )

    size_px = recording.screen_size_px
    if size_px is None and background is not None:
        size_px = (background.shape[1], background.shape[0])
    labels = ("screen x, px", "screen y, px")
    if size_px:
        return _PlotCoordinates(recording.screen_px, np.zeros(2), np.array(size_px, float), labels)
    return _PlotCoordinates(recording.screen_px, *_compute_limits(recording.screen_px), labels)


def _compute_limits(points: Floats) -> tuple[Floats, Floats]:
    """Return lower and upper axis limits that contain 99% of `points`, with a margin."""
    lower, upper = np.nanpercentile(points, (0.5, 99.5), 0)
    margin = 0.1 * (upper - lower).max() + 1
    return lower - margin, upper + margin


def _configure_spatial_axes(
    axes: Axes, title: str, coordinates: _PlotCoordinates, background: Image | None
) -> None:
    if background is not None:
        axes.imshow(background[..., ::-1], extent=_compute_image_extent(background, coordinates))
    left, top = coordinates.top_left
    right, bottom = coordinates.bottom_right
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", title=title)
    axes.set(xlabel=coordinates.axis_labels[0], ylabel=coordinates.axis_labels[1])


def _compute_image_extent(
    image: Image, coordinates: _PlotCoordinates
) -> tuple[float, float, float, float]:
    """Return the left, right, bottom and top of `image`, scaled to fit and centred."""
    screen_wh = coordinates.bottom_right - coordinates.top_left
    image_wh = np.array(image.shape[1::-1])
    scale = (screen_wh / image_wh).min()
    left, top = (screen_wh - image_wh * scale) / 2
    return left, screen_wh[0] - left, screen_wh[1] - top, top


def _plot_time_series(axes: Axes, recording: GazeRecording, coordinates: _PlotCoordinates) -> None:
    for values, label in zip(coordinates.points.T, coordinates.axis_labels, strict=True):
        axes.plot(recording.time_s, values, linewidth=1, label=label)
    blink_times_s = recording.time_s[recording.blink]
    transform = axes.get_xaxis_transform()
    axes.vlines(blink_times_s, 0, 1, "0.8", transform=transform, zorder=0, label="blink")
    _plot_markers(axes, recording)
    axes.set(xlabel="time, s", xmargin=0)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)


def _plot_markers(axes: Axes, recording: GazeRecording) -> None:
    """Draw a line for each marker, and a label unless it would overlap the previous label."""
    markers = sorted(recording.markers)
    transform = axes.get_xaxis_transform()
    axes.vlines([time_s for time_s, _ in markers], 0, 1, "0.3", linestyles=":", transform=transform)
    text_style = {"va": "top", "rotation": 90, "fontsize": 8, "parse_math": False}
    label_width_s = float(np.ptp(recording.time_s)) / _MAX_MARKER_LABELS
    next_label_s = -np.inf
    for time_s, text in markers:
        if time_s >= next_label_s:
            axes.text(time_s, 0.98, f"{text:.30}", text_style, transform=transform)
            next_label_s = time_s + label_width_s


def _plot_scan_path(axes: Axes, recording: GazeRecording, coordinates: _PlotCoordinates) -> None:
    points = coordinates.points
    axes.plot(*points.T, ".", color="0.6", markersize=2, alpha=0.5)
    is_fixation = np.isfinite(recording.fixation_id) & np.isfinite(points).all(1)
    _, fixation_indices, frame_counts = np.unique(
        recording.fixation_id[is_fixation], return_inverse=True, return_counts=True
    )
    mean_x = np.bincount(fixation_indices, points[is_fixation, 0]) / frame_counts
    mean_y = np.bincount(fixation_indices, points[is_fixation, 1]) / frame_counts
    durations_s = np.bincount(fixation_indices, recording.duration_s[is_fixation])
    axes.plot(mean_x, mean_y, color="tab:blue", linewidth=1)
    marker_areas = 60 + 300 * durations_s.clip(max=3)
    axes.scatter(mean_x, mean_y, marker_areas, "tab:orange", alpha=0.75, zorder=3)
    centres = list(zip(mean_x, mean_y, strict=True))
    for number, centre in enumerate(centres[:_MAX_NUMBERED_FIXATIONS], 1):
        axes.annotate(str(number), centre, ha="center", va="center", fontsize=7)


def _plot_heat_map(axes: Axes, recording: GazeRecording, coordinates: _PlotCoordinates) -> None:
    signed_size = coordinates.bottom_right - coordinates.top_left
    is_valid = np.isfinite(coordinates.points).all(1)
    relative_points = (coordinates.points[is_valid] - coordinates.top_left) * np.sign(signed_size)
    heat_map = HeatMap((abs(signed_size[0]), abs(signed_size[1])))
    heat_map.add_points(relative_points, recording.duration_s[is_valid])
    heat_map_rgba = cv2.cvtColor(heat_map.render_bgra(), cv2.COLOR_BGRA2RGBA)
    extent = (*axes.get_xlim(), *axes.get_ylim())
    axes.imshow(heat_map_rgba, extent=extent, interpolation="bicubic")
