"""Output options, and a writer that dispatches each result to all outputs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from gazecaps.app.errors import OptionError
from gazecaps.app.outputs.event_table import EventWriter
from gazecaps.app.outputs.openface import OpenFaceWriter
from gazecaps.app.outputs.overlay import OverlayLayer, OverlayStyle, annotate_frame
from gazecaps.app.outputs.sidecar import SidecarWriter, get_sidecar_path, has_valid_sidecar
from gazecaps.app.outputs.streams import JsonLinesWriter, LslWriter
from gazecaps.app.outputs.table import TableWriter
from gazecaps.app.outputs.time_origin import TimeOriginShifter
from gazecaps.app.outputs.udp import OpenTrackWriter, OscWriter, parse_address
from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.results import Marker, Result
from gazecaps.app.storage.files import check_outputs


class ResultWriter(Protocol):
    """A consumer of results."""

    def write(self, result: Result) -> None: ...

    def close(self) -> None: ...


_TABLE_WRITERS: dict[str, Callable[[Path], ResultWriter]] = {
    "gazecaps": TableWriter,
    "openface": OpenFaceWriter,
}


@dataclass(frozen=True, slots=True)
class OutputOptions:
    """The files and streams that receive results. Invalid values raise OptionError."""

    table: Path | None = None
    video: Path | None = None
    events: Path | None = None
    jsonl: bool = False
    lsl: bool = False
    format: str = "gazecaps"
    """The column layout of `table`."""
    smooth: bool = False
    """Whether tables and streams get the smoothed gaze. The video always does."""
    layers: Collection[OverlayLayer] = (OverlayLayer.ARROWS,)
    duration_s: float | None = None
    """The maximum duration of each source."""
    style: OverlayStyle = field(default_factory=OverlayStyle)
    opentrack: str | None = None
    """HOST:PORT."""
    opentrack_gaze: float = 0.0
    """The weight of the eye-in-head angles in the pose that opentrack receives."""
    osc: str | None = None
    """HOST:PORT."""

    def __post_init__(self) -> None:
        if self.format not in _TABLE_WRITERS:
            raise OptionError(f"format must be {' or '.join(_TABLE_WRITERS)}, got {self.format!r}.")
        if self.duration_s is not None and not self.duration_s >= 0:
            raise OptionError(f"duration_s must be at least 0, got {self.duration_s}.")
        for address in (self.opentrack, self.osc):
            if address is not None:
                parse_address(address)
        if not 0 <= self.opentrack_gaze <= 2:
            raise OptionError(f"opentrack_gaze must be in [0, 2], got {self.opentrack_gaze}.")
        if self.opentrack_gaze and not self.opentrack:
            raise OptionError(
                f"opentrack_gaze={self.opentrack_gaze} requires an opentrack address, as HOST:PORT."
            )

    @property
    def has_streams(self) -> bool:
        return any((self.jsonl, self.lsl, self.opentrack, self.osc))

    @property
    def paths(self) -> list[Path]:
        """The output files. The sidecar is named after the first."""
        return [path for path in (self.table, self.video, self.events) if path]

    def disable_streams(self) -> "OutputOptions":
        """Return a copy that writes only files."""
        return replace(self, jsonl=False, lsl=False, opentrack=None, opentrack_gaze=0, osc=None)

    def validate_paths(self, input_paths: Iterable[Path], overwrite: bool) -> None:
        """Raise OutputError if an output is one of `input_paths`, or exists without `overwrite`.

        A valid sidecar may always be replaced. Any other file at its path counts as an output.
        """
        output_paths = self.paths
        if output_paths and not has_valid_sidecar(output_paths[0]):
            output_paths.append(get_sidecar_path(output_paths[0]))
        check_outputs(output_paths, input_paths, overwrite)


class Recording:
    """Writes results to every output in an OutputOptions.

    If it starts in the middle of a source, its files count frames and time from that point.
    """

    def __init__(
        self, outputs: OutputOptions, settings: Mapping[str, Any], base_directory: Path = Path()
    ) -> None:
        """Open `outputs`, with `settings` for the sidecar and `base_directory` for source paths."""
        self.outputs = outputs
        self.trailing_markers: Sequence[Marker] = ()
        """The markers that were set after the last frame. `close` writes them."""
        self._time_origin_shifter = TimeOriginShifter()
        self._video_writer = VideoWriter(outputs.video) if outputs.video else None
        self._sidecar_writer = None
        if outputs.paths:
            self._sidecar_writer = SidecarWriter(outputs.paths[0], settings, base_directory)
        self._data_writers: list[ResultWriter] = []
        if outputs.table:
            self._data_writers.append(_TABLE_WRITERS[outputs.format](outputs.table))
        if outputs.events:
            self._data_writers.append(EventWriter(outputs.events))
        self._data_writers += _open_streams(outputs)

    def write(self, result: Result) -> None:
        shifted = self._time_origin_shifter(result) if self.outputs.paths else result
        exported = shifted.smoothed() if self.outputs.smooth else shifted
        for writer in self._data_writers:
            writer.write(exported)
        if self._sidecar_writer:
            self._sidecar_writer.write(result)
        if self._video_writer:
            layers = set(self.outputs.layers)
            if len(result.faces) > 1:
                layers.add(OverlayLayer.IDS)
            image = annotate_frame(shifted.smoothed(), layers, self.outputs.style)
            self._video_writer.write(image, shifted.frame)

    def close(self) -> None:
        """Close every output, even if one of them fails."""
        with ExitStack() as stack:
            for writer in (*self._data_writers, self._sidecar_writer, self._video_writer):
                if writer:
                    stack.callback(writer.close)
            markers = self._time_origin_shifter.shift_markers(self.trailing_markers)
            for writer in self._data_writers:
                if isinstance(writer, TableWriter | EventWriter):
                    writer.write_markers(markers)


def _open_streams(outputs: OutputOptions) -> list[ResultWriter]:
    writers: list[ResultWriter] = []
    if outputs.jsonl:
        writers.append(JsonLinesWriter())
    if outputs.lsl:
        writers.append(LslWriter("GazeCaps"))
    if outputs.opentrack:
        writers.append(OpenTrackWriter(outputs.opentrack, outputs.opentrack_gaze))
    if outputs.osc:
        writers.append(OscWriter(outputs.osc))
    return writers
