"""Measures retrieval, mixtures, quantisation and warm starts on MovieTweetings, split by time.

The ratings are cut into tenths by their time. For the test figures, a model is trained on the first
nine tenths and recalls the likes of the last, and the earlier model of the warm start is trained on
the first eight. For the validation figures, everything moves one tenth earlier.
"""

from collections import Counter

import numpy as np
import torch

import oarlock
from oarlock.graph import Edges, HeldOut, Retriever

LENGTHS = (10, 20, 50)
MIXTURE = {"clusters": 20, "components": 5}
# A vector of 32 numbers has 128 bytes, and this index keeps 16.
EIGHTH = "PQ16np"
WARM_STARTS = {
    "warm": "",
    "warm, drift 1": "model.drift=1 companions.previous={}",
    "warm, optimizer state": "init_from.optimizer=true",
    "warm, state and drift 1": "init_from.optimizer=true model.drift=1 companions.previous={}",
}
WARM_EPOCHS = 3
# A run has caught up at a length once its recall there is this share of the cold run's last one.
CAUGHT_UP = 0.98
STEPS_BETWEEN_LOOKS = 20
ENTITIES = {name: f"entities.{name}.weight" for name in ("user", "film")}


def write_graph(folder, ratings, genres, tenths):
    """Writes the first tenths of the ratings to train on, and the likes of the next to recall."""
    start, stop = (len(ratings) * number // 10 for number in (tenths, tenths + 1))
    rated = {film for _, _, film in ratings[:start]}
    splits = {
        "train": ratings[:start] + [edge for edge in genres if edge[0] in rated],
        "valid": [edge for edge in ratings[start:stop] if edge[1] == "likes"],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, edges in splits.items():
        (folder / f"{name}.tsv").write_text("\n".join(map("\t".join, edges)), "utf-8")
    return splits


class PlainRecall:
    """Computes recall from a matrix of scores, without `Retriever`, which it also checks."""

    def __init__(self, graph, splits):
        ids = graph.ids()
        users, films = ({ids[t].at(n): n for n in range(graph.entities[t])} for t in ENTITIES)
        wanted = {(user, film) for user, _, film in splits["valid"] if user in users}
        counts = Counter(user for user, _ in sorted(wanted))
        places = {user: place for place, user in enumerate(counts)}
        liked = [(user, film) for user, rel, film in splits["train"] if rel == "likes"]

        def matrix(pairs):
            marks = torch.zeros(len(places), len(films), dtype=torch.bool)
            known = [(places[u], films[f]) for u, f in pairs if u in places and f in films]
            return marks.index_put_(tuple(torch.tensor(known).T), torch.tensor(True))

        self._users = torch.tensor([users[user] for user in counts])
        self._counts = torch.tensor([*counts.values()])
        self._is_liked = matrix(liked)
        self._is_wanted = matrix(wanted)
        self.popularity = torch.tensor([films[f] for _, f in liked]).bincount(minlength=len(films))

    def shares(self, scores):
        """Returns each user's recall at each of the `LENGTHS`."""
        best = torch.where(self._is_liked, -torch.inf, scores).topk(max(LENGTHS)).indices
        found = self._is_wanted.gather(1, best).cumsum(1)[:, [n - 1 for n in LENGTHS]]
        return found / self._counts[:, None]

    def of_weights(self, weights):
        users, films = (weights[name] for name in ENTITIES.values())
        return self.shares((users[self._users] + weights["relations"][0]) @ films.T)


def drift(old_run, new_run):
    """Returns the mean distance that the old users and films moved, over their mean length."""
    distances = []
    lengths = []
    with oarlock.SavedWeights(old_run) as old, oarlock.SavedWeights(new_run) as new:
        for name in ENTITIES.values():
            rows = new.ids(name).rows_of(old.ids(name))
            before = old.rows(name)[rows >= 0]
            distances.append((new.rows(name)[rows[rows >= 0]] - before).norm(dim=1))
            lengths.append(before.norm(dim=1))
    return (torch.cat(distances).mean() / torch.cat(lengths).mean()).item()


def show(name, recalls, note=""):
    print(f"  {name:34} {'  '.join(f'{value:.4f}' for value in recalls)}  {note}".rstrip())


def measure(out, ratings, genres, relations, overrides, split):
    """Prints the figures, and returns whether `Retriever` agrees with the plain computation."""
    tenths = 9 if split == "test" else 8
    write_graph(out / "old-edges", ratings, genres, tenths - 1)
    splits = write_graph(out / "new-edges", ratings, genres, tenths)
    known = Edges(out / "new-edges", relations=relations)
    plain = PlainRecall(known.graph, splits)

    def start(name, edges, *more):
        data = {"path": str(out / edges), "train": {"relations": relations}, "validation": None}
        return oarlock.train("twhin", *overrides, *more, data=data, out=out / name, overwrite=True)

    def curve(run, goal=None):
        """Returns the recalls by step, until they reach the `goal`, and the number of steps."""
        by_step = {}
        best = torch.zeros(len(LENGTHS))
        for step in run:
            is_open = goal is None or (best < goal).any()
            if is_open and (step.number == 1 or step.number % STEPS_BETWEEN_LOOKS == 0):
                by_step[step.number] = plain.of_weights(step.weights()).mean(0)
                best = best.maximum(by_step[step.number])
            steps = step.number
        return by_step, steps

    def last_shares(name):
        with oarlock.SavedWeights(out / name) as saved:
            return plain.of_weights({n: saved.rows(n) for n in (*ENTITIES.values(), "relations")})

    start("old", "old-edges").finish()
    curves = {"cold": curve(start("cold", "new-edges"))}
    cold = last_shares("cold")
    popular = plain.shares(plain.popularity.float())
    errors = ((cold - popular).std(0) / len(cold) ** 0.5).tolist()
    print(f"twhin on movietweetings-100k by time: recall at {LENGTHS}, {len(cold):,} users")
    show("by popularity", popular.mean(0).tolist())
    show("standard error of the gap to it", errors)
    held_out = HeldOut(known.graph, filtered=False)
    found = {}
    for index in (None, EIGHTH):
        retriever = Retriever(out / "cold", "likes", index=index, known=known, **MIXTURE)
        for kind, figures in retriever.recall(held_out, LENGTHS).items():
            found[kind, index] = [figures[f"recall@{length}"] for length in LENGTHS]
            size = f"{retriever.index.sa_code_size()} bytes a film" if index else ""
            show(f"{kind}, {index or 'exact'}", found[kind, index], size)
    lists = [dict(Retriever(out / "cold", "likes", index=i).search_all(10)) for i in (None, EIGHTH)]
    kept = [len(dict(lists[0][user]).keys() & dict(lists[1][user])) / 10 for user in lists[0]]
    print(f"  {EIGHTH} keeps {np.mean(kept):.1%} of the exact top ten")

    goal = CAUGHT_UP * cold.mean(0)
    folders = {"cold": "cold"}
    for number, (name, own) in enumerate(WARM_STARTS.items()):
        folders[name] = f"warm-{number}"
        given = f"init_from.path={out / 'old'}", f"epochs={WARM_EPOCHS}", *own.split()
        curves[name] = curve(start(folders[name], "new-edges", *given), goal)
    for name, (by_step, steps) in curves.items():
        firsts = [
            next((number for number, recalls in by_step.items() if recalls[n] >= goal[n]), None)
            for n in range(len(LENGTHS))
        ]
        moved = drift(out / "old", out / folders[name])
        note = f"after {steps} steps; caught up at steps {firsts}; drift {moved:.3f}"
        show(name, last_shares(folders[name]).mean(0).tolist(), note)
    return np.allclose(found["single", None], cold.mean(0), atol=1e-3)
