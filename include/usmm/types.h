// The vocabulary that the front end and the backends share.
#ifndef USMM_TYPES_H_
#define USMM_TYPES_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace usmm {

enum class Kind : std::uint8_t {
  kHost,    // Pinned host memory that devices can reach.
  kDevice,  // The device's own memory.
  kShared,  // Memory that migrates between host and device.
};

inline constexpr std::array<Kind, 3> kAllKinds = {Kind::kHost, Kind::kDevice, Kind::kShared};

// One T for each kind, by name or by Kind.
template <typename T>
struct PerKind {
  T host{};
  T device{};
  T shared{};

  T& operator[](Kind kind) {
    return kind == Kind::kDevice ? device : (kind == Kind::kHost ? host : shared);
  }
  const T& operator[](Kind kind) const { return const_cast<PerKind&>(*this)[kind]; }
};

enum class Strategy : std::uint8_t {
  kArena,   // usmm places blocks itself.
  kDriver,  // Each request goes to the vendor's stream-ordered pool, or to a plain allocation.
};

// Where an arena's memory comes from.
enum class Backing : std::uint8_t {
  kAuto,   // Pages where the backend recommends them, else slabs.
  kPages,  // Pages mapped into reserved addresses. They can move to where a request needs them.
  kSlabs,  // Plain driver allocations.
};

// The largest alignment that a request may ask for.
inline constexpr std::size_t kMaxAlignment = std::size_t{1} << 30;

// A cap, limit or threshold that is not set.
inline constexpr std::size_t kUnlimited = SIZE_MAX;

// The vendor's own handles, such as CUstream, CUcontext and CUmemoryPool.
using NativeStream = void*;
using NativeContext = void*;
using NativePool = void*;

// What a device can do beyond plain allocation and streams.
struct Abilities {
  bool page_mapping = false;      // Backing::kPages for device memory.
  bool driver_pools = false;      // Strategy::kDriver uses the vendor's stream-ordered pool.
  bool graph_capture = false;     // Streams can be captured into graphs.
  bool sharing = false;           // Device pools can be shared with other processes.
  bool oversubscription = false;  // Shared memory can exceed the device's own.
};

struct DeviceInfo {
  std::string id;      // "cpu", "cuda:0", "hip:1"
  std::string name;    // "NVIDIA H100 80GB HBM3"
  std::string driver;  // "CUDA 13.0"
  std::size_t global_mem_size = 0;
  PerKind<std::size_t> max_alloc_size;  // MaxAllocSize. 0 for a kind that the device lacks.
  std::size_t local_mem_size = 0;       // The most that one work-group can use.
  std::size_t default_alignment = 256;  // A power of two from 64 to 4096.
  Abilities abilities;
};

// Where shared memory should be.
enum class Location : std::uint8_t { kDevice, kHost };

// How shared memory will be used. A hint that the device lacks is ignored.
enum class Advice : std::uint8_t {
  kSetReadMostly,
  kClearReadMostly,
  kSetPreferredDevice,
  kSetPreferredHost,
  kClearPreferred,
  kSetAccessedByDevice,
  kClearAccessedByDevice,
  kSetAccessedByHost,
  kClearAccessedByHost,
  kSetNonCoherent,
  kClearNonCoherent,
};

// The shape of a two-dimensional copy or fill.
struct Extent2D {
  std::size_t width = 0;  // In bytes.
  std::size_t height = 1;
};

// Names one driver allocation to other processes. Plain bytes, to send by any means.
using IpcHandle = std::array<unsigned char, 64>;

}  // namespace usmm

#endif  // USMM_TYPES_H_
