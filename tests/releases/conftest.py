import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import prefixflow  # noqa: F401
from tests.releases.record import date_model

RELEASES = sorted(names.parent for names in Path(__file__).parent.glob("*/names.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def recorded(request):
    """What a release wrote. It is only read."""
    return request.param


@pytest.fixture
def release(recorded, tmp_path, monkeypatch):
    """A copy of that to work in, as the current folder."""
    shutil.copytree(recorded, tmp_path, dirs_exist_ok=True)
    date_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
