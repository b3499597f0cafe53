"""The `lm` workload: a plain Llama, its data, and Oarlock's `Decoder` with the same weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

EPS = 1e-5
CLIP = 1.0


@dataclass(frozen=True)
class Size:
    depth: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    length: int
    tied: bool = False
    rotary_base: float = 1e4
    batch: int = 16
    """Over all ranks."""
    lr: float = 2e-4
    """Low enough that a higher one makes the first step gain more, which shows a wrong one."""

    @property
    def adamw(self):
        return {"lr": self.lr, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}

    @property
    def flops_per_token(self):
        """Of the products in both passes. Attention counts only the causal half."""
        keys = self.width // self.heads * self.kv_heads
        layer = self.width * (2 * self.width + 2 * keys + 3 * self.hidden + self.length)
        return 6 * (self.depth * layer + self.width * self.vocabulary)


SIZES = {
    "tiny": Size(2, 32, 4, 2, 64, 256, 32, lr=2e-3),
    "small": Size(4, 256, 4, 4, 768, 8192, 256),
    # GPT-2's shape, with the vocabulary padded as in llm.c. A gated feed-forward of 2,048 has the
    # parameters and the products of GPT-2's own.
    "124m": Size(12, 768, 12, 12, 2048, 50304, 1024, True, batch=32, lr=1e-4),
    # The shape of the lm-1b recipe.
    "1b": Size(16, 2048, 32, 8, 8192, 128000, 2048, True, 5e5, batch=4, lr=3e-5),
}
# The batch of these is for each device.
GPU_SIZES = ("124m", "1b")


def size_for(options):
    size = SIZES[options.size]
    return replace(size, batch=size.batch * options.ranks) if options.size in GPU_SIZES else size


class Tokens:
    """Zipf's law, over a part of the vocabulary that differs from row to row. So the loss falls
    from the first step on, and depends on the batch."""

    def __init__(self, size, rows):
        # In one call, so that a shorter run has the first rows of a longer one.
        draws = torch.rand(rows, size.length + 2, generator=torch.Generator().manual_seed(0))
        self.rows = (size.vocabulary ** (draws[:, :1] * draws[:, 1:])).long() - 1

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        rows = self.rows[indices]
        return {"tokens": rows[:, :-1].contiguous(), "labels": rows[:, 1:].contiguous()}


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, size):
        super().__init__()
        width = size.width
        self.head_size = size.width // size.heads
        self.first_norm = nn.RMSNorm(width, EPS)
        self.second_norm = nn.RMSNorm(width, EPS)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        keys = size.kv_heads * self.head_size
        self.k, self.v = (nn.Linear(width, keys, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, width, bias=False)

    def attend(self, q, k, v):
        is_grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_grouped)

    def forward(self, x, cos, sin):
        h = self.first_norm(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for f in (self.q, self.k, self.v)
        )
        mixed = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class _SkipInitialisation(TorchFunctionMode):
    """Skips the layers' own draws, which are replaced anyway, and take long at a billion."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (nn.init.kaiming_uniform_, nn.init.normal_):
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def _draw(seed, weight):
    weight.normal_(std=0.02, generator=torch.Generator().manual_seed(seed))
    # DeepSpeed makes its master weights from rounded ones, so all start from those.
    weight.copy_(weight.bfloat16())


class Llama(nn.Module):
    """Its initial weights are always the same."""

    def __init__(self, size):
        super().__init__()
        with _SkipInitialisation():
            self.embed = nn.Embedding(size.vocabulary, size.width)
            self.layers = nn.ModuleList(Layer(size) for _ in range(size.depth))
            self.norm = nn.RMSNorm(size.width, EPS)
            self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        if size.tied:
            self.head.weight = self.embed.weight
        head_size = size.width // size.heads
        speeds = size.rotary_base ** -(torch.arange(0, head_size, 2).double() / head_size)
        angles = torch.arange(size.length)[:, None] * speeds
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)
        matrices = [parameter.detach() for parameter in self.parameters() if parameter.ndim > 1]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(_draw, range(len(matrices)), matrices))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.head(self.norm(x))


_PARTS = {
    "attention_norm": ["first_norm"],
    "attention.qkv": ["q", "k", "v"],
    "attention.out": ["o"],
    "feed_forward_norm": ["second_norm"],
    "feed_forward.gate_up": ["gate", "up"],
    "feed_forward.down": ["down"],
}


def decoder(size):
    """The model of the `lm` recipe, which computes what `Llama(size)` does."""
    from oarlock.text import Decoder

    plain = Llama(size).state_dict()
    weights = {name: plain[name] for name in ("embed.weight", "norm.weight", "head.weight")}
    for number in range(size.depth):
        for name, parts in _PARTS.items():
            joined = torch.cat([plain.pop(f"layers.{number}.{part}.weight") for part in parts])
            weights[f"blocks.{number}.{name}.weight"] = joined
    shape = {name: value for name, value in asdict(size).items() if name not in ("batch", "lr")}
    with _SkipInitialisation():
        model = Decoder(**shape, eps=EPS)
    model.load_state_dict(weights)
    return model


def recipe_settings(size):
    """What makes Oarlock train `decoder(size)` as the `lm` recipe would."""
    return {
        "model": lambda: decoder(size),
        "task": "oarlock.text:NextToken",
        "compile": True,
        "sharding": {"gather_in": "compute"},
    }
