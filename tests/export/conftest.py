from functools import cache

import pytest

from tests.export import layouts


@pytest.fixture(scope="session")
def write_dataset(tmp_path_factory):
    """Return a function that writes a small dataset in a layout, and returns its directory."""

    @cache
    def write_layout(layout):
        directory = tmp_path_factory.mktemp(layout)
        layouts.WRITERS[layout](directory)
        return directory

    return write_layout
