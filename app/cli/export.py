"""The `export` command."""

from pathlib import Path

import click

from gazecaps.app.cli.options import PATH_TYPE, overwrite_option
from gazecaps.app.storage.files import check_outputs


@click.command()
@click.argument("checkpoint_name", metavar="CHECKPOINT")
@click.option(
    "-o", "--out", "output_path", type=PATH_TYPE, required=True, help="The ONNX file to write."
)
@click.option(
    "--precision",
    type=click.Choice(["float32", "int8", "float16"]),
    default="float32",
    help="For `paper`: int8 is intended for a CPU, and float16 for a GPU.",
)
@overwrite_option
def export(checkpoint_name: str, output_path: Path, precision: str, overwrite: bool) -> None:
    """Convert a checkpoint to an ONNX model.

    CHECKPOINT is a checkpoint path, or a bundled model name: `fast`, `paper` or `identity`.
    An output named *.safetensors is a copy of the checkpoint in half precision.
    """
    from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
    from gazecaps.export.onnx.export import export_onnx

    checkpoint_path = find_checkpoint(checkpoint_name)
    check_outputs([output_path], [checkpoint_path], overwrite)
    checkpoint = Checkpoint.load(checkpoint_path)
    if output_path.suffix == ".safetensors":
        checkpoint.save(output_path, half_precision=True)
        click.echo(f"Wrote {output_path} in half precision.")
        return
    difference = export_onnx(checkpoint, output_path, precision)
    unit = "°" if checkpoint.crop.is_gaze_crop else ""
    qualifier = "" if precision == "float32" else " on average"
    click.echo(f"Wrote {output_path}. It matches torch within {difference:.5f}{unit}{qualifier}.")
