"""Writers of results: tables, sidecars, annotated images and videos, and network streams."""
