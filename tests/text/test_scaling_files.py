"""The token files and the chat files of Aleph Alpha's scaling."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from support.chats import chat_of, scored, tokenizer
from support.scaling_files import save_scaling_tokens
from support.texts import ids_of, save
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import oarlock
from oarlock.text import Chat, Corpus
from oarlock.text.tokenizers import Pretrained

DOCUMENTS = [[5, 300, 7], [1, 256], [9, 8, 7, 6, 1]]
IDS = [token for document in DOCUMENTS for token in document]


def opened(path, **arguments):
    return Corpus(path, **{"length": 9, "vocabulary": 70001, "held_out": 0} | arguments)


@pytest.mark.parametrize("types", [("int32", "int64"), ("uint16", "int32"), ("int64", "uint64")])
@pytest.mark.parametrize("path", ["d/v1.2", "d/v1.2.bin", "d/v1.2.idx", "d/v1.2.meta.json", "d"])
def test_token_files_are_read_under_any_of_their_names(path, types):
    save_scaling_tokens("d/v1.2", DOCUMENTS, *types)
    # scaling leaves these beside the data that it has trained on.
    save_scaling_tokens("d/v1.2_index_cache_decoder_dataset_seed_42_seq_len_64", [[0, 0, 3]])
    assert ids_of(pickle.loads(pickle.dumps(opened(path)))) == IDS


def test_the_index_gives_the_documents():
    corpus = opened(save_scaling_tokens("tokens", DOCUMENTS), confine=True)
    assert corpus[0]["positions"].tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 3]
    assert corpus[0]["labels"].tolist() == [300, 7, -100, 256, -100, 8, 7, 6, 1]


def edit_meta(**changes):
    path = Path("tokens.meta.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edit_meta(dtype="float32"), "types of integers"),
        (lambda: edit_meta(dtype="uint16"), "20 bytes more than the 10 ids"),
        (lambda: edit_meta(dtype="int64"), "tokens.bin is cut short"),
        (lambda: edit_meta(document_count=4), "tokens.idx is cut short"),
        (lambda: edit_meta(document_count=2), "longer than the 2 documents"),
        (lambda: save("tokens.meta.json", "{"), "should be a JSON object"),
        (lambda: Path("tokens.meta.json").unlink(), "tokens.meta.json has to lie beside it"),
        (lambda: Path("tokens.idx").unlink(), "tokens.idx is missing"),
        (lambda: np.array([0, 3, 4, 1, 5, 5]).tofile("tokens.idx"), "do not follow one another"),
    ],
)
def test_damaged_token_files_are_refused(damage, message):
    path = save_scaling_tokens("tokens", DOCUMENTS)
    damage()
    with pytest.raises(oarlock.InputError, match=message):
        opened(path)


def test_verifying_reads_the_whole_index():
    path = save_scaling_tokens("tokens", [[4, 5]] * 5000)
    pairs = np.fromfile("tokens.idx", "<i8")
    pairs[8001] = 1
    pairs.tofile("tokens.idx")
    with pytest.raises(oarlock.InputError, match="do not follow one another"):
        opened(path).verify()


def line(*pieces):
    return [{"has_loss": has_loss, "type": "text", "content": text} for text, has_loss in pieces]


def test_pieces_are_tokenised_apart_and_joined_without_a_template(caplog):
    texts = ["<go>Say F", "our Six<end>", "And?", " Four"]
    talk = line(*zip(texts, [False, True, False, True], strict=True))
    del talk[2]["has_loss"]
    chat = chat_of([talk, line(("No loss.", False)), line(("Six", True))], pad_to=1)
    ids = [token for text in texts for token in tokenizer().encode(text).tolist()]
    assert ids != tokenizer().encode("".join(texts)).tolist()
    assert chat[0]["tokens"].tolist() == ids[:-1]
    assert scored(chat) == ["our Six<end>", " Four"]
    assert len(chat) == 2
    assert "without the chat template" in caplog.text
    assert "left out: 1. The first is" in caplog.text


@pytest.mark.parametrize("kind", ["normalizer", "metaspace", "byte level"])
def test_only_the_first_piece_gets_a_space_in_front(kind):
    space = "Ġ" if kind == "byte level" else "▁"
    backend = Tokenizer(models.BPE({space: 0, "a": 1, "b": 2}, []))
    if kind == "normalizer":
        stages = [normalizers.Prepend(space), normalizers.Replace(" ", space)]
        backend.normalizer = normalizers.Sequence(stages)
    else:
        stage = pre_tokenizers.Metaspace() if kind == "metaspace" else pre_tokenizers.ByteLevel()
        backend.pre_tokenizer = pre_tokenizers.Sequence([stage])
    inner = Pretrained(PreTrainedTokenizerFast(tokenizer_object=backend))
    chat = chat_of([line(("a", False), ("b a", True))], tokenizer=inner, pad_to=1)
    assert chat[0]["tokens"].tolist() == [0, 1, 2, 0]
    assert chat[0]["labels"].tolist() == [-100, 2, 0, 1]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('[{"type": "image", "content": "a.png"}]', "line 2: piece 1 has the type 'image'"),
        ('[{"content": "a", "has_loss": "false"}]', "has_loss of piece 1 is 'false'"),
        ('[{"content": "a", "hasloss": true}]', "has the key 'hasloss'"),
        ('[{"has_loss": true}]', "the content of piece 1 is null"),
        ('{"messages": []}', "line 2: .* is not a list of pieces"),
        ('[{"content": "a"', "line 2: not a list of pieces in JSON"),
    ],
)
def test_a_faulty_line_is_refused(second, message):
    path = save("chat.jsonl", json.dumps(line(("Four", False), ("Six", True))) + "\n" + second)
    with pytest.raises(oarlock.InputError, match=message):
        Chat(path, tokenizer=tokenizer())


def test_a_system_message_is_refused():
    with pytest.raises(oarlock.InputError, match="system have no effect"):
        chat_of([line(("Four", False), ("Six", True))], system="Be brief.")
