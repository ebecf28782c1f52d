import shutil

import pytest
from released.v1.files import STORED


@pytest.fixture
def old_run(tmp_path):
    """Copies a folder that the release wrote to a place where it may be changed."""
    return lambda name: shutil.copytree(STORED / "runs" / name, tmp_path / name)
