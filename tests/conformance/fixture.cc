#include "fixture.h"

namespace usmm::conformance {
namespace {

std::vector<Variant> Variants(bool with_driver) {
  std::vector<Variant> variants;
  for (const DeviceUnderTest& device : DevicesUnderTest()) {
    variants.push_back({device, Strategy::kArena, Backing::kAuto});
    variants.push_back({device, Strategy::kArena, Backing::kSlabs});
    if (with_driver) variants.push_back({device, Strategy::kDriver, Backing::kAuto});
  }
  return variants;
}

std::string NameOf(const testing::TestParamInfo<Variant>& info) { return info.param.name(); }

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(Variants(true)), NameOf);
INSTANTIATE_TEST_SUITE_P(, ArenaConformance, testing::ValuesIn(Variants(false)), NameOf);

testing::AssertionResult HasCode(const internal::Outcome& result, ErrorCode expected) {
  if (result.code() == expected) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "expected " << ToString(expected) << ", got "
                                     << (result ? "ok" : result.error().message);
}

testing::AssertionResult Mentions(const Error& error, const std::string& words) {
  if (error.message.find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << error.message << "\" lacks \"" << words << '"';
}

Stall::Stall(const Stream& stream) {
  EXPECT_OK(stream.Enqueue([state = state_] {
    std::unique_lock lock(state->mutex);
    state->changed.wait_for(lock, std::chrono::seconds(8), [&] { return state->released; });
    state->released = true;
  }));
}

Stall::~Stall() {
  Release();
  if (releaser_.joinable()) releaser_.join();
}

void Stall::Release() {
  const std::lock_guard lock(state_->mutex);
  state_->released = true;
  state_->changed.notify_all();
}

void Stall::ReleaseSoon() {
  releaser_ = std::thread([this] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    Release();
  });
}

bool Stall::holding() const {
  const std::lock_guard lock(state_->mutex);
  return !state_->released;
}

std::string Variant::name() const {
  return device.name + "_" + (backing == Backing::kSlabs ? "slabs" : ToString(strategy));
}

void Conformance::TearDown() { EXPECT_OK(device_.Synchronize()); }

PoolOptions Conformance::Options(std::size_t max_size) const {
  PoolOptions options;
  options.strategy = GetParam().strategy;
  options.backing = GetParam().backing;
  options.max_size = max_size;
  return options;
}

Pool Conformance::MakeCappedPool(std::size_t max_size) const {
  const Result<Pool> pool = device_.CreatePool(Kind::kDevice, Options(max_size));
  if (pool || GetParam().strategy != Strategy::kDriver) return *pool;
  EXPECT_CODE(pool, kUnsupported);
  EXPECT_TRUE(Mentions(pool.error(), "arena"));
  return *device_.CreatePool(Kind::kHost, Options(max_size));
}

std::vector<Kind> Conformance::Kinds() const {
  std::vector<Kind> kinds(kAllKinds.begin(), kAllKinds.end());
  std::erase_if(kinds, [&](Kind kind) { return device_.info().max_alloc_size[kind] == 0; });
  return kinds;
}

void Conformance::Write(void* block, std::size_t bytes, unsigned char value,
                        const Stream& on) const {
  EXPECT_OK(Fill(block, bytes, &value, 1, on));
}

Bytes Conformance::Read(const void* block, std::size_t bytes, const Stream& on) const {
  Bytes seen(bytes);
  EXPECT_OK(Copy(seen.data(), block, bytes, on));
  EXPECT_OK(on.Synchronize());
  return seen;
}

}  // namespace usmm::conformance
