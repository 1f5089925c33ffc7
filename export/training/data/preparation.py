"""Prepares a directory of photographs for the renderer. The workers need not import torch."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gazecaps.app.errors import SourceError
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.sources.listing import list_files
from gazecaps.export.synthesis.portraits import (
    PortraitDataset,
    PortraitPreprocessor,
    UnsuitablePortraitError,
)
from gazecaps.export.training.data.parallel import map_chunks_in_processes


def prepare_directory(
    directory: Path, span_mm: float
) -> tuple[list[PortraitDataset], Counter[str]]:
    """Prepare each image in `directory` with a texture `span_mm` wide.

    Return one dataset for each usable image, and the number of rejections for each reason.
    """
    prepare_files = partial(_prepare_files, directory=directory, span_mm=span_mm)
    results = map_chunks_in_processes(prepare_files, list_files(directory), "Preparing")
    portraits = [result for result in results if isinstance(result, PortraitDataset)]
    rejection_counts = Counter(result for result in results if isinstance(result, str))
    return portraits, rejection_counts


def _prepare_files(
    paths: Sequence[Path], directory: Path, span_mm: float
) -> list[PortraitDataset | str]:
    """Return for each of `paths` its prepared portrait, or the reason for its rejection."""
    preprocessor = PortraitPreprocessor(span_mm)
    results: list[PortraitDataset | str] = []
    for path in paths:
        try:
            results.append(preprocessor(read_image(path), path.relative_to(directory).as_posix()))
        except UnsuitablePortraitError as error:
            results.append(str(error))
        except SourceError:
            results.append("unreadable")
    return results
