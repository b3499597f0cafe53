"""Installs the last commit as a new user would, and follows the README in each environment.

Every command must work, or without extras name the one that it needs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
# From where, with which extras, and whether with the oldest libraries that the package admits.
INSTALLS = {
    "wheel": ("wheel", "", False),
    "wheel-all": ("wheel", "[all]", False),
    "git-oldest": ("git", "", True),
    "git-all": ("git", "[all]", False),
}
FEW_STEPS = "steps=2 evaluate.samples=4"
# Run after the README's, so that every command is tried. Each has the extra that it needs.
OTHER_COMMANDS = {
    f"oarlock train lm {FEW_STEPS} --out runs/text": None,
    "oarlock eval runs/text": None,
    "oarlock generate runs/text --prompt def": None,
    "oarlock export runs/text --to export": None,
    "oarlock predict runs/text --to losses.parquet evaluate.samples=4": "parquet",
    "oarlock samples examples/convnet/run.yaml --step 1": None,
    "oarlock prepare lm vars.tokenizer=bpe:300 data.path=my-text/": "text",
    f"oarlock train triples data.path=edges.tsv {FEW_STEPS}": None,
    "oarlock neighbours runs/triples 0": None,
    f"oarlock train examples/convnet/run.yaml {FEW_STEPS} log.trackers=[tensorboard] --out board": (
        "tensorboard"
    ),
}


def run(*words):
    subprocess.run([str(word) for word in words], check=True)


def environment_with(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    for words in requirements:
        run(folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", *words)
    return folder / "bin"


def built_wheel(clone, folder):
    """It is built from the sdist, which so is tried too."""
    python = environment_with(folder / "builder", ["build"]) / "python"
    run(python, "-m", "build", "--quiet", "--outdir", folder / "dist", clone)
    return next((folder / "dist").glob("*.whl"))


def oldest_libraries(clone):
    needed = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"]
    return [line.replace(">=", "==") for line in needed if not line.startswith("torch")]


def readme_commands(clone, home, mnist):
    """Each with its folder and its extra. Scripts are saved under the name in their first line."""
    readme = (clone / "README.md").read_text()
    here = home
    for script, name in re.findall(r"```python\n(# (\S+\.py)\n.*?)```", readme, re.DOTALL):
        (home / name).write_text(script)
    for block in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL):
        for line in (line.partition(" #")[0].strip() for line in block.splitlines()):
            if line.startswith("cd "):
                here /= line.removeprefix("cd ")
            elif line.startswith("oarlock train"):
                data = f' "data.path={mnist}"' if mnist and line.endswith("mnist") else ""
                yield f"{line} {FEW_STEPS}{data}", here, None
            elif line.startswith(("oarlock", "python", "torchrun")):
                yield line, here, "report" if line.startswith("oarlock report") else None


def faults_in(programs, clone, home, has_extras, mnist):
    shutil.copytree(clone / "examples", home / "examples")
    (home / "my-text").mkdir()
    shutil.copy(clone / "LICENSE", home / "my-text/license.txt")
    (home / "edges.tsv").write_text("".join(f"{n % 50}\tnext\t{n % 47}\n" for n in range(2000)))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables["PATH"] = f"{programs}{os.pathsep}{variables['PATH']}"
    variables["OARLOCK_CACHE"] = str(home / "cache")
    commands = list(readme_commands(clone, home, mnist))
    if not commands:
        yield "The README has no commands."
    for line, here, extra in commands + [(c, home, e) for c, e in OTHER_COMMANDS.items()]:
        done = subprocess.run(
            line, shell=True, cwd=here, env=variables, capture_output=True, text=True
        )
        if extra and not has_extras:
            outcome = f"needs {extra}"
            is_right = done.returncode == 2 and f"[{extra}]" in done.stderr
        else:
            outcome = "works"
            is_right = done.returncode == 0
        print(f"  {outcome if is_right else 'FAILS':<18}{line}", flush=True)
        if not is_right:
            yield f"{line}\nended with status {done.returncode}.\n{done.stderr[-2000:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=INSTALLS, nargs="+", default=list(INSTALLS))
    parser.add_argument("--mnist", type=os.path.abspath, help="a folder of IDX files")
    given = parser.parse_args()
    faults = []
    torch = re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0]
    with tempfile.TemporaryDirectory(prefix="oarlock-install-") as scratch:
        clone = Path(scratch, "clone")
        run("git", "clone", "--quiet", ROOT, clone)
        git_url = f"git+file://localhost{clone}"  # Older pips refuse a URL with no host.
        urls = {"wheel": built_wheel(clone, Path(scratch)).as_uri(), "git": git_url}
        for name in given.only:
            print(name, flush=True)
            (source, extras, is_oldest) = INSTALLS[name]
            folder = Path(scratch, name)
            package = [f"oarlock{extras} @ {urls[source]}", *oldest_libraries(clone) * is_oldest]
            programs = environment_with(folder / "venv", [torch], package)
            found = faults_in(programs, clone, folder / "home", bool(extras), given.mnist)
            faults += [f"{name}: {fault}" for fault in found]
            shutil.rmtree(folder)
    print(*faults or ["Every command works, or names its extra."], sep="\n\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
