import shutil

import pytest
from released.files import V1


@pytest.fixture
def old_run(tmp_path):
    """Copies a folder that a release wrote to a place where it may be changed."""
    return lambda name, release=V1: shutil.copytree(release.folder / "runs" / name, tmp_path / name)
