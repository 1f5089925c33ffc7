"""Defines the paper's published results, and formats measured results as text and JSON."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gazecaps import __version__
from gazecaps.app.storage.files import atomic_write
from gazecaps.export.paper.attention import LAYERS, MASKS, Explanation

_DATASET_NAMES = ("EYEDIAP", "Gaze360", "MPIIFaceGaze", "RT-GENE")


def _key_by_dataset[Value](*values: Value) -> dict[str, Value]:
    return dict(zip(_DATASET_NAMES, values, strict=True))


ACTIVATION_SCORES = {
    "primary": {"eyes": 0.83, "face": 0.77},
    "intermediate": {"eyes": 0.9, "face": 0.77},
}
WITHIN_DATASET_ERRORS_DEG = {
    "mlp": _key_by_dataset(6.18, 15.41, 5.21, 13.28),
    "transformer": _key_by_dataset(5.84, 11.79, 4.51, 8.00),
    "dynamic": _key_by_dataset(5.44, 11.32, 4.88, 7.65),
    "capsules": _key_by_dataset(5.10, 10.04, 4.06, 6.92),
}
CROSS_DATASET_ERRORS_DEG: dict[str, dict[str, dict[str, float | None]]] = {
    "mlp": _key_by_dataset(
        _key_by_dataset(None, 34.1, 20.0, 17.9),
        _key_by_dataset(13.8, None, 17.1, 28.0),
        _key_by_dataset(16.4, 36.1, None, 18.5),
        _key_by_dataset(29.1, 35.9, 13.7, None),
    ),
    "capsules": _key_by_dataset(
        _key_by_dataset(None, 20.8, 11.4, 13.5),
        _key_by_dataset(9.2, None, 9.2, 17.2),
        _key_by_dataset(11.4, 22.4, None, 12.0),
        _key_by_dataset(16.9, 24.0, 8.8, None),
    ),
}
"""By head, then training dataset, then test dataset."""
NETWORK_SIZES = {"dynamic": (11.8, 2.5), "capsules": (11.7, 1.82)}
"""Millions of parameters, and GFLOPs."""


@dataclass(frozen=True, slots=True)
class TableCell:
    """A measured and a published value. The field names are the keys in table-N.json."""

    row: str
    column: str
    ours: float
    paper: float | None
    details: Mapping[str, Any] = field(default_factory=dict)


def build_activation_cells(explanations: Sequence[Explanation]) -> list[TableCell]:
    """Return the cells of table 1: activation scores, averaged over `explanations`."""
    cells = []
    for layer, mask in itertools.product(LAYERS, MASKS):
        scores = [
            explanation.layers[layer].compute_activation_score(mask).mean()
            for explanation in explanations
        ]
        published_score = ACTIVATION_SCORES[layer][mask]
        mean_score = float(np.mean(scores))
        cells.append(TableCell(f"{layer} capsules", f"{mask} masked", mean_score, published_score))
    return cells


def format_table(cells: Sequence[TableCell]) -> str:
    """Format `cells` as aligned text, with each published value in parentheses."""
    cell_texts = {
        (cell.row, cell.column): f"{cell.ours:.2f} ({'-' if cell.paper is None else cell.paper})"
        for cell in cells
    }
    row_names = dict.fromkeys(cell.row for cell in cells)
    column_names = dict.fromkeys(cell.column for cell in cells)
    lines = [["Ours (paper's)", *column_names]]
    for row in row_names:
        lines.append([row, *(cell_texts.get((row, column), "") for column in column_names)])
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    return "\n".join("".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def save_table(number: int, cells: Sequence[TableCell], output_directory: Path) -> Path:
    """Write `cells` to table-NUMBER.json in `output_directory`, and return its path."""
    path = output_directory / f"table-{number}.json"
    report = {"table": number, "version": __version__, "cells": [asdict(cell) for cell in cells]}
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(report, indent=2), encoding="utf-8")
    return path
