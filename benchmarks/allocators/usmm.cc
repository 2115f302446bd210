// usmm through each of its compiled interfaces. Every result is checked, as a caller would.
#include "usmm/usmm.h"

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <stdexcept>
#include <string>
#include <vector>

#include "benchmarks/harness/player.h"
#include "usmm/allocator.h"
#include "usmm/usmm_c.h"

namespace usmm::bench {
namespace {

// Kept open for the life of the process, as a peer's context is.
const Device& TheDevice(const std::string& id) {
  static const Device device = Device::Open(id).value();
  return device;
}

// A new pool with default options, so that no row inherits another's memory.
Pool CreatePool(const Device& device, const Setup& setup) {
  const Kind kind = ParseKind(setup.job.kind).value();
  PoolOptions options;
  if (setup.job.allocator == "usmm-driver") options.strategy = Strategy::kDriver;
  // Too much pinned or shared memory can hang a machine. No row comes near this cap,
  // but for the one that brings its own.
  options.max_size = kind == Kind::kDevice || setup.cap != 0 ? setup.cap : std::size_t{192} << 20;
  if (setup.job.allocator == "usmm-uncapped" && kind == Kind::kDevice) options.max_size = 0;
  return device.CreatePool(kind, options).value();
}

class Base {
 public:
  explicit Base(const Setup& setup)
      : device_(TheDevice(setup.job.device)), pool_(CreatePool(device_, setup)) {
    for (std::size_t i = 0; i < setup.streams; ++i) streams_.push_back(*device_.CreateStream());
  }

  void Synchronize() const { device_.Synchronize().value(); }
  std::size_t PeakReserved() const { return pool_.stats().peak_reserved_bytes; }

 protected:
  const Device& device_;
  const Pool pool_;
  std::vector<Stream> streams_;
};

struct Async : Base {
  using Base::Base;
  void* Allocate(std::size_t bytes, std::size_t on) const {
    return pool_.AllocateAsync(bytes, streams_[on]).value();
  }
  void Free(void* block, std::size_t /*bytes*/, std::size_t on) const {
    FreeAsync(block, streams_[on]).value();
  }
  void Fill(void* block, std::size_t bytes, std::size_t on) const {
    constexpr unsigned char kValue = 1;
    usmm::Fill(block, bytes, &kValue, sizeof kValue, streams_[on]).value();
  }
  static void Query(void* address) {
    if (!QueryPointer(address)) throw std::runtime_error("a live block was not found");
  }
};

struct Plain : Base {
  using Base::Base;
  void* Allocate(std::size_t bytes, std::size_t /*on*/) const { return *pool_.Allocate(bytes); }
  static void Free(void* block, std::size_t /*bytes*/, std::size_t /*on*/) {
    usmm::Free(block).value();
  }
};

// Passes the vendor's handle on every call, as a framework's hook does.
class Bare : public Base {
 public:
  explicit Bare(const Setup& setup) : Base(setup) {
    for (const Stream& stream : streams_) handles_.push_back(stream.native());
  }
  void* Allocate(std::size_t bytes, std::size_t on) const {
    return pool_.AllocateAsync(bytes, device_.Borrow(handles_[on])).value();
  }
  void Free(void* block, std::size_t /*bytes*/, std::size_t on) const {
    FreeAsync(block, device_.Borrow(handles_[on])).value();
  }

 private:
  std::vector<NativeStream> handles_;
};

class Standard : public Base {
 public:
  using Base::Base;
  void* Allocate(std::size_t bytes, std::size_t /*on*/) const { return allocator_.allocate(bytes); }
  void Free(void* block, std::size_t bytes, std::size_t /*on*/) const {
    allocator_.deallocate(static_cast<char*>(block), bytes);
  }

 private:
  const Allocator<char> allocator_{pool_};
};

class Polymorphic : public Base {
 public:
  using Base::Base;
  void* Allocate(std::size_t bytes, std::size_t /*on*/) const { return resource_->allocate(bytes); }
  void Free(void* block, std::size_t bytes, std::size_t /*on*/) const {
    resource_->deallocate(block, bytes);
  }

 private:
  const std::unique_ptr<std::pmr::memory_resource> resource_ =
      std::make_unique<MemoryResource>(pool_, streams_[0]);
};

class CApi {
 public:
  explicit CApi(const Setup& setup) : streams_(setup.streams) {
    Check(usmm_device_open(setup.job.device.c_str(), nullptr, &device_));
    Check(usmm_pool_create(device_, USMM_KIND_DEVICE, nullptr, &pool_));
    for (usmm_stream_t*& stream : streams_) Check(usmm_stream_create(device_, &stream));
  }
  CApi(const CApi&) = delete;
  CApi& operator=(const CApi&) = delete;
  ~CApi() {
    for (usmm_stream_t* stream : streams_) usmm_stream_release(stream);
    usmm_pool_release(pool_);
    usmm_device_release(device_);
  }

  void* Allocate(std::size_t bytes, std::size_t on) const {
    void* block = nullptr;
    Check(usmm_alloc_async(pool_, bytes, 0, streams_[on], &block));
    return block;
  }
  void Free(void* block, std::size_t /*bytes*/, std::size_t on) const {
    Check(usmm_free_async(block, streams_[on]));
  }
  void Synchronize() const { Check(usmm_device_synchronize(device_)); }

 private:
  static void Check(usmm_result_t result) {
    if (result != USMM_SUCCESS) throw std::runtime_error(usmm_last_error()->message);
  }

  usmm_device_t* device_ = nullptr;
  usmm_pool_t* pool_ = nullptr;
  std::vector<usmm_stream_t*> streams_;
};

}  // namespace

std::unique_ptr<Player> MakePlayer(const Setup& setup) {
  const std::string& name = setup.job.allocator;
  if (name == "usmm-plain") return std::make_unique<PlayerOf<Plain>>(setup);
  if (name == "usmm-bare") return std::make_unique<PlayerOf<Bare>>(setup);
  if (name == "usmm-std") return std::make_unique<PlayerOf<Standard>>(setup);
  if (name == "usmm-pmr") return std::make_unique<PlayerOf<Polymorphic>>(setup);
  if (name == "usmm-c") return std::make_unique<PlayerOf<CApi>>(setup);
  return std::make_unique<PlayerOf<Async>>(setup);
}

std::string DescribeWorker(const std::string& device) {
  const DeviceInfo& info = TheDevice(device).info();
  return std::string("usmm ") + Version() + " on " + info.name;
}

}  // namespace usmm::bench
