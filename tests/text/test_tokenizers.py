"""Tokenizers, and the files that they save."""

import pickle

import pytest
import tokenizers
from transformers import AutoTokenizer

import oarlock
from oarlock.text import text_pieces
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


def test_a_bare_file_with_marked_subwords_ends_its_texts_and_decodes_them_whole():
    text = " Unheard-of ## tags, #1 and a##b### Answer<|eos|>"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=10,
        special_tokens=["<|pad|>", "<|eos|>", "### Answer"],
        continuing_subword_prefix="##",
    )
    backend.train_from_iterator([text], trainer)
    backend.save("tokenizer.json")
    ours = load_tokenizer("tokenizer.json")
    ids = ours.encode(text).tolist()
    assert ids == backend.encode(text).ids
    assert "U##n##h" in backend.decode(ids)
    assert "".join(text_pieces(ours, ids)) == text
    ours.save("saved")
    assert AutoTokenizer.from_pretrained("saved").decode(ids) == text
    for tokenizer in (ours, load_tokenizer("saved"), pickle.loads(pickle.dumps(ours))):
        assert (tokenizer.end_of_text, tokenizer.stops, tokenizer.decode(ids)) == (1, {1}, text)
        assert tokenizer.fingerprint == ours.fingerprint


def test_what_cannot_be_done_is_named(tmp_path):
    with pytest.raises(oarlock.InputError, match="no character 'z'"):
        Characters("abc").encode("abz")
    with pytest.raises(oarlock.InputError, match="no chat template"):
        Bytes().chat_prompt([])
    with pytest.raises(oarlock.InputError, match="Cannot load the tokenizer"):
        load_tokenizer(tmp_path)
