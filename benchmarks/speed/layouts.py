"""The `lm` model with tensor 2, pipeline 2 or context 2, against the same layout by hand."""

from functools import partial

from benchmarks.speed import llama, rank
from benchmarks.speed.layouts_by_hand import LAYOUTS, RANKS, by_hand
from benchmarks.speed.problem import language_model, under_oarlock
from benchmarks.speed.report import TOLERANCE
from benchmarks.speed.runner import Contender

IMPORTS = ["benchmarks.speed.layouts_by_hand"]


def against_hand_written(options, section):
    if options.device != "cpu" and options.devices < RANKS:
        section.say(f"Not run: it needs {RANKS} devices.")
        return
    size = llama.SIZES[options.size]
    precision = "fp32" if rank.lacks_bf16(options.device) else "bf16"
    problem = language_model(size, precision, options.device, options.steps or 4)
    recipe = partial(llama.recipe_settings, size)
    works = {}
    for axis in LAYOUTS:
        overrides = [f"mesh.{axis}={RANKS}", *options.overrides]
        works[f"{axis}, by hand"] = partial(by_hand, problem, axis)
        works[f"{axis}, Oarlock"] = partial(under_oarlock, problem, overrides, recipe)
    section.say(f"On {RANKS} ranks, in {precision}. All are compiled, and have fused AdamW.")
    section.run([Contender(name, work, RANKS) for name, work in works.items()])
    tokens = problem.batch * size.length
    columns = {
        "Tokens/s": ("{:,.0f}", lambda figures: tokens / figures["seconds"]),
        "MiB": ("{:,.0f}", lambda figures: figures["MiB"]),
    }
    section.figures(works, columns)
    section.check_losses(works, TOLERANCE[precision])
    for axis in LAYOUTS:
        title = f"Speed with {axis} {RANKS}, against the hand-written"
        section.speedup(title, f"{axis}, Oarlock", [f"{axis}, by hand"], 1.0)
