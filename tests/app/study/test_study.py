"""The example study's metrics and exports, compared with independent implementations."""

import gzip
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import polars
import pymovements
import pytest

from tests.app.study.helpers import (
    EXAMPLE_FPS,
    read_quality,
    read_result_column,
    read_result_rows,
    rewrite_table,
)
from tests.helpers import read_rows

BIDS_STEM = "results/bids/sub-p1/beh/sub-p1_task-study_recording-eye1"


class ReportParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts = set()
        self.tags = set()
        self.urls = []
        self.feed(html)

    def handle_data(self, data):
        self.texts.add(data.strip())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.urls += [value for name, value in attrs if name in ("src", "href")]


def map_samples_with_pymovements(samples, aoi_stimulus):
    gaze = pymovements.Gaze(
        samples.select("time_s", "screen_x_px", "screen_y_px"),
        time_column="time_s",
        time_unit="s",
        pixel_columns=["screen_x_px", "screen_y_px"],
    )
    gaze.map_to_aois(aoi_stimulus, verbose=False)
    return gaze.samples


def map_fixations_with_pymovements(samples, aoi_stimulus):
    groups = samples.drop_nulls("fixation_id").group_by("fixation_id", maintain_order=True)
    events = pymovements.Events(
        groups.agg(
            name=polars.lit("fixation"),
            onset=(1000 * polars.col("time_s").min()).round(),
            offset=(1000 * polars.col("time_s").max()).round(),
            location_x=polars.col("screen_x_px").mean(),
            location_y=polars.col("screen_y_px").mean(),
        )
    )
    events.map_to_aois(aoi_stimulus, verbose=False)
    return events.frame


def read_eye_events(study):
    text = gzip.decompress((study / f"{BIDS_STEM}_physioevents.tsv.gz").read_bytes()).decode()
    return [line.split("\t") for line in text.splitlines()]


def test_quality_excludes_absent_participant_and_reports_timing(example_study):
    rows = read_rows(example_study / "results/quality.csv")
    assert [row["included"] for row in rows] == ["1", "1", "0"]
    assert "data_loss" in rows[2]["reason"]
    assert float(rows[0]["lag_s"]) == pytest.approx(0.2, abs=0.07)
    assert float(rows[0]["shift_s"]) == 0
    assert float(rows[0]["fps"]) == EXAMPLE_FPS


def test_accuracy_and_precision_match_validate_command(example_study, run_cli, tmp_path):
    directory = example_study / "participants/p1"
    file_column = {"file": directory / "video.mp4"}
    for kind in ("calibration", "validation"):
        table_path = shutil.copy(directory / "log.csv", tmp_path / f"{kind}.csv")
        rewrite_table(table_path, lambda row, kind=kind: row["kind"] == kind and row | file_column)
    assert run_cli("calibrate", "--from", "calibration.csv")[0] == 0
    expected = json.loads(run_cli("validate", "--from", "validation.csv", "--json")[1])
    quality = read_quality(example_study)
    for column in ("accuracy_deg", "precision_deg"):
        assert float(quality[column]) == pytest.approx(expected[column], abs=0.02)


def test_aoi_metrics_match_pymovements(example_study):
    log_rows = read_rows(example_study / "participants/p2/log.csv")
    trial = next(row for row in log_rows if row["stimulus"])
    start_s = float(trial["start_s"]) - 1e-3
    end_s = float(trial["end_s"]) - 1e-3
    samples = polars.read_csv(example_study / "results/gaze/p2.csv", infer_schema_length=None)
    samples = samples.filter(polars.col("time_s").is_between(start_s, end_s))
    samples = samples.drop_nulls("screen_x_px")
    boxes = polars.read_csv(example_study / "aois.csv").filter(stimulus=trial["stimulus"])
    aoi_stimulus = pymovements.stimulus.TextStimulus(
        boxes,
        aoi_column="aoi",
        start_x_column="x_px",
        start_y_column="y_px",
        width_column="width_px",
        height_column="height_px",
    )
    sample_aois = map_samples_with_pymovements(samples, aoi_stimulus)["aoi"]
    fixations = map_fixations_with_pymovements(samples, aoi_stimulus)
    transitions = list(pairwise(fixations["aoi"].drop_nulls()))

    rows = [row for row in read_result_rows(example_study, "aois.csv", "p2") if row["trial"] == "1"]
    assert [row["aoi"] for row in rows] == boxes["aoi"].to_list()
    for row in rows:
        name = row["aoi"]
        onsets_ms = fixations.filter(aoi=name)["onset"]
        expected_dwell_s = (sample_aois == name).sum() / EXAMPLE_FPS
        expected_first_s = onsets_ms.min() / 1000 - start_s if len(onsets_ms) else np.nan
        assert float(row["dwell_s"]) == pytest.approx(expected_dwell_s, abs=0.01)
        assert int(row["fixations"]) == len(onsets_ms)
        assert int(row["transitions"]) == sum(start != end == name for start, end in transitions)
        assert float(row["first_fixation_s"] or "nan") == pytest.approx(
            expected_first_s, abs=0.01, nan_ok=True
        )
    assert (rows[-1]["dwell_s"], rows[-1]["too_small"]) == ("0.000", "1")
    assert sum(float(row["dwell_s"]) for row in rows) > 0.85 * (end_s - start_s)


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_pymovements_loads_bids_samples_and_detects_similar_fixation_count(example_study):
    metadata = json.loads((example_study / f"{BIDS_STEM}_physio.json").read_text())
    sampling_rate = metadata["SamplingFrequency"]
    gaze = pymovements.gaze.from_csv(
        example_study / f"{BIDS_STEM}_physio.tsv.gz",
        pymovements.Experiment(1500, 1000, 30, 20, 50, "upper left", sampling_rate),
        time_column="timestamp",
        pixel_columns=metadata["Columns"][1:],
        read_csv_kwargs={
            "separator": "\t",
            "has_header": False,
            "null_values": "n/a",
            "new_columns": metadata["Columns"],
            "infer_schema_length": None,
        },
    )
    gaze.pix2deg()
    gaze.detect("idt")
    fixation_count = sum(kind == "fixation" for _, _, kind in read_eye_events(example_study))
    assert len(gaze.events.frame) == pytest.approx(fixation_count, rel=0.25)


def test_bids_events_contain_exactly_the_rendered_blinks(example_study):
    frame_count = len(read_rows(example_study / "results/gaze/p1.csv"))
    expected_onsets_ms = 1000 * np.arange(38, frame_count, 47) / EXAMPLE_FPS
    onsets_ms = [int(onset) for onset, _, kind in read_eye_events(example_study) if kind == "blink"]
    assert onsets_ms == pytest.approx(expected_onsets_ms, abs=1)


@pytest.mark.skipif("GAZECAPS_BIDS" not in os.environ, reason="GAZECAPS_BIDS is not set")
def test_bids_dataset_passes_official_validator(example_study):
    subprocess.run([os.environ["GAZECAPS_BIDS"], example_study / "results/bids"], check=True)


def test_trials_before_calibration_are_tracked(study, run_cli):
    def relabel_final_validation(row):
        is_final_validation = row["kind"] == "validation" and float(row["start_s"]) > 20
        return row | {"kind": "calibration"} if is_final_validation else row

    expected_s = read_result_column(study, "aois.csv", "dwell_s")
    rewrite_table(study / "participants/p1/log.csv", relabel_final_validation)
    assert run_cli("study", "analyse", study)[0] == 0
    assert read_result_column(study, "aois.csv", "dwell_s") == pytest.approx(expected_s, abs=0.15)


def test_names_are_escaped_and_report_is_self_contained(study, run_cli):
    participant_name = "=1+1 <b>"
    aoi_name = "<script>x</script>"
    (study / "participants/p1").rename(study / "participants" / participant_name)
    rewrite_table(
        study / "aois.csv", lambda row: row | {"aoi": row["aoi"].replace("price", aoi_name)}
    )
    assert run_cli("study", "analyse", study)[0] == 0
    assert read_result_rows(study, "aois.csv", f"'{participant_name}")

    report = ReportParser((study / "results/report.html").read_text("utf-8"))
    assert {participant_name, aoi_name} <= report.texts
    assert "script" not in report.tags
    assert report.urls
    assert all(url.startswith(("data:", "#")) for url in report.urls)


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids these directory names")
def test_long_name_with_control_characters_gives_valid_results(study, run_cli):
    name = "a\x01\x1b\t" + "b" * 245
    (study / "participants/p1").rename(study / "participants" / name)
    assert run_cli("study", "analyse", study)[0] == 0
    assert read_quality(study, name)["included"] == "1"
    svg = ElementTree.parse(study / "results/scanpaths/sunrise.png.svg")
    labels = [element.text for element in svg.iter() if "trial" in (element.text or "")]
    assert [label.endswith(", trial 1") for label in labels] == [True, True]
    table_lines = (study / "results/bids/participants.tsv").read_text().splitlines()
    assert {line.count("\t") for line in table_lines} == {3}
