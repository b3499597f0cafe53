import os

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("support")

# Most tests start more ranks than a host has GPUs.
if os.environ.setdefault("OARLOCK_TEST_DEVICE", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

torch.set_num_threads(1)  # Tests run side by side, on tiny models.

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OARLOCK_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _no_command_is_left_running():
    from support.processes import Command

    yield
    while Command.started:
        Command.started.pop().kill()
