"""Runs the tests under the oldest PyTorch that Oarlock admits, and under the newest that pip finds.

Each has an environment of its own in build/versions, in which all else is as constraints.txt says.
Arguments that are not listed here go to pytest.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each release of PyTorch has its own bounds on these.
_UNPINNED = ("torch", "mpmath", "networkx", "setuptools", "sympy")


def requirement_for(release):
    if release == "newest":
        return "torch"
    if release == "oldest":
        needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        (release,) = re.findall(r"^torch>=(.+)", "\n".join(needed), re.MULTILINE)
    return f"torch=={release}.*"


def install(release):
    """Makes or updates the release's environment, and returns its Python."""
    folder = ROOT / "build/versions" / release
    python = folder / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pins = (ROOT / "constraints.txt").read_text().splitlines(keepends=True)
    constraints = folder / "constraints.txt"
    constraints.write_text("".join(pin for pin in pins if pin.partition("==")[0] not in _UNPINNED))
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    wanted = ["--upgrade", requirement_for(release), "--editable", f"{ROOT}[dev]"]
    subprocess.run([*pip, "--constraint", constraints, *wanted], check=True)
    return python


def main():
    parser = argparse.ArgumentParser(
        "python -m acceptance.versions", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--torch", default="oldest,newest", help="or others, such as 2.12,2.14")
    options, for_pytest = parser.parse_known_args()
    statuses = {}
    for release in options.torch.split(","):
        python = install(release)
        ask = "import torch; print(torch.__version__)"
        version = subprocess.check_output([python, "-c", ask], text=True).strip()
        print(f"Testing under torch {version}.", flush=True)
        pytest = [python, "-m", "pytest", "-n", "2", "--dist", "worksteal"]
        statuses[version] = subprocess.call([*pytest, *for_pytest], cwd=ROOT)
    for version, status in statuses.items():
        print(f"torch {version}: {'failed' if status else 'passed'}")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
