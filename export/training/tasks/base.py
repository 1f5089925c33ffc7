"""The interface between the trainer and a recipe's data and loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch import Tensor, nn

from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.training.settings import TrainingSettings


class TrainingTask[Batch](ABC):
    """Trains the network of `initial_checkpoint` in place.

    `metadata` describes the data. It is stored with the run, and must be equal to resume it.
    """

    error_unit: Literal["deg", "percent"] = "deg"
    """The unit of `compute_validation_error`."""
    allows_contact_sheet = True
    """Whether the trainer may write the images of `get_examples` to the run's directory."""

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        metadata: Mapping[str, Any],
    ) -> None:
        self.initial_checkpoint = initial_checkpoint
        self.settings = settings
        self.metadata = metadata
        self.modules = nn.ModuleList([initial_checkpoint.network])
        """The network, followed by any auxiliary heads that exist only during training."""

    @abstractmethod
    def iterate_batches(self, steps: range, part: int) -> Iterator[Batch]:
        """Yield micro-batch `part` of each of `steps`, deterministically for fixed settings."""

    @abstractmethod
    def compute_loss(self, batch: Batch, progress: float) -> Tensor:
        """Return the scalar loss of `batch`. `progress` runs from 0 to 1 over the run."""

    @abstractmethod
    def compute_validation_error(self) -> float | None:
        """Return the mean angular error or the error rate, or None without validation data."""

    @abstractmethod
    def get_examples(self, count: int) -> tuple[Tensor, Tensor | None]:
        """Return up to `count` training images for the contact sheet, and any gaze labels."""
