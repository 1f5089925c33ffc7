"""The enrolled people and their profiles, loaded once so that they can be sent to workers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.errors import ProfileError
from gazecaps.app.recognition.identification import EmbeddingGallery
from gazecaps.app.recognition.people import EnrolledPerson, load_people


@dataclass(frozen=True, eq=False)
class EnrolledUsers:
    people: list[EnrolledPerson]
    profiles: Mapping[str, Profile | ProfileError]
    """For each person who has a profile: that profile, or the error from loading it."""

    @cached_property
    def gallery(self) -> EmbeddingGallery:
        return EmbeddingGallery(self.people)


def load_enrolled_users() -> EnrolledUsers:
    """Load all enrolled people and their profiles. Raise `PersonError` for a corrupt file."""
    store = ProfileStore()
    people = load_people()
    profiles: dict[str, Profile | ProfileError] = {}
    for person in people:
        if not store.has_profile(person.name):
            continue
        try:
            profiles[person.name] = store.load_profile(person.name)
        except ProfileError as error:
            profiles[person.name] = error
    return EnrolledUsers(people, profiles)
