"""Stored profiles: one JSON file each, with an .npz file of samples beside it."""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from gazecaps.app.calibration import drift, fitting, schema
from gazecaps.app.calibration.fitting import CalibrationContext, CalibrationResult
from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.errors import ProfileError
from gazecaps.app.gaze.estimator import GazeEstimator
from gazecaps.app.results import Face
from gazecaps.app.storage.directories import get_settings_directory
from gazecaps.app.storage.files import atomic_write, delete_with_partial_file, lock_file
from gazecaps.app.storage.name_normalisation import normalise_name

_LOCK_TIMEOUT_S = 120.0
"""A transaction can include a fit, which takes several seconds."""
_MAX_STEM_LENGTH = 200
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|(com|lpt)\d)(\.|$)", re.IGNORECASE)
_CHECKSUM_PREFIX = re.compile(r"[0-9a-f]{8} ")


class ProfileExistsError(ProfileError):
    """Saving a new calibration would replace a stored profile."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The profile {name!r} exists. Pass --add, --overwrite or another name.")


class ProfileRemovedError(ProfileError):
    """The profile to modify has been erased, or replaced by a new calibration."""


class ProfileStore:
    """The only reader and writer of stored profiles. Its only state is its directory.

    Each change is a transaction: it locks the profile against other threads and processes, loads
    the stored version, modifies it, validates the result and writes it atomically. Only a new
    calibration can create a profile. Names are case-insensitive text, never paths.
    """

    def __init__(self) -> None:
        self._directory = get_settings_directory() / "profiles"

    def list_names(self) -> list[str]:
        """Return the names of all profiles, sorted."""
        return sorted(self._index_files().values())

    def has_profile(self, name: str) -> bool:
        return self.get_path(name).is_file()

    def get_path(self, name: str) -> Path:
        """Return the JSON file of the profile `name`, or the path at which it would be created.

        An exact match has priority, because two stored names may differ only in case.
        """
        exact_path = self._build_path(name)
        if exact_path.is_file():
            return exact_path
        return next(iter(self._find_files(name)), exact_path)

    def load_profile(self, name: str) -> Profile:
        """Load the profile `name`. Raise `ProfileError` if it is missing or damaged."""
        path = self.get_path(name)
        if not path.is_file():
            saved_names = ", ".join(self.list_names()) or "none"
            raise ProfileError(
                f"There is no profile {name!r} (saved: {saved_names}). Run `gazecaps calibrate`."
            )
        return schema.decode_profile(path.read_bytes(), name, path)

    def load_samples(self, profile: Profile) -> CalibrationSamples:
        """Load the samples of `profile`. Raise `ProfileError` if it has none."""
        if not profile.has_samples:
            raise ProfileError(
                f"The profile {profile.name!r} has format 1, which stores no samples. "
                "Calibrate again."
            )
        return schema.read_samples(_get_samples_path(self.get_path(profile.name)))

    def fit_calibration(
        self,
        samples: CalibrationSamples,
        context: CalibrationContext,
        estimator: GazeEstimator,
        add: bool = False,
    ) -> CalibrationResult:
        """Fit a profile to `samples`, or extend the stored one if `add` is true. Save nothing.

        Raises:
            CalibrationError: If `samples` alone would not give a valid calibration.
            ProfileError: If `add` is true and the stored profile does not match `context`.
        """
        if not add:
            return fitting.fit_profile(samples, context, estimator)
        with self._lock_profile(context.name):
            stored = self.load_profile(context.name)
            stored_samples = self.load_samples(stored)
        fitting.require_valid_extension(stored, samples, context)
        result = fitting.extend_profile(
            replace(stored, capture=stored.capture or context.capture),
            stored_samples,
            samples,
            estimator,
        )
        return replace(result, base_profile=stored, added_samples=samples)

    def save_calibration(
        self, result: CalibrationResult, estimator: GazeEstimator, overwrite: bool = False
    ) -> Profile:
        """Store the `result` of `fit_calibration`, and return the stored profile.

        If `result` extends a profile that has changed since, the added samples are fitted again
        with the current ones, so that neither change is lost.

        Raises:
            ProfileExistsError: If `result` is new, its name is in use and `overwrite` is false.
            ProfileRemovedError: If `result` extends a profile that no longer exists.
        """
        name = result.profile.name
        with self._lock_profile(name):
            if result.base_profile and result.added_samples:
                stored = self._reload_profile(result.base_profile)
                if schema.encode_profile(stored) != schema.encode_profile(result.base_profile):
                    stored = replace(stored, capture=result.profile.capture)
                    result = fitting.extend_profile(
                        stored, self.load_samples(stored), result.added_samples, estimator
                    )
            elif self.has_profile(name) and not overwrite:
                raise ProfileExistsError(name)
            return self._write_profile(result.profile, result.samples)

    def add_click_samples(
        self, profile: Profile, samples: CalibrationSamples, estimator: GazeEstimator
    ) -> Profile:
        """Add `samples` to the stored `profile`, keeping its screen pose. Return the result."""
        with self._open_transaction(profile) as stored:
            result = fitting.extend_profile(
                stored, self.load_samples(stored), samples, estimator, keep_screen=True
            )
            return self._write_profile(result.profile, result.samples)

    def refit_profile(self, profile: Profile, estimator: GazeEstimator) -> Profile:
        """Refit the stored `profile` for the model of `estimator`. Return the result."""
        with self._open_transaction(profile) as stored:
            if stored.matches_model(estimator):
                return stored
            result = fitting.refit_profile(stored, self.load_samples(stored), estimator)
            return self._write_profile(result.profile, result.samples)

    def correct_drift(
        self, profile: Profile, samples: CalibrationSamples, faces: Sequence[Face]
    ) -> Profile:
        """Remove the offset that `drift.estimate_drift_rad` measures. Return the result."""
        drift_rad = drift.estimate_drift_rad(profile, samples, faces)
        with self._open_transaction(profile) as stored:
            return self._write_profile(drift.apply_drift_correction(stored, drift_rad))

    def undo_drift(self, profile: Profile, estimator: GazeEstimator) -> Profile:
        """Revert the latest drift correction of the stored `profile`. Return the result."""
        with self._open_transaction(profile) as stored:
            reverted = drift.revert_drift_correction(stored)
            if not stored.has_samples:
                return self._write_profile(reverted)
            samples = self.load_samples(stored)
            drift_count = len(reverted.drift_history_rad)
            if samples.drift_count.max() <= drift_count:
                return self._write_profile(reverted)
            # Samples were added after the correction, so the fit depends on it.
            samples = replace(samples, drift_count=samples.drift_count.clip(max=drift_count))
            result = fitting.refit_profile(reverted, samples, estimator, keep_screen=True)
            return self._write_profile(result.profile, result.samples)

    def delete_profile(self, name: str) -> bool:
        """Delete every case variant of `name`, with its samples. Return whether one existed."""
        with self._lock_profile(name):
            paths = self._find_files(name)
            for path in (*paths, self._build_path(name)):
                delete_with_partial_file(_get_samples_path(path))
                delete_with_partial_file(path)
        return bool(paths)

    @contextmanager
    def _lock_profile(self, name: str) -> Iterator[None]:
        lock_path = self._build_path(normalise_name(name))
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        with lock_file(lock_path, _LOCK_TIMEOUT_S):
            yield

    @contextmanager
    def _open_transaction(self, profile: Profile) -> Iterator[Profile]:
        """Lock `profile`, and yield its stored version, which may be newer."""
        with self._lock_profile(profile.name):
            yield self._reload_profile(profile)

    def _reload_profile(self, profile: Profile) -> Profile:
        if not self.has_profile(profile.name):
            raise ProfileRemovedError(f"The profile {profile.name!r} has been erased.")
        stored = self.load_profile(profile.name)
        if stored.calibration_id != profile.calibration_id:
            raise ProfileRemovedError(
                f"The profile {profile.name!r} has been replaced by another calibration."
            )
        return stored

    def _write_profile(
        self, profile: Profile, samples: CalibrationSamples | None = None
    ) -> Profile:
        """Validate and write `profile`. If `samples` is None, the stored samples are kept."""
        path = self.get_path(profile.name)
        content = schema.encode_profile(profile).encode()
        schema.decode_profile(content, profile.name, Path("The new profile"))
        with atomic_write(path, private=True) as partial_path:
            partial_path.write_bytes(content)
            if samples:
                with atomic_write(_get_samples_path(path), private=True) as partial_samples_path:
                    schema.write_samples(samples, partial_samples_path)
        return profile

    def _build_path(self, name: str) -> Path:
        """Encode `name` as a visible file name that is valid on every file system."""
        name = unicodedata.normalize("NFC", name.strip())
        if not name:
            raise ProfileError("A profile's name must not be empty.")
        stem = quote(name, safe=" ", errors="surrogateescape")
        if stem.startswith("."):
            stem = f"%2E{stem[1:]}"
        if len(stem) > _MAX_STEM_LENGTH or _WINDOWS_DEVICE_NAME.match(stem):
            stem = f"{zlib.crc32(stem.encode()):08x} {stem[:_MAX_STEM_LENGTH]}"
        return self._directory / f"{stem}.json"

    def _find_files(self, name: str) -> list[Path]:
        """Return the JSON files whose profile is called `name`, ignoring case."""
        return [
            path
            for path, stored_name in self._index_files().items()
            if normalise_name(stored_name) == normalise_name(name)
        ]

    def _index_files(self) -> dict[Path, str]:
        names = {path: _decode_name(path) for path in sorted(self._directory.glob("*.json"))}
        return {path: name for path, name in names.items() if name}


def _decode_name(path: Path) -> str | None:
    """Return the name of the profile in the JSON file `path`, or None if it is another file."""
    name = unquote(path.name.removesuffix(".json"), errors="surrogateescape")
    if _CHECKSUM_PREFIX.match(path.name):
        return schema.read_stored_name(path) or name
    if path.name.startswith("."):
        # Partial writes and system metadata are hidden files too, but do not contain their name.
        stored_name = schema.read_stored_name(path) or ""
        return name if normalise_name(stored_name) == normalise_name(name) else None
    return name


def _get_samples_path(profile_path: Path) -> Path:
    return profile_path.with_name(f"{profile_path.name.removesuffix('.json')}.npz")
