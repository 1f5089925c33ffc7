"""`gazecaps profiles`: list and erase calibration profiles."""

import click

from gazecaps.app.errors import ProfileError


@click.group()
def profiles() -> None:
    """Manage calibration profiles, which contain small images of the eyes."""


@profiles.command("list")
def list_profiles() -> None:
    """List the stored profiles, with their accuracy and number of eye images."""
    from gazecaps.app.calibration.store import ProfileStore

    store = ProfileStore()
    names = store.list_names()
    for name in names:
        try:
            profile = store.load_profile(name)
            image_count = len(store.load_samples(profile)) if profile.has_samples else 0
            details = f"{profile.quality.accuracy_deg:.1f}°\t{image_count} eye images"
        except ProfileError as error:
            details = str(error)
        click.echo(f"{name}\t{details}")
    if not names:
        click.echo("There are no profiles.")


@profiles.command("erase")
@click.argument("name")
def erase_profile(name: str) -> None:
    """Delete the profile NAME and its eye images."""
    from gazecaps.app.calibration.store import ProfileStore

    if not ProfileStore().delete_profile(name):
        raise ProfileError(f"Profile {name!r} does not exist. See `gazecaps profiles list`.")
    click.echo(f"Erased the profile {name!r}.")
