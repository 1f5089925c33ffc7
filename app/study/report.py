"""Renders heat maps, scan paths and the self-contained HTML report."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from gazecaps import __version__
from gazecaps.app.analysis.heat_map import HeatMap
from gazecaps.app.geometry import Image
from gazecaps.app.study.aoi_metrics import TableRows, TrialGaze, TrialTables
from gazecaps.app.study.quality import QualityLimits
from gazecaps.app.study.results_directory import ResultsDirectory, encode_file_name
from gazecaps.app.study.stimuli import Stimulus

_HEAT_MAP_SIDE_PX = 800
_SCAN_PATH_SIDE_PX = 320
_MAX_FIXATIONS_PER_SCAN_PATH = 60
_MAX_SCAN_PATHS_IN_REPORT = 60
_MAX_TRANSITIONS_IN_REPORT = 8
_MAX_LABEL_NAME_LENGTH = 32
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_stimulus_figures(
    stimulus: Stimulus,
    trials: Sequence[tuple[TrialGaze, TrialTables]],
    results_directory: ResultsDirectory,
) -> dict[str, Any]:
    """Write the heat map and scan paths of `trials`, and return the report section's context."""
    gazes = [gaze for gaze, _ in trials]
    preview = stimulus.read_preview()
    file_stem = encode_file_name(stimulus.name)

    heat_map_image = _render_heat_map(stimulus, preview, gazes)
    heat_map_png = cv2.imencode(".png", heat_map_image)[1].tobytes()
    results_directory.write_files({f"heatmaps/{file_stem}.png": heat_map_png})

    scale = _SCAN_PATH_SIDE_PX / float(stimulus.size_px.max())
    scan_paths = [_build_scan_path(gaze, scale) for gaze in gazes]
    svg_context = {
        "image_url": _encode_data_url(preview, 2 * _SCAN_PATH_SIDE_PX),
        "size_px": (stimulus.size_px * scale).round(1).tolist(),
    }
    svg = _render_template("scanpaths.svg", **svg_context, scan_paths=scan_paths, image_id=0)
    results_directory.write_files({f"scanpaths/{file_stem}.svg": svg})

    return svg_context | {
        "name": stimulus.name,
        "participant_count": len({gaze.participant_name for gaze in gazes}),
        "heat_map_url": _encode_data_url(heat_map_image, _HEAT_MAP_SIDE_PX),
        "scan_paths": scan_paths[:_MAX_SCAN_PATHS_IN_REPORT],
        "outlines": _list_aoi_outlines(stimulus),
        "aois": _average_aoi_rows([row for _, tables in trials for row in tables.aoi_rows]),
        "transitions": _sum_transitions(
            [row for _, tables in trials for row in tables.transition_rows]
        ),
    }


def render_report(
    title: str,
    quality_rows: TableRows,
    limits: QualityLimits,
    warnings: Sequence[str],
    stimulus_sections: Sequence[dict[str, Any]],
) -> bytes:
    """Return report.html. `stimulus_sections` come from `write_stimulus_figures`."""
    return _render_template(
        "report.html",
        title=title,
        quality_rows=quality_rows,
        limits=limits.get_active_limits(),
        warnings=warnings,
        stimuli=stimulus_sections,
        version=__version__,
    )


@cache
def _get_template_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)


def _render_template(template_name: str, **context: Any) -> bytes:
    text = _get_template_environment().get_template(template_name).render(context)
    return _INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text).encode()


def _render_heat_map(stimulus: Stimulus, preview: Image, gazes: Sequence[TrialGaze]) -> Image:
    """Return `preview` with the heat map of `gazes` blended over it."""
    heat_map = HeatMap((stimulus.size_px[0], stimulus.size_px[1]))
    for gaze in gazes:
        heat_map.add_points(gaze.samples.point_px, gaze.samples.duration_s)
    overlay = cv2.resize(
        heat_map.render_bgra(), preview.shape[1::-1], interpolation=cv2.INTER_CUBIC
    )
    alpha = overlay[..., 3].astype(np.float32) / 255
    return cv2.blendLinear(np.ascontiguousarray(overlay[..., :3]), preview, alpha, 1 - alpha)


def _encode_data_url(image: Image, max_side_px: int) -> str:
    scale = min(max_side_px / max(image.shape), 1)
    size_px = (np.array(image.shape[1::-1]) * scale).clip(1).astype(int).tolist()
    resized = cv2.resize(image, size_px, interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return f"data:image/jpeg;base64,{b64encode(jpeg.tobytes()).decode()}"


def _build_scan_path(gaze: TrialGaze, scale: float) -> dict[str, Any]:
    """Return the label and the fixation circles (x, y, radius) of one trial."""
    fixations = gaze.fixations
    radii_px = 4 + 5 * np.sqrt(fixations.duration_s.clip(max=3))
    circles = np.column_stack([fixations.point_px * scale, radii_px]).round(1).tolist()
    name = gaze.participant_name
    if len(name) > _MAX_LABEL_NAME_LENGTH:
        kept_length = _MAX_LABEL_NAME_LENGTH // 2
        name = f"{name[:kept_length]}…{name[-kept_length:]}"
    label = f"{name}, trial {gaze.trial.number}"
    if len(circles) > _MAX_FIXATIONS_PER_SCAN_PATH:
        label += f": the first {_MAX_FIXATIONS_PER_SCAN_PATH} of {len(circles)}"
    return {"label": label, "circles": circles[:_MAX_FIXATIONS_PER_SCAN_PATH]}


def _list_aoi_outlines(stimulus: Stimulus) -> list[tuple[str, list[float]]]:
    """Return each AOI's name and its middle box, as percentages of the stimulus size."""
    outlines = []
    for name, boxes in stimulus.aois.items():
        box = boxes[len(boxes) // 2]
        box_xywh_px = np.array([box.x_px, box.y_px, box.width_px, box.height_px])
        outlines.append((name, (100 * box_xywh_px / np.tile(stimulus.size_px, 2)).tolist()))
    return outlines


def _average_aoi_rows(aoi_rows: TableRows) -> TableRows:
    """Return one row per AOI, with the mean of each metric over the trials that have it."""
    rows_by_aoi: dict[str, TableRows] = {}
    for row in aoi_rows:
        rows_by_aoi.setdefault(row["aoi"], []).append(row)
    columns = ("dwell_s", "fixations", "first_fixation_s", "too_small")
    return [
        {"aoi": name} | {column: _average_column(rows, column) for column in columns}
        for name, rows in rows_by_aoi.items()
    ]


def _average_column(rows: TableRows, column: str) -> float | None:
    values = [row[column] for row in rows if row[column] is not None]
    return float(np.mean(values)) if values else None


def _sum_transitions(transition_rows: TableRows) -> list[tuple[tuple[str, str], int]]:
    """Return the most frequent pairs of AOIs, with their total counts."""
    totals = Counter[tuple[str, str]]()
    for row in transition_rows:
        totals[row["from_aoi"], row["to_aoi"]] += row["count"]
    return totals.most_common(_MAX_TRANSITIONS_IN_REPORT)
