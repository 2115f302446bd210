#include "tests/scenarios/scenario.h"

#include <array>
#include <cstdio>
#include <utility>

namespace usmm::scenarios {

std::string DeviceId(int ordinal) {
  return (sim::LoadedDriver().cuda() ? "cuda:" : "hip:") + std::to_string(ordinal);
}

bool Variant::vendor_pool() const {
  return !arena() && on_device() && sim::LoadedDriver().AtLeast(1102, 602);
}

bool Variant::takes_cap() const {
  return arena() || !on_device() || sim::LoadedDriver().AtLeast(1202, 0);
}

void PrintTo(const Variant& variant, std::ostream* out) {
  *out << PerKind<const char*>{"Host", "Device", "Shared"}[variant.kind]
       << (variant.arena() ? (variant.pages() ? "Pages" : "Slabs") : "Driver");
}

std::vector<Variant> Variants(bool (*wanted)(const Variant&)) {
  std::vector<Variant> variants;
  if (sim::LoadedDriver().AtLeast(1002, 0)) {
    variants.push_back({Kind::kDevice, Strategy::kArena, Backing::kPages});
  }
  for (const Kind kind : kAllKinds) {
    variants.push_back({kind, Strategy::kArena, Backing::kSlabs});
    variants.push_back({kind, Strategy::kDriver});
  }
  std::erase_if(variants, [&](const Variant& variant) { return !wanted(variant); });
  return variants;
}

Simulated::Simulated() {
  config.devices.resize(2);
  options.host_memory_size = 256 * kGiB;
  sim::Configure(config);
  sim::CollectFaults(true);
  // As an application's runtime would, and for good.
  sim::RetainPrimaryContext(1);
  sim::SetCurrentContext(sim::RetainPrimaryContext(0));
  held_before = sim::Held();
}

Simulated::~Simulated() { CloseAndCheck(); }

void Simulated::CloseAndCheck() {
  sim::StopFailing();
  for (const int ordinal : {1, 0}) {
    sim::SetCurrentContext(sim::RetainPrimaryContext(ordinal));
    sim::SynchronizeContext();
  }
  if (device_) {
    EXPECT_EQ(device_->Synchronize().error().message, "");
  }
  device_.reset();
  if (!may_keep_memory_) {
    EXPECT_EQ(sim::ToString(sim::Held()), sim::ToString(held_before));
  }
  EXPECT_EQ(sim::TakeFaults(), std::vector<std::string>());
}

void Simulated::ResetDevice() {
  sim::ResetDevice(0);
  sim::RetainPrimaryContext(0);
  device_.reset();
}

const Device& Simulated::device() {
  if (!device_) device_ = OpenDevice(0);
  return *device_;
}

Device Simulated::OpenDevice(int ordinal) {
  sim::Configure(config);
  return *Device::Open(DeviceId(ordinal), options);
}

unsigned char Simulated::Peek(const void* block, NativeStream stream) {
  unsigned char byte = 0;
  sim::Copy(stream, &byte, block, 1);
  sim::Synchronize(stream);
  return byte;
}

Result<Pool> Scenario::TryNewPool(PoolOptions pool_options, const Device& on) {
  pool_options.strategy = variant().strategy;
  pool_options.backing = variant().backing;
  return on.CreatePool(variant().kind, pool_options);
}

Pool Scenario::NewPool(PoolOptions pool_options) {
  return *TryNewPool(std::move(pool_options), device());
}

Pool Scenario::NewCappedPool(std::size_t max_size) {
  PoolOptions pool_options;
  pool_options.max_size = max_size;
  return NewPool(pool_options);
}

std::size_t Scenario::HeldBytes() const {
  const auto of_kind = [](const sim::Ledger& held) {
    return PerKind<std::size_t>{held.pinned_bytes, held.device_bytes,
                                held.managed_bytes}[variant().kind];
  };
  return of_kind(sim::Held()) - of_kind(held_before);
}

}  // namespace usmm::scenarios

int main(int argc, char** argv) {
  // The variants depend on the driver, so it is loaded before the tests are listed.
  static_cast<void>(usmm::ListDevices());
  if (sim::LoadedDriver().vendor == sim::Driver::Vendor::kNone) {
    std::fputs("Put a simulated driver's folder on LD_LIBRARY_PATH; see docs/testing.md.\n",
               stderr);
    return 2;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
