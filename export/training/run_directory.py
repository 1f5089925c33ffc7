"""The files of a training run, and the checks that prevent overwriting another run."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gazecaps.app.errors import DataError
from gazecaps.app.storage.files import atomic_write
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.training.optimiser import MixedPrecisionOptimiser

CHECKPOINT_FILE_NAME = "model.safetensors"


class RunDirectory:
    """The directory `path` of the run whose settings and data are given by `description`."""

    def __init__(self, path: Path, description: Mapping[str, Any]) -> None:
        self.path = path
        self.checkpoint_path = path / CHECKPOINT_FILE_NAME
        self.state_path = path / "state.pt"
        self.contact_sheet_path = path / "samples.png"
        self._settings_path = path / "settings.json"
        self._description = description

    def write_settings(self) -> None:
        """Write the description to `settings.json`."""
        with atomic_write(self._settings_path) as temporary_path:
            temporary_path.write_text(json.dumps(self._description, indent=2), encoding="utf-8")

    def save_state(self, step: int, modules: nn.Module, optimiser: MixedPrecisionOptimiser) -> None:
        """Write the training state for resuming at `step` to `state.pt`."""
        state = {
            "settings": self._description,
            "step": step,
            "modules": modules.state_dict(),
            "optimiser": optimiser.state_dict(),
        }
        buffer = io.BytesIO()  # Given a file, `torch.save` would hide the error of a full disk.
        torch.save(state, buffer)
        with atomic_write(self.state_path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    def load_state(self, modules: nn.Module, optimiser: MixedPrecisionOptimiser) -> int:
        """Restore `modules` and `optimiser` from `state.pt`, and return the next step."""
        device = next(modules.parameters()).device
        try:
            state = torch.load(self.state_path, device, weights_only=True)
            self._check_same_description(state["settings"])
            modules.load_state_dict(state["modules"])
            optimiser.load_state_dict(state["optimiser"])
            return state["step"]
        except DataError:
            raise
        except Exception as error:  # torch reports a damaged file with many types of error.
            raise DataError(f"{self.state_path} is damaged. Choose another --out.") from error

    def load_finished_checkpoint(self, expected_sample_count: int) -> Checkpoint:
        """Return the checkpoint of this run, if it was trained on `expected_sample_count`."""
        checkpoint = Checkpoint.load(self.checkpoint_path)
        stored_description = dict(checkpoint.training)
        sample_count = stored_description.pop("samples_seen", None)
        self._check_same_description(stored_description)
        if sample_count != expected_sample_count:
            raise DataError(
                f"{self.checkpoint_path} is unfinished, and {self.state_path.name} is missing, "
                "so the run cannot be resumed. Choose another --out."
            )
        return checkpoint

    def check_no_foreign_files(self) -> None:
        """Raise `DataError` if a new run would overwrite a file that no run wrote."""
        # A run that stopped before its first save has left its settings, and may start again.
        if self._settings_path.exists() and b'"round_samples"' in self._settings_path.read_bytes():
            return
        for path in (self._settings_path, self.contact_sheet_path):
            if path.exists():
                raise DataError(
                    f"{path} exists and does not belong to a training run. Choose another --out."
                )

    def _check_same_description(self, stored: Mapping[str, Any]) -> None:
        if stored.get("dataset") == "profile":  # Runs stored by earlier releases hold its name.
            stored = {**stored, "people": []}
        for key in {**self._description, **stored}:
            if stored.get(key) != self._description.get(key):
                raise DataError(
                    f"{self.path} contains a run with {key} = {stored.get(key)!s:.80}. "
                    "Repeat its settings to resume it, or choose another --out."
                )
