"""The model card's accuracy metrics: python -m benchmarks.accuracy DATA --frames REPOSITORY..."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.breakdown import WEBCAM_FOV_DEG, downscale_image, load_held_out_portraits
from benchmarks.screen_targets import track_labelled_frames
from gazecaps.app.cli.options import EXISTING_DIRECTORY, MODEL_TYPE
from gazecaps.app.gaze.estimator import load_estimator
from gazecaps.app.geometry import Floats, Image, compute_angle_between_deg
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.results import Face
from gazecaps.export.evaluation.labels import load_frame, read_labels
from gazecaps.export.evaluation.metrics import (
    GazeRay,
    LabelledRay,
    average_scores,
    compute_ray_error_deg,
    compute_slopes,
    estimate_nearest_face,
    get_gaze_ray,
    score_people,
)

MetricRows = Iterator[tuple[str, str]]
"""Each metric's name and formatted value."""

_JITTER_FRAME_COUNT = 20
_POINTING04_TEST_PEOPLE = ("p02", "p09", "p13")
_POINTING04_YAW_RANGES_DEG = {"to 45°": (0, 45), "60° and 75°": (60, 75)}


class AccuracyBenchmark:
    """Measures one gaze model on the faces that `pipeline` finds."""

    def __init__(
        self,
        pipeline: Pipeline,
        predict_ray: Callable[[Image, Face | None], GazeRay | None],
        data_directory: Path,
        repositories: Sequence[Path],
    ) -> None:
        self._pipeline = pipeline
        self._predict_ray = predict_ray
        self._data_directory = data_directory
        self._repositories = repositories

    def measure_screen_targets(self) -> MetricRows:
        """Measure the gaze error on the laptop-grid and desktop-pursuit datasets."""
        for table_name in ("laptop-grid", "desktop-pursuit"):
            labelled_rays = []
            for label in read_labels(self._data_directory / f"screen-targets/{table_name}.csv"):
                image = load_frame(label.row, self._repositories)
                labelled_rays.append((label, self._estimate_ray(image, WEBCAM_FOV_DEG)))
            for person, score in score_people(labelled_rays).items():
                name = f"{table_name}, {person}"
                yield f"{name}: frames with gaze", f"{score.with_gaze / score.frames:.1%}"
                if score.uncalibrated_deg is None:
                    yield f"{name}: screen error", f"{score.screen_percent:.1f}%"
                else:
                    yield f"{name}: uncalibrated error", f"{score.uncalibrated_deg:.1f}°"
                    yield from _measure_slopes_and_confidence(name, person, labelled_rays)

    def measure_pursuit_videos(self) -> MetricRows:
        """Measure the gaze error on the video-pursuit dataset, with tracking between frames."""
        results = track_labelled_frames(
            self._data_directory, "video-pursuit", self._repositories, self._pipeline.estimator
        )
        labelled_rays = [
            (label, self._predict_ray(result.frame.image, result.nearest))
            for label, result in results
        ]
        scores = score_people(labelled_rays)
        for person, score in [*scores.items(), ("mean", average_scores(list(scores.values())))]:
            yield f"video-pursuit, {person}: uncalibrated error", f"{score.uncalibrated_deg:.1f}°"
        for person in scores:
            name = f"video-pursuit, {person}"
            yield from _measure_slopes_and_confidence(name, person, labelled_rays)

    def measure_head_rotation(self) -> MetricRows:
        """Measure the gaze error on Pointing'04's held-out subjects, at up to 30° of pitch."""
        directory = self._data_directory / "pointing04"
        labels = [
            label
            for label in read_labels(directory / "labels.csv")
            if label.person in _POINTING04_TEST_PEOPLE
            and abs(label.row.parse_number("pitch_deg")) <= 30
        ]
        for name, (min_yaw_deg, max_yaw_deg) in _POINTING04_YAW_RANGES_DEG.items():
            labelled_rays = [
                (label, self._estimate_ray(load_frame(label.row, [directory]), label.fov_deg))
                for label in labels
                if min_yaw_deg <= abs(label.row.parse_number("yaw_deg")) <= max_yaw_deg
            ]
            score = average_scores(list(score_people(labelled_rays).values()))
            yield f"Pointing'04, yaw {name}: error", f"{score.uncalibrated_deg:.1f}°"
            yield f"Pointing'04, yaw {name}: with a gaze", f"{score.with_gaze / score.frames:.0%}"

    def measure_labelled_photographs(self) -> MetricRows:
        """Measure the error on images with 3D gaze labels, and on their mirror images."""
        directory = self._data_directory / "labelled"
        for number, label in enumerate(read_labels(directory / "labels.csv"), 1):
            image = load_frame(label.row, [directory])
            rays = {
                f"Photograph {number}": self._estimate_ray(image, label.fov_deg),
                f"Photograph {number}, mirrored": self._estimate_mirrored_ray(image, label.fov_deg),
            }
            for name, ray in rays.items():
                yield name, f"{compute_ray_error_deg(label, ray):.1f}°" if ray else "none"

    def measure_portraits(self) -> MetricRows:
        """Measure error, invariance and jitter on portraits that look at the camera."""
        portraits = load_held_out_portraits(self._data_directory / "portraits/london")
        rays = [ray for ray in map(self._estimate_ray, portraits) if ray]
        errors_deg = [compute_angle_between_deg(r.direction_cam, -r.origin_cam_mm) for r in rays]
        yield f"{len(portraits)} held-out London portraits", f"{np.mean(errors_deg):.1f}°"

        webcam_size_images = [downscale_image(image, 0.5) for image in portraits]  # 1.2 px/mm.
        rng = np.random.default_rng(0)
        yield from self._measure_invariance(webcam_size_images, rng)
        yield from self._measure_jitter(webcam_size_images, rng)

    def _measure_invariance(self, images: Sequence[Image], rng: np.random.Generator) -> MetricRows:
        baseline_rays = [self._estimate_ray(image) for image in images]
        variants: dict[str, Callable[[Image], GazeRay | None]] = {
            "mirrored": self._estimate_mirrored_ray,
            "at half the resolution": lambda image: self._estimate_ray(downscale_image(image, 0.5)),
            "dimmed with noise": lambda image: self._estimate_ray(_add_noise(image, rng, gain=0.3)),
        }
        for name, estimate_variant in variants.items():
            changes_deg = [
                compute_angle_between_deg(baseline.direction_cam, variant.direction_cam)
                for baseline, variant in zip(
                    baseline_rays, map(estimate_variant, images), strict=True
                )
                if baseline and variant
            ]
            yield f"Change when {name}", f"{np.mean(changes_deg):.1f}°"

    def _measure_jitter(self, images: Sequence[Image], rng: np.random.Generator) -> MetricRows:
        deviations_deg: list[Floats] = []
        for image in images:
            rays = [self._estimate_ray(_add_noise(image, rng)) for _ in range(_JITTER_FRAME_COUNT)]
            directions = np.array([ray.direction_cam for ray in rays if ray])
            deviations_deg.extend(compute_angle_between_deg(directions, directions.mean(0)))
        rms_deg = np.sqrt(np.mean(np.square(deviations_deg)))
        yield "Jitter under sensor noise, RMS", f"{rms_deg:.2f}°"

    def _estimate_ray(self, image: Image, fov_deg: float | None = None) -> GazeRay | None:
        image = np.ascontiguousarray(image)
        return self._predict_ray(image, estimate_nearest_face(self._pipeline, image, fov_deg))

    def _estimate_mirrored_ray(self, image: Image, fov_deg: float | None = None) -> GazeRay | None:
        """Estimate on the mirror image, and map the ray back to the axes of `image`."""
        ray = self._estimate_ray(image[:, ::-1], fov_deg)
        return ray and GazeRay(ray.origin_cam_mm * (-1, 1, 1), ray.direction_cam * (-1, 1, 1))


def _add_noise(image: Image, rng: np.random.Generator, gain: float = 1.0) -> Image:
    """Multiply `image` by `gain`, and add Gaussian noise with a deviation of 3 grey levels."""
    return (image * gain + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


def _measure_slopes_and_confidence(
    name: str, person: str, labelled_rays: Sequence[LabelledRay]
) -> MetricRows:
    """Yield the slopes of `person`, and their error in the top and bottom confidence quintiles."""
    pairs = [(label, ray) for label, ray in labelled_rays if ray and label.person == person]
    true_directions = [label.compute_true_direction(ray.origin_cam_mm) for label, ray in pairs]
    pitch_slope, yaw_slope = compute_slopes([ray for _, ray in pairs], np.array(true_directions))
    yield f"{name}: pitch slope", f"{pitch_slope:.2f}"
    yield f"{name}: yaw slope", f"{yaw_slope:.2f}"
    if all(ray.confidence is not None for _, ray in pairs):
        pairs.sort(key=lambda pair: -(pair[1].confidence or 0))
        quintiles = np.array_split(np.array([compute_ray_error_deg(*pair) for pair in pairs]), 5)
        yield f"{name}: error of the most confident 20%", f"{quintiles[0].mean():.1f}°"
        yield f"{name}: error of the least confident 20%", f"{quintiles[-1].mean():.1f}°"


@click.command()
@click.argument("data_directory", metavar="DATA", type=EXISTING_DIRECTORY)
@click.option("--frames", "repositories", type=EXISTING_DIRECTORY, multiple=True, required=True)
@click.option("--model", type=MODEL_TYPE)
@click.option("--intel", is_flag=True, help="Also measure Intel's model on the same frames.")
@click.option(
    "--held-out",
    "--strangers",
    "include_held_out",
    is_flag=True,
    help="Also measure the held-out people. Use it only for a final model.",
)
def main(
    data_directory: Path,
    repositories: tuple[Path, ...],
    model: Path | None,
    intel: bool,
    include_held_out: bool,
) -> None:
    """Run the benchmark on the directory DATA, whose layout is in docs/development.md."""
    pipeline = Pipeline(load_estimator(model))
    predictors: dict[str, Callable[[Image, Face | None], GazeRay | None]] = {
        "GazeCaps": lambda _, face: get_gaze_ray(face)
    }
    if intel:
        from benchmarks.intel import IntelGazePipeline

        intel_pipeline = IntelGazePipeline(data_directory / "peers/intel")
        predictors["Intel"] = intel_pipeline.estimate_mirror_averaged
    columns = []
    for predict_ray in predictors.values():
        benchmark = AccuracyBenchmark(pipeline, predict_ray, data_directory, repositories)
        metrics: dict[str, str] = {}
        if include_held_out:
            metrics.update(benchmark.measure_pursuit_videos())
            metrics.update(benchmark.measure_head_rotation())
        metrics.update(benchmark.measure_screen_targets())
        metrics.update(benchmark.measure_labelled_photographs())
        metrics.update(benchmark.measure_portraits())
        columns.append(metrics)
    print("| Metric |", " | ".join(predictors), "|\n|---|" + "---|" * len(predictors))
    for name in columns[0]:
        print(f"| {name} |", " | ".join(column.get(name, "") for column in columns), "|")


if __name__ == "__main__":
    main()
