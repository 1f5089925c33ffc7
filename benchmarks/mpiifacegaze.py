"""Compares models on MPIIFaceGaze: python -m benchmarks.mpiifacegaze DIRECTORY [--intel MODELS]

It prints the metrics of `gazecaps evaluate DIRECTORY` for the even-numbered people, on whom changes
are chosen, for the odd-numbered people, who are held out, and for all.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from gazecaps.app.cli.options import EXISTING_DIRECTORY, MODEL_TYPE, open_session
from gazecaps.app.gaze.model_lookup import MODEL_NAMES, format_model_name
from gazecaps.app.session.options import SessionOptions
from gazecaps.export.datasets.mpii_raw import read_recordings
from gazecaps.export.evaluation.metrics import GazeRay
from gazecaps.export.evaluation.recordings import (
    PersonRecording,
    RecordingScore,
    average_recording_scores,
    process_recording,
    score_rays,
    score_recording,
)

_REMAINDERS_BY_GROUP = {"even": {0}, "odd": {1}, "all": {0, 1}}


def score_intel_variants(
    recordings: Sequence[PersonRecording], model_directory: Path
) -> dict[str, dict[str, RecordingScore]]:
    """Return the scores of Intel's pipeline, by variant and then by person."""
    from benchmarks.intel import IntelGazePipeline

    session = open_session(SessionOptions())
    intel = IntelGazePipeline(model_directory, session.thread_count)
    variants = {
        "Intel, as published": intel.estimate_as_published,
        "Intel, mirror-averaged": intel.estimate_mirror_averaged,
    }
    scores: dict[str, dict[str, RecordingScore]] = defaultdict(dict)
    for recording in recordings:
        rays_by_variant: dict[str, list[GazeRay | None]] = defaultdict(list)
        for result in process_recording(recording, session):
            for name, estimate_ray in variants.items():
                rays_by_variant[name].append(estimate_ray(result.frame.image, result.nearest))
        for name, rays in rays_by_variant.items():
            scores[name][recording.person] = score_rays(recording.frames, rays)
    return scores


def print_group_rows(model_name: str, scores: Mapping[str, RecordingScore]) -> None:
    """Print one table row for each group of people that `scores` includes."""
    for group, remainders in _REMAINDERS_BY_GROUP.items():
        group_scores = [
            score for person, score in scores.items() if int(person[1:]) % 2 in remainders
        ]
        if not group_scores:
            continue
        mean = average_recording_scores(group_scores)
        print(
            f"| {model_name} | {group} | {mean.frames} | {mean.with_gaze / mean.frames:.1%} "
            f"| {mean.uncalibrated_deg:.2f}° | {mean.offset_removed_deg:.2f}° "
            f"| {mean.pitch_slope:.2f} | {mean.yaw_slope:.2f} |",
            flush=True,
        )


@click.command()
@click.argument("directory", type=EXISTING_DIRECTORY)
@click.option("--model", "model_paths", type=MODEL_TYPE, multiple=True, default=MODEL_NAMES)
@click.option(
    "--intel", "intel_directory", type=EXISTING_DIRECTORY, help="Intel's Open Model Zoo networks."
)
def main(directory: Path, model_paths: tuple[Path, ...], intel_directory: Path | None) -> None:
    """Run the benchmark on DIRECTORY, the root of MPIIFaceGaze with uncropped frames."""
    recordings = read_recordings(directory)
    print("| Model | People | Frames | With a gaze | Error | Offset removed | Pitch slope ", end="")
    print("| Yaw slope |\n" + "|---" * 8 + "|")
    for model_path in model_paths:
        session = open_session(SessionOptions(model=model_path))
        scores = {recording.person: score_recording(recording, session) for recording in recordings}
        print_group_rows(format_model_name(model_path), scores)
    if intel_directory:
        for name, scores in score_intel_variants(recordings, intel_directory).items():
            print_group_rows(name, scores)


if __name__ == "__main__":
    main()
