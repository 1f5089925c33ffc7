"""Face detection, and tracking of faces across frames."""
