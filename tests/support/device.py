"""Where the tests train, as OARLOCK_TEST_DEVICE says: on `cpu`, `cuda`, or the `pretend` GPU."""

import os

import pretend_gpu

_CHOICE = os.environ.setdefault("OARLOCK_TEST_DEVICE", "cpu")
if _CHOICE not in ("cpu", "cuda", "pretend"):
    raise ValueError(f"OARLOCK_TEST_DEVICE should be cpu, cuda or pretend, but is '{_CHOICE}'.")

DEVICE = "cpu" if _CHOICE == "cpu" else "cuda"
IS_PRETEND = _CHOICE == "pretend"
WHY_NO_PRETEND_GPU = None

if _CHOICE != "cuda":  # Most tests start more ranks than a host has GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if IS_PRETEND:
    try:
        pretend_gpu.plug_in()
    except pretend_gpu.Unavailable as error:
        WHY_NO_PRETEND_GPU = f"There is no pretend GPU here: {error}."
