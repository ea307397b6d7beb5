// Tells a CPU build of torch that CUDA devices exist. Python supplies all that they do.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

using namespace c10;

constexpr int MOST_DEVICES = 2;
static thread_local DeviceIndex current_device = 0;
static thread_local StreamId current_streams[MOST_DEVICES] = {};

static Device with_index(Device device) {
  return Device(kCUDA, device.has_index() ? device.index() : current_device);
}

// Autograd and device guards ask this for the current device and stream.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return MOST_DEVICES; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = with_index(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, with_index(device));
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, with_index(device), current_streams[with_index(device).index()]);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream old = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return old;
  }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, DeviceIndex) const noexcept override {}
  void recordDataPtrOnStream(const DataPtr&, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Pinned memory is ordinary memory whose place is remembered. These outlive the last tensor.
static auto& pinned_sizes = *new std::map<char*, size_t>;
static auto& pinned_lock = *new std::mutex;

extern "C" {
int get_device() { return ::current_device; }
void set_device(int device) { current_device = device; }
int get_stream(int device) { return current_streams[device]; }
void set_stream(int device, int stream) { current_streams[device] = stream; }

void pin(char* start, size_t size) {
  std::lock_guard held(pinned_lock);
  pinned_sizes[start] = size;
}
void unpin(char* start) {
  std::lock_guard held(pinned_lock);
  pinned_sizes.erase(start);
}
int is_pinned(char* address) {
  std::lock_guard held(pinned_lock);
  auto after = pinned_sizes.upper_bound(address);
  if (after == pinned_sizes.begin()) return false;
  auto [start, size] = *--after;
  return address < start + size;
}
}

struct PinnedAllocator final : Allocator {
  static void release(void* data) {
    unpin(static_cast<char*>(data));
    free_cpu(data);
  }
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    pin(static_cast<char*>(data), size);
    return {data, data, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
