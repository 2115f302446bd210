// What the conformance tests share. They use the public interface only, and keep host and shared
// memory far below 256 MiB, so they are safe on real hardware.
#ifndef USMM_TESTS_CONFORMANCE_FIXTURE_H_
#define USMM_TESTS_CONFORMANCE_FIXTURE_H_

#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <ostream>
#include <thread>
#include <vector>

#include "devices.h"
#include "usmm/usmm.h"

#define EXPECT_CODE(result, expected) \
  EXPECT_TRUE(::usmm::conformance::HasCode(result, ::usmm::ErrorCode::expected))
#define EXPECT_OK(result) EXPECT_CODE(result, kOk)
#define ASSERT_OK(result) ASSERT_TRUE(::usmm::conformance::HasCode(result, ::usmm::ErrorCode::kOk))

namespace usmm::conformance {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;

using Bytes = std::vector<unsigned char>;

testing::AssertionResult HasCode(const internal::Outcome& result, ErrorCode expected);
testing::AssertionResult Mentions(const Error& error, const std::string& words);

inline char* At(void* block, std::size_t offset) { return static_cast<char*>(block) + offset; }
inline bool IsAligned(const void* block, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(block) % alignment == 0;
}
inline bool Overlap(void* a, void* b, std::size_t bytes) {
  return std::less<>()(a, At(b, bytes)) && std::less<>()(b, At(a, bytes));
}

// Holds back a stream's later work until it is released. It gives up after a while, so that a
// wrong wait fails its test and does not hang it.
class Stall {
 public:
  explicit Stall(const Stream& stream);
  ~Stall();

  void Release();
  void ReleaseSoon();  // From another thread.
  bool holding() const;

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    bool released = false;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::thread releaser_;
};

struct Variant {
  DeviceUnderTest device;
  Strategy strategy;
  Backing backing;

  std::string name() const;
  friend void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name(); }
};

// Runs with each strategy and backing.
class Conformance : public testing::TestWithParam<Variant> {
 protected:
  void TearDown() override;

  PoolOptions Options(std::size_t max_size = 0) const;
  Pool MakePool(Kind kind = Kind::kDevice) const { return *device_.CreatePool(kind, Options()); }
  // Device memory, or host memory where the driver cannot cap a pool of its own.
  Pool MakeCappedPool(std::size_t max_size) const;
  Stream MakeStream() const { return *device_.CreateStream(); }
  std::vector<Kind> Kinds() const;

  void Write(void* block, std::size_t bytes, unsigned char value, const Stream& on) const;
  Bytes Read(const void* block, std::size_t bytes, const Stream& on) const;

  const Device device_ = *GetParam().device.open({});
  const Stream stream_ = MakeStream();
};

// Promises that only the arena makes. Runs with each backing.
class ArenaConformance : public Conformance {};

}  // namespace usmm::conformance

#endif  // USMM_TESTS_CONFORMANCE_FIXTURE_H_
