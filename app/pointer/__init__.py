"""Logic of the gaze pointer: dwell detection, zoom and click selection. It does not import Qt."""
