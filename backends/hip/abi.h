// What changed between ROCm releases. Every version condition of the backend is stated here, and
// each is about the runtime that is loaded: the headers may be of any release from 5.2.
//
// hipDeviceProp_t, which changed in 6.0, is avoided. Device attributes have kept their numbers.
#ifndef USMM_BACKENDS_HIP_ABI_H_
#define USMM_BACKENDS_HIP_ABI_H_

#include <array>
#include <cstdint>
#include <optional>

#include "usmm/types.h"

namespace usmm::internal::hip {

// As hipRuntimeGetVersion gives them: 10,000,000 x major + 100,000 x minor + the build.
enum Version : int {
  kPagesAttribute = 5'03'00000,
  kSettledPageProperties = 5'07'00000,  // The layout changed after 5.2, and by this release.
  kRenumberedMemoryTypes = 6'00'00000,
  kLastErrorSurvivesSuccess = 7'00'00000,  // Before this, every call replaced it.
};

// ROCm 6.4.0 and 7.2 free a released page only once its addresses are unreserved. 6.4's updates are
// counted with it, and so is every release after 7.2, since none is known to be right.
constexpr bool KeepsReleasedPages(int version) {
  const int release = version / 1'00000;
  return release == 6'04 || release >= 7'02;
}

// Numbers that the 5.2 headers do not name.
inline constexpr int kPagesSupportedAttribute = 89;

// The two layouts of hipMemAllocationProp. A runtime refuses the other one, finding no type in it.
struct EarlyPageProperties {
  std::uint32_t compression = 0;
  int location_type = 1;  // A device.
  int ordinal = 0;
  int handle_type = 0;
  int type = 1;  // Pinned.
  std::array<int, 3> unused{};
};

struct PageProperties {
  int type = 1;
  int handle_type = 0;
  int location_type = 1;
  int ordinal = 0;
  std::array<int, 4> unused{};
};

// hipPointerAttribute_t has kept its layout, but its first field has two names and two numberings.
struct PointerAttributes {
  std::optional<Kind> kind(int version) const {
    const bool renumbered = version >= kRenumberedMemoryTypes;
    if (renumbered && type == 0) return std::nullopt;
    if (is_managed != 0 || type == (renumbered ? 3 : 4)) return Kind::kShared;
    return type == (renumbered ? 1 : 0) ? Kind::kHost : Kind::kDevice;
  }

  int type;
  int device;
  void* device_pointer;
  void* host_pointer;
  int is_managed;
  unsigned flags;
};

}  // namespace usmm::internal::hip

#endif  // USMM_BACKENDS_HIP_ABI_H_
