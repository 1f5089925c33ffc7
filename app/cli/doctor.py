"""The `doctor` command."""

import click

_LEVEL_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}
_LEVEL_WIDTH = 9


@click.command()
def doctor() -> int:
    """Check packages, devices, cameras and the display, and print how to fix each problem."""
    from gazecaps.app.cli.doctor_checks import run_checks

    exit_status = 0
    for result in run_checks():
        level = click.style(result.level.ljust(_LEVEL_WIDTH), _LEVEL_COLOURS[result.level])
        click.echo(level + result.message)
        if result.fix:
            click.echo(" " * _LEVEL_WIDTH + f"Fix: {result.fix}")
        if result.level == "problem":
            exit_status = 1
    return exit_status
