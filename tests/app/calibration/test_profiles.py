"""`calibrate --from`, `validate --from` and the Python API, on rendered frames."""

import json
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from gazecaps import GazeTracker
from gazecaps.app.calibration.schema import describe_profile
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.errors import ProfileError
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from tests.helpers import mark_as_new_frame, read_rows, write_clip
from tests.subject import compute_error_deg, render_subject

SCREEN_PX = (1500, 1000)
TARGETS = [(x, y) for x in (0.05, 0.5, 0.95) for y in (0.05, 0.5, 0.95)]
"""In fractions of the screen size. The image of target n is n.png."""
SCREEN_OPTIONS = ("--screen-px", "1500x1000", "--screen-mm", "300x200", "--camera-at", "top")


def format_table(points_px):
    rows = [f"{index}.png,{x_px},{y_px}\n" for index, (x_px, y_px) in enumerate(points_px)]
    return "".join(["file,x_px,y_px\n", *rows])


VALID_TABLE = format_table((1500 * x + 0.5, 1000 * y) for x, y in TARGETS)


@pytest.fixture(scope="module")
def target_images():
    return [render_subject(target) for target in TARGETS]


@pytest.fixture
def store():
    return ProfileStore()


@pytest.fixture
def run_calibration(run_cli, target_images):
    """Return a function that runs `calibrate --from` on a table, by default with --overwrite."""
    write_images(target_images)

    def run_command(table=VALID_TABLE, *options):
        Path("targets.csv").write_text(table, encoding="utf-8", newline="")
        options = options or ("--overwrite",)
        return run_cli("calibrate", "--from", "targets.csv", *SCREEN_OPTIONS, *options)

    return run_command


def write_images(images):
    for index, image in enumerate(images):
        cv2.imwrite(f"{index}.png", image)


def get_error_message(outcome):
    """Return the only error line of a `run_cli` outcome, which must be a failure."""
    status, _, (message,) = outcome
    assert status == 1
    return message


def parse_screen_point(row):
    return float(row["screen_x_px"]) / 1500, float(row["screen_y_px"]) / 1000


def test_profile_predicts_screen_points_in_other_images(run_calibration, run_cli, store, tmp_path):
    name = "../Ann: desk"
    status, output, _ = run_calibration(VALID_TABLE, "--profile", name)
    assert status == 0
    assert "Accuracy" in output
    assert "cm)" in output
    assert store.get_path(name).parent == tmp_path / "home/profiles"

    expected_points = [(0.3, 0.7), (0.8, 0.25), (1.4, 0.5)]
    write_images(map(render_subject, expected_points))
    assert run_cli("track", "0.png", "1.png", "2.png", "--csv", "o.csv", "--profile", name)[0] == 0
    points = [parse_screen_point(row) for row in read_rows(Path("o.csv"))]
    assert max(map(compute_error_deg, expected_points[:2], points)) < 3
    assert points[2][0] > 1.2, "points must not be clamped to the screen"
    settings = json.loads(Path("o.csv.json").read_text())["settings"]
    assert settings["calibration"] == describe_profile(store.load_profile(name))


def test_frames_before_size_change_keep_screen_point(run_calibration, store, target_images):
    run_calibration()
    image = target_images[4]
    frames = [Frame(image, "a", index, index / 30) for index in range(3)]
    frames.append(Frame(image[:100], "a", 3, 1))
    session = Session(SessionOptions(profile=store.load_profile("default")))
    results = session.process_frames(frames)
    assert all(next(results).nearest.screen_px is not None for _ in range(3))
    with pytest.raises(ProfileError):
        next(results)


def test_spreadsheet_dialect_gives_identical_profile(run_calibration, store):
    run_calibration()
    expected = store.get_path("default").read_bytes()
    table = VALID_TABLE.replace(",", ";").replace(".5;", ",5;")
    table = table.replace("file", "File").replace("\n", ";\r\n")
    assert run_calibration(f"\ufeff{table};;;\r\n")[0] == 0
    assert store.get_path("default").read_bytes() == expected


@pytest.mark.parametrize("mode", ["--overwrite", "--add"])
def test_invalid_table_is_rejected_and_keeps_stored_profile(run_calibration, store, mode):
    run_calibration()
    expected = store.get_path("default").read_bytes()
    header, *rows = VALID_TABLE.splitlines(keepends=True)
    points_px = np.multiply(TARGETS, SCREEN_PX)
    cv2.imwrite("blank.png", np.zeros((480, 640, 3), np.uint8))
    cv2.imwrite("small.png", np.zeros((240, 400, 3), np.uint8))
    expected_messages = {
        header + "".join(rows[:4]): "Too few targets",
        format_table((100 * index, 60 * index) for index in range(9)): "on one line",
        header + "".join(f"blank{row[1:]}" for row in rows): "No face",
        VALID_TABLE + "gone.png,1,1\n": "line 11: gone.png is missing",
        VALID_TABLE + "small.png,1,1\n": "400x240",
        VALID_TABLE + "0.png,1900,1\n": "1501",
        format_table(points_px[[0, 3, 6, 7, 1, 4, 5, 8, 2]]): "did not follow",
        format_table((1500, 0) + points_px * (-1, 1)): "mirrored",
        format_table((0, 1000) + points_px * (1, -1)): "y is counted from the bottom",
        format_table(TARGETS): "fractions of the screen",
        format_table(np.multiply(TARGETS, 2) - 1): "fractions of the screen",
    }
    for table, message in expected_messages.items():
        assert message in get_error_message(run_calibration(table, mode))
    assert store.get_path("default").read_bytes() == expected


def test_profile_mismatch_is_explained_and_writes_no_output(run_calibration, run_cli, store):
    def track_with_error(*arguments):
        command = ("track", "--csv", "o.csv", "--profile", "default")
        return get_error_message(run_cli(*command, *arguments))

    run_calibration(VALID_TABLE, "--fov", 58)
    cv2.imwrite("wide.png", cv2.resize(cv2.imread("0.png"), (1280, 720)))
    assert "640x480, got 1280x720" in track_with_error("wide.png")
    assert "different lens intrinsics" in track_with_error("0.png", "--fov", 70)
    assert "no profile 'ann' (saved: default)" in track_with_error("0.png", "--profile", "ann")
    document = json.loads(store.get_path("default").read_text())
    for changes, message in (
        ({"model": "paper-1"}, "other.npz is missing"),
        ({"format": 3}, "newer gazecaps"),
        ({"correction": {"usual_rad": [0] * 4, "weights": [1]}}, "damaged"),
    ):
        store.get_path("other").write_text(json.dumps(document | changes))
        assert message in track_with_error("0.png", "--profile", "other")
    assert not list(Path().glob("o.csv*"))

    store.get_path("other").write_text(json.dumps(document | {"device": "Desk camera"}))
    with pytest.raises(ProfileError, match="Desk camera, got Laptop camera"):
        store.load_profile("other").require_camera("Laptop camera", (640, 480), None)


def test_profile_lens_is_the_default_lens(run_calibration, run_cli, store):
    run_calibration(VALID_TABLE, "--fov", 58)
    assert run_cli("track", "0.png", "--csv", "o.csv", "--profile", "default")[0] == 0
    camera = json.loads(Path("o.csv.json").read_text())["sources"][0]["camera"]
    assert camera["matrix"] == store.load_profile("default").lens.calibrated_camera.matrix.tolist()


def test_replacing_profile_requires_overwrite(run_calibration, store):
    assert run_calibration(VALID_TABLE, "--profile", "Ann")[0] == 0
    path = store.get_path("Ann")
    original = path.read_bytes()
    other_table = VALID_TABLE.replace("\n0.png,75.5", "\n0.png,90")
    for name in ("Ann", "ANN"):
        assert "--overwrite" in get_error_message(run_calibration(other_table, "--profile", name))
    assert path.read_bytes() == original

    assert run_calibration(other_table, "--profile", "ann", "--overwrite")[0] == 0
    assert list(path.parent.glob("*.json")) == [path]
    assert path.read_bytes() != original


def test_mirrored_images_are_reported_as_mirrored(run_calibration, run_cli, target_images):
    run_calibration()
    write_images(image[:, ::-1] for image in target_images)
    outcome = run_cli("calibrate", "--from", "targets.csv", *SCREEN_OPTIONS[:2], "--overwrite")
    assert "mirrored" in get_error_message(outcome)


@pytest.mark.parametrize(
    ("options", "transform_image", "conflicting_options"),
    [
        (("--crop", "0,0,520,390"), np.asarray, ("--crop", "120,90,520,390")),
        (("--rotate", 90), np.rot90, ("--rotate", 95)),
        (("--mirror",), np.fliplr, ("--rotate", 5)),
        (("--eye", "left"), np.asarray, ("--eye", "right")),
    ],
)
def test_profile_applies_and_requires_its_capture_options(
    run_calibration, run_cli, target_images, options, transform_image, conflicting_options
):
    def track_screen_point_px(*extra_options):
        row = json.loads(run_cli(*track_command, *extra_options)[1])
        return row["screen_x_px"], row["screen_y_px"]

    write_images(map(transform_image, target_images))
    assert run_calibration(VALID_TABLE, *options)[0] == 0
    track_command = ("track", "4.png", "--jsonl", "--profile", "default")
    assert track_screen_point_px() == track_screen_point_px(*options)
    assert track_screen_point_px() == pytest.approx((750, 500), abs=100)

    expected_message = f"was calibrated for {' '.join(map(str, options))}"
    assert expected_message in get_error_message(run_cli(*track_command, *conflicting_options))
    addition = run_calibration(VALID_TABLE, "--add", *conflicting_options)
    assert expected_message in get_error_message(addition)


def test_samples_are_private_extendable_and_erasable(run_calibration, run_cli, home_directory):
    assert "images of the eyes" in run_calibration()[1]
    assert run_calibration(VALID_TABLE, "--add")[0] == 0
    assert "18 eye images" in run_cli("profiles", "list")[1]
    assert [path.stat().st_mode & 0o077 for path in home_directory.glob("profiles/*")] == [0, 0]
    assert run_cli("track", "0.png", "--csv", "o.csv", "--profile", "default")[0] == 0
    assert "features" not in Path("o.csv.json").read_text()
    assert run_cli("profiles", "erase", "Default")[0] == 0
    assert list(home_directory.glob("profiles/*")) == []


def test_profile_is_refitted_once_after_model_change(run_calibration, run_cli, store):
    run_calibration()
    path = store.get_path("default")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": "fast-0-0"}))
    command = ("track", "4.png", "--jsonl", "--profile", "default")
    assert "refitted" in " ".join(run_cli(*command)[2])
    _, output, messages = run_cli(*command)
    assert "refitted" not in " ".join(messages)
    assert json.loads(output)["screen_x_px"] == pytest.approx(750, abs=100)


def test_validate_measures_accuracy_without_changing_profile(run_calibration, run_cli, store):
    def validate_row(row):
        Path("validation.csv").write_text(f"file,x_px,y_px,screen_w_px\n{row}\n")
        _, output, _ = run_cli("validate", "--from", "validation.csv", "--json")
        return json.loads(output)["accuracy_deg"]

    run_calibration()
    expected = store.get_path("default").read_bytes()
    assert validate_row("4.png,1500,1000,3000") < 2.5
    assert validate_row("4.png,1500,500,1500") == pytest.approx(17, abs=3)
    assert store.get_path("default").read_bytes() == expected


def test_video_calibrates_only_with_matching_log(run_cli, store, target_images):
    def calibrate_from_log(target_indices, time_scale=1):
        rows = ["file,x_px,y_px,start_s,end_s"]
        for start_s, index in enumerate(target_indices):
            x_px, y_px = np.multiply(TARGETS[index], SCREEN_PX)
            rows.append(f"v.mp4,{x_px},{y_px},{time_scale * start_s},{time_scale * (start_s + 1)}")
        Path("t.csv").write_text("\n".join(rows))
        return run_cli("calibrate", "--from", "t.csv", *SCREEN_OPTIONS, "--overwrite")

    shown_indices = [4, 0, 8, 2, 6, 1, 7, 3, 5]
    images = [
        mark_as_new_frame(target_images[target_index], frame_index)
        for frame_index, target_index in enumerate(np.repeat(shown_indices, 5))
    ]
    write_clip(Path("v.mp4"), images, [index / 5 for index in range(len(images))])

    assert calibrate_from_log(shown_indices)[0] == 0
    expected = store.get_path("default").read_bytes()
    assert json.loads(run_cli("validate", "--from", "t.csv", "--json")[1])["accuracy_deg"] < 2.5
    in_milliseconds = calibrate_from_log(shown_indices, time_scale=1000)
    assert "does not match its video" in get_error_message(in_milliseconds)
    in_other_order = calibrate_from_log([0, 1, 2, 6, 7, 3, 5, 4, 8])
    assert "may not match its video" in get_error_message(in_other_order)
    assert store.get_path("default").read_bytes() == expected


def test_click_learning_reduces_error_and_rejects_distant_clicks(run_calibration, store):
    def process_biased_gaze(point):
        """Track a subject whose gaze is a tenth of the screen to the left of `point`."""
        face = tracker.process(render_subject((point[0] - 0.1, point[1]))).nearest
        return compute_error_deg(point, face.screen_px / SCREEN_PX)

    run_calibration()
    tracker = GazeTracker(profile="default")
    rng = np.random.default_rng(0)
    initial_error_deg = process_biased_gaze((0.5, 0.5))
    is_correct_decision = []
    with tracker.learning() as learner:
        for index in range(40):
            x, y = TARGETS[rng.integers(9)]
            process_biased_gaze((x, y))
            is_distant = index % 5 == 4
            if is_distant:
                x += 0.5 * np.sign(0.4 - x)
            is_correct_decision.append(learner.click(1500 * x, 1000 * y) != is_distant)
    assert np.mean(is_correct_decision) > 0.9
    assert process_biased_gaze((0.5, 0.5)) < 0.6 * initial_error_deg
    assert store.load_profile("default").quality.target_count > 30


def test_click_learning_does_not_restore_erased_profile(
    run_calibration, run_cli, home_directory, target_images
):
    run_calibration()
    tracker = GazeTracker(profile="default")
    with pytest.warns(UserWarning, match="has been erased"), tracker.learning() as learner:  # noqa: PT031
        tracker.process(target_images[4])
        assert learner.click(750, 500)
        assert run_cli("profiles", "erase", "default")[0] == 0
    assert list(home_directory.glob("profiles/*")) == []


def test_background_tracker_calibrates_on_caller_targets(fake_camera, tmp_path):
    def show_targets(points):
        for x, y in points:
            fake_camera.image = render_subject((x, y))
            tracker.show_target(1500 * x, 1000 * y)
            end_s = tracker.latest.frame.time_s + 0.7
            while tracker.latest.frame.time_s < end_s:
                time.sleep(0.01)

    fake_camera.period_s = 1 / 15
    fake_camera.image = render_subject(TARGETS[4])
    with GazeTracker().start(0, events=tmp_path / "e.csv") as tracker:
        show_targets(TARGETS[::2])
        assert tracker.latest.primary.screen_px is None
        assert tracker.calibrate(SCREEN_PX, (300, 200)).target_count == 5
        tracker.mark("trial")
        show_targets([(0.3, 0.7)])
        assert tracker.validate().accuracy_deg < 3
        assert compute_error_deg((0.3, 0.7), tracker.latest.primary.screen_px / SCREEN_PX) < 3
    assert "trial" in [row["text"] for row in read_rows(tmp_path / "e.csv")]
