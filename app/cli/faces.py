"""`gazecaps faces`: enrol, list and forget people."""

import click

from gazecaps.app.cli import faces_evaluate, faces_train
from gazecaps.app.cli.options import print_warning


@click.group(commands=[faces_train.train, faces_evaluate.evaluate])
def faces() -> None:
    """Face recognition with capsules. Do not use it for authentication."""


@faces.command("enrol")
@click.argument("name")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
def enrol_face(name: str, sources: tuple[str, ...]) -> None:
    """Store a face under NAME, for --recognise.

    Each SOURCE is a camera index, a video, a stream URL, an image or a directory. Without one, the
    default camera records for ten seconds. Enrolling a name again adds to its images.
    """
    from gazecaps.app.recognition.enrolment import LIVE_DURATION_S, collect_face_images
    from gazecaps.app.recognition.people import enrol_person, validate_person_name
    from gazecaps.app.sources.names import expand_source_names, format_camera_name, is_file_name
    from gazecaps.app.sources.webcam import get_default_camera_index

    name = validate_person_name(name)
    sources = sources or (format_camera_name(get_default_camera_index()),)
    source_names = expand_source_names(sources, print_warning)
    if not all(map(is_file_name, source_names)):
        click.echo(
            f"For {LIVE_DURATION_S:.0f} seconds, look at the screen and slowly turn your head."
        )
    face_images = collect_face_images(source_names)
    person = enrol_person(name, face_images)
    click.echo(
        f"Enrolled {person.name} from {_format_image_count(len(face_images))}; "
        f"{len(person.face_images)} stored in total."
    )


@faces.command("list")
def list_people() -> None:
    """List the enrolled people."""
    from gazecaps.app.calibration.store import ProfileStore
    from gazecaps.app.recognition.people import load_people

    people = load_people()
    for person in people:
        suffix = ", calibrated" if ProfileStore().has_profile(person.name) else ""
        click.echo(f"{person.name}\t{_format_image_count(len(person.face_images))}{suffix}")
    if not people:
        click.echo("Nobody is enrolled.")


@faces.command("forget")
@click.argument("name")
def forget_person(name: str) -> None:
    """Delete the face images of NAME, and the profile of that name."""
    from gazecaps.app.recognition.people import delete_person

    had_profile = delete_person(name)
    suffix = ", and deleted their calibration" if had_profile else ""
    click.echo(f"Forgot {name}{suffix}.")


def _format_image_count(image_count: int) -> str:
    return "1 image" if image_count == 1 else f"{image_count} images"
