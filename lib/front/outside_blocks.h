// Memory that usmm knows the bounds of but did not allocate: registered host memory, and blocks
// imported from other processes.
#ifndef USMM_LIB_FRONT_OUTSIDE_BLOCKS_H_
#define USMM_LIB_FRONT_OUTSIDE_BLOCKS_H_

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "lib/base/mutex.h"
#include "lib/base/range.h"
#include "lib/front/device_state.h"

namespace usmm::internal {

struct OutsideBlock {
  Range range;
  Kind kind = Kind::kHost;  // kHost if registered, kDevice if imported.
  std::shared_ptr<DeviceState> device;
  IpcHandle handle{};  // For an import.
  std::size_t references = 1;
};

// Process-wide and thread-safe. Its mutex is a leaf.
class OutsideBlocks {
 public:
  static OutsideBlocks& Get();

  // False if it overlaps another. An import that is already there gains a reference.
  bool Add(OutsideBlock block);
  // Drops one reference to the block of this kind that starts at `address`, and returns it as it
  // was.
  std::optional<OutsideBlock> Drop(Address address, Kind kind) noexcept;
  // Drops all that were imported from one allocation.
  void DropImports(const std::string& device_id, const IpcHandle& handle);
  // False if no registered memory starts there. Else it calls `unregister` with no lock held. If
  // that fails or throws, the block stays, which takes no memory.
  Result<bool> Unregister(Address address,
                          absl::FunctionRef<Result<void>(const OutsideBlock&)> unregister);
  std::optional<OutsideBlock> Around(Address address) noexcept;

 private:
  using ByEnd = std::map<Address, OutsideBlock>;

  // Needs mutex_.
  ByEnd::iterator Find(Address address, Kind kind);

  Relaxed<bool> ever_used_;
  Mutex mutex_;
  ByEnd by_end_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_OUTSIDE_BLOCKS_H_
