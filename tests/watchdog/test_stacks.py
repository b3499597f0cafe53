"""Looking at the threads' stacks keeps none of their variables alive."""

import gc
import threading
import weakref

import torch

from oarlock.watchdog import stacks


def test_a_pass_that_has_been_looked_at_frees_its_activations():
    def forward():
        activations = torch.ones(3)
        watchdog = threading.Thread(target=stacks.is_compiling)
        watchdog.start()
        watchdog.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()
