// The application's side of the hardware tests: its own use of the CUDA driver, beside usmm's.
#ifndef USMM_TESTS_HARDWARE_DRIVER_H_
#define USMM_TESTS_HARDWARE_DRIVER_H_

#include <cuda.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "usmm/usmm.h"

// Calls the ABI that cuda.h gives the name, and throws unless it succeeds.
#define CU(name, ...) CU_EXPANDED(name, __VA_ARGS__)
#define CU_EXPANDED(name, ...) \
  ::hardware::Check(#name,     \
                    reinterpret_cast<decltype(&(name))>(::hardware::Bind(#name))(__VA_ARGS__))

namespace hardware {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kGiB = std::size_t{1} << 30;

void* Bind(const char* name);
void Check(const char* name, CUresult status);

inline CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline CUstream Native(const usmm::Stream& stream) {
  return static_cast<CUstream>(stream.native());
}

// Makes the primary context of device 0 current on this thread.
void UsePrimaryContext();

CUstream CreateStream();
void Set(CUstream stream, void* to, unsigned char value, std::size_t bytes);
void Copy(CUstream stream, void* to, const void* from, std::size_t bytes);
// Waits for the stream, and reads the memory in its order.
std::vector<unsigned char> Read(CUstream stream, const void* from, std::size_t bytes);
testing::AssertionResult Holds(CUstream stream, const void* from, unsigned char value,
                               std::size_t bytes);

// False on a simulated driver.
bool RunsKernels();
// Launches a kernel that waits for `delay`, then writes one byte.
void Poke(CUstream stream, void* to, std::chrono::milliseconds delay = {});
// Keeps the stream busy for `delay`, on a simulated driver too. It may write a byte at `scratch`.
void Delay(CUstream stream, void* scratch, std::chrono::milliseconds delay);

// Occupies a stream with a kernel until it is released. The kernel gives up after three seconds,
// so a call that wrongly waits for it fails a test and cannot hang the card.
class Stall {
 public:
  explicit Stall(CUstream stream);
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() { Release(); }

  // False once the stall has been released or has given up.
  bool holding() const;
  void Release();

 private:
  struct Flags;
  Flags* flags_;
};

// A green context of device 0, current on this thread for as long as the object lives.
class GreenContext {
 public:
  static bool IsAvailable();

  GreenContext();
  GreenContext(const GreenContext&) = delete;
  GreenContext& operator=(const GreenContext&) = delete;
  ~GreenContext();

 private:
  struct CUgreenCtx_st* green_ = nullptr;
};

struct Target {
  std::string device;
  usmm::Strategy strategy;

  // As "cuda_arena".
  friend void PrintTo(const Target& target, std::ostream* out) {
    *out << target.device.substr(0, target.device.find(':')) << '_' << ToString(target.strategy);
  }
};

// Each strategy on cuda:0, and on hip:0 if that was built for NVIDIA's platform and so is the same
// card.
std::vector<Target> Targets();

class HardwareTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  const usmm::Device& device() const { return *device_; }
  usmm::Stream NewStream() const { return device_->CreateStream().value(); }
  usmm::Pool NewPool(usmm::Kind kind = usmm::Kind::kDevice, usmm::PoolOptions options = {}) const;
  // Device memory that is not usmm's, freed after the test.
  void* Scratch(std::size_t bytes);

 private:
  std::optional<usmm::Device> device_;
  std::vector<CUdeviceptr> scratch_;
};

// Runs this program again with `arguments`, under `tool` if one is named.
struct Child {
  int exit_code;
  std::string output;
};
Child RunChild(const std::string& arguments, const std::string& tool = "");

// "visit HANDLE OFFSET" opens a classic IPC handle, given in hexadecimal, and adds 1 to one byte.
void Visit(const std::string& handle, std::size_t offset);
// "subject PROGRAM KIND" is what compute-sanitizer is run on.
void RunSubject(const std::string& program, usmm::Kind kind);

}  // namespace hardware

#endif  // USMM_TESTS_HARDWARE_DRIVER_H_
