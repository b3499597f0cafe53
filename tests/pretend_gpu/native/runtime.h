// What PyTorch asks of CUDA's runtime: devices, streams, events and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <chrono>

#include "memory.h"

namespace pretend {

// A generator of the device, which draws from a CPU's generator of its own.
struct DeviceGenerator final : c10::GeneratorImpl {
  // A GPU draws other numbers from a seed than a CPU does, and code must not count on the same.
  static constexpr uint64_t kSalt = 0x5EED;
  at::Generator host;

  explicit DeviceGenerator(c10::DeviceIndex index, at::Generator from = fresh())
      : GeneratorImpl(
            resolved({c10::kCUDA, index}), c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        host(std::move(from)) {}

  static at::Generator fresh() { return at::detail::createCPUGenerator(); }
  uint64_t seed() override { return host.seed(); }
  uint64_t current_seed() const override { return host.current_seed() ^ kSalt; }
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ kSalt); }
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t) override {}
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  GeneratorImpl* clone_impl() const override {
    return new DeviceGenerator(device().index(), host.clone());
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto& generators = *new std::array<at::Generator, kDevices>;
  std::lock_guard lock(context.mutex);
  index = resolved({c10::kCUDA, index}).index();
  if (!generators.at(index).defined()) {
    generators[index] = at::make_generator<DeviceGenerator>(index);
  }
  return generators[index];
}

struct Event {
  int64_t ticket;
  std::chrono::steady_clock::time_point time;
};

// Streams are only names here: each kernel has finished when its launch returns.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  static inline thread_local std::array<c10::StreamId, kDevices> current_streams = {};
  static inline std::atomic<c10::StreamId> last_stream = 0;

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, resolved(device), id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return resolved(c10::kCUDA); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = resolved(device).index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams.at(resolved(device).index()));
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream(device, ++last_stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return stream(device, ++last_stream);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const c10::Stream&) const override { return has_finished(INT64_MAX); }
  void synchronizeStream(const c10::Stream&) const override { wait_for_stream(); }
  void synchronizeDevice(c10::DeviceIndex) const override { finish_copies(); }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    enter();
    delete static_cast<Event*>(*event);
    *event = new Event{context.last_ticket, std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override {
    return !event || has_finished(static_cast<Event*>(event)->ticket);
  }
  void synchronizeEvent(void* event) const override {
    finish_copies(event ? static_cast<Event*>(event)->ticket : 0);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto time = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(time).count();
  }
};

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override { enter(); }
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return context.is_open; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex current_device() const override { return pretend::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return pretend::current_device; }
  c10::Device getDeviceFromPtr(void*) const override { return resolved(c10::kCUDA); }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

}  // namespace pretend
