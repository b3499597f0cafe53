"""The fork server imports this, and so does once what would take every rank some seconds."""

import contextlib
import importlib
import os

from torch._inductor import codecache, cpu_vec_isa

# One that is missing or broken fails again in the contender that needs it, and in no other.
for name in ("torch._inductor.compile_fx", *os.environ["BENCHMARK_IMPORTS"].split()):
    with contextlib.suppress(Exception):
        importlib.import_module(name)
with contextlib.suppress(Exception):
    codecache.torch_key()
    cpu_vec_isa.pick_vec_isa()
