"""Runs ONNX models. No other module creates an ONNX Runtime session."""

import contextlib
import io
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from gazecaps.app.errors import ModelError

Tensors = Mapping[str, NDArray[Any]]
_Outputs = list[NDArray[Any]]

ONNXRUNTIME_VERSION: str = ort.__version__
CPU_PROVIDER = "CPUExecutionProvider"
_LOG_LEVEL_FATAL = 4
_MAX_ERROR_LENGTH = 200

ort.disable_telemetry_events()
ort.set_default_logger_severity(_LOG_LEVEL_FATAL)


@dataclass(frozen=True, slots=True)
class Backend:
    """A configuration of ONNX Runtime's execution providers."""

    label: str
    """The name that is shown to the user."""
    providers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Provider options by provider name, in order of priority. The CPU runs the remaining nodes."""
    buffer_device: str | None = None
    """The device on which inputs and outputs are bound to fixed buffers, or None for no binding."""


CPU_BACKEND = Backend("CPU")


class OnnxNetwork:
    """One ONNX model on one backend. Any number of threads may call it concurrently."""

    def __init__(
        self,
        path: Path,
        backend: Backend = CPU_BACKEND,
        thread_count: int = 1,
        batch_size: int | None = None,
    ) -> None:
        """Load the model at `path`.

        If `batch_size` is given, inputs are split and padded so that every run has that size. A
        GPU plans its convolutions again whenever the size changes.

        Raises:
            ModelError: The file does not exist, or cannot be loaded on `backend`.
        """
        if not path.is_file():
            raise ModelError(f"{path}: no such model file.")
        if backend.buffer_device and not batch_size:
            batch_size = 1
        self.path = path
        self.backend = backend
        self._batch_size = batch_size
        self._session = _create_session(path, backend, thread_count, batch_size)
        self._output_names = [output.name for output in self._session.get_outputs()]
        self._bound_buffers: _BoundBuffers | None = None
        # DirectML forbids concurrent runs of a session. The CPU provider allows them.
        self._run_lock = threading.Lock() if backend.providers else contextlib.nullcontext()

    @property
    def provider(self) -> str:
        """The active provider with the highest priority, which may not be the requested one."""
        return str(self._session.get_providers()[0])

    @property
    def metadata(self) -> Mapping[str, str]:
        """The model's custom metadata."""
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def count_fallback_nodes(self) -> int:
        """Return how many nodes run on the CPU although the backend requests another provider."""
        if not self.backend.providers:
            return 0
        subgraphs = self._session.get_provider_graph_assignment_info()
        return sum(len(graph.get_nodes()) for graph in subgraphs if graph.ep_name == CPU_PROVIDER)

    def __call__(self, **inputs: NDArray[Any]) -> Tensors:
        """Run the model on `inputs`, and return new arrays by output name."""
        try:
            if self._batch_size:
                outputs = self._run_in_batches(inputs, self._batch_size)
            else:
                outputs = self._run_batch(inputs)
        except Exception as error:  # ONNX Runtime's errors have no narrower common base class.
            raise ModelError(f"{self.path} failed to run: {summarise_error(error)}") from error
        return dict(zip(self._output_names, outputs, strict=True))

    def _run_in_batches(self, inputs: Tensors, batch_size: int) -> _Outputs:
        """Run batches of exactly `batch_size` rows. The last is padded with repeated rows."""
        row_count = len(inputs["image"])
        if row_count == batch_size:
            return self._run_batch(inputs)
        batch_outputs = []
        for first_row in range(0, row_count, batch_size):
            rows = np.arange(first_row, first_row + batch_size) % row_count
            batch = {name: array[rows] for name, array in inputs.items()}
            batch_outputs.append(self._run_batch(batch))
        return [np.concatenate(parts)[:row_count] for parts in zip(*batch_outputs, strict=True)]

    def _run_batch(self, inputs: Tensors) -> _Outputs:
        if device := self.backend.buffer_device:
            return _BINDING_THREAD.run_task(partial(self._run_bound, inputs, device))
        with self._run_lock:
            return self._session.run(self._output_names, inputs)

    def _run_bound(self, inputs: Tensors, device: str) -> _Outputs:
        """Run through the bound buffers. Only `_BINDING_THREAD` may call this method."""
        if self._bound_buffers is None:
            self._bound_buffers = _BoundBuffers(self._session, inputs, device)
        return self._bound_buffers.run_session(inputs)


def _create_session(path: Path, backend: Backend, thread_count: int, batch_size: int | None) -> Any:
    """Return an inference session that never falls back to another provider during a run."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _LOG_LEVEL_FATAL
    options.enable_mem_pattern = "DmlExecutionProvider" not in backend.providers
    # Spinning threads would occupy a whole core between the frames of a camera.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if backend.providers:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if batch_size:
        # With static shapes, shape operations are folded instead of being assigned to the CPU.
        options.add_free_dimension_override_by_name("batch", batch_size)
    providers = [(name, dict(settings)) for name, settings in backend.providers.items()]
    try:
        session = ort.InferenceSession(path, options, [*providers, CPU_PROVIDER], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors have no narrower common base class.
        reason = summarise_error(error)
        raise ModelError(f"{path} is not a loadable ONNX model: {reason}") from error
    session.disable_fallback()
    return session


class _BoundBuffers:
    """Input and output buffers at fixed addresses, which a CUDA graph requires."""

    def __init__(self, session: Any, inputs: Tensors, device: str) -> None:
        """Allocate buffers on `device` for batches with the shapes of `inputs`."""
        self._session = session
        self._binding = session.io_binding()
        self._input_buffers = {}
        self._output_buffers = []
        for name, array in inputs.items():
            buffer = ort.OrtValue.ortvalue_from_numpy(array.copy(), device)
            self._binding.bind_ortvalue_input(name, buffer)
            self._input_buffers[name] = buffer
        for output in session.get_outputs():
            shape = [len(inputs["image"]), *output.shape[1:]]
            buffer = ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, device)
            self._binding.bind_ortvalue_output(output.name, buffer)
            self._output_buffers.append(buffer)

    def run_session(self, inputs: Tensors) -> _Outputs:
        """Copy `inputs` into the buffers, run the session, and return copies of the outputs."""
        for name, array in inputs.items():
            self._input_buffers[name].update_inplace(array)
        self._session.run_with_iobinding(self._binding)
        return [buffer.numpy().copy() for buffer in self._output_buffers]


class _SerialExecutor:
    """Runs tasks one at a time on a single daemon thread, which starts with the first task.

    `ThreadPoolExecutor` is unsuitable: it rejects tasks once the main thread has ended, although a
    caller's own thread may still be tracking.
    """

    def __init__(self) -> None:
        self._tasks = SimpleQueue[tuple[Callable[[], _Outputs], Future[_Outputs]]]()
        self._start_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def run_task(self, task: Callable[[], _Outputs]) -> _Outputs:
        """Run `task` on the thread, and return its result or raise its exception."""
        with self._start_lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve_tasks, name="gpu", daemon=True)
                self._thread.start()
        future = Future[_Outputs]()
        self._tasks.put((task, future))
        return future.result()

    def _serve_tasks(self) -> None:
        while True:
            task, future = self._tasks.get()
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
            del task, future  # An idle thread must not keep a network alive.


_BINDING_THREAD = _SerialExecutor()
"""The only thread that uses bound buffers.

A lock would protect the buffers, but ONNX Runtime also captures one CUDA graph for each calling
thread, and a capture fails if another thread uses CUDA at the same time.
"""


def get_installed_providers() -> list[str]:
    """Return the providers in this build. CUDA is included even on a machine without a GPU."""
    return list(ort.get_available_providers())


def load_nvidia_libraries() -> None:
    """Load the CUDA and cuDNN libraries from NVIDIA's wheels, if they are installed."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints the name of each missing library.
        ort.preload_dlls()


def summarise_error(error: BaseException) -> str:
    """Return the end of an ONNX Runtime error message, on one line and without status codes."""
    message = str(error).split(" : ")[-1]
    return " ".join(message.split())[-_MAX_ERROR_LENGTH:]
