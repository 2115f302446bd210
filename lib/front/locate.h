// Finds what lies at an address, anywhere in the process, with no driver call.
#ifndef USMM_LIB_FRONT_LOCATE_H_
#define USMM_LIB_FRONT_LOCATE_H_

#include "lib/front/device_state.h"
#include "lib/strategy/allocator.h"

namespace usmm::internal {

class PoolState;

struct Located : Block {
  PoolState* pool = nullptr;  // The block's owner, if it has one.
  // Set for a live block, also one with no pool.
  Kind kind = Kind::kDevice;
  DeviceState* device = nullptr;
};

Located Locate(Address address);

// For calls that name a block that should be live: remembers some that went back to the driver.
Located LocateExpectingBlock(Address address);

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_LOCATE_H_
