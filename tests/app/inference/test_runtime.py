"""Fixed batch sizes, bound buffers and concurrent calls of `OnnxNetwork`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH, make_probe_inputs
from gazecaps.app.gaze.normalise import EYES_CROP
from gazecaps.app.inference.runtime import Backend, OnnxNetwork

BOUND_BACKEND = Backend("bound buffers", {}, "cpu")


@pytest.fixture(scope="module")
def reference():
    return OnnxNetwork(DEFAULT_MODEL_PATH)


@pytest.fixture
def bound_network():
    return OnnxNetwork(DEFAULT_MODEL_PATH, BOUND_BACKEND)


def assert_outputs_equal(actual, expected):
    for name, expected_output in expected.items():
        np.testing.assert_allclose(actual[name], expected_output, atol=1e-4)


@pytest.mark.parametrize("row_count", [1, 3, 4, 6])
def test_fixed_batch_size_pads_and_splits_inputs(reference, row_count):
    inputs = make_probe_inputs(EYES_CROP, row_count)
    network = OnnxNetwork(DEFAULT_MODEL_PATH, batch_size=4)
    assert_outputs_equal(network(**inputs), reference(**inputs))


def test_bound_buffers_do_not_overwrite_earlier_outputs(reference, bound_network):
    batches = [make_probe_inputs(EYES_CROP, row_count) for row_count in (1, 3, 1)]
    batches[2] = {name: 1 - values for name, values in batches[2].items()}
    all_outputs = [bound_network(**inputs) for inputs in batches]
    for inputs, outputs in zip(batches, all_outputs, strict=True):
        assert_outputs_equal(outputs, reference(**inputs))


def test_bound_buffers_give_each_thread_its_own_outputs(reference, bound_network):
    def check_outputs(row_count):
        inputs = make_probe_inputs(EYES_CROP, row_count)
        expected = reference(**inputs)
        for _ in range(100):
            assert_outputs_equal(bound_network(**inputs), expected)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(check_outputs, (1, 2)))


def test_bound_session_always_runs_on_one_thread(bound_network):
    """ONNX Runtime captures a CUDA graph for each thread that runs the session."""
    session = bound_network._session
    run_session = session.run_with_iobinding
    running_threads = set()

    def record_thread(binding):
        running_threads.add(threading.current_thread())
        run_session(binding)

    session.run_with_iobinding = record_thread
    inputs = make_probe_inputs(EYES_CROP, 1)
    bound_network(**inputs)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(bound_network, **inputs).result()
    assert len(running_threads) == 1


def test_bound_network_remains_usable_after_invalid_input(reference, bound_network):
    inputs = make_probe_inputs(EYES_CROP, 1)
    bound_network(**inputs)
    with pytest.raises(ModelError, match="failed to run"):
        bound_network(image=inputs["image"][:, :10], head=inputs["head"])
    assert_outputs_equal(bound_network(**inputs), reference(**inputs))


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_nodes_that_the_requested_provider_cannot_run_are_counted(reference):
    assert reference.count_fallback_nodes() == 0
    backend = Backend("no kernels", {"CUDAExecutionProvider": {"device_id": "99"}})
    assert OnnxNetwork(DEFAULT_MODEL_PATH, backend).count_fallback_nodes() > 50
