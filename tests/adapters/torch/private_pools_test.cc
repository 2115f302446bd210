// PyTorch's private pools. The tests make the calls that PyTorch would.

#include "python/src/private_pools.h"

#include <chrono>
#include <cstdint>
#include <new>
#include <thread>
#include <vector>

#include "tests/adapters/torch/fixture.h"
#include "tests/heap/failing_heap.h"

namespace usmm {
namespace {

using namespace std::chrono_literals;
using python::PrivatePools;

class PrivatePool : public TorchHook {
 protected:
  static constexpr std::size_t kLarge = 64 * kBytes;
  static constexpr python::PoolId kId = {0, 1};

  // Python reports that a capture has begun, and C++ code does not.
  enum class From : std::uint8_t { kPython, kCpp };

  void SetUp() override {
    TorchHook::SetUp();
    if (!sim::LoadedDriver().AtLeast(1103, 0)) GTEST_SKIP() << "a graph's memory never comes back";
    stream_ = NewStream();
    usmm_torch_empty_cache();
  }
  void TearDown() override {
    TorchHook::TearDown();
    if (IsSkipped()) return;
    EXPECT_FALSE(PrivatePools::any_waiting());
    EXPECT_TRUE(MemoryComesBack());
  }

  static sim::Handle NewStream() {
    const sim::Handle stream = sim::CreateStream();
    EXPECT_EQ(usmm_torch_adopt_stream(0, stream), nullptr);
    return stream;
  }

  static bool AnyStream(void* /*stream*/) { return true; }

  void BeginCapture(From from = From::kPython) {
    pools_.Begin(0, kId, stream_, AnyStream);
    sim::BeginCapture(stream_, sim::CaptureMode::kRelaxed);
    if (from == From::kPython) pools_.Join(0, stream_);
  }

  sim::Handle EndCapture() {
    const sim::Handle graph = sim::EndCapture(stream_);
    pools_.End(0, kId);
    const sim::Handle executable = sim::Instantiate(graph);
    sim::DestroyGraph(graph);
    return executable;
  }

  template <typename Body>
  sim::Handle Capture(const Body& body, From from = From::kPython) {
    BeginCapture(from);
    body();
    return EndCapture();
  }

  // As in PyTorch 2.11, neither End nor Release follows.
  void FailACapture(From from = From::kPython) {
    BeginCapture(from);
    Temporary(stream_);
    EXPECT_ANY_THROW(sim::Synchronize(stream_));
    EXPECT_EQ(sim::EndCapture(stream_), nullptr);
    if (from == From::kPython) pools_.DropFailed(0, stream_);
  }

  static void* Temporary(sim::Handle stream, std::size_t bytes = kLarge) {
    void* block = usmm_torch_alloc(bytes, 0, stream);
    sim::Write(stream, block, bytes);
    usmm_torch_free(block);
    return block;
  }

  // The second graph writes to a block of the first. Then that block is freed and the first graph
  // destroyed.
  sim::Handle SurvivorOfTwo(bool freed_in_capture, From from = From::kPython) {
    void* block = nullptr;
    const sim::Handle first = Capture([&] { block = usmm_torch_alloc(kLarge, 0, stream_); });
    const sim::Handle second = Capture(
        [&] {
          sim::Write(stream_, block, kLarge);
          if (freed_in_capture) usmm_torch_free(block);
        },
        from);
    if (!freed_in_capture) usmm_torch_free(block);
    Destroy(first);
    return second;
  }

  void Destroy(sim::Handle executable) {
    pools_.Release(0, kId);
    sim::DestroyGraph(executable);
  }

  // The driver reports dead graphs from a thread of its own, so a few rounds may be needed.
  bool MemoryComesBack(int rounds = 1000) {
    for (; rounds > 0; --rounds) {
      static_cast<void>(*pool_.Trim());
      if (pool_.stats().reserved_bytes < kLarge) return true;
      std::this_thread::sleep_for(2ms);
    }
    return false;
  }
  bool MemoryStays() { return !MemoryComesBack(5); }

  PrivatePools& pools_ = PrivatePools::Get();
  sim::Handle stream_ = nullptr;
};

TEST_F(PrivatePool, GraphsOfFallingSizeTakeTheLargest) {
  for (const From from : {From::kPython, From::kCpp}) {
    std::vector<sim::Handle> graphs;
    for (std::size_t size = 32; size > 0; --size) {
      graphs.push_back(Capture([&] { Temporary(stream_, size * kLarge / 8); }, from));
    }
    EXPECT_LT(pool_.stats().reserved_bytes, 5 * kLarge);
    for (const sim::Handle graph : graphs) Destroy(graph);
    EXPECT_TRUE(MemoryComesBack());
  }
}

TEST_F(PrivatePool, GraphsThatComeAndGoReuseItsMemory) {
  const sim::Handle first = Capture([] {});
  for (int round = 0; round < 8; ++round) {
    Destroy(Capture([&] { Temporary(stream_); }));
    EXPECT_TRUE(MemoryStays());
  }
  EXPECT_LT(pool_.stats().reserved_bytes, 2 * kLarge);
  Destroy(first);
}

TEST_F(PrivatePool, KeepsItsMemoryUntilTheLastLaunchOfItsLastGraph) {
  for (const bool freed_in_capture : {false, true}) {
    const sim::Handle second = SurvivorOfTwo(freed_in_capture);
    EXPECT_TRUE(MemoryStays());
    const sim::Handle launcher = sim::CreateStream();
    sim::Gate busy = sim::Stall(launcher);
    sim::Launch(second, launcher);
    Destroy(second);
    EXPECT_TRUE(MemoryStays());
    busy.Open();
    sim::Synchronize(launcher);
    EXPECT_TRUE(MemoryComesBack());
  }
}

TEST_F(PrivatePool, WaitsForTheDeviceAfterAGraphThatNeverJoined) {
  const sim::Handle second = SurvivorOfTwo(/*freed_in_capture=*/false, From::kCpp);
  usmm_torch_empty_cache();
  EXPECT_TRUE(MemoryStays());
  Destroy(second);
  pools_.ReleaseAfter(0, [] { return false; });
  EXPECT_TRUE(MemoryStays());
  usmm_torch_empty_cache();
}

TEST_F(PrivatePool, ACaptureJoinsFromASideStreamOnAnotherThread) {
  const sim::Handle first = Capture([] {});
  const sim::Handle side = NewStream();
  Destroy(Capture(
      [&] {
        sim::Wait(side, stream_);
        std::thread([&, context = sim::CurrentContext()] {
          sim::SetCurrentContext(context);
          Temporary(side);
        }).join();
        sim::Wait(stream_, side);
      },
      From::kCpp));
  EXPECT_TRUE(MemoryStays());
  Destroy(first);
}

TEST_F(PrivatePool, ACaptureThatTheFilterRejectsStaysOut) {
  const sim::Handle other = NewStream();
  pools_.Begin(0, kId, stream_, [&](void* stream) { return stream == stream_; });
  sim::BeginCapture(other);
  Temporary(other);
  sim::DestroyGraph(sim::EndCapture(other));
  EXPECT_TRUE(MemoryComesBack());
  pools_.End(0, kId);
  pools_.Release(0, kId);
}

TEST_F(PrivatePool, ServesRequestsWithNoCaptureAsUsual) {
  pools_.Begin(0, kId, stream_, AnyStream);
  const void* const first = Temporary(stream_);
  EXPECT_EQ(Temporary(stream_), first);
  pools_.End(0, kId);
  pools_.Release(0, kId);
}

TEST_F(PrivatePool, TheBodyOfAConditionalNodeJoinsAndNeedsNoReleaseOfItsOwn) {
  const sim::Handle body = NewStream();
  const sim::Handle graph = Capture(
      [&] {
        pools_.End(0, kId);
        pools_.Begin(0, kId, stream_, [&](void* stream) { return stream == body; });
        sim::BeginCapture(body, sim::CaptureMode::kRelaxed);
        Temporary(body);
        sim::DestroyGraph(sim::EndCapture(body));
        pools_.End(0, kId);
        pools_.Begin(0, kId, stream_, AnyStream);
        Temporary(stream_, 512);
      },
      From::kCpp);
  EXPECT_TRUE(MemoryStays());
  Destroy(graph);
  usmm_torch_empty_cache();
}

TEST_F(PrivatePool, OutlastsAResumptionThatIsReleased) {
  const void* block = nullptr;
  const sim::Handle first = Capture([&] {
    block = Temporary(stream_);
    pools_.End(0, kId);
    pools_.Begin(0, kId, stream_, AnyStream);
    pools_.Release(0, kId);
  });
  Destroy(Capture([&] { EXPECT_EQ(Temporary(stream_), block); }));
  Destroy(first);
}

TEST_F(PrivatePool, AnotherPoolThatBeginsInsideACaptureLeavesItWhereItIs) {
  constexpr python::PoolId kInner = {0, 2};
  const void* block = nullptr;
  const sim::Handle first = Capture(
      [&] {
        pools_.Begin(0, kInner, stream_, AnyStream);
        block = Temporary(stream_);
        pools_.End(0, kInner);
        pools_.Release(0, kInner);
      },
      From::kCpp);
  Destroy(Capture([&] { EXPECT_EQ(Temporary(stream_), block); }));
  Destroy(first);
}

TEST_F(PrivatePool, GivesBackTheMemoryOfAFailedCaptureThatIsNeverReleased) {
  FailACapture();
  EXPECT_TRUE(MemoryComesBack());

  // Nothing reports this one, so it is noticed when the stream next captures.
  FailACapture(From::kCpp);
  Destroy(Capture([] {}));
  EXPECT_TRUE(MemoryComesBack());
}

TEST_F(PrivatePool, IsStillSharedAfterTheLateReleaseOfAFailedCapture) {
  FailACapture();
  const void* block = nullptr;
  const sim::Handle retry = Capture([&] { block = Temporary(stream_); });
  pools_.End(0, kId);
  pools_.Release(0, kId);
  Destroy(Capture([&] { EXPECT_EQ(Temporary(stream_), block); }));
  Destroy(retry);
}

TEST_F(PrivatePool, KeepsACaptureThatGoesOnAfterAFailedAttemptToEndIt) {
  const void* block = nullptr;
  const sim::Handle first = Capture([&] {
    block = Temporary(stream_);
    pools_.DropFailed(0, stream_);
  });
  Destroy(Capture([&] { EXPECT_EQ(Temporary(stream_), block); }));
  Destroy(first);
}

TEST_F(PrivatePool, LeavesRequestsAloneOnceItsCaptureHasJoined) {
  Destroy(Capture(
      [&] {
        EXPECT_TRUE(PrivatePools::any_waiting());
        Temporary(stream_);
        EXPECT_FALSE(PrivatePools::any_waiting());
      },
      From::kCpp));
}

TEST_F(PrivatePool, StaysSafeWhenTheHeapFails) {
  const auto despite_the_heap = [](const auto& call) {
    for (std::uint64_t nth = 1;; ++nth) {
      heap::Countdown countdown = {nth, heap::Outage::kThread};
      try {
        const heap::FailingHeap failing(countdown);
        return call();
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next round goes on.
      }
    }
  };
  despite_the_heap([&] { pools_.Begin(0, kId, stream_, AnyStream); });
  sim::BeginCapture(stream_);
  despite_the_heap([&] { pools_.Join(0, stream_); });
  const void* const block = Temporary(stream_);
  const sim::Handle first = sim::EndCapture(stream_);
  despite_the_heap([&] { pools_.End(0, kId); });

  const sim::Handle last = Capture([&] { EXPECT_EQ(Temporary(stream_), block); });
  despite_the_heap([&] { Destroy(first); });
  EXPECT_TRUE(MemoryStays());
  despite_the_heap([&] { Destroy(last); });
}

}  // namespace
}  // namespace usmm
