"""Runs the training and evaluation for each of the paper's tables."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.export.checkpoint import Checkpoint, predict_in_batches
from gazecaps.export.datasets import protocols, xgaze
from gazecaps.export.datasets.dataset import GazeDataset
from gazecaps.export.datasets.scoring import score_dataset
from gazecaps.export.evaluation.leakage import find_training_people
from gazecaps.export.paper import report
from gazecaps.export.paper.attention import explain_predictions
from gazecaps.export.paper.face_batch import sample_faces
from gazecaps.export.paper.report import TableCell
from gazecaps.export.paper.size import count_parameters_and_flops
from gazecaps.export.training.distributed import DistributedContext
from gazecaps.export.training.recipes import TrainingOverrides, build_supervised_task
from gazecaps.export.training.trainer import Trainer
from gazecaps.models.heads import HEADS
from gazecaps.models.paper import PaperGazeCaps

_ACTIVATION_PERSON_COUNT = 10
_ACTIVATION_IMAGES_PER_PERSON = 32
_FULL_RUN_NAME = "whole"
"""The directory name of a run on a dataset's entire training set."""


class ExperimentRunner:
    """Computes the paper's tables. Runs are stored in `output_directory`, and are reused."""

    def __init__(
        self,
        datasets: Sequence[GazeDataset],
        output_directory: Path,
        protocol: str | None,
        overrides: TrainingOverrides,
        dist: DistributedContext,
    ) -> None:
        """If ETH-XGaze is one of several `datasets`, it is used only for pre-training."""
        self._datasets = {dataset.name: dataset for dataset in datasets}
        if len(self._datasets) < len(datasets):
            names = ", ".join(dataset.name for dataset in datasets)
            raise DataError(f"Each dataset may be specified only once, got {names}.")
        self._pretraining_set = self._datasets.pop(xgaze.NAME, None) if len(datasets) > 1 else None
        self._output_directory = output_directory
        self._protocol = protocol
        self._overrides = overrides
        self._dist = dist

    def compute_table(self, number: int) -> list[TableCell]:
        """Return the cells of table `number`, from 1 to 5."""
        if number == 3 and len(self._datasets) < 2:
            raise DataError(
                f"Table 3 needs two DATASET arguments besides ETH-XGaze, got {len(self._datasets)}."
            )
        if number != 4 and not self._datasets:
            raise DataError(f"Table {number} needs a DATASET argument, got 0.")
        cell_generators: dict[int, Callable[[], Iterable[TableCell]]] = {
            1: self._compute_activation_cells,
            2: partial(self._compute_within_dataset_cells, list(HEADS)),
            3: self._compute_cross_dataset_cells,
            4: _compute_size_cells,
            5: partial(self._compute_within_dataset_cells, ["capsules"]),
        }
        return list(cell_generators[number]())

    def _compute_activation_cells(self) -> list[TableCell]:
        dataset = self._pretraining_set or next(iter(self._datasets.values()))
        checkpoint = self._train_on_dataset("capsules", dataset)
        explanations = []
        for person in dataset.people[:_ACTIVATION_PERSON_COUNT]:
            faces = sample_faces(_select_person(dataset, person), _ACTIVATION_IMAGES_PER_PERSON)
            explanations.append(explain_predictions(checkpoint, faces))
        return report.build_activation_cells(explanations)

    def _compute_within_dataset_cells(self, heads: Sequence[str]) -> Iterator[TableCell]:
        splits = []  # Split every dataset first, so that an invalid one fails before any training.
        for dataset in self._datasets.values():
            protocol = self._protocol or protocols.get_default_protocol(dataset)
            splits.append((dataset.name, protocol, protocols.split_into_folds(dataset, protocol)))
        for head, (name, protocol, folds) in itertools.product(heads, splits):
            fold_scores = {}
            for fold in folds:
                checkpoint = self._train_network(head, fold.name, fold.train, [fold.test])
                fold_scores[fold.name] = _score_checkpoint(checkpoint, fold.test)
            error_deg = float(np.mean([score["error_deg"] for score in fold_scores.values()]))
            published_deg = report.WITHIN_DATASET_ERRORS_DEG[head].get(name)
            details = {"protocol": protocol, "folds": fold_scores}
            yield TableCell(head, f"{name}, °", error_deg, published_deg, details)

    def _compute_cross_dataset_cells(self) -> Iterator[TableCell]:
        datasets = self._datasets.values()
        for source, head in itertools.product(datasets, report.CROSS_DATASET_ERRORS_DEG):
            test_sets = [
                protocols.select_test_set(dataset) for dataset in datasets if dataset is not source
            ]
            checkpoint = self._train_on_dataset(head, source, test_sets)
            published_deg = report.CROSS_DATASET_ERRORS_DEG[head].get(source.name, {})
            for test_set in test_sets:
                score = _score_checkpoint(checkpoint, test_set)
                yield TableCell(
                    row=f"{head} from {source.name}",
                    column=f"{test_set.name}, °",
                    ours=score["error_deg"],
                    paper=published_deg.get(test_set.name),
                    details=score,
                )

    def _train_on_dataset(
        self, head: str, dataset: GazeDataset, test_sets: Sequence[GazeDataset] = ()
    ) -> Checkpoint:
        train_set = protocols.select_training_set(dataset)
        return self._train_network(head, _FULL_RUN_NAME, train_set, test_sets)

    def _train_network(
        self, head: str, run_name: str, train_set: GazeDataset, test_sets: Sequence[GazeDataset]
    ) -> Checkpoint:
        """Train or resume one run. `test_sets` are only checked for leakage, never evaluated."""
        overrides = self._overrides
        if self._pretraining_set and train_set.name != self._pretraining_set.name:
            self._train_on_dataset(head, self._pretraining_set)
            directory = self._output_directory / head / self._pretraining_set.name / _FULL_RUN_NAME
            overrides = replace(overrides, start=str(directory / "model.safetensors"))
        task = build_supervised_task(train_set, None, head, overrides, self._dist)
        initial_training = task.initial_checkpoint.training
        for test_set in test_sets:
            if people := find_training_people(initial_training, test_set.name, test_set.people):
                raise DataError(
                    f"{overrides.start} was trained on {min(people)} of {test_set.name}, who is "
                    "in the test set. Pass another --start."
                )
        self._dist.log_message(f"{head} on {train_set.name}, {run_name}: {len(train_set)} images")
        run_directory = self._output_directory / head / train_set.name / run_name
        return Trainer(task, run_directory, self._dist).run()


def _score_checkpoint(checkpoint: Checkpoint, test_set: GazeDataset) -> dict[str, Any]:
    score = score_dataset(test_set, partial(predict_in_batches, checkpoint.network))
    return score | {"training": checkpoint.training}


def _select_person(dataset: GazeDataset, person: str) -> GazeDataset:
    return dataset.filter_parts(lambda part: part.person == person)


def _compute_size_cells() -> Iterator[TableCell]:
    for head in HEADS:
        parameter_count, flop_count = count_parameters_and_flops(PaperGazeCaps(head))
        published_millions, published_gflops = report.NETWORK_SIZES.get(head, (None, None))
        yield TableCell(head, "Parameters, M", parameter_count / 1e6, published_millions)
        yield TableCell(head, "GFLOPs", flop_count / 1e9, published_gflops)
