// Turns options and settings into a pool with the right strategy.
#ifndef USMM_LIB_FRONT_POOL_FACTORY_H_
#define USMM_LIB_FRONT_POOL_FACTORY_H_

#include <memory>

#include "lib/front/device_state.h"

namespace usmm::internal {

Result<Pool> CreatePool(const std::shared_ptr<DeviceState>& device, Kind kind, PoolOptions options);
// Also for a kind that the device lacks: that pool refuses every request.
Result<Pool> CreateDefaultPool(const std::shared_ptr<DeviceState>& device, Kind kind);
Result<Pool> AdoptPool(const std::shared_ptr<DeviceState>& device, NativePool native);

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_POOL_FACTORY_H_
