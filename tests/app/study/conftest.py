import os
import shutil
import subprocess

import pytest

from tests.helpers import MAIN_COMMAND


@pytest.fixture(scope="session")
def example_study(tmp_path_factory):
    """The example study, with its results. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("example") / "study"
    environment = os.environ | {"GAZECAPS_HOME": str(directory.parent)}
    for arguments in (["example", directory], ["analyse", directory, "--jobs", "2"]):
        subprocess.run([*MAIN_COMMAND, "study", *arguments], check=True, env=environment)
    return directory


@pytest.fixture
def study(example_study, tmp_path):
    """A modifiable copy of the example study and its results."""
    return shutil.copytree(example_study, tmp_path / "study")
