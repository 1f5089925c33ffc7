"""Exceptions for failures that a user can act on. Each message is one line that names the cause."""


class GazeCapsError(Exception):
    """Base class of every expected failure."""


class OptionError(GazeCapsError, ValueError):
    """An argument has an invalid value."""


class SourceError(GazeCapsError):
    """A camera, stream, video or image cannot be read."""


class ModelError(GazeCapsError):
    """A model or checkpoint is missing, corrupt or of an unsupported type."""


class DeviceError(GazeCapsError):
    """The requested inference device is unavailable or gives incorrect results."""


class OutputError(GazeCapsError):
    """An output file or stream cannot be written."""


class DataError(GazeCapsError):
    """An input table, dataset or camera file is invalid."""


class CalibrationError(GazeCapsError):
    """No calibration can be fitted to the samples. Any stored profile is unchanged."""


class ProfileError(GazeCapsError):
    """A profile is missing, corrupt, or was calibrated with another camera, screen or model."""


class PersonError(GazeCapsError):
    """A person cannot be enrolled, loaded or deleted. The stored data is unchanged."""
