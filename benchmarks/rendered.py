"""Error on rendered faces of held-out people: python -m benchmarks.rendered PORTRAITS.npz"""

from pathlib import Path

import click
import numpy as np
import torch

from gazecaps.app.cli.options import EXISTING_FILE, MODEL_TYPE
from gazecaps.app.gaze.model import GazeModel
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.training.data.portraits import is_held_out, render_samples
from gazecaps.export.training.losses import compute_angular_error_deg, is_gaze_visible

_SAMPLES_PER_TERCILE = 3000
_BATCH_SIZE = 100


def render_by_brightness(portraits: PortraitDataset, model: GazeModel) -> list[GazeSampleBatch]:
    """Render one batch for each tercile of cheek brightness, darkest first."""
    size = portraits.texture.shape[1]
    cheeks = portraits.texture[:, int(0.62 * size) : int(0.72 * size), size // 5 : -size // 5]
    terciles = np.array_split(np.argsort(cheeks.mean((1, 2, 3))), 3)
    device = torch.device("cpu")
    return [
        render_samples(portraits[rows], model.crop, _SAMPLES_PER_TERCILE, [7, index], device)
        for index, rows in enumerate(terciles)
    ]


def predict_gaze(model: GazeModel, samples: GazeSampleBatch) -> torch.Tensor:
    """Return the network's pitch and yaw for each sample, in radians."""
    predictions = []
    for start in range(0, len(samples.image), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        inputs = {"image": samples.image[rows].numpy()}
        if model.crop.is_eye_crop:
            inputs["head"] = samples.head[rows].numpy()
        predictions.append(model.network(**inputs)["gaze"])
    return torch.from_numpy(np.concatenate(predictions))


@click.command()
@click.argument("portraits_path", metavar="PORTRAITS.npz", type=EXISTING_FILE)
@click.option("--model", "model_path", type=MODEL_TYPE, default="fast")
def main(portraits_path: Path, model_path: Path) -> None:
    model = GazeModel(model_path, "cpu")
    portraits = PortraitDataset.load(portraits_path)
    portraits = portraits[np.array([is_held_out(name) for name in portraits.name])]
    batches = render_by_brightness(portraits, model)

    predicted = torch.cat([predict_gaze(model, batch) for batch in batches])
    expected = torch.cat([batch.gaze for batch in batches])
    errors_deg = compute_angular_error_deg(predicted, expected)
    is_visible = torch.cat([is_gaze_visible(batch) for batch in batches])
    has_spectacles = torch.cat([batch.spectacles for batch in batches])
    rotations_deg = torch.cat([batch.head for batch in batches]).norm(dim=1).rad2deg()
    tercile_indices = torch.arange(len(predicted)) // _SAMPLES_PER_TERCILE
    group_masks = {
        f"All ({len(portraits)} portraits)": is_visible,
        "No spectacles drawn": ~has_spectacles,
        "Spectacles drawn": has_spectacles,
        "Head within 15°": rotations_deg < 15,
        "Head 15° to 30°": (rotations_deg >= 15) & (rotations_deg < 30),
        "Head beyond 30°": rotations_deg >= 30,
        "Darkest third of cheeks": tercile_indices == 0,
        "Middle third": tercile_indices == 1,
        "Lightest third": tercile_indices == 2,
    }
    print("| Rendered faces | Mean error | Pitch slope | Yaw slope |\n|---|---|---|---|")
    for name, group_mask in group_masks.items():
        rows = group_mask & is_visible
        pitch_slope, yaw_slope = (
            np.polyfit(expected[rows, axis], predicted[rows, axis], 1)[0] for axis in (0, 1)
        )
        print(f"| {name} | {errors_deg[rows].mean():.1f}° | {pitch_slope:.2f} | {yaw_slope:.2f} |")


if __name__ == "__main__":
    main()
