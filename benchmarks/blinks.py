"""Per-frame blink detection on real videos: python -m benchmarks.blinks DATA"""

from pathlib import Path

import click

from gazecaps.app.cli.options import EXISTING_DIRECTORY, MODEL_TYPE
from gazecaps.app.gaze.estimator import load_estimator
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.sources.names import open_source

# Inclusive frame ranges in which the lids cover the pupils, model-labelled from enlarged crops.
CLOSURES = {
    "close-up.mp4": [
        *((16, 139), (153, 154), (248, 249), (288, 288)),
        *((386, 387), (426, 429), (440, 471)),
    ],
    "glasses-glare.mp4": [(39, 42), (89, 91), (110, 115)],
}
# Lowered lids, or eyes out of view. These frames, and those next to a closure, are not scored.
AMBIGUOUS_RANGES = {
    "close-up.mp4": [(0, 15), (201, 203), (424, 439)],
    "glasses-glare.mp4": [(227, 245)],
}


def expand_frame_ranges(ranges: list[tuple[int, int]], margin: int = 0) -> set[int]:
    """Return every index in the inclusive `ranges`, each extended by `margin` at both ends."""
    return {index for first, last in ranges for index in range(first - margin, last + margin + 1)}


def print_clip_report(pipeline: Pipeline, path: Path) -> None:
    """Print the closures that were not detected, and each misclassified frame."""
    with open_source(str(path)) as source:
        faces_by_frame = {frame.index: pipeline(frame).faces for frame in source}
    blink_frames = {i for i, faces in faces_by_frame.items() if any(face.blink for face in faces)}
    gaze_frames = {i for i, faces in faces_by_frame.items() if any(face.gaze for face in faces)}
    closures = CLOSURES[path.name]
    closed_frames = expand_frame_ranges(closures)
    open_frames = faces_by_frame.keys() - expand_frame_ranges(closures, margin=1)
    open_frames -= expand_frame_ranges(AMBIGUOUS_RANGES[path.name])
    undetected = [span for span in closures if not expand_frame_ranges([span]) & blink_frames]
    detected_count = len(closures) - len(undetected)
    print(f"{path.name}: {detected_count} of {len(closures)} closures; undetected: {undetected}")
    print(
        f"  {len(closed_frames)} closed frames; with a gaze: {sorted(closed_frames & gaze_frames)}"
    )
    print(f"  {len(open_frames)} open frames; with a blink: {sorted(open_frames & blink_frames)}")
    print(f"  with neither a gaze nor a blink: {sorted(open_frames - gaze_frames - blink_frames)}")


@click.command()
@click.argument("data_directory", metavar="DATA", type=EXISTING_DIRECTORY)
@click.option("--model", type=MODEL_TYPE)
def main(data_directory: Path, model: Path | None) -> None:
    """Run the benchmark on the directory DATA, whose layout is in docs/development.md."""
    pipeline = Pipeline(load_estimator(model))
    for clip_name in CLOSURES:
        print_clip_report(pipeline, data_directory / "videos" / clip_name)


if __name__ == "__main__":
    main()
