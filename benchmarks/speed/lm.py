"""A Llama-style decoder."""

from functools import partial

from benchmarks.speed import llama, peers
from benchmarks.speed.peak import matmul_peak
from benchmarks.speed.problem import language_model, under_oarlock
from benchmarks.speed.report import TOLERANCE
from benchmarks.speed.runner import Contender


def in_bf16(options, section):
    size = llama.SIZES[options.size]
    problem = language_model(size, "bf16", options.device, options.steps or 4)
    recipe = partial(llama.recipe_settings, size)
    works = {
        "tuned DDP": partial(peers.by_hand, problem, tuned=True),
        "Oarlock": partial(under_oarlock, problem, options.overrides, recipe),
    }
    peak, tokens = matmul_peak(options.device, "bf16", options.ranks), size.batch * size.length
    section.say(f"The matmul peak is {peak / 1e9:,.0f} GFLOP/s.")
    section.run([Contender(name, work, options.ranks) for name, work in works.items()])
    columns = {
        "Tokens/s": ("{:,.0f}", lambda figures: tokens / figures["seconds"]),
        "MiB": ("{:,.0f}", lambda figures: figures["MiB"]),
    }
    section.figures(works, columns)
    section.check_losses(works, TOLERANCE["bf16"])
    section.speedup("Speed, against tuned DDP", "Oarlock", ["tuned DDP"], 1.3)
