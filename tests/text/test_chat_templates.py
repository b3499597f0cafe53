"""Templates with dates, tools and reasoning give the library's tokens, and lose nothing."""

import datetime

import datasets
import pytest
from support.chats import chat_of, scored, tokenizer
from support.files import write
from support.texts import save_records
from transformers import AutoTokenizer

import oarlock
from oarlock.cli import main
from oarlock.io import pins
from oarlock.text import Chat, HeldOut

ASKING = "{{ '<go>assistant\n' if add_generation_prompt }}"
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
)
TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<go>{{ m.role }}\n{{ m.content or '' }}"
    f"{CALLS}<end>\n{{% endfor %}}{ASKING}"
)
# As Gemma 4 does, it writes a call's result within the model's own turn.
RESULTS_WITHIN = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{% set after_result = not loop.first and messages[loop.index0 - 1].role == 'tool' %}"
    "{% if m.role == 'tool' %}[result {{ m.content }}]{% else %}"
    "{{ '<go>' + m.role + '\n' if not after_result }}{{ m.content or '' }}"
    f"{CALLS}{{{{ '</s>' if m.tool_calls else '<end>\n' }}}}{{% endif %}}{{% endfor %}}"
    "{{ '<go>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
# As Qwen 3 does, it keeps reasoning only in the last turn.
LAST_THOUGHTS = (
    "{% for m in messages %}<go>{{ m.role }}\n"
    "{{ '(' + m.reasoning_content + ')' if loop.last and m.reasoning_content }}"
    f"{{{{ m.content }}}}<end>\n{{% endfor %}}{ASKING}"
)
DATED = "Today is {{ strftime_now('%d %b %Y') }}.\n" + TOOLS
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def with_a_call(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    result = {"role": "tool", "content": "9 feet"}
    messages = [user("Tide?"), assistant("", tool_calls=[call]), result, assistant("High.")]
    return {"messages": messages, "tools": [TIDE]}


def assert_has_the_librarys_tokens(chat, record, index=0):
    chat.tokenizer.save("saved")
    theirs = AutoTokenizer.from_pretrained("saved").apply_chat_template(
        record["messages"], tools=record.get("tools"), return_dict=False
    )
    sample = chat[index]
    ours = [*sample["tokens"].tolist(), int(sample["labels"][-1])]
    assert ours == theirs[: len(ours)] and len(theirs) - len(ours) <= 1


@pytest.mark.parametrize("arguments", [{"pier": 7}, '{"pier": 7}'])
@pytest.mark.parametrize(
    ("template", "end"), [(TOOLS, "<end>"), (DATED, "<end>"), (RESULTS_WITHIN, "</s>")]
)
def test_a_call_is_learnt_as_an_object_and_its_result_never_is(template, end, arguments):
    chat = chat_of([with_a_call(arguments)], tokenizer=tokenizer(template), pad_to=1)
    assert scored(chat) == ['<call>tide {"pier": 7}</call>' + end, "High.<end>"]
    assert_has_the_librarys_tokens(chat, with_a_call({"pier": 7}))


def test_a_template_that_wants_arguments_as_text_gets_json():
    template = TOOLS.replace("arguments | tojson", "arguments")
    chat = chat_of([with_a_call({"pier": "Dover"})], tokenizer=tokenizer(template))
    assert scored(chat)[0] == '<call>tide {"pier": "Dover"}</call><end>'


def test_json_columns_of_datasets_are_read_as_json():
    records = [with_a_call({"pier": 7}), with_a_call({"port": "Dover"})]
    features = {name: datasets.List(datasets.Json()) for name in ("messages", "tools")}
    datasets.Dataset.from_list(records, datasets.Features(features)).to_parquet("chat.parquet")
    chat = Chat("chat.parquet", tokenizer=tokenizer(TOOLS), held_out=0)
    plain = chat_of(records, tokenizer=tokenizer(TOOLS))
    assert [chat.describe(chat[n]) for n in (0, 1)] == [plain.describe(plain[n]) for n in (0, 1)]


def test_the_date_is_that_of_the_first_start_or_of_the_setting():
    record = {"messages": [user("When?"), assistant("Now.")]}
    anew = tokenizer.__wrapped__
    pins.restore({})
    today = chat_of([record], tokenizer=anew(DATED))
    assert f"{datetime.date.today():%d %b %Y}" in today.describe(today[0])
    pins.restore(dict.fromkeys(pins.values, "2024-02-29"))
    resumed = chat_of([record], tokenizer=anew(DATED))
    pins.restore({})
    assert "29 Feb 2024" in resumed.describe(resumed[0])
    given = chat_of([record], tokenizer=anew(DATED), date="2020-01-31")
    assert "31 Jan 2020" in given.describe(given[0])


def thinking(number):
    first = assistant(f"One {number}.", reasoning_content="first")
    return {"messages": [user("A?"), first, user("B?"), assistant("Two.", thinking="second")]}


def test_each_turn_is_learnt_once_and_with_its_reasoning():
    chat = chat_of([thinking(0)], tokenizer=tokenizer(LAST_THOUGHTS))
    found = sorted(scored(chat, n) for n in range(len(chat)))
    assert found == [["(first)One 0.<end>"], ["(second)Two.<end>"]]


def test_the_examples_of_a_conversation_are_held_out_together():
    path = save_records("chat.jsonl", [thinking(n) for n in range(9)])
    train = Chat(path, tokenizer=tokenizer(LAST_THOUGHTS), held_out=0.3)
    for part in (train, HeldOut(train)):
        texts = [part.describe(part[n]) for n in range(len(part))]
        assert {sum(f"One {n}." in text for text in texts) for n in range(9)} == {0, 2}


@pytest.mark.parametrize(
    ("record", "lost"),
    [
        (thinking(0), "the reasoning of message 4"),
        (with_a_call({"pier": 7}), "tools"),
    ],
)
def test_what_a_template_would_drop_is_refused(record, lost):
    template = TOOLS.removeprefix("{{ tools | tojson if tools }}")
    with pytest.raises(oarlock.InputError, match=f"line 1: the chat template leaves out {lost}"):
        chat_of([record], tokenizer=tokenizer(template))


def test_the_date_may_be_typed_on_the_command_line(capfd):
    save_records("chat.jsonl", [with_a_call({"pier": 7})] * 2)
    tokenizer(DATED).save("saved")
    chat = "data.train.type=oarlock.text:Chat", "data.train.path=chat.jsonl"
    more = "data.train.tokenizer=saved", "data.train.held_out=0", "data.train.date=2020-01-31"
    write(
        "run.yaml",
        "model: {type: torch.nn:Identity}\ntask: builtins:max\nsteps: 1\nbatch: {size: 1}",
    )
    assert main(["samples", "run.yaml", *chat, *more]) == 0
    assert "31 Jan 2020" in capfd.readouterr().out
