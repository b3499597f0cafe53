"""Weights that a hub on loopback does not give are missed for the right reason."""

import re
import subprocess
import sys

import pytest
from support.hub import COMMIT, Hub
from support.server import serving
from support.texts import save


class HubWithoutTrees(Hub):
    def do_GET(self):
        return self.send_error(404) if "/tree/" + COMMIT in self.path else super().do_GET()


@pytest.mark.parametrize(
    ("weights", "hub", "offline", "expected"),
    [
        ("pytorch_model.bin", Hub, "0", "has no safetensors file"),
        ("model.safetensors", Hub, "1", "does not give them: Cannot reach"),
        ("model.safetensors", HubWithoutTrees, "0", "does not give them: Client error .404"),
    ],
)
def test_a_partial_cache_is_told_from_a_model_without_safetensors(
    weights, hub, offline, expected, tmp_path, monkeypatch
):
    for name in ("config.json", weights):
        save(f"hub/some/model/{name}", "{}")
    save("home/hub/models--some--model/refs/main", COMMIT)
    save(f"home/hub/models--some--model/snapshots/{COMMIT}/config.json", "{}")
    program = "import oarlock; oarlock.model_folder('some/model', weights=True)"
    with serving(tmp_path / "hub", hub) as address:
        # The client reads these as it is imported, so this takes a new interpreter.
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        done = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
        )
    assert re.search(expected, done.stderr)
