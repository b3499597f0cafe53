"""What stands in for kernels that only CUDA has: Triton's, and the cells of recurrent layers."""

import functools

import torch

_ATEN = torch.library.Library("aten", "IMPL")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset = torch.sigmoid(input_reset + hidden_reset)
    update = torch.sigmoid(input_update + hidden_update)
    new = torch.tanh(input_new + reset * hidden_new)
    workspace = hidden.new_empty(0)
    return (1 - update) * new + update * hidden, workspace


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = torch.sigmoid(keep) * cell + torch.sigmoid(admit) * torch.tanh(candidate)
    workspace = cell.new_empty(0)
    return torch.sigmoid(emit) * torch.tanh(cell), cell, workspace


def _without_waits(kernel, *args, **kwargs):
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("default")
    try:
        return kernel(*args, **kwargs)
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@functools.cache
def _excuse_flex_attention():
    """PyTorch's reference for it copies constants to the device. The Triton kernel does not."""
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    operators = torch.ops.higher_order
    for operator in (operators.flex_attention, operators.flex_attention_backward):
        operator.py_kernels[key] = functools.partial(_without_waits, operator.py_kernels[key])
        operator._dispatch_cache.clear()


def _compile_without_triton(inductor, graph, inputs, **options):
    """Dynamo and AOTAutograd trace the code as they do for a GPU, and the graphs run as traced."""
    _excuse_flex_attention()
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def install(native):
    # Above autograd, which then differentiates the formulas and needs no backward kernel.
    _ATEN.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    _ATEN.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_triton
