"""Trains the graph recipes on CoDEx-S, WN18RR and MovieTweetings, against their targets.

The settings were chosen with `--split validation`.
"""

import argparse
import logging
import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet

import oarlock
from acceptance import films_by_time
from oarlock.graph import Relation

OUT = Path("runs/acceptance")
# The folder, the least filtered MRR, and overrides of `triples`.
KNOWLEDGE = {
    "complex": ("codex-s", 0.44, ""),
    "complex-tuned": (
        "codex-s",
        0.465,
        "data.train.k_vs_all=true model.width=2048 model.penalty=0.016 model.dropout=0.3 "
        "model.relation_dropout=0.1 batch.size=1024 optimizer.lr=0.2 epochs=50 "
        "schedule.type=warmup_stable_decay schedule.warmup=0 schedule.decay=0.7",
    ),
    "transe": (
        "codex-s",
        0.354,
        "model.scoring=transe model.negatives=uniform task.chunk=256 model.penalty=0 "
        "model.init_std=0.03 optimizer.lr=0.05 epochs=30",
    ),
    "distmult": (
        "wn18rr",
        0.42,
        "model.scoring=distmult model.negatives=uniform model.draws=2 task.chunk=1024 "
        "batch.size=1024 model.penalty=0.1 optimizer.lr=0.3 epochs=10 "
        "schedule.type=warmup_stable_decay schedule.warmup=0 schedule.decay=0.5",
    ),
}
FILMS = (
    "model.width=32 model.negatives=uniform task.loss=softmax "
    "model.penalty=0.02 model.penalty_power=2 optimizer.lr=0.05 epochs=15"
)
RELATIONS = [
    Relation("likes", "user", "film"),
    Relation("rates_lower", "user", "film"),
    Relation("has_genre", "film", "genre"),
]
LEAST_LIKE = 8
LEAST_LIKES_TO_HOLD_OUT = 5
TOP = 10


def knowledge(name, data, split, overrides):
    folder, target, own = KNOWLEDGE[name]
    given = f"data.path={data / folder}", f"data.validation.split={split}", "evaluate.every=null"
    run = oarlock.train("triples", *given, *own.split(), *overrides, out=OUT / name, overwrite=True)
    record = run.finish()["validation"]
    figures = ", ".join(f"{key} {record[key]:.4f}" for key in ("mrr", "hits@1", "hits@10"))
    print(f"{name} on {folder}: {figures}, {record['unseen']:.0f} unseen; the target is {target}")
    return record["mrr"] >= target


def read_films(folder):
    """Returns the rows of the ratings, and the edges from the films to their genres."""
    ratings, films = (
        [line.split("::") for line in (folder / name).read_text("utf-8").splitlines()]
        for name in ("ratings.dat", "movies.dat")
    )
    return ratings, [(f, "has_genre", g) for f, _, each in films for g in each.split("|") if g]


def film_edges(folder):
    """Of a user with enough likes, one in ten is for validation and one in ten for the test."""
    ratings, genres = read_films(folder)
    likes = Counter(user for user, _, rating, _ in ratings if int(rating) >= LEAST_LIKE)
    splits = defaultdict(list)
    draws = random.Random(0)
    for user, film, rating, _ in ratings:
        is_like = int(rating) >= LEAST_LIKE
        split = "train"
        if is_like and likes[user] >= LEAST_LIKES_TO_HOLD_OUT:
            (split,) = draws.choices(["train", "validation", "test"], [8, 1, 1])
        splits[split].append((user, "likes" if is_like else "rates_lower", film))
    splits["train"] += genres
    return splits


def recall(scores_for, films, splits, split):
    """The mean over users of the share of their held-out likes in their top ten unrated films."""
    rated = defaultdict(list)
    wanted = defaultdict(set)
    rows = {f: n for n, f in enumerate(films)}
    for user, relation, film in splits["train"] + splits["validation"] * (split == "test"):
        rated[user] += [rows[film]] if relation != "has_genre" and film in rows else []
    for user, _, film in splits[split]:
        wanted[user].add(film)
    shares = []
    for user, liked in wanted.items():
        scores = scores_for(user).copy()
        scores[rated[user]] = -np.inf
        top = {films[row] for row in np.argpartition(-scores, TOP)[:TOP]}
        shares.append(len(top & liked) / len(liked))
    return np.array(shares)


def exported(folder, name):
    table = pyarrow.parquet.read_table(folder / f"{name}.parquet").to_pydict()
    return dict(zip(table["id"], np.array(table["embedding"]), strict=True))


def films(data, split, overrides):
    splits = film_edges(data / "movietweetings-100k")
    out = OUT / "films"
    (edges := OUT / "films.tsv").write_text("\n".join(map("\t".join, splits["train"])), "utf-8")
    train = {"relations": [relation._asdict() for relation in RELATIONS], "held_out": 0}
    settings = {"path": str(edges), "train": train, "validation": None}
    oarlock.train(
        "twhin", *FILMS.split(), *overrides, data=settings, out=out, overwrite=True
    ).finish()
    oarlock.export(out, out / "export")
    users, items, relations = (
        exported(out / "export", name) for name in ("entities.user", "entities.film", "relations")
    )
    names = list(items)
    rows = np.stack(list(items.values()))
    likes = Counter(film for _, relation, film in splits["train"] if relation == "likes")
    counts = np.array([likes[film] for film in names], float)
    ours = recall(
        lambda user: rows @ (users.get(user, 0) + relations["likes"]), names, splits, split
    )
    popular = recall(lambda user: counts, names, splits, split)
    error = (ours - popular).std() / len(ours) ** 0.5
    print(
        f"twhin on movietweetings-100k: recall@{TOP} {ours.mean():.4f}, against "
        f"{popular.mean():.4f} by popularity; {len(ours):,} users; the gap is +-{error:.4f}"
    )
    return ours.mean() > popular.mean()


def by_time(data, split, overrides):
    ratings, genres = read_films(data / "movietweetings-100k")
    edges = [
        (user, "likes" if int(rating) >= LEAST_LIKE else "rates_lower", film)
        for user, film, rating, _ in sorted(ratings, key=lambda row: int(row[3]))
    ]
    relations = [relation._asdict() for relation in RELATIONS]
    given = [*FILMS.split(), *overrides]
    return films_by_time.measure(OUT / "by-time", edges, genres, relations, given, split)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds codex-s, wn18rr and movietweetings-100k")
    parser.add_argument("overrides", nargs="*", help="for every run, such as seed=1")
    on_films = {"films": films, "films-by-time": by_time}
    names = [*KNOWLEDGE, *on_films]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    given = parser.parse_args()
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    OUT.mkdir(parents=True, exist_ok=True)
    missed = []
    for name in given.only:
        start = time.process_time()
        how = (given.data, given.split, given.overrides)
        is_met = on_films[name](*how) if name in on_films else knowledge(name, *how)
        print(f"  {time.process_time() - start:.0f} CPU s", flush=True)
        missed += [] if is_met else [name]
    print(f"Missed: {', '.join(missed)}." if missed else "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
