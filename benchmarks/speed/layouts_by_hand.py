"""The plain Llama under tensor, pipeline and context parallel, in nothing but PyTorch.

Each has compiled layers and loss, the fused optimizer, and one global norm for clipping.
"""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    parallelize_module,
)

from benchmarks.speed import llama, rank

RANKS = 2


def micro_batches(batch):
    """As many as Oarlock takes by default."""
    return min(4 * RANKS, batch)


def _autocast(problem):
    return torch.autocast(problem.kind, torch.bfloat16, problem.precision == "bf16")


def _compile(layers, loss=llama.cross_entropy):
    for layer in layers:
        layer.compile()
    return torch.compile(loss)


def _train(problem, lay_out):
    """`lay_out` gives groups of parameters, a function for both passes, and one for the norm."""
    with rank.joined(problem.kind, tuned=True, precision=problem.precision) as device:
        groups, both_passes, norm = lay_out(problem, problem.model().to(device), device)
        parts = [{"params": group} for group in groups]
        optimizer = torch.optim.AdamW(parts, **problem.adamw, fused=True)
        data = problem.dataset()
        meter = problem.meter()
        for step in range(meter.total):
            batch = data.__getitems__(list(range(step * problem.batch, (step + 1) * problem.batch)))
            tokens, labels = (batch[n].to(device, non_blocking=True) for n in ("tokens", "labels"))
            loss = both_passes(tokens, labels)
            total = norm()
            for group in groups:
                nn.utils.clip_grads_with_norm_(group, problem.clip, total)
            optimizer.step()
            optimizer.zero_grad()
            meter.tick(loss)
    return meter.figures()


def _norm_of(parameters):
    return nn.utils.get_total_norm([parameter.grad for parameter in parameters])


def _part_of_loss(logits, labels):
    """For each token, the log of this rank's classes' mass, and the label's logit if it is here."""
    logits, classes = logits.float(), torch.arange(logits.shape[-1], device=logits.device)
    picked = torch.where(classes == labels.unsqueeze(-1), logits, 0).sum(-1)
    return torch.stack([logits.logsumexp(-1), picked])


def _tensor(problem, model, device):
    mesh = init_device_mesh(device.type, (RANKS,))
    is_tied = model.head.weight is model.embed.weight
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(),
    }
    plan |= {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("o", "down")}
    # So the layers that read a norm's output add up their gradients, and then make one all-reduce.
    whole = {"output_layouts": Replicate(), "desired_output_layouts": Replicate()}
    for name in ("first_norm", "second_norm"):
        plan[f"layers.*.{name}"] = PrepareModuleOutput(**whole, use_local_output=False)
    parallelize_module(model, mesh, plan)
    # A compiled layer cannot take the result of a collective that is still under way.
    model.embed.register_forward_hook(lambda _module, _inputs, output: output.clone())
    if is_tied:
        model.head.weight = model.embed.weight
    # What `loss_parallel` does, in less traffic. Compiled, that gives wrong values in torch 2.13.
    part_of_loss = _compile(model.layers, _part_of_loss)
    first_class = dist.get_rank() * len(model.head.weight) // RANKS
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    repeated = [p for p in model.parameters() if not isinstance(p, DTensor)]

    def both_passes(tokens, labels):
        with _autocast(problem):
            mine = part_of_loss(model(tokens), labels - first_class)
        masses, picked = DTensor.from_local(mine[None], mesh, [Shard(0)]).full_tensor().unbind(1)
        loss = (masses.logsumexp(0) - picked.sum(0)).mean()
        loss.backward()
        return loss

    def norm():
        return torch.hypot(_norm_of(split).full_tensor(), _norm_of(repeated))

    return [split, repeated], both_passes, norm


class _Stage(nn.Module):
    def __init__(self, model, layers, is_first, autocast):
        super().__init__()
        self.first = model.embed if is_first else nn.Identity()
        self.layers = layers
        self.last = nn.Identity() if is_first else nn.Sequential(model.norm, model.head)
        self.cos = model.cos
        self.sin = model.sin
        self.autocast = autocast

    def forward(self, x):
        with self.autocast():
            x = self.first(x)
            for layer in self.layers:
                x = layer(x, self.cos, self.sin)
            return self.last(x)


def _best_cut(model):
    """How many layers the first stage has. The output layer is worth several."""
    attention = len(model.cos) * model.embed.embedding_dim
    layer = sum(parameter.numel() for parameter in model.layers[0].parameters()) + attention
    depth = len(model.layers)
    head = model.head.weight.numel()
    return min(range(1, depth + 1), key=lambda n: max(n * layer, (depth - n) * layer + head))


def _pipeline(problem, model, device):
    is_first = dist.get_rank() == 0
    cut = _best_cut(model)
    tied = model.head.weight if model.head.weight is model.embed.weight else None
    layers = model.layers[:cut] if is_first else model.layers[cut:]
    module = _Stage(model, layers, is_first, functools.partial(_autocast, problem))
    stage = PipelineStage(module, dist.get_rank(), RANKS, device)
    schedule = Schedule1F1B(stage, micro_batches(problem.batch), _compile(layers))
    parameters = list(module.parameters())

    def both_passes(tokens, labels):
        losses = []
        if is_first:
            schedule.step(tokens)
        else:
            schedule.step(target=labels, losses=losses, return_outputs=False)
        if tied is not None:
            dist.all_reduce(tied.grad)
        return torch.stack(losses).mean() if losses else None

    def norm():
        squares = _norm_of([p for p in parameters if is_first or p is not tied]).square()
        dist.all_reduce(squares)
        return squares.sqrt()

    return [parameters], both_passes, norm


def _exchange(parts):
    """Rank `n` gets `parts[n]` of every rank."""
    return collectives.all_to_all_single_autograd(parts.contiguous(), None, None, dist.group.WORLD)


class _Ulysses(llama.Layer):
    """For attention, a rank trades its tokens of all heads for all tokens of its heads."""

    def attend(self, q, k, v):
        parts = [x.unflatten(1, (RANKS, -1)).transpose(0, 1) for x in (q, k, v)]
        whole = _exchange(torch.cat(parts, 2)).permute(1, 2, 0, 3, 4).flatten(2, 3)
        mixed = super().attend(*whole.split([part.shape[2] for part in parts], 1))
        mine = _exchange(mixed.unflatten(2, (RANKS, -1)).permute(2, 0, 1, 3, 4))
        return mine.transpose(0, 1).flatten(1, 2)


def _context(problem, model, device):
    def mine(x, dim):
        return x.chunk(RANKS, dim)[dist.get_rank()].contiguous()

    for layer in model.layers:
        layer.__class__ = _Ulysses
    cos = mine(model.cos, 0)
    sin = mine(model.sin, 0)
    del model.cos, model.sin  # As buffers, DDP would broadcast the first rank's.
    model.cos = cos
    model.sin = sin
    loss_of = _compile(model.layers)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    parameters = list(model.parameters())

    def both_passes(tokens, labels):
        with _autocast(problem):
            loss = loss_of(model(mine(tokens, 1)), mine(labels, 1))
        loss.backward()
        return loss

    return [parameters], both_passes, functools.partial(_norm_of, parameters)


LAYOUTS = {"tensor": _tensor, "pipeline": _pipeline, "context": _context}


def by_hand(problem, axis):
    return _train(problem, LAYOUTS[axis])
