// Device memory and pinned memory, both of which are ordinary memory under another label.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "context.h"

namespace pretend {

inline void* poisoned(size_t bytes) {
  enter();
  return bytes ? std::memset(c10::alloc_cpu(bytes), kPoison, bytes) : nullptr;
}

struct HostBacked : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct DeviceAllocator final : HostBacked {
  c10::DataPtr allocate(size_t bytes) override {
    void* start = poisoned(bytes);
    return {start, start, c10::free_cpu, c10::Device(c10::kCUDA, current_device)};
  }
};

struct PinnedAllocator final : HostBacked {
  // The start of each live block, by its end.
  static inline auto& starts = *new std::map<const void*, const void*>;

  c10::DataPtr allocate(size_t bytes) override {
    char* start = static_cast<char*>(poisoned(bytes));
    std::lock_guard lock(context.mutex);
    if (start) {
      starts[start + bytes] = start;
    }
    return {start, start, release, c10::kCPU};
  }

  static void release(void* start) {
    std::lock_guard lock(context.mutex);
    starts.erase(starts.upper_bound(start));
    c10::free_cpu(start);
  }

  static bool holds(const void* address) {
    std::lock_guard lock(context.mutex);
    auto block = starts.upper_bound(address);
    return block != starts.end() && block->second <= address;
  }
};

inline auto& device_allocator = *new DeviceAllocator;
inline auto& pinned_allocator = *new PinnedAllocator;

// The same bytes, said to be on another device. The result keeps them alive.
inline c10::Storage relabelled(const c10::Storage& storage, c10::Device device) {
  auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr bytes(storage.mutable_data(), new c10::Storage(storage), drop, device);
  c10::Allocator* allocator = device.is_cpu() ? c10::GetCPUAllocator() : &device_allocator;
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(bytes), allocator, true};
}

// A tensor with the shape, strides and type of `model`, and with no history.
inline at::Tensor tensor_over(c10::Storage storage, const at::Tensor& model) {
  auto backend = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(backend), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

inline at::Tensor host_view(const at::Tensor& tensor) {
  return tensor.is_cuda() ? tensor_over(relabelled(tensor.storage(), c10::kCPU), tensor) : tensor;
}

inline void resize(c10::StorageImpl& storage, size_t bytes) {
  c10::DeviceGuard on(storage.device());
  c10::DataPtr fresh = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) {
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

inline at::Tensor empty(
    c10::IntArrayRef sizes,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device> device,
    std::optional<bool> is_pinned,
    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(is_pinned != true, "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard on(device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(
      sizes, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<c10::Device> device,
    std::optional<bool> is_pinned) {
  TORCH_CHECK(is_pinned != true, "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard on(device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, keys, c10::dtype_or_default(dtype));
}

inline at::Tensor& copy(at::Tensor& destination, const at::Tensor& source, bool is_non_blocking) {
  enter();
  if (destination.is_meta()) {
    return destination;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  bool crosses = destination.is_cuda() != source.is_cuda() && destination.numel() > 0;
  if (crosses && !is_non_blocking) {
    wait_for_stream();
  } else if (crosses && destination.is_cpu()) {
    bool is_pinned = PinnedAllocator::holds(destination.data_ptr());
    if (is_pinned && destination.is_non_overlapping_and_dense()) {
      postpone_copy(tensor_over(destination.storage(), destination), host_view(source).clone());
      return destination;
    }
    finish_copies();  // CUDA cannot return before it has filled pageable memory.
  }
  host_view(destination).copy_(host_view(source));
  return destination;
}

}  // namespace pretend
