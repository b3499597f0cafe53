"""Star graphs: their making, their files and the recipe."""

import hashlib
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.files import write
from support.processes import command, records
from tokenizers import Tokenizer

import oarlock
from oarlock.recipes.bst import network
from oarlock.recipes.stargraph import FindThePath, files, star_graphs
from oarlock.recipes.stargraph.notation import EXAMPLE, GraphLine, Notation
from oarlock.settings import load_settings

TINY = ["vars.path_length=3", "vars.labels=10", "model.width=16", "model.depth=1", "batch.size=8"]
TINY += ["evaluate.samples=16"]


def lines(graphs, count=None):
    batch = graphs.__getitems__(list(range(count or len(graphs))))
    return [graphs.describe({"tokens": row}) for row in batch["tokens"]]


def write_graphs(train, validation, **sizes):
    for split, count in (("train", train), ("validation", validation)):
        written = lines(star_graphs(None, split, **sizes), count)
        write(f"graphs/{split}.txt", "".join(f"{line}\n" for line in written))


def edge_sets(texts):
    return {frozenset(text.partition("/")[0].split("|")) for text in texts}


@pytest.mark.parametrize(("arms", "nodes", "labels"), [(2, 4, 16), (5, 5, 50), (1, 2, 9)])
def test_a_sample_is_a_star_with_a_path_along_one_whole_arm(arms, nodes, labels):
    graphs = star_graphs(arms=arms, path_length=nodes, labels=labels)
    for line in map(GraphLine.parse, lines(graphs, 100)):
        parents, children = zip(*line.edges, strict=True)
        assert len({*parents, *children}) == 1 + len(line.edges) == 1 + arms * (nodes - 1)
        assert parents.count(line.path[0]) == arms
        assert len(set(parents)) == 1 + arms * (nodes - 2)
        assert line.answer == line.path
        assert len(line.path) == nodes
    sample = graphs[0]
    facts = graphs.facts
    assert (len(sample["tokens"]), facts["vocabulary"]) == (facts["length"], labels + 4)
    scored = facts["tokenizer"].decode(sample["labels"][facts["context_length"] :].tolist())
    assert scored == lines(graphs, 1)[0].partition("=")[2] + "<|endoftext|>"


def test_neither_a_label_nor_the_order_of_edges_gives_the_answer_away():
    found = list(map(GraphLine.parse, lines(star_graphs(), 4000)))
    places = Counter(line.edges.index(line.path[:2]) for line in found)
    seconds = Counter(line.path[1] for line in found)
    assert list(places.values()) == pytest.approx([4000 / 6] * 6, rel=0.15)
    assert list(seconds.values()) == pytest.approx([4000 / 10] * 10, rel=0.25)


def test_a_graph_depends_on_its_number_alone():
    graphs = star_graphs()
    assert torch.equal(graphs.__getitems__([9, 2**29, 4])["tokens"][1], graphs[2**29]["tokens"])


def test_validation_graphs_are_never_trained_on_in_any_order():
    train, validation = (
        edge_sets(lines(star_graphs(split=split, path_length=3, labels=5, seed=seed), 2000))
        for seed, split in enumerate(("train", "validation"))
    )
    assert not train & validation
    assert len(train | validation) == 60  # All that there are.


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("\n" + text.replace("\n", "\r\n \r\n")).encode("utf-16"),
        lambda text: text.replace(",", ", ").replace("|", " | ").replace("\n", "\t\r").encode(),
    ],
)
def test_files_read_as_they_were_written_however_they_were_saved(saved):
    write_graphs(30, 7)
    for file in Path("graphs").iterdir():
        file.write_bytes(saved(file.read_text()))
    for split, count in (("train", 30), ("validation", 7)):
        assert lines(star_graphs(Path("graphs"), split)) == lines(star_graphs(None, split), count)


@given(st.lists(st.tuples(st.integers(0, 24), st.sampled_from("12479,|/=")), max_size=3))
def test_a_block_is_parsed_at_once_only_if_each_line_would_be(changes):
    characters = list(EXAMPLE)
    for place, character in changes:
        characters[place] = character
    lines = [EXAMPLE, "".join(characters)]
    reader = files._GraphReader(print)
    try:
        expected = reader._parse_each(lines, Path(), 1).tolist()
    except oarlock.InputError:
        expected = None
    found = reader._parse_at_once("\n".join(lines))
    assert expected == (None if found is None else found.tolist())


def test_a_file_is_parsed_once_in_blocks_and_again_when_it_changes(monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_LINES", 16)
    parsed = []
    parse = GraphLine.parse
    monkeypatch.setattr(GraphLine, "parse", lambda text: parsed.append(text) or parse(text))
    written = lines(star_graphs(labels=300, held_out=0), 500)
    written.sort(key=lambda line: max(max(parse(line).edges, key=max)))  # Labels turn up late.
    file = write("all.txt", "\n".join(written))
    graphs = star_graphs(file, held_out=0)
    assert lines(graphs) == written
    assert parsed == written[:16]
    assert len(star_graphs(file, held_out=0, count=9)) == 9
    assert len(parsed) == 16
    # A worker process gets the name of the table, and not its rows.
    assert not any(isinstance(value, np.memmap) for value in graphs._table.__getstate__().values())
    assert lines(pickle.loads(pickle.dumps(graphs))) == written
    write("all.txt", "\n".join(written[1:]))
    assert lines(star_graphs(file, held_out=0)) == written[1:]


@pytest.mark.parametrize("count", [None, 1])
def test_the_fingerprint_is_the_one_that_released_checkpoints_have(count):
    file = write("two.txt", "5,30|5,7/5,7=5,7\n7,5|7,30/7,5=7,5\n")
    edges = [[0, 2, 0, 1], [1, 0, 1, 2]][:count]
    paths = [[0, 1], [1, 0]][:count]
    content = b"".join(np.array(part, np.int64).tobytes() for part in ([5, 7, 30], edges, paths))
    found = star_graphs(file, held_out=0, count=count).fingerprint()
    assert found == hashlib.sha256(content).hexdigest()


def test_one_file_is_split_by_graph_and_sets_the_sizes():
    written = lines(star_graphs(arms=3, path_length=2, labels=6, held_out=0), 300)
    written = [line.replace("5", "500") for line in written]
    file = write("all.txt", "\n".join(written))
    train, validation = (star_graphs(file, split) for split in ("train", "validation"))
    assert sorted(lines(train) + lines(validation)) == sorted(written)
    assert not edge_sets(lines(train)) & edge_sets(lines(validation))
    assert [train.facts[name] for name in ("vocabulary", "length", "context_length")] == [
        10,
        15,
        12,
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("edges/source,goal=path", "an edge is 'edges'"),
        ("7,2|4,9|4,7|9,1", "it has no '/'"),
        ("7,2|4,9,3|4,7|9,1/4,2=4,7,2", "an edge is '4,9,3'"),
        ("7,2|4,9|4,7|9,1/4=4,7,2", "the source and goal is '4'"),
        ("7,2|4,9|4,7|9,1/4,2=", "it has no path"),
        ("7,2|4,9|4,7|9,1/4,2=4,9,1", "the path is 4,9,1, but the edges give 4,7,2"),
        ("7,2|2,7|4,9|9,1/4,2=4,7,2", "no edges lead from the source 4 to the goal 2"),
        ("7,2|4,9|4,7|9,2/4,2=4,7,2", "two edges lead to 2"),
        ("7,2|4,9|4,7|2,4/4,4=4,7,4", "the path is 4,7,4, but the edges give 4"),
        ("7,4|4,9|4,7|9,1/4,4=4,7,4", "the path is 4,7,4, but the edges give 4"),
        ("7,2|4,9|4,7|9,/4,2=4,7,2", "an edge is '9,'"),
        (f"7,2|4,9|4,7|9,{10**19}/4,2=4,7,2", "an edge is '9,1000"),
        ("7,2|4,7/4,2=4,7,2", "it has 2 edges and a path of 3 nodes, but the first graph has 4"),
    ],
)
@pytest.mark.parametrize("block_lines", [1, 100])
def test_a_bad_line_is_refused_with_its_place_and_cause(line, message, block_lines, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_LINES", block_lines)
    file = write("graphs.txt", f"{EXAMPLE}\n\n{line}\n")
    with pytest.raises(oarlock.InputError, match=f"graphs.txt, line 3: {message}"):
        star_graphs(file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": 6}, "7 nodes, so 6 labels are too few"),
        ({"split": "validation", "arms": 1, "path_length": 2, "labels": 2}, "too few graphs"),
        ({"path": Path("empty.txt")}, "holds no graphs"),
        ({"path": Path("one.txt"), "split": "validation", "held_out": 0}, "None of the 1 graphs"),
    ],
)
def test_data_that_cannot_serve_is_refused(arguments, message):
    write("empty.txt", "\n")
    write("one.txt", EXAMPLE)
    with pytest.raises(oarlock.InputError, match=message):
        star_graphs(**arguments)


def model_and_task(graphs, **changes):
    facts = graphs.facts
    sizes = {n: facts[n] for n in ("vocabulary", "end_of_text", "length", "context_length")}
    torch.manual_seed(0)
    model = network(**sizes, width=16, depth=1, min_gap=2, init_std=0.2, **changes)
    return model, FindThePath(facts["tokenizer"], facts["prompt"])


@pytest.mark.parametrize("kind", ["belief", "forward", "fim"])
def test_path_accuracy_is_that_of_greedy_decoding(kind):
    graphs = star_graphs(arms=2, path_length=2, labels=4, held_out=0, count=24)
    (model, task) = model_and_task(graphs, kind=kind)
    batch = graphs.__getitems__(list(range(24)))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    accuracy = 0
    for _ in range(100):
        optimizer.zero_grad()
        scores = task(model.eval()(**batch), batch)
        if (accuracy := scores["path_accuracy"].total) >= 6:
            break
        scores["loss"].total.backward()
        optimizer.step()
    with torch.no_grad():
        decoded = [list(task.generate(model, line))[-1] for line in lines(graphs)]
    assert 6 <= accuracy == sum(record["correct"] for record in decoded) < 24


@pytest.mark.parametrize(
    ("answer", "options", "path"),
    [
        ("", {}, "?,?,?"),
        ("=4,7,2", {"reverse": True}, "?,?,?"),
        ("= 4", {"goal": "2"}, "4,?,2"),
        ("=", {"mode": "plan"}, "?,?,2"),
        ("=", {"mode": "plan", "reverse": True}, "4,?,?"),
    ],
)
def test_a_prompt_is_a_line_with_any_part_of_its_answer(answer, options, path):
    model, task = model_and_task(star_graphs(path_length=3, labels=10))
    # Only label 0 has any chance.
    model.head.vocabulary.register_forward_hook(lambda _, __, y: y + 99 * (torch.arange(14) == 0))
    question = EXAMPLE.partition("=")[0]
    with torch.no_grad():
        *pieces, record = task.generate(model, question + answer, **options)
    assert "".join(pieces) == f"{question}={path.replace('?', '0')}"
    assert (record["path"], record["correct"]) == (path.replace("?", "0"), False)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Once upon a time", "it has no '/'"),
        ("7,2|4,7/4,2=", "The prompt has 2 edges"),
        (EXAMPLE.replace("9", "19"), "19 is none of the data's 10 labels"),
    ],
)
def test_a_prompt_that_does_not_fit_is_refused(prompt, message):
    model, task = model_and_task(star_graphs(path_length=3, labels=10))
    with pytest.raises(oarlock.InputError, match=message):
        next(task.generate(model, prompt))


def test_the_recipe_trains_on_files_and_generates_on_shards():
    write_graphs(50, 16, path_length=3)
    command("train", "stargraph", *TINY, "data.path=graphs", "steps=3", "mesh.shard=2")
    assert 0 <= records("runs/stargraph", "validation")[-1]["path_accuracy"] < 0.5
    done = command("generate", "runs/stargraph", "--prompt", EXAMPLE, "--mode", "plan", "--json")
    assert json.loads(done.stdout)["path"].endswith("2")
    oarlock.export("runs/stargraph", "export")
    assert json.loads(Path("export/shape.json").read_text())["context_length"] == 15
    exported = Tokenizer.from_file("export/tokenizer.json").encode(EXAMPLE).ids
    assert exported == Notation(range(10)).encode(EXAMPLE).tolist()


@pytest.mark.long
@pytest.mark.parametrize("layout", ["mesh.replicate=2", "mesh.shard=2"])
@pytest.mark.parametrize("recipe", ["stargraph", "bst"])
def test_the_recipes_pass_their_check(recipe, layout):
    command("check", recipe, layout)


def test_the_papers_variant_has_the_authors_settings():
    settings = load_settings("stargraph-paper")
    facts = settings.data.train.build().facts
    with torch.device("meta"):
        model = settings.model.build(facts=facts)
    assert (facts["vocabulary"], facts["context_length"]) == (54, 20 * 3 + 3)
    assert (len(model.prefixes.blocks), len(model.suffixes.blocks)) == (6, 6)
    assert model.head.down.weight.shape == (2 * 768, 16 * 768 // 3)
    assert (settings.steps, settings.clip, model.loss_mean) == (5000, None, "sequences")
    assert (model.prefixes.mixer, model.prefixes.looped) == (None, None)
