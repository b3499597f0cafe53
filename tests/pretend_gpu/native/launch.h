// The one kernel of the device: it holds a call to CUDA's rules, and has the CPU's kernel do it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "runtime.h"

namespace pretend {

using Names = std::set<std::string_view>;

// The host has to read the result's value or size.
inline const Names kWaiting = {
    "_local_scalar_dense", "_unique", "_unique2", "bincount", "equal", "masked_select", "nonzero",
    "unique_consecutive", "unique_dim", "unique_dim_consecutive"};
// Their indices may be on the host, at the cost of a wait.
inline const Names kIndexing = {"_index_put_impl_", "index"};
// Like pointwise operators, these accept a single number that is on the host.
inline const Names kTakingHostScalars = {
    "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_index_put_impl_", "fill_", "floor_divide",
    "floor_divide_", "index_fill_", "masked_fill_", "rsub", "where"};
// cuBLAS multiplies no integers.
inline const Names kProducts = {"addmm", "addmm_", "addmv", "baddbmm", "bmm", "dot", "mm"};

inline std::string_view short_name(const std::string& qualified) {
  return std::string_view(qualified).substr(qualified.find("::") + 2);
}

template <typename Change>
void change_tensors(c10::IValue& value, const Change& change) {
  auto changed = [&](const at::Tensor& tensor) { return tensor.defined() ? change(tensor) : tensor; };
  if (value.isTensor()) {
    value = changed(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto items = value.toList().copy();
    for (size_t n = 0; n < items.size(); ++n) {
      if (c10::IValue item = items.get(n); item.isTensor()) {
        items.set(n, changed(item.toTensor()));
      }
    }
    value = std::move(items);
  }
}

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), name_(short_name(op.schema().name())) {}

  void run() {
    enter();
    bool has_open_size = name_ == "repeat_interleave" && stack_.back().isNone();
    waits_ = kWaiting.contains(name_) || has_open_size;
    const auto& arguments = op_.schema().arguments();
    for (size_t n = 0; n < arguments.size(); ++n) {
      move_to_host(arguments[n], stack_[stack_.size() - arguments.size() + n]);
    }
    if (waits_) {
      wait_for_stream();
    }
    call_cpu_kernel();
    for (auto& operand : operands_) {
      if (operand.is_written) {
        follow_resize(operand);
      }
    }
    for (size_t n = stack_.size() - op_.schema().returns().size(); n < stack_.size(); ++n) {
      change_tensors(stack_[n], [&](const at::Tensor& result) { return on_device(result); });
    }
  }

 private:
  struct Operand {
    at::Tensor on_device;
    at::Tensor on_host;
    bool is_written;
  };

  void move_to_host(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice()) {
      device_ = resolved(value.toDevice());
      value = c10::Device(c10::kCPU);
    } else if (argument.name() == "generator") {
      auto generator = value.isNone() ? default_generator(device().index()) : value.toGenerator();
      TORCH_CHECK(
          generator.device().is_cuda(),
          "Expected a 'cuda' device type for generator but found 'cpu'");
      value = generator.get<DeviceGenerator>()->host;
    } else {
      change_tensors(value, [&](const at::Tensor& tensor) { return on_host(argument, tensor); });
    }
  }

  at::Tensor on_host(const c10::Argument& argument, const at::Tensor& tensor) {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = kIndexing.contains(name_) && argument.name() == "indices";
    if (!tensor.is_cuda()) {
      bool is_scalar = tensor.dim() == 0 && !is_written && takes_host_scalars();
      TORCH_CHECK(is_index || is_scalar, mixed_devices(argument, tensor));
      waits_ |= tensor.dim() > 0;
      return tensor;
    }
    TORCH_CHECK(device_.value_or(tensor.device()) == tensor.device(), mixed_devices(argument, tensor));
    TORCH_CHECK(
        tensor.numel() == 0 || tensor.storage().data(),
        "CUDA error: an illegal memory access in ", name_, ", to a storage of size 0");
    TORCH_CHECK(
        !kProducts.contains(name_) || !c10::isIntegralType(tensor.scalar_type(), true),
        '"', name_, "_cuda\" not implemented for '", tensor.scalar_type(), "'");
    device_ = tensor.device();
    waits_ |= is_index && tensor.scalar_type() == c10::kBool;
    return operand_for(tensor, is_written).on_host;
  }

  // Kernels look for tensors that are the same or overlap, so the host's views are as related.
  Operand& operand_for(const at::Tensor& tensor, bool is_written) {
    c10::Storage storage;
    for (auto& operand : operands_) {
      if (operand.on_device.is_same(tensor)) {
        operand.is_written |= is_written;
        return operand;
      }
      if (operand.on_device.is_alias_of(tensor)) {
        storage = operand.on_host.storage();
      }
    }
    auto view = storage ? tensor_over(storage, tensor) : host_view(tensor);
    return operands_.emplace_back(Operand{tensor, view, is_written});
  }

  bool takes_host_scalars() const {
    bool is_arithmetic_in_place = name_.ends_with('_') && op_.schema().overload_name() == "Tensor";
    return op_.hasTag(at::Tag::pointwise) || is_arithmetic_in_place ||
        kTakingHostScalars.contains(name_);
  }

  std::string mixed_devices(const c10::Argument& argument, const at::Tensor& tensor) const {
    return c10::str(
        "Expected all tensors to be on the same device, but ", name_, " on ", device(), " got ",
        argument.name(), " on ", tensor.device());
  }

  void call_cpu_kernel() {
    c10::DispatchKeySet python({c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot});
    c10::impl::ExcludeDispatchKeyGuard unseen(
        python | c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    try {
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    } catch (const c10::Error& error) {
      // A GPU meets a bad index inside the kernel, and the process cannot use it again.
      for (const char* words : {"index out of range in self", "is out of bounds"}) {
        context.has_asserted |= error.msg().find(words) != std::string::npos;
      }
      enter();
      throw;
    }
  }

  // An `out` argument may have got another shape, and other memory.
  static void follow_resize(Operand& operand) {
    const at::Tensor& host = operand.on_host;
    const c10::Storage& storage = operand.on_device.storage();
    if (host.storage().data() != storage.data()) {
      auto moved = relabelled(host.storage(), storage.device());
      storage.set_data_ptr_noswap(std::move(moved.mutable_data_ptr()));
      storage.set_nbytes(host.storage().nbytes());
    }
    if (host.sizes() != operand.on_device.sizes() || host.strides() != operand.on_device.strides()) {
      operand.on_device.unsafeGetTensorImpl()->set_sizes_and_strides(
          host.sizes(), host.strides(), host.storage_offset());
    }
  }

  at::Tensor on_device(const at::Tensor& result) const {
    for (const auto& operand : operands_) {
      if (operand.on_host.is_same(result)) {
        return operand.on_device;
      }
    }
    TORCH_CHECK(result.layout() == c10::kStrided, "The pretend GPU has no sparse tensors: ", name_);
    return tensor_over(relabelled(result.storage(), device()), result);
  }

  c10::Device device() const { return resolved(device_.value_or(c10::kCUDA)); }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  std::string_view name_;
  std::vector<Operand> operands_;
  std::optional<c10::Device> device_;
  bool waits_ = false;
};

}  // namespace pretend
