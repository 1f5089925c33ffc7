"""The default GazeCaps: a small backbone on the eyes, and the capsule head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gazecaps.models.capsules import CapsuleHead
from gazecaps.models.eye_backbone import EYE_FEATURES, EyeBackbone, build_dense_block
from gazecaps.models.heads import HEADS

_POSE_FEATURES = 32


class AuxiliaryOutputs(NamedTuple):
    """The outputs of `fast` other than the gaze. The field names are ONNX output names."""

    error_deg: Tensor  # The predicted angular error of the gaze.
    eye_points_mm: (
        Tensor  # 2 eyes x (left corner, right corner, iris) x 2, from the patch's centre.
    )
    lid_gap_mm: Tensor  # Of the eye that is open wider.
    covered_logit: Tensor  # Of each eye's occlusion.
    features: Tensor  # From early layers, which retain person-specific detail for calibration.


class FastGazeCaps(nn.Module):
    """Estimates gaze and eye state from both eye patches and the head's pitch and yaw."""

    pose_scale: Tensor
    mean_points_mm: Tensor
    mirror_sign: Tensor
    mirror_order: Tensor

    def __init__(self, head: str = "capsules") -> None:
        super().__init__()
        self.backbone = EyeBackbone()
        self.pose = nn.Sequential(nn.Linear(2, _POSE_FEATURES), nn.ReLU())
        self.in_pose = build_dense_block(EYE_FEATURES + _POSE_FEATURES, EYE_FEATURES)
        self.fuse = build_dense_block(2 * EYE_FEATURES + _POSE_FEATURES, CapsuleHead.FEATURES // 2)
        self.head = HEADS[head]()
        self.about_eye = nn.Linear(EYE_FEATURES, 8)
        self.about_face = nn.Linear(CapsuleHead.FEATURES, 2)
        # Constants are buffers, so that they stay on the network's device.
        constants = {
            "pose_scale": torch.tensor([[4.0, 4.0], [4.0, -4.0]]),
            "mean_points_mm": torch.tensor([[-12.5, 0.0], [12.5, 0.0], [0.0, -2.0]]),
            "mirror_sign": torch.tensor([-1.0, 1.0]),
            "mirror_order": torch.tensor([1, 0, 2]),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, image: Tensor, head: Tensor) -> tuple[Tensor, AuxiliaryOutputs]:
        """Return normalised pitch and yaw in radians, and the auxiliary outputs.

        `image` is batch x 48 x 112 x 3 in 8-bit BGR, and `head` is pitch and yaw in radians.
        """
        features, outputs = self.extract_features(image, head)
        return self.head(features), outputs

    def extract_features(self, image: Tensor, head: Tensor) -> tuple[Tensor, AuxiliaryOutputs]:
        """Return the 256 input features of the gaze head, and the auxiliary outputs."""
        eye_features, early_features = self.backbone(image)
        with torch.autocast(image.device.type, enabled=False):
            point_offsets, occlusion, eye_logits = self.about_eye(eye_features).split([6, 1, 1], 2)
            features = self._fuse_eyes(eye_features, eye_logits, head)
            log_error, lid_gap = self.about_face(features).unbind(1)
            return features, AuxiliaryOutputs(
                error_deg=4 * log_error.exp(),
                eye_points_mm=self._decode_eye_points(point_offsets.unflatten(2, (3, 2))),
                lid_gap_mm=8 + 3 * lid_gap,
                covered_logit=3 * occlusion[..., 0] - 3,
                features=early_features,
            )

    def _fuse_eyes(self, eye_features: Tensor, eye_logits: Tensor, head: Tensor) -> Tensor:
        """Combine both eyes' features, weighted by the softmax of `eye_logits`, with the pose."""
        # The second eye is mirrored, so its yaw is negated.
        pose_features = self.pose(head[:, None] * self.pose_scale)
        posed_eyes = self.in_pose(torch.cat([eye_features, pose_features], 2).flatten(0, 1))
        # The weights let a visible eye replace one that glare or the nose hides.
        weighted_eyes = posed_eyes.unflatten(0, (-1, 2)) * 2 * eye_logits.softmax(1)
        # Both orders are fused, so mirroring the image only swaps the halves of the features.
        both_orders = torch.cat([weighted_eyes, weighted_eyes.flip(1), pose_features], 2)
        return self.fuse(both_orders.flatten(0, 1)).unflatten(0, (-1, 2)).flatten(1)

    def _decode_eye_points(self, offsets: Tensor) -> Tensor:
        """Convert `offsets` to millimetres, and undo the mirroring of the second eye."""
        points_mm = 3 * offsets + self.mean_points_mm
        second_eye_mm = points_mm[:, 1].index_select(1, self.mirror_order) * self.mirror_sign
        return torch.stack([points_mm[:, 0], second_eye_mm], 1)
