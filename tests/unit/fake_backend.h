// A device whose memory is only addresses, and whose streams refuse every call.
#ifndef USMM_TESTS_UNIT_FAKE_BACKEND_H_
#define USMM_TESTS_UNIT_FAKE_BACKEND_H_

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>

#include "tests/unit/fake_page_mapper.h"
#include "usmm/backend.h"

namespace usmm::internal {

class RefusingStreams final : public Streams, public Transfers {
 public:
  Result<NativeStream> Create() override { return Refusal(); }
  void Destroy(NativeStream) override {}
  Result<StreamIdentity> Identify(NativeStream) override { return Refusal(); }
  Result<bool> Owns(NativeStream) override { return Refusal(); }
  Result<void> Enqueue(NativeStream, std::function<void()>) override { return Refusal(); }
  Result<void> Synchronize(NativeStream) override { return Refusal(); }
  Result<void> SynchronizeAll() override { return Refusal(); }
  Result<NativeFence> CreateFence() override { return Refusal(); }
  void DestroyFence(NativeFence) override {}
  Result<void> RecordFence(NativeFence, NativeStream) override { return Refusal(); }
  Result<bool> QueryFence(NativeFence) override { return Refusal(); }
  Result<void> WaitForFence(NativeStream, NativeFence) override { return Refusal(); }
  Result<void> Copy(NativeStream, void*, std::size_t, const void*, std::size_t, Extent2D) override {
    return Refusal();
  }
  Result<void> Set(NativeStream, void*, std::size_t, std::uint32_t, std::size_t,
                   Extent2D) override {
    return Refusal();
  }

 private:
  static Error Refusal() { return {ErrorCode::kUnsupported, "the fake has no streams"}; }
};

class FakeBackend final : public Backend {
 public:
  static constexpr std::size_t kCapacity = 64 * kGiB;

  DeviceInfo Describe() override { return {}; }
  bool free_waits() const override { return frees_wait; }
  bool WasReset() override { return was_reset; }
  Result<std::size_t> FreeBytes() override { return kCapacity - mapper.physical_bytes; }
  Streams& streams() override { return streams_; }
  Transfers& transfers() override { return streams_; }
  PageMapper* page_mapper(Kind kind) override { return kind == Kind::kDevice ? &mapper : nullptr; }

  // Each slab begins where the last one ended, as a driver's may.
  Result<void*> Allocate(Kind, std::size_t bytes) override {
    const Address begin = next_slab;
    next_slab += bytes;
    slabs[begin] = bytes;
    return ToPointer(begin);
  }

  Result<void> Free(Kind, void* base, std::size_t bytes) override {
    if (frees_fail) return Error(ErrorCode::kDriver, "injected");
    EXPECT_EQ(slabs.at(ToAddress(base)), bytes);
    slabs.erase(ToAddress(base));
    return {};
  }

  FakePageMapper mapper;
  bool frees_wait = false;
  bool frees_fail = false;
  bool was_reset = false;
  Address next_slab = 16 * kGiB;
  std::map<Address, std::size_t> slabs;

 private:
  RefusingStreams streams_;
};

}  // namespace usmm::internal

#endif  // USMM_TESTS_UNIT_FAKE_BACKEND_H_
