// The simulation's own tests: every other test relies on it to notice what a GPU would punish.
// They run on CUDA 12.1, and SimRocmTest on ROCm 5.7 and 6.2.
#include "tests/sim/sim.h"

#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <thread>

namespace sim {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr std::size_t kMiB = std::size_t{1} << 20;

void* Symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library ? dlsym(library, name) : nullptr;
}

template <typename... Args>
Status Cuda(const char* name, Args... args) {
  return reinterpret_cast<Status (*)(Args...)>(Symbol(name))(args...);
}

class SimTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(Symbol("cuInit"), nullptr);
    ASSERT_EQ(Cuda("cuInit", 0), Status::kOk);
    Configure({});
    CollectFaults(true);
    SetCurrentContext(RetainPrimaryContext(0));
    a_ = CreateStream();
    b_ = CreateStream();
    block_ = static_cast<char*>(AllocateDeviceMemory(kMiB));
  }

  void TearDown() override {
    FreeDeviceMemory(block_);
    SetCurrentContext(nullptr);
    ReleasePrimaryContext(0);
    EXPECT_THAT(TakeFaults(), IsEmpty());
    EXPECT_EQ(ToString(Held()), ToString({}));
  }

  // Type, handle types, location type, device, security attributes, then the reserved bytes.
  std::array<int, 22> pool_properties_ = {1, 0, 1, 0};
  Handle a_ = nullptr;
  Handle b_ = nullptr;
  char* block_ = nullptr;
};

TEST_F(SimTest, ExportsOnlyItsVersionsSymbolsAndFields) {
  EXPECT_NE(Symbol("cuStreamGetId"), nullptr);
  EXPECT_EQ(Symbol("cuMemAdvise_v2"), nullptr);
  Handle pool = nullptr;
  pool_properties_[6] = 1 << 20;
  EXPECT_EQ(Cuda("cuMemPoolCreate", &pool, pool_properties_.data()), Status::kInvalidValue);
}

TEST_F(SimTest, UnorderedUsesAreAFaultEvenWhenTheFirstHasFinished) {
  Write(a_, block_, 100);
  ASSERT_TRUE(IsIdle(a_));
  Read(b_, block_ + 99, 1);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("is not ordered after")));
}

TEST_F(SimTest, ReadsAndNeighboursDoNotRaceButAWriteAfterAReadDoes) {
  Read(a_, block_, 100);
  Read(b_, block_ + 50, 100);
  Write(a_, block_ + 150, 10);
  Write(a_, block_, 50);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  Write(a_, block_ + 149, 1);
  EXPECT_EQ(TakeFaults().size(), 1);
}

TEST_F(SimTest, WaitsOrderUsesThroughOtherStreamsAndTheHost) {
  Handle c = CreateStream();
  Write(a_, block_, 100);
  Wait(b_, a_);
  Wait(c, b_);
  Write(c, block_, 100);
  Synchronize(c);
  Write(a_, block_, 100);
}

TEST_F(SimTest, TheLegacyStreamOrdersBlockingStreamsOnly) {
  Write(CreateStream(/*blocking=*/true), block_, 1);
  Write(nullptr, block_, 1);
  Write(kPerThreadStream, block_, 1);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  std::thread([&, context = CurrentContext()] {
    SetCurrentContext(context);
    Write(kPerThreadStream, block_, 1);
  }).join();
  Write(a_, block_, 1);
  EXPECT_EQ(TakeFaults().size(), 2);
}

TEST_F(SimTest, CopiesRunInStreamOrderBehindAStall) {
  char seen = 0;
  Gate gate = Stall(a_);
  Set(a_, block_ + 5, 42, 1);
  Wait(b_, a_);
  Copy(b_, &seen, block_ + 5, 1);
  EXPECT_EQ(seen, 0);
  gate.Open();
  Synchronize(b_);
  EXPECT_EQ(seen, 42);
}

TEST_F(SimTest, UnmappingDoesNotWaitAndMappedMemoryStartsClosed) {
  void* address = nullptr;
  Handle page = nullptr;
  const std::array<int, 3> access = {1, 0, 3};
  const std::size_t zero = 0;
  ASSERT_EQ(Cuda("cuMemAddressReserve", &address, 4 * kMiB, zero, zero, zero), Status::kOk);
  ASSERT_EQ(Cuda("cuMemCreate", &page, 4 * kMiB, pool_properties_.data(), zero), Status::kOk);
  EXPECT_NE(Cuda("cuMemMap", address, 2 * kMiB, zero, page, zero), Status::kOk);
  ASSERT_EQ(Cuda("cuMemMap", address, 4 * kMiB, zero, page, zero), Status::kOk);
  ASSERT_EQ(Cuda("cuMemRelease", page), Status::kOk);
  Write(a_, address, 1);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("closed to it")));
  ASSERT_EQ(Cuda("cuMemSetAccess", address, 4 * kMiB, access.data(), zero + 1), Status::kOk);
  Write(a_, address, 1);
  ASSERT_EQ(Cuda("cuMemUnmap", address, 4 * kMiB), Status::kOk);
  Write(a_, address, 1);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("unmapping"), HasSubstr("not mapped")));
  EXPECT_EQ(Cuda("cuMemAddressFree", address, 4 * kMiB), Status::kOk);
}

// Two pages, and four addresses that can each take one.
class SimPagesTest : public SimTest {
 protected:
  static constexpr std::size_t kPage = 2 * kMiB;
  static constexpr std::size_t kZero = 0;

  void SetUp() override {
    SimTest::SetUp();
    ASSERT_EQ(Cuda("cuMemAddressReserve", &base_, 4 * kPage, kZero, kZero, kZero), Status::kOk);
    for (Handle* page : {&page_, &other_page_}) {
      ASSERT_EQ(Cuda("cuMemCreate", page, kPage, pool_properties_.data(), kZero), Status::kOk);
    }
  }

  void TearDown() override {
    SynchronizeContext();
    for (int slot = 0; slot < 4; ++slot) {
      if (CanReach(0, At(slot))) Unmap(slot);
    }
    for (Handle page : {page_, other_page_}) EXPECT_EQ(Cuda("cuMemRelease", page), Status::kOk);
    EXPECT_EQ(Cuda("cuMemAddressFree", base_, 4 * kPage), Status::kOk);
    SimTest::TearDown();
  }

  char* At(int slot) const { return base_ + slot * kPage; }
  void Map(int slot, Handle page) const {
    const std::array<int, 3> access = {1, 0, 3};
    ASSERT_EQ(Cuda("cuMemMap", At(slot), kPage, kZero, page, kZero), Status::kOk);
    ASSERT_EQ(Cuda("cuMemSetAccess", At(slot), kPage, access.data(), kZero + 1), Status::kOk);
  }
  void Unmap(int slot) const { ASSERT_EQ(Cuda("cuMemUnmap", At(slot), kPage), Status::kOk); }

  char* base_ = nullptr;
  Handle page_ = nullptr;
  Handle other_page_ = nullptr;
};

TEST_F(SimPagesTest, UnorderedUsesThroughTwoAddressesOfAPageRace) {
  Map(0, page_);
  Write(a_, At(0) + 100, 100);
  Map(2, page_);
  Write(b_, At(2), 100);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  Read(b_, At(2) + 199, 1);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("a read")));
  Wait(b_, a_);
  Write(b_, At(2), kPage);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  HostWrite(At(0), 1);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("the host's write")));
}

TEST_F(SimPagesTest, AUseOverSeveralPagesIsCheckedInEachAndReportedOnce) {
  Map(0, page_);
  Map(1, other_page_);
  Map(2, other_page_);
  Map(3, page_);
  Write(a_, At(1) - 10, 20);
  Write(b_, At(3) - 10, 20);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  Read(b_, At(2) + 9, 1);
  Read(b_, At(3) + kPage - 10, 1);
  EXPECT_EQ(TakeFaults().size(), 2);
  Write(b_, At(2), 2 * kPage);
  EXPECT_EQ(TakeFaults().size(), 1);
}

TEST_F(SimPagesTest, AnAddressMayGoWhileWorkUsesThePageThroughAnother) {
  Map(0, page_);
  Write(a_, At(0), kPage);
  Handle old_work = CreateFence(a_);
  Map(1, page_);
  const Gate gate = Stall(a_);
  Write(a_, At(1), kPage);
  ASSERT_TRUE(HasFinished(old_work));
  DestroyFence(old_work);
  Unmap(0);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  Unmap(1);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("unmapping")));
}

TEST_F(SimPagesTest, ALaterWriteThroughANewAddressDoesNotExcuseUnmappingTheOldOne) {
  Map(0, page_);
  Map(1, page_);
  Read(a_, At(0), kPage);
  Write(a_, At(1), kPage);
  Unmap(0);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("unmapping")));
}

TEST_F(SimPagesTest, HistoryStaysWithThePageAndNotWithItsOldAddress) {
  Map(0, page_);
  Map(1, page_);
  Write(a_, At(1), kPage);
  Unmap(0);
  Map(0, other_page_);
  Write(b_, At(0), kPage);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  Map(2, page_);
  Write(b_, At(2), kPage);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("a write")));
}

TEST_F(SimPagesTest, APageKeepsItsContentsWithNoAddressAndCountsOnce) {
  Map(0, page_);
  Set(a_, At(0) + 5, 42, 1);
  Synchronize(a_);
  Unmap(0);
  Map(1, page_);
  Map(2, page_);
  char seen = 0;
  Copy(b_, &seen, At(2) + 5, 1);
  Synchronize(b_);
  EXPECT_EQ(seen, 42);
  EXPECT_EQ(Held().device_bytes, kMiB + 2 * kPage);
}

TEST_F(SimPagesTest, ACaptureFollowsPagesTooAndUsesNoAddressUntilItIsLaunched) {
  Map(0, page_);
  Map(1, page_);
  Map(2, other_page_);
  BeginCapture(a_);
  Wait(b_, a_);
  Write(a_, At(0), 1);
  Write(b_, At(2), 1);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  Write(b_, At(1), 1);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("a captured use")));
  Wait(a_, b_);
  Handle executable = Instantiate(EndCapture(a_));
  Unmap(2);
  Map(2, other_page_);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  Launch(executable, a_);
  Unmap(2);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("unmapping")));
}

TEST_F(SimTest, PoolsReserveBy32MiBAndWantUsesBeforeTheFree) {
  Handle pool = CreatePool(0);
  void* block = nullptr;
  ASSERT_EQ(Cuda("cuMemAllocFromPoolAsync", &block, 33 * kMiB, pool, a_), Status::kOk);
  EXPECT_EQ(Held().device_bytes, 65 * kMiB);
  Wait(b_, a_);
  Read(b_, block, 1);
  ASSERT_EQ(Cuda("cuMemFreeAsync", block, a_), Status::kOk);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("a pool free")));
  SynchronizeContext();
  EXPECT_EQ(Held().device_bytes, kMiB);
  DestroyPool(pool);
}

TEST_F(SimTest, AStreamsHandleComesBackWithANewId) {
  std::uint64_t first = 0;
  std::uint64_t second = 0;
  ASSERT_EQ(Cuda("cuStreamGetId", a_, &first), Status::kOk);
  DestroyStream(a_);
  EXPECT_EQ(Cuda("cuStreamSynchronize", a_), Status::kInvalidHandle);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("dead handle")));
  ASSERT_EQ(CreateStream(), a_);
  ASSERT_EQ(Cuda("cuStreamGetId", a_, &second), Status::kOk);
  EXPECT_NE(first, second);
}

TEST_F(SimTest, UnsafeCallsBreakACaptureUnlessTheThreadIsRelaxed) {
  BeginCapture(a_);
  EXPECT_EQ(Cuda("cuStreamQuery", b_), Status::kCaptureUnsupported);
  EXPECT_EQ(EndCapture(a_), nullptr);

  int mode = 2;
  ASSERT_EQ(Cuda("cuThreadExchangeStreamCaptureMode", &mode), Status::kOk);
  BeginCapture(a_);
  EXPECT_EQ(Cuda("cuStreamQuery", b_), Status::kOk);
  EXPECT_NE(EndCapture(a_), nullptr);
  BeginCapture(a_);
  EXPECT_EQ(Cuda("cuCtxSynchronize"), Status::kCaptureUnsupported);
  EXPECT_EQ(EndCapture(a_), nullptr);
  ASSERT_EQ(Cuda("cuThreadExchangeStreamCaptureMode", &mode), Status::kOk);
}

TEST_F(SimTest, AGraphIsCheckedWithinItselfAndAtEachLaunch) {
  BeginCapture(a_);
  Wait(b_, a_);
  Write(a_, block_, 1);
  Write(b_, block_, 1);
  Wait(a_, b_);
  Handle executable = Instantiate(EndCapture(a_));
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("a captured use")));
  Write(b_, block_, 1);
  Launch(executable, a_);
  EXPECT_EQ(TakeFaults().size(), 1);
}

TEST_F(SimTest, AnIdleForkedStreamFollowsTheCaptureAndNeedsNoJoin) {
  int status = 0;
  BeginCapture(a_);
  Write(a_, block_, 1);
  Wait(b_, a_);
  Write(a_, block_, 1);
  ASSERT_EQ(Cuda("cuStreamIsCapturing", b_, &status), Status::kOk);
  EXPECT_EQ(status, 1);
  EXPECT_EQ(NodeCount(EndCapture(a_)), 2);
  ASSERT_EQ(Cuda("cuStreamIsCapturing", b_, &status), Status::kOk);
  EXPECT_EQ(status, 0);

  BeginCapture(a_);
  Wait(b_, a_);
  Write(b_, block_, 1);
  EXPECT_EQ(EndCapture(a_), nullptr);
}

TEST_F(SimTest, AKernelsFaultSticksAndReachesWaitersAndCallbacks) {
  std::atomic<Status> told = Status::kOk;
  const auto callback = +[](Handle, Status status, std::atomic<Status>* out) { *out = status; };
  const Gate never = Stall(b_);
  ASSERT_EQ(Cuda("cuStreamAddCallback", b_, callback, &told, 0), Status::kOk);
  Gate before = Stall(a_);
  FaultKernel(a_);
  EXPECT_EQ(Cuda("cuStreamQuery", b_), Status::kNotReady);
  std::thread waiter([&] { EXPECT_EQ(Cuda("cuStreamSynchronize", b_), Status::kIllegalAddress); });
  before.Open();
  waiter.join();
  EXPECT_EQ(Cuda("cuCtxSynchronize"), Status::kIllegalAddress);
  EXPECT_EQ(Cuda("cuMemFree_v2", block_), Status::kIllegalAddress);
  ClearKernelFault(0);
  EXPECT_EQ(told, Status::kIllegalAddress);
  EXPECT_EQ(Cuda("cuCtxSynchronize"), Status::kOk);
}

TEST_F(SimTest, AdviceCoversWholePagesUntilTheMemoryIsFreed) {
  char* managed = nullptr;
  ASSERT_EQ(Cuda("cuMemAllocManaged", &managed, kMiB, 1), Status::kOk);
  ASSERT_EQ(Cuda("cuMemAdvise", managed + 2 * kAdvicePage - 1, std::size_t{2}, 1, 0), Status::kOk);
  ASSERT_EQ(Cuda("cuMemAdvise", managed + 2 * kAdvicePage, std::size_t{1}, 3, -1), Status::kOk);
  EXPECT_EQ(AdviceAt(managed + kAdvicePage - 1), Advice());
  EXPECT_EQ(AdviceAt(managed + kAdvicePage), Advice{.read_mostly = true});
  EXPECT_EQ(AdviceAt(managed + 3 * kAdvicePage - 1),
            (Advice{.read_mostly = true, .preferred_location = -1}));
  EXPECT_EQ(AdviceAt(managed + 3 * kAdvicePage), Advice());
  FreeDeviceMemory(managed);
  EXPECT_EQ(AdviceAt(managed + kAdvicePage), Advice());
}

TEST_F(SimTest, AResetDestroysWhatBelongsToTheContextAndLeavesPages) {
  Handle page = nullptr;
  ASSERT_EQ(Cuda("cuMemCreate", &page, 4 * kMiB, pool_properties_.data(), 0ull), Status::kOk);
  std::uint64_t first = 0;
  std::uint64_t second = 0;
  ASSERT_EQ(Cuda("cuCtxGetId", CurrentContext(), &first), Status::kOk);
  const Gate gate = Stall(a_);
  ResetDevice(0);
  block_ = nullptr;
  EXPECT_EQ(Held(), Ledger{.device_bytes = 4 * kMiB});
  EXPECT_EQ(Cuda("cuCtxSynchronize"), Status::kContextDestroyed);

  EXPECT_EQ(RetainPrimaryContext(0), CurrentContext());
  ReleasePrimaryContext(0);
  ASSERT_EQ(Cuda("cuCtxGetId", CurrentContext(), &second), Status::kOk);
  EXPECT_NE(first, second);
  EXPECT_EQ(Cuda("cuStreamSynchronize", a_), Status::kInvalidHandle);
  EXPECT_THAT(TakeFaults(), ElementsAre(HasSubstr("dead handle")));
  EXPECT_EQ(Cuda("cuMemRelease", page), Status::kOk);
}

TEST_F(SimTest, KnowsWhenAThreadIsInsideIt) {
  bool inside = false;
  Handle object = nullptr;
  const auto destroy = +[](bool* out) { *out = InsideDriver(); };
  ASSERT_EQ(Cuda("cuUserObjectCreate", &object, &inside, destroy, 1, 1), Status::kOk);
  ASSERT_EQ(Cuda("cuUserObjectRelease", object, 1), Status::kOk);
  EXPECT_TRUE(inside);
  EXPECT_FALSE(InsideDriver());
}

template <typename... Args>
Status Hip(const char* name, Args... args) {
  return reinterpret_cast<Status (*)(Args...)>(dlsym(RTLD_DEFAULT, name))(args...);
}

TEST(SimRocmTest, APageMayBeMappedAgainAfterAnUnmapButTwiceAtOnceOnlyFrom62) {
  // A machine's own runtime would be found under the other name, so the test is told which to load.
  const char* library = std::getenv("SIM_HIP_LIBRARY");
  if (library == nullptr) GTEST_SKIP() << "SIM_HIP_LIBRARY names no simulated runtime";
  ASSERT_NE(dlopen(library, RTLD_NOW | RTLD_GLOBAL), nullptr);
  CollectFaults(true);
  const std::size_t bytes = 2 * kMiB;
  const std::size_t zero = 0;
  const std::array<int, 8> properties = {1, 0, 1, 0};
  char* base = nullptr;
  Handle page = nullptr;
  ASSERT_EQ(Hip("hipMemAddressReserve", &base, 2 * bytes, zero, zero, zero), Status::kOk);
  ASSERT_EQ(Hip("hipMemCreate", &page, bytes, properties.data(), zero), Status::kOk);
  ASSERT_EQ(Hip("hipMemMap", base, bytes, zero, page, zero), Status::kOk);
  ASSERT_EQ(Hip("hipMemUnmap", base, bytes), Status::kOk);
  ASSERT_EQ(Hip("hipMemMap", base + bytes, bytes, zero, page, zero), Status::kOk);
  EXPECT_THAT(TakeFaults(), IsEmpty());
  ASSERT_EQ(Hip("hipMemMap", base, bytes, zero, page, zero), Status::kOk);
  EXPECT_EQ(TakeFaults().size(), LoadedDriver().version < 602 ? 1 : 0);
}

}  // namespace
}  // namespace sim
