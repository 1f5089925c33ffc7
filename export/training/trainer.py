"""The training loop. It runs rounds of steps, and validates and saves between rounds."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter
from typing import Any, Never

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from gazecaps.app.errors import DataError
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.datasets.contact_sheet import CONTACT_SHEET_IMAGE_COUNT, write_contact_sheet
from gazecaps.export.training.distributed import SINGLE_PROCESS, DistributedContext
from gazecaps.export.training.optimiser import MixedPrecisionOptimiser
from gazecaps.export.training.run_directory import RunDirectory
from gazecaps.export.training.tasks.base import TrainingTask

SAVE_INTERVAL_S = 60.0
_VALIDATION_COUNT = 10
_UNIT_SYMBOLS = {"deg": "°", "percent": "%"}


class _LossModule(nn.Module):
    """A task's loss as a `forward` method, which `DistributedDataParallel` requires."""

    def __init__(self, task: TrainingTask[Any]) -> None:
        super().__init__()
        self.trained_modules = task.modules
        self._task = task

    def forward(self, batch: Any, progress: float) -> Tensor:
        return self._task.compute_loss(batch, progress)


class Trainer:
    """Trains `task` into `output_directory`, resuming from any state that is saved there.

    Raises `DataError` if the directory contains a different run.
    """

    def __init__(
        self,
        task: TrainingTask[Any],
        output_directory: Path,
        dist: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._task = task
        self._settings = task.settings
        self._dist = dist
        self._description = _describe_run(task)
        self._directory = RunDirectory(output_directory, self._description)
        self.checkpoint_path = self._directory.checkpoint_path
        task.modules.to(dist.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimiser = MixedPrecisionOptimiser(task.modules, self._settings, dist.device)
        self._step = self._restore_progress()
        dist.wait_for_processes()  # All have read the directory before the main process writes.
        self._loss_module: nn.Module = _LossModule(task)
        if dist.world_size > 1:
            # Some tasks stop using parameters late in a run. Batch statistics stay per process.
            self._loss_module = DistributedDataParallel(
                self._loss_module, broadcast_buffers=False, find_unused_parameters=True
            )

    @property
    def _trained_sample_count(self) -> int:
        return self._step * self._settings.batch

    def run(self) -> Checkpoint:
        """Train until the last step, and return the final checkpoint."""
        if self._step < self._settings.step_count:
            self._train_remaining_rounds()
            if self._dist.is_main_process:
                self._create_checkpoint().save(self.checkpoint_path)
                self._directory.state_path.unlink(missing_ok=True)
            self._dist.wait_for_processes()
        return self._create_checkpoint()

    def _restore_progress(self) -> int:
        """Load any saved state from the run directory, and return the next step."""
        if self._directory.state_path.exists():
            return self._directory.load_state(self._task.modules, self._optimiser)
        if self.checkpoint_path.exists():
            step_count = self._settings.step_count
            finished = self._directory.load_finished_checkpoint(step_count * self._settings.batch)
            self._task.initial_checkpoint.network.load_state_dict(finished.network.state_dict())
            self._task.modules.eval()
            return step_count
        self._directory.check_no_foreign_files()
        return 0

    def _train_remaining_rounds(self) -> None:
        step_count = self._settings.step_count
        steps_per_round = math.ceil(self._settings.round_samples / self._settings.batch)
        throughputs = []
        with ExitStack() as stack:
            progress_bar = stack.enter_context(self._create_progress_bar())
            writer = stack.enter_context(self._open_logs()) if self._dist.is_main_process else None
            last_save_s = perf_counter()
            while self._step < step_count:
                steps = range(self._step, min(self._step + steps_per_round, step_count))
                start_s = perf_counter()
                loss = self._train_round(steps, progress_bar)
                throughputs.append(len(steps) * self._settings.batch / (perf_counter() - start_s))
                if writer is None:
                    continue
                self._log_round(writer, steps, loss, throughputs[-1])
                if self._step < step_count and perf_counter() - last_save_s >= SAVE_INTERVAL_S:
                    self._directory.save_state(self._step, self._task.modules, self._optimiser)
                    self._create_checkpoint().save(self.checkpoint_path)
                    last_save_s = perf_counter()
        self._dist.log_message(
            f"Throughput: {statistics.median(throughputs):.0f} samples/s "
            f"(median of {len(throughputs)} rounds)."
        )

    def _train_round(self, steps: range, progress_bar: "tqdm[Never]") -> float:
        """Run `steps`, and return their mean loss. The host synchronises only at the end."""
        dist = self._dist
        local_parts = range(dist.rank, self._settings.parts, dist.world_size)
        batch_iterators = [self._task.iterate_batches(steps, part) for part in local_parts]
        total_loss = torch.zeros((), device=dist.device)
        self._task.modules.train()
        torch.manual_seed(hash((self._settings.seed, steps.start, dist.rank)))  # For dropout.
        for micro_batches in zip(*batch_iterators, strict=True):
            total_loss += self._train_step(micro_batches)
            progress_bar.update(self._settings.batch)
        self._task.modules.eval()

        mean_loss = dist.compute_mean(total_loss) / len(steps)
        if not math.isfinite(mean_loss):
            raise DataError(
                f"The loss is {mean_loss} after {self._trained_sample_count} samples. Start again "
                f"with a --learning-rate lower than {self._settings.learning_rate}."
            )
        return mean_loss

    def _train_step(self, micro_batches: Sequence[Any]) -> Tensor:
        """Update the parameters from this process's `micro_batches`, and return their mean loss."""
        progress = self._step / self._settings.step_count
        losses = []
        for batch in micro_batches:
            with self._optimiser.create_autocast_context():
                loss = self._loss_module(batch, progress) / len(micro_batches)
            self._optimiser.accumulate_gradients(loss)
            losses.append(loss.detach())
        self._optimiser.update_parameters(progress)
        self._step += 1
        return torch.stack(losses).sum()

    def _create_progress_bar(self) -> "tqdm[Never]":
        return tqdm(
            desc="Training",
            total=self._settings.step_count * self._settings.batch,
            initial=self._trained_sample_count,
            unit=" samples",
            disable=None if self._dist.is_main_process else True,
        )

    def _open_logs(self) -> SummaryWriter:
        """Write the settings and the contact sheet, and open the TensorBoard log."""
        self._directory.write_settings()
        if self._step == 0 and self._task.allows_contact_sheet:
            images, gaze = self._task.get_examples(CONTACT_SHEET_IMAGE_COUNT)
            gaze_rad = None if gaze is None else gaze.cpu().numpy()
            write_contact_sheet(images.cpu().numpy(), gaze_rad, self._directory.contact_sheet_path)
        return SummaryWriter(self._directory.path, purge_step=self._trained_sample_count + 1)

    def _log_round(
        self, writer: SummaryWriter, steps: range, loss: float, samples_per_second: float
    ) -> None:
        """Log the round of `steps`, and validate if it completes a tenth of the run."""
        step_count = self._settings.step_count
        sample_count = self._trained_sample_count
        learning_rate = self._optimiser.compute_learning_rate(steps.stop / step_count)
        writer.add_scalar("loss", loss, sample_count)
        writer.add_scalar("learning_rate", learning_rate, sample_count)
        writer.add_scalar("samples_per_second", samples_per_second, sample_count)
        validations_before = _VALIDATION_COUNT * steps.start // step_count
        validations_after = _VALIDATION_COUNT * steps.stop // step_count
        if validations_after > validations_before:
            self._log_validation_error(writer)
        writer.flush()

    def _log_validation_error(self, writer: SummaryWriter) -> None:
        error = self._task.compute_validation_error()
        if error is None:
            return
        unit = self._task.error_unit
        sample_count = self._trained_sample_count
        writer.add_scalar(f"held_out_error_{unit}", error, sample_count)
        self._dist.log_message(
            f"{sample_count} samples: validation error {error:.2f}{_UNIT_SYMBOLS[unit]}"
        )

    def _create_checkpoint(self) -> Checkpoint:
        training = self._description | {"samples_seen": self._trained_sample_count}
        return replace(self._task.initial_checkpoint, training=training)


def _describe_run(task: TrainingTask[Any]) -> dict[str, Any]:
    """Return the settings and data metadata of `task`, as stored in the run's files."""
    checkpoint = task.initial_checkpoint
    return {
        "architecture": checkpoint.architecture,
        "head": checkpoint.head,
        **asdict(task.settings),
        **task.metadata,
        "start": checkpoint.training,
    }
