"""Splits a dataset by person into training and test sets."""

from dataclasses import dataclass

from gazecaps.app.errors import DataError
from gazecaps.export.datasets import eyediap, rtgene, xgaze
from gazecaps.export.datasets.dataset import GazeDataset, Split

_DEFAULT_PROTOCOLS = {eyediap.NAME: "4-fold", rtgene.NAME: "3-fold", xgaze.NAME: "4-fold"}
_VALIDATION_PERSON_STRIDE = 10


@dataclass(frozen=True, slots=True, eq=False)
class DatasetFold:
    """A training set and a test set that have no person in common."""

    name: str
    train: GazeDataset
    test: GazeDataset


def get_default_protocol(dataset: GazeDataset) -> str:
    """Return the protocol that the paper uses for `dataset`."""
    if _select_split(dataset, "test"):
        return "official"
    return _DEFAULT_PROTOCOLS.get(dataset.name, "leave-one-out")


def split_into_folds(dataset: GazeDataset, protocol: str) -> list[DatasetFold]:
    """Split by `protocol`: "leave-one-out", "official", or a fold count such as "4-fold"."""
    if protocol == "official":
        fold = DatasetFold("official", select_training_set(dataset), _select_split(dataset, "test"))
        if not fold.train or not fold.test:
            raise DataError(f"{dataset.name} has no official split with training and test labels.")
        return [fold]
    dataset = _exclude_validation_split(dataset)
    return [
        _build_fold(f"{protocol}-{number}", dataset, test_people)
        for number, test_people in enumerate(_assign_people_to_folds(dataset, protocol), 1)
    ]


def select_training_set(dataset: GazeDataset) -> GazeDataset:
    """Return the training split, without any person who also occurs in another split."""
    held_out_people = {part.person for part in dataset.parts if part.split != "train"}
    return dataset.filter_parts(lambda part: part.person not in held_out_people)


def select_test_set(dataset: GazeDataset) -> GazeDataset:
    """Return the test split, or if there is none, everything except the validation split."""
    return _select_split(dataset, "test") or _exclude_validation_split(dataset)


def split_for_validation(dataset: GazeDataset) -> DatasetFold:
    """Return the fold for `train`. It tests on the validation split, or on every tenth person."""
    training_set = select_training_set(dataset)
    if not training_set:
        raise DataError(f"{dataset.name} has no person who occurs only in its training split.")
    if validation_set := _select_split(dataset, "validation"):
        return DatasetFold("validation", training_set, validation_set)
    stride = _VALIDATION_PERSON_STRIDE
    return _build_fold("validation", training_set, training_set.people[stride - 1 :: stride])


def _assign_people_to_folds(dataset: GazeDataset, protocol: str) -> list[list[str]]:
    """Return the test people of each fold: round-robin, except for RT-GENE's published folds."""
    people = dataset.people
    fold_count = len(people) if protocol == "leave-one-out" else int(protocol.removesuffix("-fold"))
    min_person_count = max(fold_count, 2)
    if len(people) < min_person_count:
        raise DataError(
            f"The protocol {protocol} needs {min_person_count} people, "
            f"but {dataset.name} has {len(people)}."
        )
    if dataset.name != rtgene.NAME or protocol != "3-fold":
        return [people[offset::fold_count] for offset in range(fold_count)]
    folds = [[person for person in fold if person in people] for fold in rtgene.FOLDS]
    if not all(folds):
        raise DataError(
            f"RT-GENE's 3-fold protocol needs a person from each of {rtgene.FOLDS}, got {people}."
        )
    return folds


def _select_split(dataset: GazeDataset, split: Split) -> GazeDataset:
    return dataset.filter_parts(lambda part: part.split == split)


def _exclude_validation_split(dataset: GazeDataset) -> GazeDataset:
    return dataset.filter_parts(lambda part: part.split != "validation")


def _build_fold(name: str, dataset: GazeDataset, test_people: list[str]) -> DatasetFold:
    return DatasetFold(
        name,
        train=dataset.filter_parts(lambda part: part.person not in test_people),
        test=dataset.filter_parts(lambda part: part.person in test_people),
    )
