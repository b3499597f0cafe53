"""Writes random star graphs to train.txt and validation.txt, which share no graph."""

import argparse
from pathlib import Path

import oarlock
from oarlock.recipes.stargraph.data import Split, star_graphs


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m oarlock.recipes.stargraph", description=__doc__)
    parser.add_argument("folder", type=Path)
    defaults = {"arms": 2, "path-length": 4, "labels": 10, "seed": 0}
    for name, default in (defaults | {"train": 200_000, "validation": 2000}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    given = parser.parse_args(arguments)
    sizes = given.arms, given.path_length, given.labels
    counts: dict[Split, int] = {"train": given.train, "validation": given.validation}
    try:
        files = {
            given.folder / f"{split}.txt": star_graphs(
                None, split, *sizes, count=n, seed=given.seed
            )
            for split, n in counts.items()
        }
        if taken := [file for file in files if file.exists()]:
            raise oarlock.InputError(f"{taken[0]} exists. Choose another folder, or delete it.")
        given.folder.mkdir(parents=True, exist_ok=True)
        for file, graphs in files.items():
            graphs.write(file)
    except (oarlock.InputError, ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
