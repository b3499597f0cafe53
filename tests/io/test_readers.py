"""Records from files as people save them, and messages for those that cannot be read."""

import gzip
import json
from pathlib import Path
from unittest import mock

import pytest
import yaml
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support.texts import COMPRESSORS, json_lines, save, save_records, table

import oarlock
from oarlock.io.records import streams
from oarlock.io.records.streams import MAX_RECORD_CHARACTERS
from oarlock.settings.reading.formats import read_settings_file
from oarlock.text import find_files, read_records

AWKWARD = st.sampled_from("\n\t ,;|\"'\\[]{}\u2028\u2029\x85\x0c\ufeffé猫\U0001f6a3ab")
TEXTS = st.text(AWKWARD | st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12)
RECORDS = st.lists(
    st.fixed_dictionaries({"id": st.from_regex(r"0?[0-9]{1,19}", fullmatch=True), "text": TEXTS}),
    min_size=1,
    max_size=5,
)
SAVINGS = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        "newline": st.sampled_from(["\n", "\r\n", "\r"]),
    }
)


def values(path, *fields, **options):
    return [record.values for record in read_records(path, fields or ["text"], **options)]


def as_json(records, draw):
    if draw(st.booleans()):
        return "data.json", json.dumps(records, indent=draw(st.sampled_from([None, 1])))
    gap = draw(st.sampled_from(["", "\n", " \n\n"]))
    return "data.jsonl", gap.join(json_lines([record], draw(st.booleans())) for record in records)


def as_table(records, draw):
    title = draw(st.sampled_from(["", "Stories, 2024\n\n", "sep=;\n", "Export;;\n;;\n"]))
    return "data.csv", title + table(records, draw(st.sampled_from(",;\t|")))


@pytest.mark.parametrize("writer", [as_json, as_table])
@given(records=RECORDS, saving=SAVINGS, block=st.sampled_from([1, 3, 7, 4096]), data=st.data())
def test_records_are_the_same_however_they_were_saved(writer, records, saving, block, data):
    spell = data.draw(st.sampled_from([str, str.upper, " {} ".format]))
    name, text = writer([{spell(k): v for k, v in r.items()} for r in records], data.draw)
    text = text.removesuffix("\n") + data.draw(st.sampled_from(["", "\n", "\n\n\n"]))
    path = save(name + data.draw(st.sampled_from(list(COMPRESSORS))), text, **saving)
    with mock.patch.object(streams, "_BLOCK_BYTES", block):
        assert values(path, "id", "text") == records


@settings(max_examples=10)
@given(RECORDS)
def test_parquet_gives_its_records(records):
    assert values(save_records("data.parquet", records), "ID", "text") == [
        {"ID": record["id"], "text": record["text"]} for record in records
    ]


@given(st.binary(max_size=40) | st.text(AWKWARD).map(str.encode), st.sampled_from(["csv", "json"]))
def test_any_content_is_read_or_refused_by_name(content, suffix):
    try:
        values(save(f"data.{suffix}", {"csv": b"text,id\n", "json": b"["}[suffix] + content))
    except oarlock.InputError as error:
        assert f"data.{suffix}, line " in str(error)


def test_a_mark_crlf_and_a_paragraph_separator_leave_json_lines_the_same():
    Path("data.jsonl").write_bytes(b'\xef\xbb\xbf{"text": "a\xe2\x80\xa9b"}\r\n{"text": "c"}\r\n')
    assert values("data.jsonl") == [{"text": "a\u2029b"}, {"text": "c"}]


@pytest.mark.parametrize("name", ["ids.parquet", "ids.jsonl"])
def test_large_ids_are_exact_and_a_null_is_located(name):
    records = read_records(
        save_records(name, [{"id": n} for n in (1, 2, 3, 2**53 + 1, None)]), ["id"]
    )
    assert [next(records).values["id"] for _ in range(4)] == [1, 2, 3, 2**53 + 1]
    with pytest.raises(oarlock.InputError, match=f"{name}, (row|line) 5: 'id' is null"):
        next(records)


def test_an_object_may_hold_the_records_in_its_only_list():
    records = [{"text": "a"}, {"text": "b"}]
    assert values(save("a.json", json.dumps({"version": 2, "data": records}))) == records
    with pytest.raises(oarlock.InputError, match="It has: 'train', 'test'"):
        values(save("a.json", json.dumps({"train": records, "test": records})))


def test_tabs_need_no_quoting_and_no_header():
    path = save("triples.txt", '007\t"a" b\t1.50\n"open\tc\td\n\ne\tf\tg')
    assert [list(v.values()) for v in values(path, "head", "relation", "tail", header=False)] == [
        ["007", '"a" b', "1.50"],
        ['"open', "c", "d"],
        ["e", "f", "g"],
    ]


def test_a_lone_column_keeps_its_commas():
    path = save("data.csv", 'Text\nwell, well; well\n"a ""b""\nc"\n')
    assert values(path) == [{"text": "well, well; well"}, {"text": 'a "b"\nc'}]


def test_a_space_after_the_delimiter_is_text_unless_the_header_has_one():
    assert values(save("a.csv", 'id, text\n1, "a, b"\n2, c')) == [{"text": "a, b"}, {"text": "c"}]
    assert values(save("a.csv", "id,text\n2, c")) == [{"text": " c"}]


def test_joined_files_are_read_to_the_end():
    part = b'\xef\xbb\xbf{"text": "a"}\n'
    for suffix, compress in COMPRESSORS.items():
        Path(f"data.jsonl{suffix}").write_bytes(compress(part) * 3)
        assert len(values(f"data.jsonl{suffix}")) == 3, suffix


@pytest.mark.parametrize(
    "content",
    [
        'a,b\n1,2\n\ufeff"A",b\n3,4\n',
        "a,b\n1,2\nb,a\n4,3\n",
        "a, b, 2024\nid,a,b\n0,1,2\n0,3,4\n",
    ],
)
def test_later_headers_and_titles_with_a_fields_name_are_no_records(content):
    Path("data.csv").write_text(content)
    assert values("data.csv", "a", "b") == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]


def test_quotes_in_different_rows_of_an_unquoted_table_do_not_join_them():
    rows = values(save("a.tsv", 'id\ttext\n1\t"It began\n2\tsecond\n3\ta nail of 5"\n'))
    assert [row["text"] for row in rows] == ['"It began', "second", 'a nail of 5"']


def test_what_lies_above_a_header_is_reported(caplog):
    values(save("data.csv", "Stories\n\nid,text\n1,a\n"))
    assert "the header is on line 3" in caplog.text and "'Stories'" in caplog.text


LINES = b'{"text": "a"}\n' * 5000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{}', "line 3: .*ends within a string"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: there is no field 'text'.*'body'"),
        ("a.jsonl", b'{"text": "a"}\n7\n', "line 2: 7 is not a JSON object"),
        ("a.jsonl", '{"text": "é"}\n{"text": "'.encode() + b'\xe9"}', "line 2: not text in UTF-8"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}\n', "line 3: .*ends within the array"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2: .*Expecting ','"),
        ("a.json", b'{"text": ' + b"[" * 10**5, "line 1: not valid JSON"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: the row has 3 fields, and should have 2"),
        ("a.csv", b'id,text\n1,"a\nb"\n2\n', "line 4: the row has 1 fields"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: a quote is not closed"),
        ("a.csv", b"id;body\n1;a\n", "line 1: there is no field 'text'. It has: 'id', 'body'"),
        ("a.csv", b"Text,TEXT\na,b\n", "line 1: 2 fields are named 'text'"),
        ("a.csv", "text\na\n".encode("utf-16-le"), "line 1: not text, but NUL"),
        ("a.csv", b"PK\3\4", "zip archive or an Office file"),
        ("a.jsonl.gz", gzip.compress(LINES, mtime=0)[:-9], "cut short"),
        ("a.jsonl.zst", zstandard.compress(LINES)[:-3], "cut short"),
        ("a.jsonl", gzip.compress(LINES, mtime=0), "End its name with .gz"),
        ("a.jsonl.gz", LINES, "take .gz off its name"),
        ("a.csv", b"1,a\n2,b\n3,text\n4,c\n", "line 3: is this the header"),
        ("a.parquet", b"PAR1", "as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_file_and_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(oarlock.InputError, match=f"{name}.*{message}"):
        values(name)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'\n{"text": "'), ("a.csv", b'text\n"'), ("a.tsv", b"text\n")]
)
def test_an_endless_record_is_refused_at_the_limit(name, start):
    filler = b"a" * 1023 + (b"\n" if name == "a.csv" else b"a")
    frame = zstandard.compress(filler * 2**14)
    read = []
    content = zstandard.compress(start) + frame * (100 * MAX_RECORD_CHARACTERS >> 24)
    Path(f"{name}.zst").write_bytes(content)
    with pytest.raises(oarlock.InputError, match=f"{name}.zst, line 2: .* limit of 33,554,432"):
        values(f"{name}.zst", watcher=streams.ReadCallbacks(read.append))
    assert sum(read) < len(content) / 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_files_get_the_same_tolerance(encoding):
    untidy = "\nExtends: lm\n\nSTEPS: 7\nvars: {Name: café}\nData:\n  Train: {Type: 'a:B', Path: C}"
    clean = "extends: lm\nsteps: 7\nvars: {Name: café}\ndata:\n  train: {type: 'a:B', Path: C}\n"
    assert read_settings_file(save("a.yaml", untidy, encoding, "\r\n")) == yaml.safe_load(clean)
    with pytest.raises(oarlock.InputError, match="'steps' is repeated"):
        read_settings_file(save("a.yaml", "steps: 1\nSteps: 2"))


def found(source):
    return [[f"{file.path} {file.format}" for file in files] for files in find_files(source)]


@pytest.mark.parametrize(
    ("names", "train", "validation"),
    [
        ("train.jsonl test.jsonl README.md", ["train.jsonl json"], ["test.jsonl json"]),
        ("train/a.csv.gz val/a.csv test/a.csv", ["train/a.csv.gz csv"], ["val/a.csv csv"]),
        ("train.bin val.bin input.txt meta.pkl", ["train.bin tokens"], ["val.bin tokens"]),
        ("w.train.raw w.valid.raw w.test.raw", ["w.train.raw text"], ["w.valid.raw text"]),
        (
            "data.jsonl.txt validation.jsonl test.jsonl",
            ["data.jsonl.txt json"],
            ["validation.jsonl json"],
        ),
        (
            "train/dev_diary.md val/b.md test/a_train.md",
            ["train/dev_diary.md text"],
            ["val/b.md text"],
        ),
        ("a.bin a.idx", ["a.bin tokens"], []),
        ("b.parquet a.txt LICENSE .git/x.txt", ["a.txt text", "b.parquet parquet"], []),
        ("p.json test.py train.py", ["p.json text", "test.py text", "train.py text"], []),
        ("a.jsonl b.rst", ["a.jsonl json", "b.rst text"], []),
        ("cooking.txt dog-training.txt", ["cooking.txt text", "dog-training.txt text"], []),
        ("cooking.txt driving-test.txt", ["cooking.txt text", "driving-test.txt text"], []),
        ("stories.txt test.txt", ["stories.txt text"], ["test.txt text"]),
        ("a.txt a_val.txt b.txt", ["a.txt text", "b.txt text"], ["a_val.txt text"]),
        ("constraints.txt latest.txt", ["constraints.txt text", "latest.txt text"], []),
    ],
)
def test_a_folder_gives_its_splits_and_formats(names, train, validation):
    for name in names.split():
        save(Path("d", name), "some text")
    assert found("d") == [[f"d/{file}" for file in files] for files in (train, validation)]


def test_globs_links_and_brackets():
    for name in ("d/x/a.txt", "d/b.txt", "d/c.md", "e/[1].txt"):
        save(name, "some text")
    assert found("d/**/*.txt")[0] == ["d/b.txt text", "d/x/a.txt text"]
    assert found("e/[1].txt")[0] == ["e/[1].txt text"]
    Path("e/linked").symlink_to("../d/x")
    Path("e/loop").symlink_to(".")
    assert found("e")[0] == ["e/[1].txt text", "e/linked/a.txt text"]
    with pytest.raises(oarlock.InputError, match=r"no file or folder d/\*\.csv"):
        found("d/*.csv")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.txt valid.txt all.txt", r"Is d/all.txt for training\?"),
        ("stories.jsonl blind_test.jsonl", r"Is d/blind_test.jsonl held out"),
        ("a.bin b.txt", "a.bin is named as token ids, and d/b.txt is not"),
    ],
)
def test_a_folder_whose_names_leave_a_doubt_is_refused(names, message):
    for name in names.split():
        save(Path("d", name), "some text")
    with pytest.raises(oarlock.InputError, match=message):
        found("d")


def test_a_validation_path_settles_the_doubt():
    for name in ("train.txt", "valid.txt", "more.txt"):
        save(Path("d", name), name)
    train, held = find_files("d", validation="d/valid.txt")
    assert [file.path.name for file in train + held] == ["more.txt", "train.txt", "valid.txt"]
