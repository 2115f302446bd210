// What the program does to contexts behind usmm's back: green ones, foreign ones and resets.
#include <cstdint>
#include <optional>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

// A hit learns of another context through Captures, which a driver before CUDA 10.0 does not have.
bool HitsAskTheDriver() { return sim::LoadedDriver().AtLeast(1000, 0); }

SCENARIO_SUITE(GreenContexts, sim::LoadedDriver().cuda() && sim::LoadedDriver().version >= 1204);
SCENARIO_SUITE(ForeignContexts, sim::LoadedDriver().cuda() && HitsAskTheDriver());
SCENARIO_SUITE(Resets, true);

constexpr std::size_t kBytes = 40 * kMiB;

// Makes a context current, and in the end destroys it.
class Current {
 public:
  explicit Current(sim::Handle context) : context_(context) { sim::SetCurrentContext(context); }
  Current(const Current&) = delete;
  ~Current() {
    sim::DestroyContext(context_);
    sim::SetCurrentContext(before_);
  }

 private:
  sim::Handle context_;
  sim::Handle before_ = sim::CurrentContext();
};

void UseTemporary(const Pool& pool, StreamRef stream, NativeStream native) {
  void* block = *pool.AllocateAsync(kBytes, stream);
  sim::Write(native, block, kBytes);
  FreeAsync(block, stream).value();
}

TEST_P(GreenContexts, AFreeOnHandleZeroWaitsForTheGreenContextsWork) {
  const Pool pool = NewPool();
  const Stream other = NewStream();
  for (const StreamRef zero : {device().Borrow(nullptr), StreamRef(device().default_stream())}) {
    UseTemporary(pool, zero, nullptr);
    std::optional<sim::Gate> stall;
    {
      const Current green(sim::CreateGreenContext(0));
      stall.emplace(sim::Stall(nullptr));
      UseTemporary(pool, zero, nullptr);
      pool.Trim().value();
      EXPECT_GE(HeldBytes(), kBytes);
    }
    UseTemporary(pool, zero, nullptr);
    UseTemporary(pool, other, other.native());
    stall.reset();
    device().Synchronize().value();
    pool.Trim().value();
    EXPECT_EQ(HeldBytes(), 0);
  }
}

TEST_P(GreenContexts, TheirStreamsAllocateAndFree) {
  const Pool pool = NewPool();
  const Stream other = NewStream();
  const Current green(sim::CreateGreenContext(0));
  NativeStream native = sim::CreateStream();
  {
    const Stream adopted = *device().AdoptStream(native);
    for (const StreamRef stream : {device().Borrow(native), StreamRef(adopted)}) {
      void* block = *pool.AllocateAsync(kBytes, stream);
      const std::uint8_t nine = 9;
      Fill(block, 1, &nine, 1, stream).value();
      EXPECT_EQ(Peek(block, native), 9);
      sim::Write(native, block, kBytes);
      FreeAsync(block, stream).value();
      UseTemporary(pool, other, other.native());
    }
  }
  sim::DestroyStream(native);
}

TEST_P(ForeignContexts, HandleZeroIsRefused) {
  const Pool pool = NewPool();
  UseTemporary(pool, device().Borrow(nullptr), nullptr);
  const Current foreign(sim::CreateContext(0));
  EXPECT_EQ(pool.AllocateAsync(kBytes, device().Borrow(nullptr)).code(), ErrorCode::kWrongDevice);
}

TEST_P(GreenContexts, AFreeFromElsewhereCoversTheDefaultStreamThatAllocated) {
  const Pool pool = NewPool();
  const Stream other = NewStream();
  sim::Handle primary = sim::CurrentContext();
  sim::Handle green = sim::CreateGreenContext(0);
  for (const Stream& freeing : {device().default_stream(), other, other}) {
    sim::SetCurrentContext(green);
    void* block = *pool.AllocateAsync(kBytes, device().default_stream());
    const sim::Gate stall = sim::Stall(nullptr);
    sim::Write(nullptr, block, kBytes);
    sim::SetCurrentContext(primary);
    FreeAsync(block, freeing).value();
    pool.Trim().value();
    EXPECT_GE(pool.stats().pending_bytes, kBytes);
  }
  sim::DestroyContext(green);
}

TEST_P(Resets, OldObjectsGoQuietlyAndANewDeviceWorks) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  UseTemporary(pool, stream, stream.native());
  UseTemporary(pool, device().default_stream(), nullptr);
  void* plain = *pool.Allocate(kBytes);
  void* ordered = *pool.AllocateAsync(kBytes, stream);
  UseTemporary(pool, stream, stream.native());
  UseTemporary(pool, device().default_stream(), nullptr);
  const sim::Gate stall = sim::Stall(stream.native());

  const Device old = device();
  ResetDevice();
  EXPECT_EQ(pool.AllocateAsync(kBytes, old.default_stream()).code(), ErrorCode::kDriverGone);
  EXPECT_EQ(pool.AllocateAsync(kBytes, stream).code(), ErrorCode::kDriverGone);
  EXPECT_EQ(pool.Allocate(kBytes).code(), ErrorCode::kDriverGone);
  EXPECT_TRUE(FreeAsync(ordered, stream));
  EXPECT_TRUE(Free(plain));

  const Pool fresh_pool = NewPool();
  const Stream fresh = NewStream();
  void* block = *fresh_pool.AllocateAsync(kBytes, fresh);
  sim::Set(fresh.native(), block, 4, 1);
  EXPECT_EQ(Peek(block, fresh.native()), 4);
  FreeAsync(block, fresh).value();
}

TEST_P(Resets, AnOldBufferSparesTheNewBlockAtItsAddress) {
  for (const bool on_stream : {false, true}) {
    const auto create = [&] {
      return on_stream ? *Buffer<char>::Create(NewPool(), kBytes, NewStream())
                       : *Buffer<char>::Create(NewPool(), kBytes);
    };
    Buffer<char> buffer = create();
    ResetDevice();
    buffer = create();
    EXPECT_TRUE(QueryPointer(buffer.data()).has_value());
    EXPECT_TRUE(buffer.Reset());
  }
}

TEST_P(Resets, ABufferOfTheDefaultStreamCanBeTheFirstToGoAfterOne) {
  Buffer<char> buffer = *Buffer<char>::Create(NewPool(), kBytes, device().default_stream());
  ResetDevice();
  EXPECT_TRUE(buffer.Reset());
}

TEST_P(Resets, AFreeCanBeTheFirstCallAfterOne) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  void* block = *pool.AllocateAsync(kBytes, stream);
  sim::Write(stream.native(), block, kBytes);
  ResetDevice();
  EXPECT_TRUE(FreeAsync(block, stream));
}

TEST_P(Resets, AStreamThatOutlivesTheResetGetsNoDeadMemory) {
  const Pool pool = NewPool();
  std::vector<Stream> survivors = {
      *device().CreateStream({[] { return 0; }, [](std::uint64_t) { return true; }, {}})};
  if (!variant().on_device()) survivors.push_back(*OpenDevice(1).CreateStream());
  for (const Stream& stream : survivors) {
    for (int i = 0; i < 100; ++i) FreeIdle(*pool.AllocateAsync(kKiB, stream)).value();
  }
  ResetDevice();
  for (const Stream& stream : survivors) {
    EXPECT_EQ(pool.AllocateAsync(kKiB, stream).code(), ErrorCode::kDriverGone);
  }
}

}  // namespace
}  // namespace usmm::scenarios
