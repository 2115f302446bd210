// Blocks of another process, on the CPU or a simulated GPU.

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <fstream>
#include <future>
#include <optional>
#include <string>

#include "tests/process/exporter.h"
#include "tests/sim/sim.h"
#include "usmm/usmm.h"

namespace usmm {
namespace {

std::size_t OpenAllocations(const Device& device) {
  if (device.info().id != "cpu") return sim::Held().foreign_ranges;
  std::size_t count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:usmm") != std::string::npos) ++count;
  }
  return count;
}

// The largest block that an import accepts at the start of the ticket's allocation.
std::uint64_t LargestAccepted(const Device& device, const IpcHandle& handle) {
  std::uint64_t size = 0;
  for (std::uint64_t step = std::uint64_t{1} << 46; step > 0; step /= 2) {
    const Result<void*> view = Import(device, {handle, 0, size + step});
    if (view && CloseImport(*view)) size += step;
  }
  return size;
}

class Imported : public testing::Test {
 protected:
  static void SetUpTestSuite() { exporter_.emplace(); }
  static void TearDownTestSuite() { exporter_.reset(); }
  void SetUp() override { ASSERT_TRUE(exporter_->ticket()); }
  static const ExportedBlock& ticket() { return *exporter_->ticket(); }

 private:
  static inline std::optional<Exporter> exporter_;
};

TEST_F(Imported, ADamagedTicketIsRefusedAndLeavesNothingOpen) {
  const auto [handle, offset, size] = ticket();
  const Device device = *Device::Open();

  const std::uint64_t whole = LargestAccepted(device, handle);
  ASSERT_GE(whole, offset + size);
  ASSERT_LE(whole, 1U << 30);
  for (const ExportedBlock& ticket : {ExportedBlock{handle, offset, whole - offset + 1},
                                      {handle, whole, 1},
                                      {handle, offset, 0},
                                      {handle, UINT64_MAX, 2},
                                      {handle, 2, UINT64_MAX}}) {
    EXPECT_EQ(Import(device, ticket).code(), ErrorCode::kInvalidArgument) << ticket.offset;
    EXPECT_EQ(OpenAllocations(device), 0U);
  }
  // What a GPU's handle holds is for its driver to judge.
  for (std::size_t i = 0; device.info().id == "cpu" && i < handle.size(); ++i) {
    ExportedBlock ticket = {handle, offset, size};
    ticket.handle[i] ^= 0x40;
    EXPECT_EQ(Import(device, ticket).code(), ErrorCode::kInvalidArgument) << i;
  }
  EXPECT_EQ(OpenAllocations(device), 0U);

  // Nor does a refusal disturb an import from the same allocation.
  auto* last = static_cast<char*>(*Import(device, {handle, whole - 2, 2}));
  EXPECT_FALSE(Import(device, {handle, whole, 1}));
  EXPECT_FALSE(Import(device, {handle, whole - 1, 1}));
  EXPECT_TRUE(Fill(last, 2, "x", 1, device.default_stream()));
  EXPECT_TRUE(device.Synchronize());
  EXPECT_TRUE(CloseImport(last));
  EXPECT_EQ(OpenAllocations(device), 0U);
}

TEST_F(Imported, ABlockStaysMappedForTheWorkQueuedBeforeItWasClosed) {
  const Device device = *Device::Open();
  const Stream stream = *device.CreateStream();
  void* view = *Import(device, ticket());
  std::promise<void> closed;
  // On a GPU the close waits for this work, so the work cannot wait for the close to return.
  const auto hold_up = [&] { closed.get_future().wait_for(std::chrono::milliseconds(50)); };
  stream.Enqueue(hold_up).value();
  Fill(view, Exporter::kBytes, "x", 1, stream).value();
  EXPECT_TRUE(CloseImport(view));
  EXPECT_FALSE(QueryPointer(view));
  closed.set_value();
  device.Synchronize().value();
  EXPECT_EQ(OpenAllocations(device), 0U);
}

TEST_F(Imported, ABlockOpensAgainAfterAReset) {
  const Device before = *Device::Open();
  if (before.info().id == "cpu") GTEST_SKIP() << "only a GPU is reset";
  void* lost = *Import(before, ticket());
  sim::ResetDevice(0);
  const Device after = *Device::Open();
  EXPECT_FALSE(QueryPointer(lost));
  void* view = *Import(after, ticket());
  EXPECT_TRUE(Fill(view, Exporter::kBytes, "x", 1, after.default_stream()));
  EXPECT_TRUE(CloseImport(view));
  EXPECT_EQ(OpenAllocations(after), 0U);
}

TEST_F(Imported, AnAllocationOpensInOneContextAtATime) {
  const Device primary = *Device::Open();
  if (!sim::LoadedDriver().cuda()) GTEST_SKIP() << "only CUDA has several contexts";
  DeviceOptions options;
  options.context = sim::CreateContext(0);
  {
    const Device own = *Device::Open("cuda:0", options);
    void* view = *Import(own, ticket());
    EXPECT_EQ(Import(primary, {ticket().handle, 0, 1}).code(), ErrorCode::kWrongDevice);
    EXPECT_TRUE(CloseImport(view));
  }
  sim::DestroyContext(options.context);
  EXPECT_TRUE(CloseImport(*Import(primary, ticket())));
  EXPECT_EQ(OpenAllocations(primary), 0U);
}

}  // namespace
}  // namespace usmm
