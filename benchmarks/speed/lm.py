"""A Llama-style decoder: in bf16, in fp32, and sharded."""

from functools import partial

from benchmarks.speed import llama, peers
from benchmarks.speed.peak import matmul_peak
from benchmarks.speed.problem import language_model, under_oarlock
from benchmarks.speed.report import TOLERANCE
from benchmarks.speed.runner import Contender
from oarlock.errors import InputError
from oarlock.tracking.gpu_specs import peak_flops

IMPORTS = peers.imports

_SECONDS = 3
_LEAST_STEPS = 4
_MOST_STEPS = 100
_STEPS_COMPARED = 8
# llm.c's figure for GPT-2 124M.
_TOKENS_PER_SECOND_ON_H100 = 468_000


class Race:
    """Oarlock's recipe model and some peers, on the options' ranks."""

    def __init__(self, options, section, precision):
        self._options = options
        self._section = section
        self._size = llama.size_for(options)
        if self._size.batch % options.ranks:
            raise InputError(f"--ranks should divide the batch of {self._size.batch}.")
        self._tokens = self._size.batch * self._size.length
        self._flops = self._tokens * self._size.flops_per_token
        is_tiny = options.size == "tiny"
        self._measure_peak = partial(matmul_peak, options.device, precision, options.ranks, is_tiny)
        self._peak = self._measure_peak()
        at_half_peak = round(_SECONDS * self._peak / 2 / self._flops)
        steps = options.steps or min(max(at_half_peak, _LEAST_STEPS), _MOST_STEPS)
        self.problem = language_model(self._size, precision, options.device, steps)

    def peers(self, named, tuned):
        return peers.contenders(named, self.problem, self._options.ranks, tuned)

    def oarlock(self, *overrides, name="Oarlock", is_plain=False):
        settings = dict if is_plain else partial(llama.recipe_settings, self._size)
        overrides = [*overrides, *self._options.overrides]
        work = partial(under_oarlock, self.problem, overrides, settings)
        return Contender(name, work, self._options.ranks)

    def share_of_peak(self, figures):
        return self._flops / figures["seconds"] / self._peak

    def run(self, contenders):
        section = self._section
        problem = self.problem
        size = self._size
        results = section.run(contenders)
        if not results:
            return results
        # The higher of the two, so that a slow moment flatters nobody.
        self._peak = max(self._peak, self._measure_peak())
        section.say(
            f"{size.depth} layers of width {size.width}, and {size.batch} sequences of "
            f"{size.length} tokens, in {problem.precision}. Ranks: {self._options.ranks}. A run "
            f"times {problem.steps} steps after {problem.warmup}. A token costs "
            f"{size.flops_per_token / 1e6:,.1f} MFLOP, and the matmul peak is "
            f"{self._peak / 1e9:,.0f} GFLOP/s."
        )
        if peers.is_hopeless(problem):
            slow = [each.name for each in contenders if each.once and each.name in results]
            section.say(
                "This CPU has no bf16 instructions, so the peak is that of fp32 products, which "
                "Oarlock and the tuned peers use. Untuned peers get PyTorch's slow fallback. "
                + (f"{', '.join(slow)}: 1 step after 1, in one round." if slow else "None ran.")
            )
        columns = {
            "Tokens/s": ("{:,.0f}", lambda figures: self._tokens / figures["seconds"]),
            "Share of peak": ("{:.0%}", self.share_of_peak),
            "MiB": ("{:,.0f}", lambda figures: figures["MiB"]),
        }
        section.figures(results, columns)
        section.check_losses(results, TOLERANCE[problem.precision], _STEPS_COMPARED)
        return results


def _names(contenders):
    return [contender.name for contender in contenders]


def report_device_speed(options, section, seconds):
    """Gives one device's speed in bf16, from the seconds that a step took in each round."""
    size = llama.size_for(options)
    speeds = [size.batch * size.length / options.ranks / each for each in seconds]
    peak = peak_flops(section.device_name, "bf16")
    has_goal = options.size == "124m" and peak == peak_flops("H100", "bf16")
    goal = _TOKENS_PER_SECOND_ON_H100 if has_goal else None
    section.target("Tokens/s for each device", speeds, goal, form="{:,.0f}")
    if peak:
        shares = [speed * size.flops_per_token / peak for speed in speeds]
        section.target("Share of the maker's peak", shares, form="{:.0%}")


def in_bf16(options, section):
    race = Race(options, section, "bf16")
    named = peers.replicated(options.ranks)
    plain = race.peers(named, tuned=False)
    tuned = race.peers(named, tuned=True)
    results = race.run([*plain, *tuned, race.oarlock()])
    plain = _names(plain)
    tuned = _names(tuned)
    untuned_goal, tuned_goal = (None, None) if options.size in llama.GPU_SIZES else (2.0, 1.3)
    section.speedup("Against the fastest peer as it comes", "Oarlock", plain, untuned_goal)
    section.speedup("Against the fastest tuned peer", "Oarlock", tuned, tuned_goal)
    if options.size == "1b":
        section.speedup("Against the tuned hand-written loop", "Oarlock", tuned[:1], 1.2)
    rounds = results["Oarlock"].rounds if "Oarlock" in results else []
    share_goal = {"124m": None, "1b": 0.55}.get(options.size, 0.6)
    shares = [race.share_of_peak(figures) for figures in rounds]
    section.target("Share of the matmul peak", shares, share_goal, form="{:.0%}")
    if options.device != "cpu":
        report_device_speed(options, section, [figures["seconds"] for figures in rounds])
    section.memory("Oarlock", plain + tuned, 1.0)


def in_fp32(options, section):
    race = Race(options, section, "fp32")
    named = peers.replicated(options.ranks)
    plain = race.peers(named, tuned=False)
    tuned = race.peers(named, tuned=True)
    module = race.oarlock(name="Oarlock with a plain module", is_plain=True)
    race.run([*plain, module, *tuned, race.oarlock()])
    plain = _names(plain)
    tuned = _names(tuned)
    section.speedup(f"Against eager {plain[0]}", "Oarlock", plain[:1], 1.5)
    section.speedup("Against the fastest tuned peer", "Oarlock", tuned)
    title = "A plain module with default settings, against the fastest peer as it comes"
    section.speedup(title, module.name, plain, 1.25)
    section.memory(module.name, plain + tuned, 1.0)
    section.memory("Oarlock", plain + tuned)


def sharded(options, section):
    if options.ranks < 2:
        section.say("It needs 2 ranks or more.")
        return
    race = Race(options, section, "bf16")
    others = race.peers(peers.SHARDED, tuned=True)
    if not peers.is_hopeless(race.problem):
        others = race.peers(peers.SHARDED, tuned=False) + others
    race.run([*others, race.oarlock("mesh.shard=all")])
    section.speedup("Against tuned ZeRO-3", "Oarlock", ["tuned ZeRO-3"], 1.3)
    section.speedup("Against tuned FSDP2", "Oarlock", ["tuned FSDP2"])
    section.memory("Oarlock", _names(others))
