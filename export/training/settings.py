"""The hyperparameters of a run."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TrainingSettings:
    """The hyperparameters of a run, excluding its data and its initial weights.

    The field names are keys in `settings.json`, `state.pt` and checkpoints.
    """

    samples: int
    """The total number of samples."""
    batch: int
    """The number of samples in one step, over all processes."""
    learning_rate: float
    optimiser: str = "muon"
    precision: str = "auto"
    seed: int = 0
    parts: int = 1
    """The number of micro-batches in one step, over all processes."""
    round_samples: int = 2048
    """The number of samples in one round. A run is saved and validated only between rounds."""

    @property
    def step_count(self) -> int:
        return math.ceil(self.samples / self.batch)

    @property
    def part_size(self) -> int:
        """The number of samples in one micro-batch."""
        return self.batch // self.parts
