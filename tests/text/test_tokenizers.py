"""Tokenizers, and the files that they save."""

import pickle

import pytest
from transformers import AutoTokenizer

import oarlock
from oarlock.text.tokenizers import Bytes, Characters, Subwords, load_tokenizer

TEXT = "Un café , s\u2019il vous plaît .\n\n\t 猫 \U0001f6a3\x7f\xad<|endoftext|> again"
KINDS = {
    "bytes": Bytes,
    "characters": lambda: Characters(TEXT),
    "characters of documents": lambda: Characters(TEXT, ends_texts=True),
    "bpe": lambda: Subwords.train([TEXT] * 3, 280),
}


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_the_same_tokenizer(kind):
    ours = pickle.loads(pickle.dumps(KINDS[kind]()))
    ours.save("saved")
    theirs = AutoTokenizer.from_pretrained("saved")
    ids = ours.encode(TEXT).tolist()
    assert theirs.encode(TEXT) == [ours.start] * (ours.start is not None) + ids
    assert theirs.decode(ids) == ours.decode(ids) == TEXT
    for again in (load_tokenizer("saved"), load_tokenizer("saved/tokenizer.json")):
        for name in ("size", "start", "end_of_text", "stops", "has_chat_template"):
            assert getattr(again, name) == getattr(ours, name)
        assert list(again.encode_batch([TEXT])[0]) == ids


def test_what_cannot_be_done_is_named(tmp_path):
    with pytest.raises(oarlock.InputError, match="no character 'z'"):
        Characters("abc").encode("abz")
    with pytest.raises(oarlock.InputError, match="no chat template"):
        Bytes().chat_prompt([])
    with pytest.raises(oarlock.InputError, match="Cannot load the tokenizer"):
        load_tokenizer(tmp_path)
