#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/sim/sim.h"
#include "usmm/usmm.h"
#include "usmm/usmm_c.h"

#define ASSERT_SUCCESS(call) ASSERT_EQ(call, USMM_SUCCESS) << usmm_last_error()->message

namespace {

using ::testing::HasSubstr;

constexpr size_t kMiB = size_t{1} << 20;

// On the best device: the CPU, or a simulated or real GPU.
class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_SUCCESS(usmm_device_open(nullptr, nullptr, &device_));
    ASSERT_SUCCESS(usmm_stream_create(device_, &stream_));
    ASSERT_SUCCESS(usmm_pool_create(device_, USMM_KIND_DEVICE, nullptr, &pool_));
  }
  void TearDown() override {
    EXPECT_EQ(Stats().live_bytes, 0);
    usmm_device_release(device_);
    usmm_pool_release(pool_);
    usmm_stream_release(stream_);
  }

  usmm_pool_stats_t Stats() const {
    usmm_pool_stats_t stats{};
    EXPECT_EQ(usmm_pool_get_stats(pool_, &stats), USMM_SUCCESS);
    return stats;
  }

  std::string Read(const void* address, size_t bytes) const {
    std::string text(bytes, '?');
    EXPECT_EQ(usmm_copy(text.data(), address, bytes, stream_), USMM_SUCCESS);
    EXPECT_EQ(usmm_stream_synchronize(stream_), USMM_SUCCESS);
    return text;
  }

  usmm_device_t* device_ = nullptr;
  usmm_stream_t* stream_ = nullptr;
  usmm_pool_t* pool_ = nullptr;
  void* block_ = nullptr;
};

TEST_F(CApi, DescribesDevicesAsCppDoes) {
  const usmm::DeviceInfo expected = usmm::Device::Open()->info();
  usmm_device_info_t info;
  ASSERT_SUCCESS(usmm_device_get_info(device_, &info));
  EXPECT_EQ(info.id, expected.id);
  EXPECT_EQ(info.name, expected.name);
  EXPECT_EQ(info.max_alloc_size[USMM_KIND_HOST], expected.max_alloc_size.host);
  EXPECT_EQ(info.max_alloc_size[USMM_KIND_DEVICE], expected.max_alloc_size.device);
  EXPECT_EQ(usmm_device_check_local_memory(device_, info.local_mem_size), USMM_SUCCESS);
  EXPECT_EQ(usmm_device_check_local_memory(device_, info.local_mem_size + 1),
            USMM_ERROR_OUT_OF_LOCAL_MEMORY);

  size_t count = 0;
  ASSERT_SUCCESS(usmm_list_devices(nullptr, 0, &count));
  EXPECT_EQ(count, usmm::ListDevices()->devices.size());
  ASSERT_SUCCESS(usmm_list_devices(&info, 1, &count));
  EXPECT_EQ(info.id, usmm::ListDevices()->devices[0].id);

  usmm_memory_info_t memory;
  ASSERT_SUCCESS(usmm_device_query_memory(device_, &memory));
  EXPECT_EQ(memory.total_bytes, expected.global_mem_size);
  EXPECT_STREQ(usmm_version(), usmm::Version());
}

TEST_F(CApi, RefusalCarriesItsFiguresAndWritesNoOutput) {
  usmm_device_options_t options = USMM_DEVICE_OPTIONS_INIT;
  options.max_alloc_size = kMiB;
  usmm_device_t* limited;
  usmm_pool_t* pool;
  ASSERT_SUCCESS(usmm_device_open(nullptr, &options, &limited));
  ASSERT_SUCCESS(usmm_device_get_pool(limited, USMM_KIND_SHARED, &pool));
  block_ = this;
  EXPECT_EQ(usmm_alloc(pool, kMiB + 1, 0, &block_), USMM_ERROR_INVALID_SIZE);
  EXPECT_EQ(usmm_last_error()->requested_bytes, kMiB + 1);
  EXPECT_EQ(usmm_last_error()->limit_bytes, kMiB);
  EXPECT_EQ(usmm_alloc(pool, 0, 0, &block_), USMM_ERROR_INVALID_SIZE);
  EXPECT_EQ(usmm_alloc_async(pool_, 8, 24, stream_, &block_), USMM_ERROR_INVALID_ALIGNMENT);
  EXPECT_EQ(usmm_alloc_array(pool, SIZE_MAX / 2 + 2, 2, 0, nullptr, &block_),
            USMM_ERROR_INVALID_SIZE);
  EXPECT_EQ(block_, this);
  usmm_pool_release(pool);
  usmm_device_release(limited);
}

TEST_F(CApi, RefusesNullsBadEnumsAndOptionsThatWereNeverSetUp) {
  usmm_pool_t* pool;
  EXPECT_EQ(usmm_alloc(nullptr, 8, 0, &block_), USMM_ERROR_NULL_HANDLE);
  EXPECT_STREQ(usmm_last_error()->message, "usmm_alloc: pool is null");
  EXPECT_EQ(usmm_alloc_async(pool_, 8, 0, nullptr, &block_), USMM_ERROR_NULL_HANDLE);
  EXPECT_EQ(usmm_alloc(pool_, 8, 0, nullptr), USMM_ERROR_NULL_POINTER);
  EXPECT_EQ(usmm_stream_create(device_, nullptr), USMM_ERROR_NULL_POINTER);
  for (const int kind : {-1, 3, 257}) {
    EXPECT_EQ(usmm_device_get_pool(device_, static_cast<usmm_kind_t>(kind), &pool),
              USMM_ERROR_INVALID_ENUM);
  }
  EXPECT_EQ(usmm_advise(this, 1, static_cast<usmm_advice_t>(11)), USMM_ERROR_INVALID_ENUM);
  const usmm_pool_options_t zeros{};
  EXPECT_EQ(usmm_pool_create(device_, USMM_KIND_HOST, &zeros, &pool), USMM_ERROR_INVALID_ARGUMENT);
  EXPECT_THAT(usmm_last_error()->message, HasSubstr("_OPTIONS_INIT"));
  usmm_pool_release(nullptr);
}

// The first `size` bytes of `options`, just before a page that cannot be read.
template <typename Options>
std::shared_ptr<const Options> CutShort(Options options, size_t size) {
  const size_t page = getpagesize();
  auto* pages = static_cast<char*>(
      mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(pages + page, page, PROT_NONE);
  options.struct_size = size;
  return {static_cast<Options*>(std::memcpy(pages + page - size, &options, size)),
          [=](const Options*) { munmap(pages, 2 * page); }};
}

TEST_F(CApi, OptionsOfAnOlderHeaderGetDefaultsForTheRest) {
  usmm_device_options_t device_options = USMM_DEVICE_OPTIONS_INIT;
  device_options.max_alloc_size = kMiB;
  device_options.max_local_mem_size = 1;
  usmm_device_t* device;
  ASSERT_SUCCESS(usmm_device_open(
      nullptr, CutShort(device_options, offsetof(usmm_device_options_t, max_local_mem_size)).get(),
      &device));
  usmm_device_info_t limits;
  ASSERT_SUCCESS(usmm_device_get_info(device, &limits));
  EXPECT_EQ(limits.max_alloc_size[USMM_KIND_HOST], kMiB);
  EXPECT_GT(limits.local_mem_size, 1);
  usmm_device_release(device);

  usmm_pool_options_t options = USMM_POOL_OPTIONS_INIT;
  options.max_size = 32 * kMiB;
  options.release_threshold = kMiB;
  for (size_t size = sizeof(size_t); size <= sizeof options; size += sizeof(size_t)) {
    usmm_pool_t* pool;
    usmm_pool_info_t info;
    ASSERT_SUCCESS(usmm_pool_create(device_, USMM_KIND_HOST, CutShort(options, size).get(), &pool));
    ASSERT_SUCCESS(usmm_pool_get_info(pool, &info));
    EXPECT_EQ(info.max_size, size > offsetof(usmm_pool_options_t, max_size) ? 32 * kMiB : 0);
    EXPECT_EQ(info.release_threshold,
              size > offsetof(usmm_pool_options_t, release_threshold) ? kMiB : USMM_UNLIMITED);
    usmm_pool_release(pool);
  }
}

TEST_F(CApi, OptionsOfANewerHeaderPassUnlessTheyAskForMore) {
  struct {
    usmm_pool_options_t known = USMM_POOL_OPTIONS_INIT;
    size_t added = 0;
  } options;
  options.known.struct_size = sizeof options;
  usmm_pool_t* pool;
  const auto create = [&] {
    return usmm_pool_create(device_, USMM_KIND_HOST, &options.known, &pool);
  };
  ASSERT_SUCCESS(create());
  usmm_pool_release(pool);
  options.added = 1;
  EXPECT_EQ(create(), USMM_ERROR_UNSUPPORTED);
  for (const size_t garbage : {size_t{1}, size_t{19}, size_t{0xdeadbeef0}, SIZE_MAX}) {
    options.known.struct_size = garbage;
    EXPECT_EQ(create(), USMM_ERROR_INVALID_ARGUMENT) << garbage;
  }
}

TEST_F(CApi, EveryCodeHasItsOwnName) {
  std::set<std::string> names = {usmm_result_string(static_cast<usmm_result_t>(-1))};
  for (int code = USMM_SUCCESS; code <= USMM_ERROR_EXCEPTION; ++code) {
    const bool defined = code <= USMM_ERROR_IO || code >= USMM_ERROR_NULL_HANDLE;
    EXPECT_EQ(names.insert(usmm_result_string(static_cast<usmm_result_t>(code))).second, defined);
  }
}

TEST_F(CApi, LastErrorBelongsToItsThreadAndOutlastsItsThreadLocals) {
  ASSERT_EQ(usmm_free(this), USMM_ERROR_FOREIGN_POINTER);
  std::thread([] {
    thread_local const std::shared_ptr<void> at_exit(nullptr, [](void*) {
      EXPECT_EQ(usmm_push_tag(nullptr), USMM_ERROR_NULL_POINTER);
      EXPECT_THAT(usmm_last_error()->message, HasSubstr("tag"));
    });
    EXPECT_EQ(usmm_last_error()->code, USMM_SUCCESS);
    EXPECT_EQ(usmm_start_trace(nullptr), USMM_ERROR_NULL_POINTER);
  }).join();
  EXPECT_EQ(usmm_free(nullptr), USMM_SUCCESS);
  EXPECT_EQ(usmm_last_error()->code, USMM_ERROR_FOREIGN_POINTER);
}

TEST_F(CApi, ChecksEveryFreeAndAnswersQueries) {
  ASSERT_SUCCESS(usmm_alloc_async(pool_, 1000, 4096, stream_, &block_));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(block_) % 4096, 0);
  char* const inside = static_cast<char*>(block_) + 512;
  usmm_pointer_info_t info;
  usmm_pool_t* owner;
  ASSERT_SUCCESS(usmm_query_pointer(inside, nullptr, &info, &owner));
  EXPECT_EQ(info.base, block_);
  EXPECT_EQ(info.size, 1000);
  EXPECT_EQ(info.kind, USMM_KIND_DEVICE);
  EXPECT_TRUE(usmm_pool_equal(owner, pool_));
  usmm_pool_release(owner);

  EXPECT_EQ(usmm_free_idle(inside), USMM_ERROR_INTERIOR_POINTER);
  ASSERT_SUCCESS(usmm_record_use(inside, stream_));
  ASSERT_SUCCESS(usmm_free_async(block_, stream_));
  EXPECT_EQ(usmm_free(block_), USMM_ERROR_ALREADY_FREED);
  ASSERT_SUCCESS(usmm_query_pointer(this, device_, &info, &owner));
  EXPECT_EQ(info.base, nullptr);
  EXPECT_EQ(owner, nullptr);
}

TEST_F(CApi, FillsAndCopiesWithinBounds) {
  size_t pitch = 0;
  ASSERT_SUCCESS(usmm_alloc_pitched(pool_, 6, 2, 0, stream_, &block_, &pitch));
  ASSERT_SUCCESS(usmm_fill_2d(block_, pitch, 6, 2, "abcd", 4, stream_));
  std::string rows(12, '?');
  ASSERT_SUCCESS(usmm_copy_2d(rows.data(), 6, block_, pitch, 6, 2, stream_));
  ASSERT_SUCCESS(usmm_device_synchronize(device_));
  EXPECT_EQ(rows, "abcdabcdabcd");
  ASSERT_SUCCESS(usmm_fill(block_, 6, "xyz", 3, stream_));
  EXPECT_EQ(Read(block_, 6), "xyzxyz");
  EXPECT_EQ(usmm_fill(block_, 2 * pitch + 1, "x", 1, stream_), USMM_ERROR_OUT_OF_BOUNDS);
  EXPECT_EQ(usmm_prefetch(block_, 2 * pitch + 1, USMM_LOCATION_HOST, stream_),
            USMM_ERROR_OUT_OF_BOUNDS);
  ASSERT_SUCCESS(usmm_advise(block_, pitch, USMM_ADVICE_SET_READ_MOSTLY));
  ASSERT_SUCCESS(usmm_free_async(block_, stream_));

  for (const usmm_stream_t* stream : std::array<const usmm_stream_t*, 2>{stream_, nullptr}) {
    ASSERT_SUCCESS(usmm_alloc_zeroed(pool_, 6, 0, stream, &block_));
    EXPECT_EQ(Read(block_, 6), std::string(6, '\0'));
    ASSERT_SUCCESS(usmm_free(block_));
  }
}

TEST_F(CApi, AdoptsAndBorrowsNativeStreams) {
  void* native;
  usmm_stream_t* adopted;
  ASSERT_SUCCESS(usmm_stream_get_native(stream_, &native));
  ASSERT_SUCCESS(usmm_stream_adopt(device_, native, &adopted));
  ASSERT_SUCCESS(usmm_alloc_borrowed(pool_, 4, 0, device_, native, &block_));
  ASSERT_SUCCESS(usmm_fill(block_, 4, "a", 1, adopted));
  ASSERT_SUCCESS(usmm_stream_wait_for(stream_, adopted));
  EXPECT_EQ(Read(block_, 4), "aaaa");
  ASSERT_SUCCESS(usmm_record_use_borrowed(block_, device_, nullptr));
  ASSERT_SUCCESS(usmm_free_borrowed(block_, device_, native));

  int runs = 0;
  ASSERT_SUCCESS(usmm_stream_enqueue(adopted, [](void* n) { ++*static_cast<int*>(n); }, &runs));
  usmm_stream_retain(adopted);
  usmm_stream_release(adopted);
  ASSERT_SUCCESS(usmm_stream_synchronize(adopted));
  EXPECT_EQ(runs, 1);
  usmm_stream_release(adopted);
}

TEST_F(CApi, StreamOfCallbacksHoldsBlocksBackAndIsDestroyedOnce) {
  struct Queue {
    bool done = false;
    int destroyed = 0;
  } queue;
  const usmm_stream_callbacks_t callbacks = {
      .user = &queue,
      .record = [](void*) -> uint64_t { return 1; },
      .is_done = [](void* user, uint64_t) { return static_cast<Queue*>(user)->done; },
      .release = nullptr,
      .destroy = [](void* user) { ++static_cast<Queue*>(user)->destroyed; }};
  // A device that no one else holds, since the callbacks may be kept until it closes.
  usmm_device_options_t options = USMM_DEVICE_OPTIONS_INIT;
  options.max_alloc_size = 2 * kMiB;
  usmm_device_t* device;
  usmm_stream_t* own;
  ASSERT_SUCCESS(usmm_device_open(nullptr, &options, &device));
  usmm_pool_t* const pool = std::exchange(pool_, nullptr);
  ASSERT_SUCCESS(usmm_device_get_pool(device, USMM_KIND_DEVICE, &pool_));
  ASSERT_SUCCESS(usmm_stream_create_from_callbacks(device, &callbacks, &own));
  ASSERT_SUCCESS(usmm_alloc_async(pool_, kMiB, 0, own, &block_));
  ASSERT_SUCCESS(usmm_free_async(block_, own));
  ASSERT_SUCCESS(usmm_pool_trim(pool_, 0, nullptr));
  const size_t held = Stats().reserved_bytes;
  EXPECT_GE(held, kMiB);

  queue.done = true;
  usmm_stream_release(own);
  size_t released = 0;
  ASSERT_SUCCESS(usmm_pool_trim(pool_, 0, &released));
  EXPECT_EQ(released, held);
  usmm_pool_release(std::exchange(pool_, pool));
  usmm_device_release(device);
  EXPECT_EQ(queue.destroyed, 1);
}

TEST_F(CApi, HandlerSpillsAndItsExceptionStopsAtTheBorder) {
  ASSERT_SUCCESS(usmm_pool_set_max_size(pool_, 8 * kMiB));
  void* victim;
  ASSERT_SUCCESS(usmm_alloc(pool_, 6 * kMiB, 0, &victim));
  const auto throws = [](void*, const usmm_error_t*) -> bool { throw std::logic_error("thrown"); };
  ASSERT_SUCCESS(usmm_pool_set_out_of_memory_handler(pool_, throws, nullptr));
  EXPECT_EQ(usmm_alloc(pool_, 6 * kMiB, 0, &block_), USMM_ERROR_EXCEPTION);
  EXPECT_STREQ(usmm_last_error()->message, "thrown");

  ASSERT_SUCCESS(usmm_pool_set_out_of_memory_handler(pool_, nullptr, nullptr));
  EXPECT_EQ(usmm_alloc(pool_, 6 * kMiB, 0, &block_), USMM_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(usmm_last_error()->live_bytes, 6 * kMiB);

  const auto spills = [](void* block, const usmm_error_t* error) {
    return error->shortage == USMM_SHORTAGE_CAP && usmm_free_idle(block) == USMM_SUCCESS;
  };
  ASSERT_SUCCESS(usmm_pool_set_out_of_memory_handler(pool_, spills, victim));
  ASSERT_SUCCESS(usmm_alloc(pool_, 6 * kMiB, 0, &block_));
  ASSERT_SUCCESS(usmm_free(block_));
  EXPECT_EQ(Stats().peak_live_bytes, 6 * kMiB);
  ASSERT_SUCCESS(usmm_pool_reset_peaks(pool_));
  EXPECT_EQ(Stats().peak_live_bytes, 0);
}

TEST_F(CApi, PassesPoolOptionsOnAndReportsLeaksAtTheLastRelease) {
  std::vector<std::string> leaks;
  usmm_pool_options_t options = USMM_POOL_OPTIONS_INIT;
  EXPECT_EQ(options.wait_limit_ms, usmm::PoolOptions().wait_limit.count());
  options.strategy = USMM_STRATEGY_DRIVER;
  options.max_size = 32 * kMiB;
  options.user = &leaks;
  options.on_leak = [](void* user, void*, size_t size, const char* tag) {
    static_cast<std::vector<std::string>*>(user)->push_back(tag + std::to_string(size));
  };
  usmm_pool_t* pool;
  ASSERT_SUCCESS(usmm_pool_create(device_, USMM_KIND_HOST, &options, &pool));
  ASSERT_SUCCESS(usmm_pool_set_release_threshold(pool, kMiB));
  usmm_pool_info_t info;
  ASSERT_SUCCESS(usmm_pool_get_info(pool, &info));
  EXPECT_EQ(info.kind, USMM_KIND_HOST);
  EXPECT_EQ(info.strategy, USMM_STRATEGY_DRIVER);
  EXPECT_EQ(info.max_size, 32 * kMiB);
  EXPECT_EQ(info.release_threshold, kMiB);
  EXPECT_FALSE(usmm_pool_equal(pool, pool_));

  ASSERT_SUCCESS(usmm_push_tag("lost"));
  ASSERT_SUCCESS(usmm_alloc(pool, 100, 0, &block_));
  ASSERT_SUCCESS(usmm_pop_tag());
  usmm_pool_retain(pool);
  usmm_pool_release(pool);
  EXPECT_THAT(leaks, testing::IsEmpty());
  usmm_pool_release(pool);
  EXPECT_THAT(leaks, testing::ElementsAre("lost100"));
  ASSERT_SUCCESS(usmm_free(block_));
}

TEST_F(CApi, GraphPoolsRefuseNullsAndStreamsThatDoNotCapture) {
  size_t count = 7;
  usmm_graph_pool_t* graphs = nullptr;
  EXPECT_EQ(usmm_graph_pool_create(nullptr, &graphs), USMM_ERROR_NULL_HANDLE);
  EXPECT_EQ(usmm_graph_pool_create(device_, nullptr), USMM_ERROR_NULL_POINTER);
  EXPECT_EQ(usmm_graph_pool_join(nullptr, stream_), USMM_ERROR_NULL_HANDLE);
  EXPECT_EQ(usmm_graph_pool_list_blocks(nullptr, nullptr, 0, &count), USMM_ERROR_NULL_HANDLE);
  EXPECT_EQ(usmm_pool_get_graph_bytes(pool_, nullptr), USMM_ERROR_NULL_POINTER);
  usmm_graph_pool_retain(nullptr);
  usmm_graph_pool_release(nullptr);
  if (!usmm::Device::Open()->info().abilities.graph_capture) {
    EXPECT_EQ(usmm_graph_pool_create(device_, &graphs), USMM_ERROR_UNSUPPORTED);
    EXPECT_EQ(graphs, nullptr);
    return;
  }
  ASSERT_SUCCESS(usmm_graph_pool_create(device_, &graphs));
  EXPECT_EQ(usmm_graph_pool_join(graphs, nullptr), USMM_ERROR_NULL_HANDLE);
  EXPECT_EQ(usmm_graph_pool_join_borrowed(graphs, nullptr, nullptr), USMM_ERROR_NULL_HANDLE);
  EXPECT_EQ(usmm_graph_pool_join(graphs, stream_), USMM_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(usmm_graph_pool_list_blocks(graphs, nullptr, 1, &count), USMM_ERROR_NULL_POINTER);
  EXPECT_EQ(count, 7);
  usmm_graph_pool_release(graphs);
}

TEST_F(CApi, CapturesOfAGraphPoolShareMemoryAndListTheirBlocks) {
  if (sim::LoadedDriver().vendor == sim::Driver::Vendor::kNone) {
    GTEST_SKIP() << "it captures through a simulated driver";
  }
  void* native;
  usmm_graph_pool_t* graphs;
  ASSERT_SUCCESS(usmm_stream_get_native(stream_, &native));
  ASSERT_SUCCESS(usmm_graph_pool_create(device_, &graphs));
  usmm_graph_pool_retain(graphs);
  usmm_graph_pool_release(graphs);

  sim::BeginCapture(native);
  ASSERT_SUCCESS(usmm_graph_pool_join(graphs, stream_));
  ASSERT_SUCCESS(usmm_alloc_async(pool_, 4 * kMiB, 0, stream_, &block_));
  ASSERT_SUCCESS(usmm_free_async(block_, stream_));
  sim::DestroyGraph(sim::EndCapture(native));

  std::array<void*, 2> outputs = {};
  sim::BeginCapture(native);
  ASSERT_SUCCESS(usmm_graph_pool_join_borrowed(graphs, device_, native));
  for (void*& output : outputs) {
    ASSERT_SUCCESS(usmm_alloc_async(pool_, 4 * kMiB, 0, stream_, &output));
  }
  sim::DestroyGraph(sim::EndCapture(native));
  EXPECT_EQ(outputs[0], block_);

  size_t count = 0;
  ASSERT_SUCCESS(usmm_graph_pool_list_blocks(graphs, nullptr, 0, &count));
  EXPECT_EQ(count, 2);
  std::array<usmm_graph_block_t, 2> listed = {};
  ASSERT_SUCCESS(usmm_graph_pool_list_blocks(graphs, listed.data(), 1, &count));
  EXPECT_EQ(count, 2);
  EXPECT_EQ(listed[0].base, std::ranges::min(outputs));
  EXPECT_EQ(listed[0].size, 4 * kMiB);
  EXPECT_EQ(listed[1].base, nullptr);

  const usmm::Pool pool = *usmm::QueryPointer(block_)->pool;
  for (void* output : outputs) ASSERT_SUCCESS(usmm_free_async(output, stream_));
  size_t held = SIZE_MAX;
  ASSERT_SUCCESS(usmm_pool_get_graph_bytes(pool_, &held));
  EXPECT_EQ(held, pool.stats().graph_bytes);
  usmm_graph_pool_release(graphs);
}

// Programs that are already built pass a struct of this size, and cannot say so.
static_assert(sizeof(usmm_pool_stats_t) == 7 * sizeof(size_t) + sizeof(uint64_t));

TEST_F(CApi, RegistersHostMemory) {
  alignas(4096) static char memory[4096];
  ASSERT_SUCCESS(usmm_device_register_host_memory(device_, memory, sizeof memory));
  usmm_pointer_info_t info;
  ASSERT_SUCCESS(usmm_query_pointer(memory + 1, nullptr, &info, nullptr));
  EXPECT_EQ(info.base, memory);
  ASSERT_SUCCESS(usmm_device_unregister_host_memory(device_, memory));
}

TEST_F(CApi, ExportsOnlyBlocksOfShareablePools) {
  usmm_exported_block_t exported;
  ASSERT_SUCCESS(usmm_alloc(pool_, 100, 0, &block_));
  EXPECT_EQ(usmm_export(block_, &exported), USMM_ERROR_UNSUPPORTED);
  EXPECT_NE(usmm_close_import(block_), USMM_SUCCESS);
  ASSERT_SUCCESS(usmm_free(block_));

  if (!usmm::Device::Open()->info().abilities.sharing) return;
  usmm_pool_options_t options = USMM_POOL_OPTIONS_INIT;
  options.shareable = true;
  usmm_pool_t* pool;
  ASSERT_SUCCESS(usmm_pool_create(device_, USMM_KIND_DEVICE, &options, &pool));
  ASSERT_SUCCESS(usmm_alloc(pool, 100, 0, &block_));
  ASSERT_SUCCESS(usmm_export(block_, &exported));
  EXPECT_EQ(std::to_array(exported.handle), usmm::Export(block_)->handle);
  EXPECT_EQ(exported.size, 100);
  ASSERT_SUCCESS(usmm_free(block_));
  usmm_pool_release(pool);
}

TEST_F(CApi, RecordsATrace) {
  const std::string path = testing::TempDir() + "c_api_trace_" + std::to_string(getpid());
  ASSERT_SUCCESS(usmm_start_trace(path.c_str()));
  ASSERT_SUCCESS(usmm_alloc_array(pool_, 1111, 3, 0, stream_, &block_));
  ASSERT_SUCCESS(usmm_free_async(block_, stream_));
  ASSERT_SUCCESS(usmm_stop_trace());
  std::ifstream file(path);
  EXPECT_THAT(std::string(std::istreambuf_iterator<char>(file), {}), HasSubstr(",3333,"));
  std::remove(path.c_str());
}

}  // namespace
