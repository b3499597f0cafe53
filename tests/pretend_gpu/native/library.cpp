// Gives PyTorch's CPU build a `cuda` device, by registering what its CUDA library would.
#include <pthread.h>
#include <torch/library.h>

#include "launch.h"

namespace at {
using CUDAHooks = pretend::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

namespace pretend {

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard)

// Their CPU kernels touch no values, or only through other operators, and so serve any device.
const Names kPortable = {
    "_reshape_alias", "as_strided", "is_set_to", "native_dropout", "native_dropout_backward",
    "set_", "unfold", "view", "view_as_complex", "view_as_real"};
// These have a kernel for CUDA and a general one, but none of the CPU's own.
const Names kWithoutCpuKernel = {"_grouped_mm"};
const Names kLeftAlone = {"_efficientzerotensor", "empty", "empty_strided"};

void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Launch(op, *stack).run();
}

void pass_to_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void register_kernels() {
  auto& kernels = *new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  kernels.impl("empty.memory_format", empty);
  kernels.impl("empty_strided", empty_strided);
  kernels.impl("copy_", copy);
  kernels.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  for (const auto& qualified : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(qualified);
    auto name = short_name(qualified.name);
    if (!op || qualified.getNamespace() != "aten" || kLeftAlone.contains(name)) {
      continue;
    }
    if (kPortable.contains(name) && op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      kernels.impl(
          c10::toString(qualified).c_str(), torch::CppFunction::makeFromBoxedFunction<pass_to_cpu>());
    } else if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || kWithoutCpuKernel.contains(name)) {
      kernels.impl(
          c10::toString(qualified).c_str(), torch::CppFunction::makeFromBoxedFunction<launch>());
    }
  }
}

// For Python, whose tensors and generators ctypes cannot carry.
void register_operators() {
  auto& operators = *new torch::Library(
      torch::Library::DEF, "pretend_gpu", std::nullopt, __FILE__, __LINE__);
  operators.def("host_view", host_view);
  operators.def("generator(int index) -> Generator?", [](int64_t index) -> at::Generator {
    return default_generator(index);
  });
}

// Python calls these through ctypes, so none of them may throw.
extern "C" {

void install() {
  pthread_atfork(nullptr, nullptr, after_fork);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  register_kernels();
  register_operators();
}

int device_count() { return kDevices; }
void open_context() { context.is_open = true; }
int is_open() { return context.is_open; }
int is_inherited() { return context.is_inherited; }
void set_on_wait(int level) { context.on_wait = static_cast<OnWait>(level); }
int get_on_wait() { return static_cast<int>(context.on_wait); }
void resize_storage(c10::StorageImpl* storage, size_t bytes) { resize(*storage, bytes); }
}

}  // namespace pretend
