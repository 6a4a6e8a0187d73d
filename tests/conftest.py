import itertools
import os

import pytest
from hypothesis import settings

from fedcond.experiments.launch.offline import QUIET

os.environ.update(QUIET)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _private_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path):
    """Run a small simulation in process, and return its result."""
    from helpers import SMALL

    from fedcond_app.config.check import check_settings
    from fedcond_app.inprocess import run_in_process

    numbers = itertools.count()

    def run(*, workers=1, mods=(), observer=None, **values):
        values = SMALL | {"out": tmp_path / f"run{next(numbers)}"} | values
        return run_in_process(check_settings(values), workers, observer, mods)

    return run
