"""Face recognition accuracy: python -m benchmarks.recognition DATA --frames REPOSITORY

Every image is classified independently, as a still.
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from pathlib import Path
from timeit import timeit

import click
import cv2
import numpy as np

from benchmarks.breakdown import load_held_out_portraits
from benchmarks.timing import create_cpu_session, measure_seconds_per_item, track_video
from gazecaps.app.cli.options import EXISTING_DIRECTORY, EXISTING_FILE
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.recognition.enrolled_users import load_enrolled_users
from gazecaps.app.recognition.enrolment import collect_face_images
from gazecaps.app.recognition.identification import SIMILARITY_THRESHOLD, EmbeddingGallery
from gazecaps.app.recognition.people import EnrolledPerson, enrol_person
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.app.tracking.appearance import IDENTITY_MODEL_PATH, compute_embedding
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.app.tracking.frontal import FRONTAL_CROP, frontalise_face
from gazecaps.export.evaluation.labels import load_frame, read_labels
from gazecaps.export.faces.dataset import label_by_directory, load_face_dataset

_ENROLMENT_IMAGE_COUNT = 5
_WEBCAM_PEOPLE = ("b", "c")
MetricRows = Iterator[tuple[str, str, str]]
"""Each metric's name, mean and worst value. The worst value may be empty."""


def measure_webcam_users(
    model_path: Path, data_directory: Path, repositories: Sequence[Path]
) -> MetricRows:
    """Enrol each laptop-grid person from one run, for every pair of their runs."""
    images_by_run = defaultdict(list)
    for label in read_labels(data_directory / "screen-targets/laptop-grid.csv"):
        images_by_run[label.person, label.run].append(load_frame(label.row, repositories))
    runs = [_frontalise_images(images) for images in images_by_run.values()]
    person_by_run = np.array([person for person, _ in images_by_run])
    run_by_frame = np.repeat(range(len(runs)), [len(run) for run in runs])
    similarities = _compute_similarities(model_path, runs, np.concatenate(runs))
    runs_by_person = (np.flatnonzero(person_by_run == person) for person in _WEBCAM_PEOPLE)
    run_pairs = [list(pair) for pair in product(*runs_by_person)]

    for index, person in enumerate(_WEBCAM_PEOPLE):
        is_genuine = person_by_run[run_by_frame] == person
        true_accept_rates = []
        false_accept_rates = []
        for pair in run_pairs:
            genuine = similarities[is_genuine & (run_by_frame != pair[index])][:, pair]
            is_correct = (genuine.argmax(1) == index) & (genuine.max(1) >= SIMILARITY_THRESHOLD)
            true_accept_rates.append(np.mean(is_correct))
            impostor = similarities[~is_genuine, pair[index]]
            false_accept_rates.append(np.mean(impostor >= SIMILARITY_THRESHOLD))
        name = f"Both enrolled: {person}'s other frames identified correctly"
        yield name, f"{np.mean(true_accept_rates):.1%}", f"{min(true_accept_rates):.1%}"
        name = f"Only {person} enrolled: the other person's frames accepted"
        yield name, f"{np.mean(false_accept_rates):.1%}", f"{max(false_accept_rates):.1%}"

    portraits = _frontalise_images(load_held_out_portraits(data_directory / "portraits/london"))
    similarities = _compute_similarities(model_path, runs, portraits)
    rates = [np.mean(similarities[:, pair].max(1) >= SIMILARITY_THRESHOLD) for pair in run_pairs]
    name = f"Both enrolled: {len(portraits)} London portraits accepted"
    yield name, f"{np.mean(rates):.1%}", f"{max(rates):.1%}"


def measure_lfw(model_path: Path, data_directory: Path) -> MetricRows:
    """Enrol each LFW person alone from five photographs, and test on all other photographs."""
    dataset = load_face_dataset(label_by_directory(data_directory / "lfw", 10), FRONTAL_CROP)
    people = range(len(dataset.people))
    enrolment_rows = [
        np.flatnonzero(dataset.person_indices == person)[:_ENROLMENT_IMAGE_COUNT]
        for person in people
    ]
    probe_rows = np.setdiff1d(np.arange(len(dataset)), enrolment_rows)
    enrolled_images = [dataset.images[rows] for rows in enrolment_rows]
    similarities = _compute_similarities(model_path, enrolled_images, dataset.images[probe_rows])
    is_accepted = similarities >= SIMILARITY_THRESHOLD
    probe_people = dataset.person_indices[probe_rows]
    for name, is_genuine in (("their other photographs", True), ("other people's", False)):
        rates = [
            is_accepted[(probe_people == person) == is_genuine, person].mean() for person in people
        ]
        yield f"LFW, enrolled from five: {name} accepted", f"{np.mean(rates):.2%}", ""


def measure_speed(model_path: Path) -> MetricRows:
    """Time recognition on one thread, on the demo clip with its face enrolled."""
    cv2.setNumThreads(1)

    def measure_frame_time_s(recognise: bool) -> float:
        session = create_cpu_session(enrolled_users=load_enrolled_users() if recognise else None)
        return measure_seconds_per_item(partial(track_video, session, DEMO_CLIP_PATH))

    with tempfile.TemporaryDirectory() as home_directory:
        os.environ["GAZECAPS_HOME"] = home_directory
        person = enrol_person("Demo", collect_face_images([str(DEMO_CLIP_PATH)]))
        time_ratios = [measure_frame_time_s(False) / measure_frame_time_s(True) for _ in range(40)]
    call_count = 1000
    total_s = timeit(
        partial(compute_embedding, person.face_images[0], model_path), number=call_count
    )
    yield "Network time per face", f"{1000 * total_s / call_count:.2f} ms", ""
    yield "Frame rate lost to --recognise", f"{1 - np.median(time_ratios):.1%}", ""


def _frontalise_images(images: Iterable[Image]) -> Image:
    return np.array([frontalise_face(image, find_faces(image)[0].landmarks_px) for image in images])


def _compute_similarities(
    model_path: Path, enrolled_images: Sequence[Image], probe_images: Image
) -> Floats:
    """Return probes x people similarities. `enrolled_images` has one batch for each person."""
    people = [EnrolledPerson("", images) for images in enrolled_images]
    embeddings = EmbeddingGallery(people, model_path).mean_embeddings
    return np.array([embeddings @ compute_embedding(image, model_path) for image in probe_images])


@click.command()
@click.argument("data_directory", metavar="DATA", type=EXISTING_DIRECTORY)
@click.option("--frames", "repositories", type=EXISTING_DIRECTORY, multiple=True, required=True)
@click.option("--model", "model_path", type=EXISTING_FILE, default=IDENTITY_MODEL_PATH)
def main(data_directory: Path, repositories: tuple[Path, ...], model_path: Path) -> None:
    print("| Metric | Mean | Worst |\n|---|---|---|")
    for row in chain(
        measure_webcam_users(model_path, data_directory, repositories),
        measure_lfw(model_path, data_directory),
        measure_speed(model_path),
    ):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
