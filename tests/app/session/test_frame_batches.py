"""Batching the frames of a file must not change the results."""

from dataclasses import replace

import pytest

from gazecaps.app.errors import SourceError
from gazecaps.app.outputs.rows import build_rows
from gazecaps.app.pipeline import Pipeline


def test_batched_results_equal_single_results_until_source_error(demo_frames):
    frames = demo_frames[:13]

    def yield_frames_then_fail():
        yield from frames
        raise SourceError("decoding failed")

    single_frame_pipeline = Pipeline()
    batched_results = Pipeline().process_frames(yield_frames_then_fail())
    for frame in frames:
        assert build_rows(next(batched_results)) == build_rows(single_frame_pipeline(frame))
    with pytest.raises(SourceError, match="decoding failed"):
        next(batched_results)


def test_marker_is_assigned_to_next_frame_within_batch(session, demo_frames):
    markers = []
    for result in session.process_frames(demo_frames[:4]):
        markers.append(result.markers)
        if result.frame.index == 1:
            session.add_marker("go")
    assert markers == [(), (), ("go",), ()]


def test_live_frames_are_not_batched(pipeline, demo_frames):
    frames = (replace(frame, captured_unix_s=1.0) for frame in demo_frames)
    next(pipeline.process_frames(frames))
    assert next(frames).index == 1
