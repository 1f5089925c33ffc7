"""Streams results to other programs as JSON lines, or over Lab Streaming Layer (LSL)."""

import json
import math
import time

from gazecaps.app.outputs.rows import COLUMN_DECIMALS, build_rows
from gazecaps.app.results import Result

_LSL_CHANNELS = {
    "screen_x_px": ("ScreenX", "pixels"),
    "screen_y_px": ("ScreenY", "pixels"),
    **{f"gaze_{axis}": (f"Direction{axis.upper()}", "normalized") for axis in "xyz"},
    **{f"origin_{axis}_mm": (f"Position{axis.upper()}", "millimeters") for axis in "xyz"},
    "confidence": ("Confidence", "normalized"),
    "eye_openness": ("Openness", "normalized"),
    "blink": ("Blink", "boolean"),
    "fixation_id": ("FixationId", "count"),
}
"""The LSL type and unit of each streamed column."""


class JsonLinesWriter:
    """Prints each table row on standard output as a line of JSON, without buffering."""

    def write(self, result: Result) -> None:
        for row in build_rows(result):
            for column, value in row.items():
                if isinstance(value, float):
                    row[column] = round(value, COLUMN_DECIMALS[column])
            print(json.dumps(row), flush=True)

    def close(self) -> None:
        """Leave standard output open."""


class LslWriter:
    """Publishes the primary user's gaze and the markers as two outlets on the local network."""

    def __init__(self, name: str) -> None:
        """Open the outlets `name` and "`name` markers"."""
        import pylsl

        gaze_info = pylsl.StreamInfo(name, "Gaze", len(_LSL_CHANNELS), source_id=f"gazecaps {name}")
        channels = gaze_info.desc().append_child("channels")
        for label, (channel_type, unit) in _LSL_CHANNELS.items():
            channel = channels.append_child("channel")
            channel.append_child_value("label", label)
            channel.append_child_value("eye", "both")
            channel.append_child_value("type", channel_type)
            channel.append_child_value("unit", unit)
        marker_info = pylsl.StreamInfo(
            f"{name} markers", "Markers", 1, 0, "string", f"gazecaps {name} text"
        )
        self._outlets = {
            "gaze": pylsl.StreamOutlet(gaze_info),
            "markers": pylsl.StreamOutlet(marker_info),
        }
        self._read_lsl_clock = pylsl.local_clock

    def write(self, result: Result) -> None:
        """Push any markers, and a sample unless the frame is a repeat.

        A live frame is stamped with its capture time.
        """
        frame = result.frame
        age_s = time.time() - frame.captured_unix_s if frame.captured_unix_s else 0
        timestamp_s = self._read_lsl_clock() - age_s
        if not frame.repeated:
            self._outlets["gaze"].push_sample(_build_lsl_sample(result), timestamp_s)
        for marker in result.timed_markers:
            offset_s = marker.time_s - frame.time_s if frame.live else 0
            self._outlets["markers"].push_sample([marker.text], timestamp_s + offset_s)

    def close(self) -> None:
        self._outlets.clear()  # pylsl closes an outlet when its last reference is dropped.


def _build_lsl_sample(result: Result) -> list[float]:
    """Return the primary user's value for each channel. Unknown values are NaN."""
    primary_faces = [result.primary] if result.primary else []
    (row,) = build_rows(result.replace_faces(primary_faces))
    return [math.nan if row[column] is None else row[column] for column in _LSL_CHANNELS]
