"""Loads the eye crops of real photographs for a run with `--teacher`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gazecaps.app.errors import DataError, SourceError
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.camera import Lens
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.sources.listing import list_files
from gazecaps.app.storage.name_normalisation import normalise_name
from gazecaps.export.evaluation.labels import GazeLabel, load_frame, read_labels
from gazecaps.export.training.data.eye_crops import EyeCrop, EyeCropDataset, crop_faces, stack_crops
from gazecaps.export.training.data.parallel import map_chunks_in_processes
from gazecaps.export.training.distributed import DistributedContext

_MAX_GAZE_RAD = np.radians([50, 80])
"""Beyond this pitch or yaw, the eyes are too hidden to show the gaze."""


@dataclass(frozen=True, slots=True)
class PseudoLabelSources:
    """The values of `--teacher`, `--labelled`, `--without` and the lens options."""

    teacher_directory: Path
    label_table: Path | None = None
    excluded_people: tuple[str, ...] = ()
    lens: Lens | None = None


def load_eye_crops(
    portrait_source: Path,
    sources: PseudoLabelSources,
    output_directory: Path,
    dist: DistributedContext,
) -> EyeCropDataset:
    """Return the crops of the labelled frames and of the portraits in `portrait_source`.

    They are cached in `photographs.npz`, in `output_directory` or beside prepared portraits.
    """
    cache_directory = portrait_source.parent if portrait_source.is_file() else output_directory
    cache_path = cache_directory / "photographs.npz"
    if dist.is_main_process and not cache_path.exists():
        if portrait_source.is_file():
            raise DataError(f"{cache_path} is missing. Pass the directory of portraits instead.")
        _crop_photographs(portrait_source, sources).save(cache_path)
    dist.wait_for_processes()

    crops = EyeCropDataset.load(cache_path)
    labelled_people = {normalise_name(name) for name in crops.name[crops.label_mask]}
    excluded_people = {normalise_name(name) for name in sources.excluded_people}
    lacks_labels = sources.label_table is not None and not labelled_people
    if labelled_people & excluded_people or lacks_labels:
        raise DataError(
            f"{cache_path} was built with a different --labelled or --without. "
            "Choose another --out."
        )
    return crops


def _crop_photographs(portrait_directory: Path, sources: PseudoLabelSources) -> EyeCropDataset:
    items = [*_read_included_labels(sources), *list_files(portrait_directory)]
    crop_items = partial(_crop_items, portrait_directory=portrait_directory, sources=sources)
    crops = stack_crops(map_chunks_in_processes(crop_items, items, "Cropping"))
    is_out_of_range = (abs(crops.gaze) > _MAX_GAZE_RAD).any(1)
    return crops[~is_out_of_range]


def _read_included_labels(sources: PseudoLabelSources) -> list[GazeLabel]:
    """Read `sources.label_table`, except the rows of `sources.excluded_people`."""
    if sources.label_table is None:
        return []
    labels = read_labels(sources.label_table)
    excluded = {normalise_name(person) for person in sources.excluded_people}
    if unknown := excluded - {normalise_name(label.person) for label in labels}:
        raise DataError(f"--without {min(unknown)} matches no person in {sources.label_table}.")
    return [label for label in labels if normalise_name(label.person) not in excluded]


def _crop_items(
    items: Sequence[GazeLabel | Path], portrait_directory: Path, sources: PseudoLabelSources
) -> list[EyeCrop]:
    """Crop the eyes of `items`, which are labelled frames or unlabelled portrait files."""

    def read_images() -> Iterator[tuple[str, Image, GazeLabel | None]]:
        for item in items:
            if isinstance(item, GazeLabel):
                assert sources.label_table is not None
                yield item.person, load_frame(item.row, [sources.label_table.parent]), item
                continue
            try:
                yield item.relative_to(portrait_directory).as_posix(), read_image(item), None
            except SourceError:
                continue  # Portrait preparation has already reported it as unreadable.

    return crop_faces(Pipeline(lens=sources.lens), read_images())
