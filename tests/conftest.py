import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support import device  # noqa: E402  # It has to come before torch.

import torch  # noqa: E402  # isort: skip

_GPU_TESTS = Path(__file__).with_name("gpu")

torch.set_num_threads(1)  # Tests run side by side, on tiny models.

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a user's file adds its folder.
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _earlier_objects_are_not_searched():
    """A run collects garbage once, which among all that the tests import takes half its time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_command_is_left_running():
    from support.processes import Command

    yield
    while Command.started:
        Command.started.pop().kill()


def pytest_sessionstart():
    """A run that was to use a GPU must not pass on the CPU, or by skipping everything."""
    if device.WHY_NO_PRETEND_GPU:
        if os.environ.get("OARLOCK_TESTS_NEED_PRETEND_GPU"):
            raise pytest.UsageError(device.WHY_NO_PRETEND_GPU)
    elif device.DEVICE == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("OARLOCK_TEST_DEVICE asks for a GPU, and PyTorch sees none.")


def pytest_collection_modifyitems(items):
    if device.WHY_NO_PRETEND_GPU:
        for item in items:
            item.add_marker(pytest.mark.skip(device.WHY_NO_PRETEND_GPU))
    elif device.DEVICE == "cpu":
        reason = "It needs OARLOCK_TEST_DEVICE=pretend or cuda. `make test` runs it that way."
        for item in items:
            if item.path.is_relative_to(_GPU_TESTS):
                item.add_marker(pytest.mark.skip(reason))
