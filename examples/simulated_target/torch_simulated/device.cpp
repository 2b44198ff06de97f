// What torch takes only from C++: the allocator, the device guard, and tensors' storage and views.
// All work has ended when its call returns, so streams and events have nothing to wait for.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
DeviceIndex device_count = 0;
size_t capacity = 0;  // bytes that a process may allocate
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream = 0;

// Blocks of host memory, by their addresses.
struct Heap {
  std::mutex mutex;
  std::map<const char*, size_t> sizes;
  size_t used = 0, peak = 0;

  void* take(size_t bytes) {
    char* data = static_cast<char*>(c10::alloc_cpu(bytes));
    std::lock_guard lock(mutex);
    if (data) sizes[data] = bytes;
    peak = std::max(peak, used += bytes);
    return data;
  }
  void give_back(void* data) {
    std::lock_guard lock(mutex);
    if (auto block = sizes.extract(static_cast<char*>(data))) used -= block.mapped();
    c10::free_cpu(data);
  }
  bool holds(const void* address) {
    std::lock_guard lock(mutex);
    auto after = sizes.upper_bound(static_cast<const char*>(address));
    if (after == sizes.begin()) return false;
    auto [start, bytes] = *std::prev(after);
    return address < start + bytes;
  }
};
Heap& memory = *new Heap;  // Tensors may outlive static destructors.
Heap& pinned = *new Heap;

struct Allocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, memory.used + bytes <= capacity,
                     "The simulated device is out of memory, at a request for ", bytes, " bytes");
    void* data = memory.take(bytes);
    return {data, data, [](void* data) { memory.give_back(data); }, Device(kType, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = memory.used;
    stats.allocated_bytes[0].peak = memory.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
    return {capacity - memory.used, capacity};
  }
  void resetPeakStats(DeviceIndex) override { memory.peak = memory.used; }
  void resetAccumulatedStats(DeviceIndex) override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
} allocator;

struct PinnedAllocator : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = pinned.take(bytes);
    return {data, data, [](void* data) { pinned.give_back(data); }, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void*, void*, Stream) override { return true; }
  at::HostStats get_stats() override { return {}; }
  void empty_cache() override {}
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
} pinned_allocator;

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  using Time = Clock::time_point;  // An event is the time of its recording.

  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kType, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "There is no device ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream streamOf(Device device, c10::StreamId id) const {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  Stream getStream(Device device) const override { return streamOf(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return streamOf(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> made = 0;
    return streamOf(device, ++made);
  }
  Stream exchangeStream(Stream stream) const override {
    return streamOf(stream.device(), std::exchange(current_stream, stream.id()));
  }
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Time;
    *static_cast<Time*>(*event) = Clock::now();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Time*>(event);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = *static_cast<Time*>(end) - *static_cast<Time*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned.holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

c10::ScalarType supported(std::optional<c10::ScalarType> dtype) {
  c10::ScalarType type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(type != c10::kDouble, "The simulated device has no float64");
  return type;
}

at::Tensor empty(at::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, supported(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, supported(dtype));
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size,
                         std::optional<c10::MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
  if (bytes > self.storage().nbytes()) Hooks().resizePrivateUse1Bytes(self.storage(), bytes);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        at::IntArrayRef size, at::IntArrayRef stride) {
  c10::TensorImpl* tensor = self.unsafeGetTensorImpl();
  tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_storage_offset(offset);
  stride.empty() ? tensor->set_sizes_contiguous(size) : tensor->set_sizes_and_strides(size, stride);
  return self;
}

// View a device's tensor as a CPU tensor, which keeps its memory allocated.
at::Tensor on_host(const at::Tensor& tensor) {
  auto options = at::TensorOptions(c10::kCPU).dtype(tensor.dtype());
  auto keep = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep, options);
}

void plug_in(int64_t count, int64_t bytes) {
  device_count = count;
  capacity = bytes;
  c10::SetAllocator(kType, &allocator);
  at::setHostAllocator(kType, &pinned_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace

TORCH_LIBRARY(simulated, library) {
  library.def("plug_in(int count, int bytes) -> ()", &plug_in);
  library.def("on_host(Tensor tensor) -> Tensor");
  library.impl("on_host", c10::DispatchKey::PrivateUse1, &on_host);
  library.impl("on_host", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("set_.source_Storage_storage_offset", &set_storage);
  library.impl("set_.source_Storage", &at::native::set_);
  library.impl("set_.source_Tensor", &at::native::set_tensor_);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &at::native::view);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("unfold", &at::native::unfold);
  library.impl("view_as_complex", &at::native::view_as_complex);
  library.impl("view_as_real", &at::native::view_as_real);
}
