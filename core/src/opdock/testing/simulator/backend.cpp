// The parts of a PrivateUse1 back end that torch accepts only from C++. Each decision is passed to Python (backend.py).
// What torch calls from destructors stays here, as Python may be gone by then.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <mutex>
#include <vector>

namespace {
using namespace c10;

constexpr DeviceType kType = DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 2;

// Returns null, or the text of an error.
const char* (*python)(const char* request, int64_t first, int64_t second, int64_t* answer);

thread_local DeviceIndex current_device = 0;
thread_local StreamId current_stream[kDevices] = {0, 1};  // a default stream's id is its device's index

auto& released_lock = *new std::mutex;
auto& released = *new std::vector<int64_t>;  // addresses and events that torch has let go

int64_t number(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }
void* pointer(int64_t number) { return reinterpret_cast<void*>(static_cast<intptr_t>(number)); }

int64_t ask(const char* request, int64_t first, int64_t second = 0) {
  int64_t answer = 0;
  const char* error = python(request, first, second, &answer);
  TORCH_CHECK(error == nullptr, error);
  return answer;
}

void release(void* resource) {
  std::lock_guard<std::mutex> lock(released_lock);
  released.push_back(number(resource));
}

DeviceIndex index_of(Device device) {
  const DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kDevices, "there is no ", device, ": the simulator has ", int(kDevices), " devices");
  return index;
}

Stream stream_on(Device device, StreamId id) { return Stream(Stream::UNSAFE, Device(kType, index_of(device)), id); }

// No `override` on what only some releases of torch declare.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kType, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < kDevices) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, index_of(device)); }
  Stream getNewStream(Device device, int) const override {
    return stream_on(device, ask("new_stream", index_of(device)));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    current_stream[stream.device_index()] = stream.id();
    return previous;
  }
  void* getStreamNativeHandle(const Stream stream) const { return pointer(ask("handle", stream.id())); }
  bool queryStream(const Stream& stream) const override { return ask("query_stream", stream.id()); }
  void synchronizeStream(const Stream& stream) const override { ask("synchronize_stream", stream.id()); }
  void synchronizeDevice(DeviceIndex index) const override {
    ask("synchronize_device", index_of(Device(kType, index)));
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    ask("record_stream", number(data.get()), stream.id());
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    *event = pointer(ask("record_event", number(*event), stream.id()));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) ask("wait_event", number(event), stream.id());
  }
  bool queryEvent(void* event) const override { return !event || ask("query_event", number(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) ask("synchronize_event", number(event));
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return ask("nanoseconds_between", number(start), number(end)) / 1e6;
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    if (event) release(event);
  }
};

struct Memory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = bytes ? pointer(ask("allocate", bytes, current_stream[current_device])) : nullptr;
    return {data, data, &release, Device(kType, current_device)};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    ask("synchronize_stream", current_stream[current_device]);
    default_copy_data(target, source, bytes);
  }
};
Memory* const memory = new Memory;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    DeviceGuard guard(storage.device());
    DataPtr data = memory->allocate(bytes);
    if (bytes && storage.nbytes()) ask("copy_block", number(data.get()), number(storage.data()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

const DispatchKeySet kKeys(DispatchKey::PrivateUse1);

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_generic(size, memory, kKeys, dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_strided_generic(size, strides, memory, kKeys, dtype_or_default(dtype));
}

void record_stream(at::Tensor& tensor, Stream stream) {
  ask("record_stream", number(tensor.storage().data()), stream.id());
}
}  // namespace

extern "C" {
void opdock_install(decltype(python) callback) {
  python = callback;
  impl::DeviceGuardImplRegistrar(kType, new Guard);
  SetAllocator(kType, memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  aten->impl("empty.memory_format", &empty);
  aten->impl("empty_strided", &empty_strided);
  aten->impl("record_stream", &record_stream);
}

int64_t opdock_current_device() { return current_device; }
int64_t opdock_current_stream(int64_t device) { return current_stream[device]; }

// One address or event that has been let go, or 0.
int64_t opdock_next_released() {
  std::lock_guard<std::mutex> lock(released_lock);
  if (released.empty()) return 0;
  const int64_t resource = released.back();
  released.pop_back();
  return resource;
}
}
