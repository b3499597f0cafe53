"""The functions of `torch.cuda` that a CPU build leaves without their C++ half."""

import contextlib
import ctypes
import types

import torch

CARD = types.SimpleNamespace(
    name="NVIDIA H100 (pretend)",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
)
_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_MEMORY_FUNCTIONS = (
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
)


def _index_of(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return torch.accelerator.current_device_index() if index is None else index


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        place = () if identity else (torch.device("cuda", _index_of(device)),)
        return super().__new__(cls, *place, **identity)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


class Device(torch.accelerator.device_index):
    def __init__(self, device):
        super().__init__(_index_of(device))


class Runtime:
    """Each method takes the place of the function of `torch.cuda` that has its name."""

    def __init__(self, native):
        self._native = native
        indices = range(native.device_count())
        self._generators = tuple(map(torch.ops.pretend_gpu.generator, indices))

    def init(self):
        if self._native.is_inherited():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        self._native.open_context()

    def is_available(self):
        return True

    def is_initialized(self):
        return bool(self._native.is_open()) and not self._native.is_inherited()

    def is_current_stream_capturing(self):
        return False

    def device_count(self):
        return self._native.device_count()

    def current_device(self):
        self.init()
        return _index_of()

    def set_device(self, device):
        torch.accelerator.set_device_index(_index_of(device))

    def get_device_properties(self, device=None):
        self.init()
        return CARD

    def mem_get_info(self, device=None):
        return CARD.total_memory - torch.accelerator.memory_reserved(), CARD.total_memory

    def is_bf16_supported(self, including_emulation=True):
        return self.get_device_properties().major >= 8

    def current_stream(self, device=None):
        return torch.accelerator.current_stream(_index_of(device))

    def set_stream(self, stream):
        torch.accelerator.set_stream(stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream()
        self.set_stream(before if stream is None else stream)
        try:
            yield
        finally:
            self.set_stream(before)

    def synchronize(self, device=None):
        torch.accelerator.synchronize(_index_of(device))

    def manual_seed(self, seed):
        self._generators[_index_of()].manual_seed(seed)

    def manual_seed_all(self, seed):
        for generator in self._generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device="cuda"):
        self.init()
        return self._generators[_index_of(device)].get_state()

    def set_rng_state(self, new_state, device="cuda"):
        self._generators[_index_of(device)].set_state(new_state)

    def get_sync_debug_mode(self):
        return self._native.get_on_wait()

    def set_sync_debug_mode(self, debug_mode):
        self._native.set_on_wait(_SYNC_DEBUG_MODES.get(debug_mode, debug_mode))


def install(native):
    runtime = Runtime(native)
    functions = {name: getattr(runtime, name) for name in vars(Runtime) if name[0] != "_"}
    vars(torch.cuda).update(
        functions,
        Stream=Stream,
        Event=Event,
        device=Device,
        default_generators=runtime._generators,
        _lazy_init=runtime.init,
        _is_in_bad_fork=lambda: bool(native.is_inherited()),
    )
    for module in (torch.cuda, torch.accelerator):
        vars(module).update(dict.fromkeys(_MEMORY_FUNCTIONS, lambda device=None: 0))
    _install_storages(native)


def _install_storages(native):
    """A CPU build refuses to make or resize a device's storage, as `deepcopy` and FSDP do."""
    resize_on_host = torch.UntypedStorage.resize_

    def new(cls, *args, **kwargs):
        device = torch.device(kwargs.get("device") or "cpu")
        if device.type != "cuda":
            return torch._C.StorageBase.__new__(cls, *args, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize_
