"""Creates the network that a run starts from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.export.checkpoint import ARCHITECTURES, Checkpoint, find_checkpoint
from gazecaps.models.paper import PaperGazeCaps

_IMAGENET_REPOSITORY = "timm/resnet18.a1_in1k"


def create_initial_checkpoint(
    architecture: str,
    head: str,
    crop: CropSpec,
    start: str,
    seed: int,
    people: tuple[str, ...] = (),
) -> Checkpoint:
    """Build a network with random weights from `seed`, and load the weights that `start` names.

    `start` is `random`, `imagenet`, or the name or path of a checkpoint. A checkpoint provides its
    backbone, its head or both, whichever are compatible. `people` are a classifier's classes.
    """
    torch.manual_seed(seed)
    network = ARCHITECTURES[architecture](head, len(people))
    checkpoint = Checkpoint(architecture, head, network, crop, {"weights": start}, people)
    if start == "imagenet":
        _load_imagenet_weights(network, architecture)
    elif start != "random":
        return replace(checkpoint, training=_load_compatible_weights(checkpoint, start))
    return checkpoint


def _load_compatible_weights(target: Checkpoint, start: str) -> Mapping[str, Any]:
    """Copy the weights of the checkpoint `start` into `target`, and return its training record."""
    source = Checkpoint.load(find_checkpoint(start))
    has_same_architecture = source.architecture == target.architecture
    are_gaze_networks = source.crop.is_gaze_crop and target.crop.is_gaze_crop
    has_same_head = source.head == target.head and source.people == target.people
    loads_head = has_same_head and (has_same_architecture or are_gaze_networks)
    loads_backbone = has_same_architecture or source.crop.kind == target.crop.kind == "frontal"
    if not loads_head and not loads_backbone:
        raise ModelError(
            f"--start {start} has neither the {target.architecture} backbone "
            f"nor the {target.head} head."
        )
    tensors = {
        name: tensor
        for name, tensor in source.network.state_dict().items()
        if (loads_head if name.startswith("head.") else loads_backbone)
    }
    target.network.load_state_dict(tensors, strict=False)
    return dict(source.training)


def _load_imagenet_weights(network: nn.Module, architecture: str) -> None:
    if not isinstance(network, PaperGazeCaps):
        raise ModelError(f"--start imagenet requires --architecture paper, got {architecture}.")
    try:
        network.resnet.load_classifier_weights(load_file(_download_imagenet_weights()))
    except SafetensorError as error:
        raise ModelError(
            f"The cached copy of {_IMAGENET_REPOSITORY} is damaged: {error}. "
            "Delete it from the Hugging Face cache."
        ) from error


def _download_imagenet_weights() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(_IMAGENET_REPOSITORY, "model.safetensors"))
    except Exception as error:  # The hub's errors share no base class.
        raise ModelError(
            f"Cannot download {_IMAGENET_REPOSITORY} from the Hugging Face Hub "
            f"({type(error).__name__}). Check the connection, or use --start paper or "
            "--start random."
        ) from error
