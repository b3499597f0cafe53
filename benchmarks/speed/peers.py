"""The peers. Each trains a `Problem`, as it comes or tuned.

Tuned means a compiled model and loss, a fused optimizer, the settings of `rank.joined`, and the
switches that the peer's own documentation offers for speed.
"""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.speed import llama, rank
from benchmarks.speed.runner import Contender, is_chosen
from oarlock.cpu.fp32_products import faster_fp32_products
from oarlock.cpu.memory import limit_kernel_caches

_TUNED_DDP = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
_LOG_EVERY = 10  # As Oarlock does.


class Scored(nn.Module):
    """The model and its loss."""

    def __init__(self, problem, tuned):
        super().__init__()
        self.model = problem.model()
        self.loss = llama.cross_entropy
        self.layers = list(getattr(self.model, "layers", []))
        # By layer, which also suits sharding. An MLP has none, and is faster as it is.
        if tuned and self.layers:
            self.loss = torch.compile(self.loss)
            for module in (*self.layers, self.model.norm):
                module.forward = torch.compile(module.forward)

    def forward(self, inputs, labels):
        return {"loss": self.loss(self.model(inputs), labels)}


class ScoredText(Scored):
    """A language model of `transformers` on padded texts. Its loss is divided by `count`."""

    def __init__(self, problem, tuned):
        nn.Module.__init__(self)
        self.model = problem.model()
        self.layers = list(self.model.model.layers)
        if tuned:
            limit_kernel_caches(self.model)
            self.model.loss_function = torch.compile(self.model.loss_function)
            for module in (*self.layers, self.model.model.norm):
                module.forward = torch.compile(module.forward)

    def forward(self, input_ids, attention_mask, labels, count):
        output = self.model(input_ids, attention_mask, labels=labels, num_items_in_batch=count)
        return {"loss": output.loss}


class MicroBatches(Dataset):
    """Each step's samples in order, in micro-batches that go to the ranks in turn."""

    def __init__(self, problem):
        self._problem = problem
        self._samples = problem.dataset()
        self._per_step = problem.passes * dist.get_world_size()

    def __len__(self):
        return len(self._samples) // self._problem.batch * self._per_step

    def __getitem__(self, index):
        size = self._problem.batch
        step, number = divmod(index, self._per_step)
        samples = self._samples[step * size : (step + 1) * size]
        scored = sum((sample["labels"][1:] != -100).sum() for sample in samples)
        micro = size // self._per_step
        batch = self._problem.collate(samples[number * micro : (number + 1) * micro])
        return batch | {"count": scored / self._per_step}


def _named(batch):
    return dict(zip(("inputs", "labels"), batch.values(), strict=True))


def _adamw(model, problem, tuned):
    return torch.optim.AdamW(model.parameters(), **problem.adamw, fused=tuned or None)


def _share(problem):
    return problem.batch // dist.get_world_size()


def _data(problem):
    """Returns a dataset, how many of its items make a pass, and the function that collates them."""
    if problem.collate:
        return MicroBatches(problem), 1, itemgetter(0)
    return problem.dataset(), _share(problem), _named


def _batches(problem, device, tuned):
    data, size, collate = _data(problem)
    for first in range(dist.get_rank() * size, len(data), size * dist.get_world_size()):
        rows = list(range(first, first + size))
        batch = data[first] if problem.collate else collate(data.__getitems__(rows))
        if tuned and device.type != "cpu":
            yield {n: t.pin_memory().to(device, non_blocking=True) for n, t in batch.items()}
        else:
            yield {name: tensor.to(device) for name, tensor in batch.items()}


def _loader(problem, tuned, is_split=False):
    data, size, collate = _data(problem)
    pins = tuned and problem.kind != "cpu"
    sampler = DistributedSampler(data, shuffle=False) if is_split else None
    return DataLoader(data, size, sampler=sampler, collate_fn=collate, pin_memory=pins)


def _loop(model, problem, tuned, device, meter, autocasts):
    optimizer = _adamw(model, problem, tuned)
    forward = torch.autocast(device.type, torch.bfloat16)(model) if autocasts else model
    for number, batch in enumerate(_batches(problem, device, tuned), 1):
        is_last = number % problem.passes == 0
        with nullcontext() if is_last else getattr(model, "no_sync", nullcontext)():
            loss = forward(**batch)["loss"]
            (loss if problem.passes == 1 else loss / problem.passes).backward()
        if is_last:
            if problem.clip:
                nn.utils.clip_grad_norm_(model.parameters(), problem.clip)
            optimizer.step()
            optimizer.zero_grad()
        meter.tick(loss)


def by_hand(model, problem, tuned, device, meter):
    model.to(device)
    if dist.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model, **_TUNED_DDP if tuned else {})
    _loop(model, problem, tuned, device, meter, problem.precision == "bf16")


def fsdp2(model, problem, tuned, device, meter):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    dtype = torch.bfloat16 if problem.precision == "bf16" else None
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    _loop(model, problem, tuned, device, meter, autocasts=False)


def lightning(model, problem, tuned, device, meter):
    import lightning as L
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.scored = model

        def training_step(self, batch):
            loss = self.scored(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs, *_):
            meter.tick(outputs["loss"] * problem.passes)

        def configure_optimizers(self):
            return _adamw(self, problem, tuned)

        def configure_gradient_clipping(self, *_, **__):
            # Lightning's own refuses a fused optimizer under mixed precision.
            if problem.clip:
                nn.utils.clip_grad_norm_(self.parameters(), problem.clip)

    ranks = dist.get_world_size()
    trainer = L.Trainer(
        accelerator=problem.kind,
        devices=ranks,
        strategy=DDPStrategy(**_TUNED_DDP if tuned else {}) if ranks > 1 else "auto",
        plugins=[LightningEnvironment()],  # Not that of a scheduler that this may run under.
        precision="bf16-mixed" if problem.precision == "bf16" else "32-true",
        max_epochs=1,
        accumulate_grad_batches=problem.passes,
        log_every_n_steps=_LOG_EVERY,
        enable_progress_bar=not tuned,
        enable_checkpointing=False,
        default_root_dir=rank.scratch(),
    )
    trainer.fit(Module(), _loader(problem, tuned, is_split=True))


def accelerate(model, problem, tuned, device, meter):
    from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=problem.kind == "cpu",
        mixed_precision="bf16" if problem.precision == "bf16" else "no",
        gradient_accumulation_steps=problem.passes,
        dataloader_config=DataLoaderConfiguration(non_blocking=tuned),
        kwargs_handlers=[DistributedDataParallelKwargs(**_TUNED_DDP)] if tuned else [],
    )
    model.to(device)
    model, optimizer, loader = accelerator.prepare(
        model, _adamw(model, problem, tuned), _loader(problem, tuned)
    )
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch)["loss"]
            accelerator.backward(loss)
            if problem.clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), problem.clip)
            optimizer.step()
            optimizer.zero_grad()
        meter.tick(loss)


def trainer(model, problem, tuned, device, meter):
    """Its optimizer is fused as it comes."""
    import transformers

    class Trainer(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name, _ in model.named_parameters()]

        def training_step(self, *arguments):
            self.loss = super().training_step(*arguments)
            return self.loss

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            meter.tick(made.loss * problem.passes)

        on_substep_end = on_step_end

    data, size, collate = _data(problem)
    tuning = {
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "accelerator_config": {"non_blocking": True},
        "logging_nan_inf_filter": False,  # It waits for the device at every step.
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(
        output_dir=str(rank.scratch()),
        use_cpu=problem.kind == "cpu",
        bf16=problem.precision == "bf16",
        per_device_train_batch_size=size,
        gradient_accumulation_steps=problem.passes,
        max_steps=meter.total,
        train_sampling_strategy="sequential",
        learning_rate=problem.adamw["lr"],
        adam_beta1=problem.adamw["betas"][0],
        adam_beta2=problem.adamw["betas"][1],
        adam_epsilon=problem.adamw["eps"],
        weight_decay=problem.adamw["weight_decay"],
        lr_scheduler_type="constant",
        max_grad_norm=problem.clip or 0,
        logging_steps=_LOG_EVERY,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        **tuning if tuned else {},
    )
    made = Trainer(model, arguments, collate, data, callbacks=[Tick])
    made.train()


def deepspeed(model, problem, tuned, device, meter, stage=None):
    """Unless it is to shard, it runs at ZeRO-1 in bf16, for fp32 master weights, else at ZeRO-0."""
    import deepspeed

    # Training does not use its all-reduce through shared memory, whose threads spin.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": stage or int(problem.precision == "bf16")}
    if tuned:
        # The default buckets are made for billions of parameters.
        bucket = min(sum(parameter.numel() for parameter in model.parameters()), 5 * 10**8)
        zero |= {"reduce_bucket_size": bucket, "overlap_comm": problem.kind != "cpu"}
    if tuned and stage == 3:  # Each layer is gathered at once, so that it compiles whole.
        deepspeed.utils.set_z3_leaf_modules(model, [llama.Layer])
    config = {
        "train_batch_size": problem.batch,
        "gradient_accumulation_steps": problem.passes,
        "gradient_clipping": problem.clip or 0,
        "bf16": {"enabled": problem.precision == "bf16"},
        "zero_optimization": zero,
    }
    engine = deepspeed.initialize(
        model=model.to(device),
        model_parameters=model.parameters(),
        optimizer=_adamw(model, problem, tuned) if tuned else None,
        config=config
        | ({} if tuned else {"optimizer": {"type": "AdamW", "params": problem.adamw}}),
        dist_init_required=False,
    )[0]
    for batch in _batches(problem, device, tuned):
        loss = engine(**batch)["loss"]
        engine.backward(loss)
        engine.step()
        meter.tick(loss)


_LIBRARIES = {"Lightning": lightning, "Accelerate": accelerate, "Trainer": trainer}
SHARDED = {"FSDP2": fsdp2, "ZeRO-3": partial(deepspeed, stage=3)}
_MODULES = {
    "Lightning": "lightning",
    "Accelerate": "accelerate",
    "Trainer": "transformers.trainer",
    "DeepSpeed": "deepspeed",
    "ZeRO-3": "deepspeed",
}


def replicated(ranks):
    """The hand-written loop is the first."""
    return {"DDP" if ranks > 1 else "bare loop": by_hand, **_LIBRARIES, "DeepSpeed": deepspeed}


def imports(options):
    chosen = (n for n in _MODULES if is_chosen(n, options) or is_chosen(f"tuned {n}", options))
    return [_MODULES[name] for name in chosen]


def train(peer, problem, tuned):
    with rank.joined(problem.kind, tuned, problem.precision) as device:
        if dist.get_world_size() == 1 and peer in _LIBRARIES.values():
            del os.environ["LOCAL_RANK"]  # Or they would use DDP, as under a launcher.
        meter = problem.meter(problem.passes)
        model = (ScoredText if problem.collate else Scored)(problem, tuned)
        is_on_cpu = problem.kind == "cpu"
        has_fp32_products = tuned and is_on_cpu and problem.precision == "fp32"
        with faster_fp32_products(model) if has_fp32_products else nullcontext():
            peer(model, problem, tuned, device, meter)
    return meter.figures()


def is_hopeless(problem):
    """Whether an untuned peer gets PyTorch's fallback for bf16, which is some 15 times slower."""
    return problem.precision == "bf16" and rank.lacks_bf16(problem.kind)


def contenders(peers, problem, ranks, tuned):
    once = not tuned and is_hopeless(problem)
    problem = replace(problem, warmup=1, steps=1) if once else problem
    return [
        Contender("tuned " * tuned + name, partial(train, peer, problem, tuned), ranks, once)
        for name, peer in peers.items()
    ]
