"""Trains a tiny model of each causal family in `transformers`, against the library itself.

A family counts if the library can build it small, save it, load it and train it on a CPU. Oarlock
then has to give the same loss and weights after a step, an export with the names and the logits of
the library's, and an adapter with the merged model's logits, or else refuse with a message.
"""

import argparse
import collections
import contextlib
import logging
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

import oarlock
import oarlock.engine.run  # Once, for all the forks.
import oarlock.text
from acceptance.tiny_configs import random_model, tiny_configs

RATE = 0.5
TOKENS = torch.randint(4, 200, (4, 13), generator=torch.Generator().manual_seed(0))
SECONDS = 240


class Differs(Exception):
    pass


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS[:, :-1], use_cache=False).logits


def stepped_by_the_library(folder):
    """Returns the loss, and the model after one step of SGD."""
    model = loaded(folder).train()
    # `from_pretrained` thaws what a constructor has frozen, such as Marian's sinusoids.
    for name, parameter in type(model)(model.config).named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    output = model(input_ids=TOKENS[:, :-1], use_cache=False)
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), TOKENS[:, 1:].flatten())
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        # The library's own loss, less its cross-entropy, which has one label fewer.
        own = model(input_ids=TOKENS[:, :-1], labels=TOKENS[:, :-1], use_cache=False)
        shifted = own.logits[:, :-1].flatten(0, 1), TOKENS[:, 1:-1].flatten()
        loss = loss + own.loss - torch.nn.functional.cross_entropy(*shifted)
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    if not logits_of(model).isfinite().all():
        raise ValueError("its logits are not finite")
    return loss.item(), model


def reference(family):
    """Saves the first tiny model that the library can train, and returns its step."""
    cause = "no small config"
    for config in tiny_configs(family):
        try:
            random_model(config).save_pretrained("source")
            return stepped_by_the_library("source")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
    raise LookupError(cause)


def samples():
    return [{"tokens": row[:-1], "labels": row[1:]} for row in TOKENS]


def trained(out, *overrides):
    Path("run.yaml").write_text(
        'model: {type: "oarlock.text:language_model", source: ./source}\n'
        'task: {type: "oarlock.text:NextToken"}\n'
        'data: {train: {type: "acceptance.families:samples"}, shuffle: false}\n'
        f"optimizer: {{type: sgd, lr: {RATE}}}\n"
        "batch: {size: 4}\nsteps: 1\ninit_from: ./source\nmeta_device: true\nlog: {origin: false}\n"
    )
    try:
        return oarlock.train("run.yaml", *overrides, out=out).finish()["train"]["loss"]
    except oarlock.InputError as error:
        if "add model.native=false" not in str(error):
            raise
        return trained(out, *overrides, "model.native=false")


def compare(what, ours, theirs):
    ours = torch.as_tensor(ours)
    theirs = torch.as_tensor(theirs)
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-3, atol=2e-4):
        gap = (ours - theirs).abs().max() if ours.shape == theirs.shape else ours.shape
        raise Differs(f"{what}: by {gap}")


def check_step_and_export(loss, model):
    compare("the loss", trained("run"), loss)
    oarlock.export("run", "export")
    model.save_pretrained("theirs")
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("export", "theirs"))
    if odd := sorted(ours.keys() ^ theirs.keys()):
        raise Differs(f"the names on disk: {odd[:4]}")
    for name in theirs:
        compare(name, ours[name], theirs[name])
    compare("the export's logits", logits_of(loaded("export")), logits_of(model))


def check_adapter(loss, model):
    trained("lora", "lora.rank=2", "lora.alpha=16", "steps=2", "checkpoint.only_trainable=true")
    oarlock.export("lora", "merged")
    oarlock.export("lora", "adapter", adapter=True)
    merged = logits_of(loaded("merged"))
    if torch.allclose(merged, logits_of(loaded("source")), atol=1e-6):
        raise Differs("the adapter has no effect")
    compare(
        "the adapter", logits_of(peft.AutoPeftModelForCausalLM.from_pretrained("adapter")), merged
    )


def check_recompute(loss, model):
    compare("the loss under recompute", trained("again", "recompute=true"), loss)


def check_from_scratch(loss, model):
    """Weights that the library makes constant have to be the same, and the others as wide."""
    trained("scratch", "init_from=null", "optimizer.lr=0")
    oarlock.export("scratch", "new")
    ours = loaded("new").state_dict()
    theirs = transformers.AutoModelForCausalLM.from_config(loaded("source").config).state_dict()
    for name, weight in theirs.items():
        if not weight.is_floating_point() or (weight.numel() > 1 and not weight.std()):
            compare(f"the initial {name}", ours[name], weight)
        elif (
            weight.numel() > 500 and not 0.7 < ours[name].float().std() / weight.float().std() < 1.4
        ):
            raise Differs(f"the initial {name} has another deviation")


@torch.no_grad()
def check_packing(loss, model):
    """A model that cannot keep packed documents apart has to say so."""
    ours = oarlock.text.language_model("source", native=False).eval()
    places = torch.arange(13).expand(4, 13)
    with contextlib.suppress(oarlock.InputError):
        packed = ours(TOKENS, documents=places // 7, positions=places % 7)
        compare("a packed document", packed[:, 7:], ours(TOKENS[:, 7:]))


CHECKS = check_step_and_export, check_adapter, check_recompute, check_from_scratch, check_packing


def judged(family):
    try:
        loss, model = reference(family)
    except LookupError as error:
        return "not trained tiny by the library", str(error)
    verdict = "agrees"
    details = []
    for check in CHECKS:
        name = check.__name__.removeprefix("check_")
        try:
            check(loss, model)
        except oarlock.InputError as error:
            verdict = "refused" if verdict == "agrees" else verdict
            details.append(f"{name}: {error}")
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            verdict = "DIFFERS"
            details.append(f"{name}: {error!r:.200} at {Path(place.filename).name}:{place.lineno}")
    return verdict, "\n    ".join(re.sub(r"\s+", " ", detail)[:300] for detail in details)


def in_a_fork(family, results):
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["OARLOCK_CACHE"] = folder
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        results.send(judged(family))


def main():
    parser = argparse.ArgumentParser("python -m acceptance.families", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these model types")
    names = parser.parse_args().names
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    mapping = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    counts = collections.Counter()
    for family in names or sorted(mapping):
        results, sending = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=in_a_fork, args=(family, sending)
        )
        child.start()
        child.join(SECONDS)
        child.kill()
        verdict, detail = results.recv() if results.poll() else ("DIFFERS", "it died or hung")
        counts[verdict] += 1
        print(f"{family}: {verdict}" + f"\n    {detail:.900}" * bool(detail), flush=True)
    print(f"transformers {transformers.__version__}, peft {peft.__version__}: {dict(counts)}")
    return int("DIFFERS" in counts or counts["agrees"] < 9 * counts["refused"])


if __name__ == "__main__":
    sys.exit(main())
