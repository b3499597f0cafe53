"""LoRA on SmolLM2-135M with GSM8K, in one process, against TRL's `SFTTrainer` with its defaults.

Both get the same tokens in the same order, and the same model with peft's default adapters.
$GSM8K names the folder of GSM8K's files.
"""

import os
from functools import partial

import torch

from benchmarks.speed import ragged, rank
from benchmarks.speed.problem import Problem, under_oarlock
from benchmarks.speed.runner import Contender

IMPORTS = ["peft", "trl.trainer.sft_trainer", "transformers.models.llama.modeling_llama"]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These are TRL's defaults.
BATCH = 8
ADAMW = {"lr": 2e-5, "weight_decay": 0.0}
_TOLERANCE = 1e-2  # A pretrained model's low loss shows more of bf16's rounding.


def _model():
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def _samples(file, count):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return [
        ragged.sample(
            tokenizer.encode(record["question"] + "\n"),
            tokenizer.encode(record["answer"] + tokenizer.eos_token),
        )
        for record in ragged.records(file, count)
    ]


def _under_trl(problem):
    import datasets
    import transformers
    import trl

    class Trainer(trl.SFTTrainer):
        def training_step(self, *arguments):
            self.loss = super().training_step(*arguments)
            return self.loss

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            meter.tick(trainer.loss)

    del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]  # Or it would use DDP.
    meter = problem.meter()
    rows = [{name: value.tolist() for name, value in row.items()} for row in problem.dataset()]
    arguments = trl.SFTConfig(
        output_dir=str(rank.scratch()),
        use_cpu=problem.kind == "cpu",
        bf16=problem.precision == "bf16",
        max_steps=meter.total,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(
        problem.model(), arguments, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Tick]
    )
    trainer.train()
    return meter.figures()


def against_trl(options, section):
    file = ragged.data_file("GSM8K", "train.jsonl")
    if file is None:
        section.say("Not run: set GSM8K to the folder of its files.")
        return
    precision = "fp32" if rank.lacks_bf16(options.device) else "bf16"
    steps = options.steps or 3
    samples = partial(_samples, file)
    problem = Problem(
        _model, samples, BATCH, ADAMW, 1.0, precision, options.device, steps, 1, collate=ragged.pad
    )
    ours = {
        "Oarlock": ["batch.micro=2"],
        "Oarlock in one pass": [],
    }
    contenders = [Contender("TRL", partial(_under_trl, problem))]
    for name, overrides in ours.items():
        work = partial(under_oarlock, problem, [*overrides, *options.overrides])
        contenders.append(Contender(name, work))
    results = section.run(contenders)
    section.say(
        f"{MODEL} in {precision}, with batches of {BATCH}. A run times {steps} steps after 1. "
        f"Oarlock has {' '.join(ours['Oarlock'])}."
    )
    columns = {
        "Seconds for a step": ("{:.2f}", lambda figures: figures["seconds"]),
        "MiB": ("{:,.0f}", lambda figures: figures["MiB"]),
    }
    section.figures(results, columns)
    section.check_losses(results, _TOLERANCE)
    section.speedup("Against TRL", "Oarlock", ["TRL"], 1.5)
    section.memory("Oarlock", ["TRL"], 0.7)
