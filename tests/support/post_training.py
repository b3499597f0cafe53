"""Small policies, their data and rewards, and TRL's trainers to compare with."""

import json
import os
import time
from pathlib import Path

import torch

import oarlock
from support import chats
from support.traces import Trace

RATE = 0.05
PLAIN = [
    *("optimizer=null", "optimizer.type=sgd", f"optimizer.lr={RATE}", "parameter_groups=[]"),
    *("schedule=null", "clip=null", "precision=fp64", "epochs=null", "steps=3", "vars.length=64"),
    *("vars.held_out=0", "data.validation=null", "data.shuffle=false", "batch.micro=null"),
]
FAMILIES = {
    "llama": {"intermediate_size": 24, "num_key_value_heads": 2},
    "mixtral": {"intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 4},
    "gpt2": {},
    "mamba": {"state_size": 4},
}


def save_policy(folder="policy", family="llama"):
    """Its vocabulary is wide enough for chunked logits, and it often stops within a few tokens."""
    import transformers

    tokenizer = chats.tokenizer()
    sizes = {"vocab_size": 520, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.end_of_text, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family,
        max_position_embeddings=64,
        tie_word_embeddings=False,
        **sizes,
        **ids,
        **FAMILIES[family],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.get_input_embeddings().weight.data[:, 0] += 1
    model.get_output_embeddings().weight.data[tokenizer.end_of_text, 0] = 1.3
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return Path(folder).resolve()


def traced(recipe, *overrides, out="run"):
    """Returns the losses, gradients and weights of a run, under the library's names."""
    trace = Trace()
    for step in oarlock.train(recipe, *overrides, out=out):
        weights = step.weights()
        names = {name.removeprefix("inner."): name for name in weights}
        trace.add(step.loss, step.grad_norm, step.lr, weights, step.gradients(), names)
    return trace


def varied(prompts, completions, completion_ids, scale, **fields):
    """A reward that differs within any group. It notes its calls in the folder `seen`."""
    Path("seen").mkdir(exist_ok=True)
    with Path("seen", str(os.getpid())).open("a") as file:
        file.write(json.dumps([prompts[0], completion_ids]) + "\n")
    return rewards_for(completion_ids, scale)


def stalling(trainer_state, completion_ids, **arguments):
    """It is `varied`, but the first run that gets to its sixth step waits there to be killed."""
    if trainer_state.global_step == 5 and torch.distributed.is_initialized():
        Path("stalled").touch()
        time.sleep(60)
    return varied(completion_ids=completion_ids, **arguments)


def rewards_for(completion_ids, scale, **fields):
    return [sum(ids) % 7 * each for ids, each in zip(completion_ids, scale, strict=True)]


def take_seen():
    """Returns the prompts and completions that `varied` has got since the last call."""
    files = sorted(Path("seen").iterdir())
    seen = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    for file in files:
        file.unlink()
    return seen


def trl_trace(trainer_class, config_class, folder, records, config, **arguments):
    """Trains three steps of plain SGD on all the records. Returns the losses and gradients."""
    import datasets
    import transformers

    trace = Trace()

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **rest):
            trace.gradients.append({n: p.grad.clone() for n, p in model.named_parameters()})

    class Trainer(trainer_class):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            trace.losses.append(loss.item())
            return loss

    fixed = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": [], "max_steps": 3}
    fixed |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    fixed |= {"max_grad_norm": 0, "save_strategy": "no", "gradient_checkpointing": False}
    Trainer(
        model=str(folder),
        args=config_class(**fixed | config, disable_tqdm=True),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        callbacks=[Watch()],
        **arguments,
    ).train()
    return trace


def assert_as_trl(found, expected):
    limits = {"rtol": 1e-3, "atol": 2e-5, "check_dtype": False}
    torch.testing.assert_close(found.losses, expected.losses, **limits)
    torch.testing.assert_close(found.gradients, expected.gradients, **limits)
    assert all(step["lm_head.weight"].abs().max() > 1e-3 for step in expected.gradients)
