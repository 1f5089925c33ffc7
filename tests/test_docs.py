"""The examples in the documentation run, and its links resolve."""

import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import cv2
import pytest

from gazecaps import GazeTracker
from gazecaps.app.geometry import compute_angle_between_deg
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.sources.names import open_source
from tests.helpers import write_clip
from tests.subject import render_subject

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), ROOT / "models/weights/MODEL_CARD.md"]
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}
_RUN_WITH_FAKE_CAMERA = """
import cv2, sys
from tests.helpers import FakeCapture
cv2.VideoCapture = lambda *_: FakeCapture(cv2.imread("face.jpg"))
exec(sys.argv[1])
assert not {"torch", "PyQt6"} & set(sys.modules)
"""


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_each_python_example_runs_without_qt_or_torch(code, run_cli, tmp_path, monkeypatch):
    cv2.imwrite("face.jpg", render_subject((0.5, 0.5)))
    write_clip(tmp_path / "talk.mp4", [render_subject((0.5, 0.5))] * 3)
    if "profile" in code:
        rows = ["file,x_px,y_px"]
        targets = [(0.05, 0.05), (0.95, 0.05), (0.5, 0.5), (0.05, 0.95), (0.95, 0.95)]
        for index, (x, y) in enumerate(targets):
            cv2.imwrite(f"{index}.png", render_subject((x, y)))
            rows.append(f"{index}.png,{1500 * x},{1000 * y}")
        Path("targets.csv").write_text("\n".join(rows))
        assert run_cli("calibrate", "--from", "targets.csv", "--screen-px", "1500x1000")[0] == 0
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    output = subprocess.check_output([sys.executable, "-c", _RUN_WITH_FAKE_CAMERA, code], text=True)
    assert re.search(r"\d\.\d", output)


def test_the_onnx_example_matches_the_product(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("face.jpg", render_subject((0.1, 0.8)))
    namespace = {}
    exec(EXAMPLES["onnx.md-0"], namespace)
    image_paths = (
        sorted(data_directory.glob("portraits/london/*"))[:6]
        + sorted(data_directory.glob("pointing04/**/*.jpg"))[::90]
    )
    with open_source(str(data_directory / "videos/glasses-glare.mp4")) as source:
        frames = [frame.image for frame in islice(source, 0, None, 12)]
    tracker = GazeTracker()
    differences_deg = []
    for image in [*map(read_image, image_paths), *frames]:
        if (face := tracker.process(image).nearest) and face.gaze:
            pose = (face.camera.matrix, face.head.eyes_cam_mm, face.head.cam_from_head)
            differences_deg.append(
                compute_angle_between_deg(
                    namespace["estimate_gaze"](image, *pose), face.gaze.direction_cam
                )
            )
    assert len(differences_deg) > 30
    assert max(differences_deg) < 0.1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, _, anchor in re.findall(r"\]\(([^)#]*)(#([^)]*))?\)", page.read_text("utf-8")):
        linked_path = page.parent / (target or page.name)
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
