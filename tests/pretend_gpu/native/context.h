// The state that CUDA keeps for a process, and the moments at which the host waits for the device.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>

namespace pretend {

constexpr int kDevices = 8;

// Every bit set is NaN in each floating type, so memory that nothing wrote spoils a result.
constexpr int kPoison = 0xFF;

// The levels of torch.cuda.set_sync_debug_mode.
enum class OnWait { kNothing, kWarn, kRaise };

// A non-blocking copy into pinned memory that the host has not waited for yet.
struct PendingCopy {
  int64_t ticket;
  at::Tensor destination;
  at::Tensor values;
};

struct Context {
  std::recursive_mutex mutex;
  std::atomic<bool> is_open = false;
  bool is_inherited = false;  // It was open in the process that forked this one.
  bool has_asserted = false;
  OnWait on_wait = OnWait::kNothing;
  int64_t last_ticket = 0;
  std::deque<PendingCopy> pending;
};

// It is never destroyed, because tensors are still freed while the process exits.
inline Context& context = *new Context;
inline thread_local c10::DeviceIndex current_device = 0;

inline c10::Device resolved(c10::Device device) {
  return device.has_index() ? device : c10::Device(c10::kCUDA, current_device);
}

// Every use of the device passes through here.
inline void enter() {
  TORCH_CHECK(!context.is_inherited, "CUDA error: initialization error, in a forked process");
  TORCH_CHECK(!context.has_asserted, "CUDA error: device-side assert triggered");
  context.is_open = true;
}

inline void after_fork() {
  context.is_inherited = context.is_open;
  new (&context.mutex) std::recursive_mutex;  // The thread that held it is not in this process.
}

inline void postpone_copy(const at::Tensor& destination, const at::Tensor& values) {
  std::lock_guard lock(context.mutex);
  context.pending.push_back({++context.last_ticket, destination, values});
  std::memset(destination.data_ptr(), kPoison, destination.nbytes());
}

inline bool has_finished(int64_t ticket) {
  std::lock_guard lock(context.mutex);
  return context.pending.empty() || context.pending.front().ticket > ticket;
}

inline void finish_copies(int64_t ticket = INT64_MAX) {
  std::lock_guard lock(context.mutex);
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  while (!has_finished(ticket)) {
    context.pending.front().destination.copy_(context.pending.front().values);
    context.pending.pop_front();
  }
}

// CUDA's debug mode reports waits for a stream, and none for an event or the whole device.
inline void wait_for_stream() {
  finish_copies();
  const char* words = "called a synchronizing CUDA operation";
  TORCH_CHECK(context.on_wait != OnWait::kRaise, words);
  if (context.on_wait == OnWait::kWarn) {
    TORCH_WARN(words);
  }
}

}  // namespace pretend
