// What the two vendor libraries share: how they export a function, and the structures whose layout
// CUDA and HIP agree on. These are read as the driver reads them, as bytes, so that the result does
// not depend on the age of the headers at hand.
#ifndef USMM_TESTS_SIM_EXPORTS_H_
#define USMM_TESTS_SIM_EXPORTS_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "tests/sim/model/driver.h"

// The version that this copy of the library plays, from version.c.
extern "C" const int kSimulatedVersion;

// Defines a function that the driver exports from a version on. CMakeLists.txt reads these lines to
// write each version's list of symbols.
#define SINCE(version, name) extern "C" SimResult name

namespace sim::abi {

inline constexpr int kPinnedType = 1;
inline constexpr int kDeviceLocation = 1;

struct Location {
  int type;
  int id;
};

struct Access {
  Location location;
  int flags;
};

struct PageProperties {
  int type;
  int handle_types;
  Location location;
  void* win32_metadata;
};

struct PoolProperties {
  PageProperties common;
  std::array<unsigned char, 64> reserved;
};

template <typename T>
T Read(const void* bytes) {
  model::Require(bytes != nullptr);
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

inline int DeviceOf(const PageProperties& properties) {
  model::Require(properties.type == kPinnedType && properties.location.type == kDeviceLocation &&
                 properties.win32_metadata == nullptr);
  return properties.location.id;
}

// Every byte that this version gives no meaning has to be 0.
inline Handle CreatePool(const void* bytes, bool knows_max_size) {
  const auto properties = Read<PoolProperties>(bytes);
  const auto unknown =
      std::span(properties.reserved).subspan(knows_max_size ? sizeof(std::size_t) : 0);
  model::Require(std::ranges::all_of(unknown, [](unsigned char byte) { return byte == 0; }));
  return model::NewPool(DeviceOf(properties.common), Read<std::size_t>(properties.reserved.data()));
}

template <typename Apply>
void ForEachAccess(const void* list, std::size_t count, Apply apply) {
  model::Require(count > 0);
  for (std::size_t i = 0; i < count; ++i) {
    const auto access = Read<Access>(static_cast<const char*>(list) + i * sizeof(Access));
    model::Require(access.location.type == kDeviceLocation);
    apply(access.location.id, access.flags != 0);
  }
}

// Stores a value in an output parameter of the vendor's type: a number, enumerator or handle.
template <typename Out, typename Value>
void Store(Out* out, Value value) {
  model::Require(out != nullptr);
  *out = (Out)value;
}

template <typename Out, typename Value>
void StoreIfWanted(Out* out, Value value) {
  if (out != nullptr) Store(out, value);
}

inline void StoreName(char* out, int length, const char* name) {
  model::Require(out != nullptr && length > 0);
  std::strncpy(out, name, length - 1);
  out[length - 1] = '\0';
}

}  // namespace sim::abi

#endif  // USMM_TESTS_SIM_EXPORTS_H_
