"""Scripts read the keys of records and of `--json`, so `surface_keys.txt` lists them.

After a change that is meant, the failure names a file to put in its place.
"""

import json
from pathlib import Path

from support.processes import command, records

SNAPSHOT = Path(__file__).with_name("surface_keys.txt")
SETTINGS = Path(__file__).parent.parent / "examples/regression/run.yaml"
NAMED_ELSEWHERE = ("plan.settings", "plan.parameters.modules")


def paths_in(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in paths_in(item, f"{path}[]")} or {path}
    if isinstance(value, dict) and value and path not in NAMED_ELSEWHERE:
        return {found for key, item in value.items() for found in paths_in(item, f"{path}.{key}")}
    return {path}


def printed(*words):
    return json.loads(command(*words, "--json").stdout)


def test_the_keys_are_as_promised():
    command("train", SETTINGS, "steps=2", "log.peak_flops=1e12")
    outputs = {
        "train": records("runs/run", "train")[-1],
        "validation": records("runs/run", "validation")[-1],
        "eval": printed("eval", "runs/run"),
        "check": printed("check", SETTINGS),
        "plan": printed("plan", SETTINGS, "--devices", "2", "--hardware", "H100"),
    }
    found = [path for name, value in outputs.items() for path in sorted(paths_in(value, name))]
    (new := Path(SNAPSHOT.name).absolute()).write_text("".join(f"{path}\n" for path in found))
    assert found == SNAPSHOT.read_text().split(), f"If the change is meant, copy {new}"
