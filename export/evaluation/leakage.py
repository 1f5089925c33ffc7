"""Finds the people that a model was trained on, so that evaluation can exclude them."""

from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any

from gazecaps.app.storage.name_normalisation import normalise_name
from gazecaps.export.evaluation.labels import DEFAULT_PERSON


def find_training_people(
    training: Mapping[str, Any], dataset_name: str, people: Collection[str]
) -> set[str]:
    """Return those of `people`, from the dataset `dataset_name`, that a model was trained on.

    `training` is the model's training record. The nested records of its initial weights count too.
    """
    recorded_names = _get_recorded_names(training, dataset_name)
    training_people = set()
    for person in people:
        # A record may name a Gaze360 person by number only. It then matches in every recording.
        _, _, number = person.partition("/")
        if normalise_name(person) in recorded_names or number in recorded_names:
            training_people.add(person)
    if initial_training := training.get("start"):
        training_people |= find_training_people(initial_training, dataset_name, people)
    return training_people


def get_qualified_table_name(table_path: Path) -> str:
    """Return "DIRECTORY/STEM", the name under which training records a public dataset's table.

    It has no file extension, so its people are not matched to those of a user's table.
    """
    return f"{table_path.resolve().parent.name}/{table_path.stem}"


def _get_recorded_names(training: Mapping[str, Any], dataset_name: str) -> set[str]:
    """Return the normalised person names in `training` that apply to `dataset_name`."""
    names = {normalise_name(name) for name in training.get("people", ())} - {""}
    recorded_dataset_name = str(training.get("dataset"))
    if recorded_dataset_name == dataset_name:
        return names
    # Users rename and split their tables, so a name in one table applies to all of them.
    are_user_tables = PurePath(recorded_dataset_name).suffix and PurePath(dataset_name).suffix
    return names - {DEFAULT_PERSON} if are_user_tables else set()
