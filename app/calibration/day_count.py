"""Estimates how many days a set of calibration samples covers."""

import numpy as np

from gazecaps.app.calibration.samples import UNKNOWN_DAY, CalibrationSamples
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices

_SEGMENTS_PER_FULL_DAY = 9
"""A day with fewer segments, such as a single click, counts as a fraction of a day."""

# These four were chosen on the even-numbered people of MPIIFaceGaze.
_LIGHTING_CONDITIONS_PER_DAY = 8
_MIN_LIGHTING_DISTANCE = 0.2
_COLOUR_WEIGHT = 2
_MAX_LIGHTING_IMAGE_COUNT = 128


def estimate_day_count(samples: CalibrationSamples) -> float:
    """Return the effective number of days in `samples`, which is at least 1.

    For rows without a date, the number is estimated from the variety of their lighting.
    """
    day_count = 0.0
    for day_ordinal in np.unique(samples.day_ordinal):
        is_on_day = samples.day_ordinal == day_ordinal
        if day_ordinal == UNKNOWN_DAY:
            condition_count = _count_lighting_conditions(samples.image[is_on_day])
            day_count += max(condition_count / _LIGHTING_CONDITIONS_PER_DAY, 1)
        else:
            segment_count = len(np.unique(samples.segment_id[is_on_day]))
            day_count += min(segment_count / _SEGMENTS_PER_FULL_DAY, 1)
    return max(day_count, 1.0)


def _count_lighting_conditions(eye_images: Image) -> int:
    """Return the number of images whose lighting differs from that of every earlier image."""
    rows = select_evenly_spaced_indices(len(eye_images), _MAX_LIGHTING_IMAGE_COUNT)
    descriptors = np.array([_describe_lighting(image) for image in eye_images[rows]])
    distances = np.linalg.norm(descriptors[:, None] - descriptors, axis=2)
    matches_earlier_image = np.tril(distances < _MIN_LIGHTING_DISTANCE, k=-1).any(axis=1)
    return int(np.count_nonzero(~matches_earlier_image))


def _describe_lighting(eye_image: Image) -> Floats:
    """Return the log brightness, and the log ratios of left to right and of red to blue."""
    left_bgr, right_bgr = (np.log1p(half.mean(axis=(0, 1))) for half in np.hsplit(eye_image, 2))
    blue, green, red = (left_bgr + right_bgr) / 2
    brightness = (blue + green + red) / 3
    return np.array([brightness, (left_bgr - right_bgr).mean(), _COLOUR_WEIGHT * (red - blue)])
