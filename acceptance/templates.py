"""Takes five conversations through each chat template that TRL ships.

The tokens have to be the library's. What is scored has to hold all that the assistant says, nothing
that others say, and an end of turn. Where TRL's template for training gives the same text, it also
has to be what TRL scores, but for white space and the prompt, and for reasoning or an end of turn
that TRL leaves out.
"""

import argparse
import collections
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import oarlock
from oarlock.text import Chat
from oarlock.text.tokenizers import Pretrained

MARKER = re.compile(
    r"<\|[\w/ .:-]{1,30}\|?>|<[\w-]{1,30}\|>|<\uff5c[^\uff5c<>]{1,30}\uff5c>|\[/?[A-Z_]{4,20}\]"
    r"|</?(?:s|\w+_of_\w+|think|tool_call|tool_response|assistant|user|system)>"
)
GENERATION = re.compile(r"\{%-?\s*generation")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Gives the height of the water.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Its name."}},
                "required": ["port"],
            },
        },
    }
]
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "tide", "arguments": {"port": "Leith"}},
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


RESULT = {"role": "tool", "name": "tide", "tool_call_id": CALL["id"], "content": "Gauge reads 4"}
CONVERSATIONS = {
    "plain": [user("Which oar?"), assistant("The long one.")],
    "system": [{"role": "system", "content": "Be brief."}, user("Which oar?"), assistant("Mine.")],
    "multi-turn": [user("Which oar?"), assistant("Mine."), user("Why?"), assistant("It floats.")],
    "reasoning": [
        *(user("Which oar?"), assistant("Mine.", reasoning_content="Yours broke")),
        *(user("Why?"), assistant("It floats.", reasoning_content="Ash is light")),
    ],
    "tools": [user("Can we sail?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Go now.")],
}


def tokenizer_for(template):
    """Returns one of single bytes, and of the template's markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|first|>", eos_token="<|last|>"
    )
    made.chat_template = template
    written = template
    for messages in CONVERSATIONS.values():  # Some templates put their markers together.
        written += "".join(library_texts(made, messages, None)[:1])
    made.add_tokens(sorted(set(MARKER.findall(written))), special_tokens=True)
    return made


def spellings(messages):
    """Yields the conversation as templates variously want it."""
    for as_text in (False, True):
        for null in (False, True):
            for key in ("reasoning_content", "thinking", "reasoning"):
                for in_parts in (False, True):
                    yield [respelt(m, as_text, null, key, in_parts) for m in messages]


def respelt(message, as_text, null, key, in_parts):
    message = {key if name == "reasoning_content" else name: v for name, v in message.items()}
    if "tool_calls" in message and as_text:
        function = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}
        message["tool_calls"] = [CALL | {"function": function}]
    if "tool_calls" in message and null:
        message["content"] = None
    elif in_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def library_texts(tokenizer, messages, tools, **options):
    texts = []
    for spelling in spellings(messages):
        try:
            texts.append(tokenizer.apply_chat_template(spelling, tools, tokenize=False, **options))
        except Exception:  # A template can raise anything.
            continue
    return texts


def said(message):
    texts = [
        message["content"],
        message.get("reasoning_content"),
        "tool_calls" in message and "Leith",
    ]
    return list(filter(None, texts))


def is_truly_refused(tokenizer, messages, tools):
    """Whether the library has no text either with all that a turn says, when it is the last."""
    ends = [n + 1 for n, message in enumerate(messages) if message["role"] == "assistant"]
    for end in ends:
        wanted = [m["content"] for m in messages[:end]] + said(messages[end - 1])
        wanted += ["Leith", "height of the water"] if tools else []
        texts = library_texts(tokenizer, messages[:end], tools)
        if not any(
            all(each in text for each in wanted) and "{'port'" not in text for text in texts
        ):
            return True
    return False


def examples_of(tokenizer, messages, tools, folder):
    """Returns each one's ids, and for each id whether it is scored."""
    file = folder / "chat.jsonl"
    file.write_text(json.dumps({"messages": messages, "tools": tools}))
    chat = Chat(file, 10**5, Pretrained(tokenizer), held_out=0, pad_to=1)
    found = []
    for sample in map(chat.__getitem__, range(len(chat))):
        labels = sample["labels"].tolist()
        found.append(([*sample["tokens"].tolist(), labels[-1]], [False] + [n >= 0 for n in labels]))
    return found


def fault_in(examples, tokenizer, messages, tools):
    ends = range(1, len(messages) + 1)
    texts = [text for end in ends for text in library_texts(tokenizer, messages[:end], tools)]
    is_marked = GENERATION.search(tokenizer.chat_template)
    scored = ""
    for ids, mask in examples:
        text = tokenizer.decode(ids)
        if not any(t.startswith(text) or t + tokenizer.eos_token == text for t in texts):
            return f"the tokens are not the library's: {text!r}"
        if ids[-1] not in tokenizer.added_tokens_decoder:
            return f"no end of turn is scored: {text!r}"
        scored += "".join(
            tokenizer.decode([n]) if m else "\0" for n, m in zip(ids, mask, strict=True)
        )
    for message in messages:
        for text in said(message):
            is_left_to_the_template = is_marked and text == message.get("reasoning_content")
            if (text in scored) != (message["role"] == "assistant") and not is_left_to_the_template:
                shown = re.sub("\0+", "~", scored)
                return f"{text!r} is {'not ' * (text not in scored)}scored: {shown!r}"
    return None


def against_trl(example, tokenizer, training, messages, tools):
    """Returns None if TRL has no mask for this text, and otherwise any difference."""
    ids, mask = example
    options = {"chat_template": training, "return_assistant_tokens_mask": True}
    for spelling in spellings(messages):
        try:
            theirs = tokenizer.apply_chat_template(spelling, tools, **options)
        except Exception:
            continue
        if theirs["input_ids"][: len(ids)] == ids:
            break
    else:
        return None
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = "".join(
        "".join(library_texts(tokenizer, messages[:n], tools, add_generation_prompt=True)[:1])[-80:]
        for n in turns
    )
    last = [
        library_texts(tokenizer, messages[:-1], tools, add_generation_prompt=asks)
        for asks in (False, True)
    ]
    has_last_prompt = last[0] != last[1]
    their_mask = list(map(bool, theirs["assistant_masks"]))
    runs = collections.defaultdict(str)
    start = 0
    for n, token in enumerate(ids):
        if n and (mask[n], their_mask[n]) != (mask[n - 1], their_mask[n - 1]):
            start = n
        if mask[n] != their_mask[n]:
            runs[start, mask[n]] += tokenizer.decode([token])
    faults = []
    for (_, is_ours), text in runs.items():
        is_an_end = text.strip() in tokenizer.get_added_vocab()
        has_thoughts = any(m.get("reasoning_content", "\0") in text for m in messages)
        is_meant = is_ours and (is_an_end or has_thoughts)
        # A header is the model's to write only where no prompt supplies it, as after a result.
        is_header = text.strip() in prompts and (not is_ours or (tools and not has_last_prompt))
        if text.strip() and not is_header and not is_meant:
            faults.append(f"only {'Oarlock' if is_ours else 'TRL'} scores {text!r}")
    return "; ".join(faults)


def judged(file, kind, folder):
    tokenizer = tokenizer_for(file.read_text("utf-8"))
    messages = CONVERSATIONS[kind]
    tools = TOOLS if kind == "tools" else None
    try:
        examples = examples_of(tokenizer, messages, tools, folder)
    except oarlock.InputError as error:
        cause = str(error).partition("line 1: ")[2][:200]
        return "refused" if is_truly_refused(tokenizer, messages, tools) else "DIFFERS", cause
    if fault := fault_in(examples, tokenizer, messages, tools):
        return "DIFFERS", fault
    training = file.with_stem(file.stem.removesuffix("_training") + "_training")
    training = (training if training.exists() else file).read_text("utf-8")
    if len(examples) > 1 or not GENERATION.search(training):
        return "agrees", ""
    difference = against_trl(examples[0], tokenizer, training, messages, tools)
    return (
        "DIFFERS" if difference else "agrees" if difference is None else "agrees with TRL",
        difference,
    )


def main():
    parser = argparse.ArgumentParser("python -m acceptance.templates", description=__doc__)
    parser.add_argument("folder", type=Path, help="TRL's chat_templates")
    parser.add_argument("names", nargs="*", help="only these")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    files = [
        f for f in sorted(options.folder.glob("*.jinja")) if f.stem in (options.names or [f.stem])
    ]
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OARLOCK_CACHE"] = folder
        for file in files:
            for kind in CONVERSATIONS:
                verdict, detail = judged(file, kind, Path(folder))
                counts[kind, verdict] += 1
                if detail:
                    print(f"{file.stem}, {kind}: {verdict}: {detail}", flush=True)
    print(f"{len(files)} templates")
    for kind in CONVERSATIONS:
        print(
            kind, {verdict: count for (of, verdict), count in sorted(counts.items()) if of == kind}
        )
    return int(any(verdict == "DIFFERS" for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
