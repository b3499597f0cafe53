"""Retrieval for many entities, indexes, mixtures and recall, against plain computations."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import oarlock
from oarlock.cli import main
from oarlock.graph import Edges, HeldOut, Retriever
from oarlock.graph.retrieval.mixture import interleave

RELATIONS = [
    {"name": "likes", "lhs": "user", "rhs": "film"},
    {"name": "follows", "lhs": "user", "rhs": "user"},
]
GENRES = 4
USERS = [f"u{n}" for n in range(20)]
FILMS = [f"f{n}" for n in range(300)]  # Film n is of the genre n % GENRES.
# The user u0 likes every film but four, and u1 has two tastes. Nobody knows what u19 likes.
LIKES = [("u0", film) for film in FILMS[4:]]
LIKES += [("u1", f"f{n}") for n in (0, 4, 8, 1)] + [("u2", "f2"), ("u2", "f3")]
LIKES += [(f"u{n}", f"f{7 * n + 9 * k}") for n in range(3, 19) for k in range(n % 5 + 1)]
FOLLOWS = [(USERS[n], USERS[n - 1]) for n in range(20)]
HELD_OUT = [(f"u{n}", f"f{160 + n + 6 * k}") for n in range(10) for k in range(2 * n)]
HELD_OUT += [("u3", "unseen"), ("u3", "unseen too"), ("stranger", "f1")]


def write(file, **pairs):
    lines = [f"{lhs}\t{name}\t{rhs}\n" for name in pairs for lhs, rhs in pairs[name]]
    Path(file).write_text("".join(lines))


class Trained:
    """A run whose films form four clear clusters, with its vectors by id."""

    def __init__(self, folder, scoring):
        write(folder / "train.txt", likes=LIKES, follows=FOLLOWS)
        write(folder / "valid.txt", likes=HELD_OUT)
        self.run = str(folder / ".run")
        self.scoring = scoring
        self.edges = Edges(folder, relations=RELATIONS)
        draws = torch.Generator().manual_seed(0)
        self.vectors = {name: torch.randn(8, generator=draws) for name in USERS + FILMS}
        for number, film in enumerate(FILMS):
            self.vectors[film][number % GENRES] += 12
        data = {"path": str(folder), "train": {"relations": RELATIONS}, "validation": None}
        given = "steps=1", "model.width=8", f"model.scoring={scoring}", "batch.size=128"
        for step in oarlock.train("twhin", *given, data=data, out=self.run):
            for name, ids in self.edges.graph.ids().items():
                table = getattr(step.model.entities, name)
                rows = [self.vectors[ids.at(row)] for row in range(table.rows)]
                table.weight.data.copy_(torch.stack(rows))
            step.model.relations.data.normal_(generator=draws)
            self.vectors |= dict(
                zip(("likes", "follows"), step.model.relations.data.clone(), strict=True)
            )

    def score(self, lhs, rel, rhs):
        source, relation, target = (self.vectors[name] for name in (lhs, rel, rhs))
        if self.scoring == "transe":
            return 6 - (source + relation - target).norm().item()
        return ((source + relation) @ target).item()

    def best(self, user, top):
        scores = {film: self.score(user, "likes", film) for film in FILMS}
        return best_of({film: s for film, s in scores.items() if (user, film) not in LIKES}, top)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_CACHE", str(tmp_path_factory.mktemp("cache")))
        names = ("translation", "transe")
        return {name: Trained(tmp_path_factory.mktemp(name), name) for name in names}


@pytest.fixture
def trained(runs):
    return runs["translation"]


def best_of(scores, top):
    return sorted(scores.items(), key=lambda item: -item[1])[:top]


def assert_lists(found, expected):
    assert [[id for id, _ in own] for own in found] == [[id for id, _ in own] for own in expected]
    scores = [[score for own in lists for _, score in own] for lists in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("index", [None, "Flat", "IVF4,Flat"])
@pytest.mark.parametrize("scoring", ["translation", "transe"])
def test_candidates_and_similar_entities_are_the_best_by_brute_force(
    scoring, index, runs, monkeypatch
):
    monkeypatch.setattr("oarlock.checkpoint.weights.sources.CHUNK_BYTES", 2000)
    monkeypatch.setattr("oarlock.graph.retrieval.saved_table._VALUES_PER_READ", 64)
    monkeypatch.setattr("oarlock.graph.retrieval.exact_search._SCORES_AT_ONCE", 200)
    monkeypatch.setattr("oarlock.graph.retrieval.retriever._HITS_PER_SEARCH", 50)
    trained = runs[scoring]
    retriever = Retriever(trained.run, "likes", index=index, known=trained.edges)
    expected = {user: trained.best(user, 6) for user in USERS}
    assert len(expected["u0"]) == 4
    assert_lists(retriever.search(USERS[::-1], 6), list(expected.values())[::-1])
    everyone = dict(retriever.search_all(6))
    assert_lists([everyone[user] for user in USERS], expected.values())

    followers = Retriever(trained.run, "follows", reverse=True, index=index, known=trained.edges)
    others = [user for user in USERS if user not in ("u5", "u6")]
    scores = {user: trained.score(user, "follows", "u5") for user in others}
    assert_lists(followers.search(["u5"], 100), [best_of(scores, 100)])

    own = trained.vectors["f7"]
    cosines = {
        f: F.cosine_similarity(own, trained.vectors[f], 0).item() for f in FILMS if f != "f7"
    }
    similar = Retriever(trained.run, similar="film", index=index)
    assert_lists(similar.search(["f7"], 5), [best_of(cosines, 5)])


def test_a_quantised_index_is_smaller_and_still_finds_the_genre(trained):
    retriever = Retriever(trained.run, similar="film", index="PQ4x4np")
    assert retriever.index.sa_code_size() == 2
    for number, found in enumerate(retriever.search(FILMS[:8], 20)):
        assert [int(film[1:]) % GENRES for film, _ in found] == [number % GENRES] * 20
    one_list = Retriever(trained.run, similar="film", index="IVF4,Flat", probes=1)
    assert 0 < len(one_list.search(["f0"], 300)[0]) < 299


def test_every_start_of_a_merged_list_is_in_proportion():
    rankings = [[(100 * cluster + n, 0) for n in range(50)] for cluster in range(3)]
    merged = [row for row, _ in interleave(rankings, {0: 0.6, 1: 0.3, 2: 0.1}, [1], 50)]
    for top in (10, 20, 50):
        shares = Counter(row // 100 for row in merged[:top])
        assert shares == {0: 6 * top // 10, 1: 3 * top // 10, 2: top // 10}
    assert [row for row in merged if row < 100][:3] == [0, 2, 3]
    overlapping = [[(1, 0), (2, 0)], [(1, 0), (3, 0), (4, 0), (5, 0)]]
    assert [row for row, _ in interleave(overlapping, {0: 0.5, 1: 0.5}, [], 9)] == [1, 3, 2, 4, 5]


@pytest.mark.parametrize(("scoring", "index"), [("translation", None), ("transe", "Flat")])
def test_a_mixture_draws_from_each_taste_also_for_a_newcomer(scoring, index, runs):
    trained = runs[scoring]
    likes = [("newcomer", film) for film in ("f8", "f0", "f1", "f4", "brand new")] + LIKES[::-1]
    write("newer.txt", likes=likes, follows=FOLLOWS)
    known = Edges("newer.txt", relations=RELATIONS, held_out=0)
    retriever = Retriever(trained.run, "likes", known=known, clusters=GENRES, index=index)
    assert list(retriever.mixture("u1").values()) == [0.75, 0.25]

    expected = []
    for genre, places in ((0, 6), (1, 2)):
        members = [film for _, film in likes if film in FILMS[genre::GENRES]]
        centre = torch.stack([trained.vectors[film] for film in members]).mean(0)
        unknown = {film: trained.vectors[film] for film in FILMS if ("u1", film) not in LIKES}
        if scoring == "transe":
            scores = {film: -(centre - row).norm().item() for film, row in unknown.items()}
        else:
            query = centre + trained.vectors["likes"]
            scores = {film: (query @ row).item() for film, row in unknown.items()}
        expected += best_of(scores, places)
    mixed, newcomer, without_edges = retriever.search(["u1", "newcomer", "u19"], 8)
    assert_lists([sorted(mixed), without_edges], [sorted(expected), trained.best("u19", 8)])
    assert newcomer == mixed
    strongest = Retriever(trained.run, "likes", known=known, clusters=GENRES, components=1)
    assert list(strongest.mixture("u1").values()) == [1]


def test_recall_is_the_mean_share_of_held_out_edges(trained, capfd):
    wanted = defaultdict(set)
    for user, film in HELD_OUT[:-1]:
        wanted[user].add(film)
    retriever = Retriever(trained.run, "likes", known=trained.edges, clusters=GENRES)
    lists = {
        "single": [trained.best(user, 50) for user in wanted],
        "mixture": retriever.search(list(wanted), 50),
    }
    found = retriever.recall(HeldOut(trained.edges.graph))
    for kind, own in lists.items():
        expected = {"entities": len(wanted)}
        for top in (10, 20, 50):
            pairs = zip(own, wanted.values(), strict=True)
            shares = [len(films & dict(best[:top]).keys()) / len(films) for best, films in pairs]
            expected[f"recall@{top}"] = sum(shares) / len(shares)
        assert found[kind] == pytest.approx(expected) and expected["recall@50"] > 0
    words = ["neighbours", trained.run, "--relation=likes", "--recall=validation", "--clusters=4"]
    capfd.readouterr()
    assert main([*words, "--json"]) == 0
    assert json.loads(capfd.readouterr().out) == found


def test_the_command_takes_a_file_of_ids_or_all_of_them(trained, capfd):
    Path("ids.txt").write_bytes(" u2\r\n\r\nu1\r\n".encode("utf-16"))
    words = ["neighbours", trained.run, "--relation=likes", "--top=2"]
    assert main([*words, "--from=ids.txt", "--new"]) == 0
    lines = [line.split("\t")[:2] for line in capfd.readouterr().out.splitlines()]
    assert lines == [[user, film] for user in ("u2", "u1") for film, _ in trained.best(user, 2)]
    first, second = trained.best("u19", 2)
    write("seen.txt", likes=[("u19", first[0])])
    assert main([*words, "--all", "--json", "--edges=seen.txt", "--index=Flat"]) == 0
    lists = {own["entity"]: own for own in map(json.loads, capfd.readouterr().out.splitlines())}
    assert sorted(lists) == sorted(USERS) and lists["u19"]["neighbours"][0]["id"] == second[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--relation=likes", "Give either ENTITY"),
        ("u1 --all", "Give either ENTITY"),
        ("f1 --similar", "Name a type. The run has: user, film."),
        ("f1 --type=film", "no effect without --similar"),
        ("f1 --similar --type=film --reverse", "Similarity compares"),
        ("u1 --relation=likes --index=PQ3", "'PQ3' for the 300 vectors of film, whose width is 8"),
        ("u1 --relation=likes --index=nonsense", "could not parse index string"),
        ("u1 --relation=follows --index=PQ4", "at least as large as number of clusters"),
        ("u1 --relation=likes --index=Flat --probes=2", "'Flat' has no IVF"),
        ("u1 --relation=likes --probes=2", "no effect without an index"),
        ("u1 --relation=likes --components=2", "no effect without clusters"),
        ("u1 --relation=likes --clusters=301", "lead to only 300 entities"),
        ("nobody --relation=likes --clusters=2", "has no 'nobody'"),
        ("--relation=follows --recall=validation", "No entity of the run has a held-out edge"),
        ("--relation=likes --recall=test", "There are no test edges"),
    ],
)
def test_requests_that_do_not_fit_are_refused(words, message, trained, capfd):
    assert main(["neighbours", trained.run, *words.split()]) == 2
    assert message in capfd.readouterr().err


def test_only_an_index_and_mixtures_need_faiss(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert len(Retriever(trained.run, "likes").search(USERS)) == len(USERS)
    with pytest.raises(oarlock.InputError, match="needs the 'retrieval' extra"):
        Retriever(trained.run, "likes", index="Flat")
