"""Selects each face's profile: the recognised person's, or the default for the primary user."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from gazecaps.app.calibration.fitting import refit_profile
from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.errors import ProfileError
from gazecaps.app.gaze.estimator import GazeEstimator
from gazecaps.app.geometry.camera import Camera, FieldOfView, Lens
from gazecaps.app.results import EyeChoice, Face, Result
from gazecaps.app.sources.framing import Framing

ProfileValidator = Callable[[Profile], object]
"""An additional check of a profile, which raises `ProfileError` on failure."""

_ProfileKey = str | None
"""A person's name, or None for the default profile."""


class ProfileSelector:
    """Applies profiles to results, and skips those that do not match the model or the source.

    A person's mismatched profile causes one warning when that person is first recognised. A
    mismatched default profile raises `ProfileError`, or causes a warning if `validate` is given.
    """

    def __init__(
        self,
        estimator: GazeEstimator,
        default_profile: Profile | None,
        personal_profiles: Mapping[str, Profile | ProfileError],
        on_warning: Callable[[str], None],
        validate: ProfileValidator | None = None,
        save: bool = True,
        framing: Framing | None = None,
        eye: EyeChoice | None = None,
    ) -> None:
        """Check each profile, and refit those calibrated for another model.

        Args:
            estimator: The gaze estimator whose outputs the profiles will correct.
            default_profile: The profile for a primary user who has no personal profile.
            personal_profiles: For each person's name, the profile or the error from loading it.
            on_warning: Receives each warning.
            validate: An additional check of each profile.
            save: Whether to store refitted profiles.
            framing: The framing that each profile must have, or None for no check.
            eye: The eye choice that each profile must have, or None for no check.
        """
        self._on_warning = on_warning
        self._is_default_required = validate is None
        self.usable_profiles: dict[_ProfileKey, Profile] = {}
        """The profiles that match the model and the options."""
        self._active_profiles: dict[_ProfileKey, Profile] = {}
        """The usable profiles that also match the current source."""
        self.has_selected_camera = False
        """False until `select_camera` has run. No profile is active before that."""
        self._mismatch_messages: dict[_ProfileKey, str] = {}
        self._emitted_messages: set[str] = set()

        for key, profile in [(None, default_profile), *personal_profiles.items()]:
            if profile is None:
                continue
            with self._catch_mismatch(key):
                if isinstance(profile, ProfileError):
                    raise profile
                profile.require_capture_settings(framing, eye)
                if validate:
                    validate(profile)
                self.usable_profiles[key] = self._adapt_to_model(profile, estimator, save)
        self.default_profile = self.usable_profiles.get(None, default_profile)

    def replace_profile(self, old: Profile | None, new: Profile) -> None:
        """Replace `old` (None for the default profile) with `new`, for the same camera."""
        keys = [key for key, profile in self.usable_profiles.items() if profile is old]
        if old is None or old is self.default_profile:
            keys.append(None)
        replacements = dict.fromkeys(keys, new)
        # New dictionaries, because another thread may be iterating over the current ones.
        self.usable_profiles = self.usable_profiles | replacements
        self._active_profiles = self._active_profiles | replacements
        self.default_profile = self.usable_profiles.get(None, self.default_profile)

    def select_camera(self, device: str, size_wh: tuple[int, int], lens: Lens | None) -> Camera:
        """Activate the profiles that match a new source, and return its intrinsics.

        They come from `lens` if it is given, and otherwise from the first matching profile.
        """
        camera = lens.build_camera(*size_wh) if lens else None
        self._active_profiles = {}
        for key, profile in self.usable_profiles.items():
            with self._catch_mismatch(key):
                profile.require_camera(device, size_wh, camera)
                self._active_profiles[key] = profile
                self._mismatch_messages.pop(key, None)
                camera = camera or profile.lens.build_camera(*size_wh)
        self.has_selected_camera = True
        return camera or FieldOfView().build_camera(*size_wh)

    def get_primary_profile(self, result: Result) -> Profile | None:
        """Return the profile that applies to the primary user of `result`, if any."""
        person = result.primary.person if result.primary else None
        return self._active_profiles.get(person) or self._active_profiles.get(None)

    def __call__(self, result: Result) -> Result:
        """Return `result` with each face corrected by its profile."""
        if not (self._active_profiles or self._mismatch_messages):
            return result
        for face in result.faces:
            self._warn_of_mismatch(face.person)
        return result.replace_faces(self._correct_face(face, result) for face in result.faces)

    def _correct_face(self, face: Face, result: Result) -> Face:
        if face is result.primary:
            profile = self.get_primary_profile(result)
        else:
            profile = self._active_profiles.get(face.person) if face.person else None
        return profile.correct_face(face) if profile else face

    def _adapt_to_model(self, profile: Profile, estimator: GazeEstimator, save: bool) -> Profile:
        """Return `profile`, refitted from its samples if calibrated for another model."""
        if profile.matches_model(estimator):
            return profile
        if not profile.has_samples:
            raise profile.build_model_mismatch_error(estimator)
        store = ProfileStore()
        if save:
            refitted = store.refit_profile(profile, estimator)
        else:
            refitted = refit_profile(profile, store.load_samples(profile), estimator).profile
        self._on_warning(
            f"The profile {profile.name!r} was refitted from its samples, for this model."
        )
        return refitted

    @contextmanager
    def _catch_mismatch(self, key: _ProfileKey) -> Iterator[None]:
        """Turn a `ProfileError` into a warning, unless the profile `key` is required."""
        try:
            yield
        except ProfileError as error:
            if key is None and self._is_default_required:
                raise
            self._mismatch_messages[key] = f"{error} Continuing without it."
            self._warn_of_mismatch(None)

    def _warn_of_mismatch(self, key: _ProfileKey) -> None:
        message = self._mismatch_messages.get(key)
        if message and message not in self._emitted_messages:
            self._emitted_messages.add(message)
            self._on_warning(message)
