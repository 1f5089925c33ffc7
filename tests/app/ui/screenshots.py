"""Screenshots of widgets as arrays."""

import numpy as np
from PyQt6.QtGui import QImage


def grab_bgra(widget):
    """Render `widget`, and return its pixels as a height x width x 4 array."""
    image = widget.grab().toImage().convertToFormat(QImage.Format.Format_ARGB32)
    buffer = image.bits().asstring(image.sizeInBytes())
    return np.frombuffer(buffer, np.uint8).reshape(image.height(), -1, 4)
