"""Keeps the textures of prepared portraits on the rendering device, and gathers batches of them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gazecaps.app.geometry import Floats
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.synthesis.transfer import upload_array


@dataclass(frozen=True, slots=True, eq=False)
class PortraitBatch:
    """Rows of a `PortraitDataset`, with the textures on the device and the geometry on the host."""

    span_mm: float
    texture: Tensor
    depth_mm: Tensor
    iris_texture: Tensor
    head: Floats
    gaze: Floats
    face_centre_mm: Floats
    corners_mm: Floats
    lids_mm: Floats
    eyeball_mm: Floats
    iris_radius_mm: Floats
    iris_bgr: Floats
    sclera_bgr: Floats

    def __len__(self) -> int:
        return len(self.head)


class PortraitSampler:
    """Uploads the textures and depth maps of `portraits` to `device` once."""

    def __init__(self, portraits: PortraitDataset, device: torch.device) -> None:
        self.portraits = portraits
        self.device = device
        self._texture = torch.from_numpy(portraits.texture).to(device)
        self._depth_mm = torch.from_numpy(portraits.depth_mm).to(device)
        self._iris_texture = torch.from_numpy(portraits.iris_texture).to(device)
        self._probabilities = _compute_sampling_probabilities(portraits)

    def sample_batch(self, count: int, rng: np.random.Generator) -> PortraitBatch:
        """Choose `count` portraits at random, with replacement."""
        return self.gather_batch(rng.choice(len(self.portraits), count, p=self._probabilities))

    def gather_batch(self, indices: NDArray[np.int64]) -> PortraitBatch:
        """Return the portraits at `indices`. Only `indices` is copied to the device."""
        portraits = self.portraits
        device_indices = upload_array(indices, self.device)
        return PortraitBatch(
            span_mm=portraits.span_mm,
            texture=self._texture.index_select(0, device_indices),
            depth_mm=self._depth_mm.index_select(0, device_indices),
            iris_texture=self._iris_texture.index_select(0, device_indices),
            head=portraits.head[indices],
            gaze=portraits.gaze[indices],
            face_centre_mm=portraits.face_centre_mm[indices],
            corners_mm=portraits.corners_mm[indices],
            lids_mm=portraits.lids_mm[indices],
            eyeball_mm=portraits.eyeball_mm[indices],
            iris_radius_mm=portraits.iris_radius_mm[indices],
            iris_bgr=portraits.iris_bgr[indices],
            sclera_bgr=portraits.sclera_bgr[indices],
        )


def _compute_sampling_probabilities(portraits: PortraitDataset) -> Floats:
    """Weight portraits by lid gap, to offset the dataset's bias towards smiling faces."""
    lid_gaps_mm = np.diff(portraits.lids_mm[..., 0]).mean((1, 2))
    weights = np.clip(lid_gaps_mm - 5.5, 1, 3.5)
    return weights / weights.sum()
