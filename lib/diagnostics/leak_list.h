// Remembers a pool's live blocks with their tags, to list those that are left when it closes.
#ifndef USMM_LIB_DIAGNOSTICS_LEAK_LIST_H_
#define USMM_LIB_DIAGNOSTICS_LEAK_LIST_H_

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "lib/base/mutex.h"
#include "usmm/pool.h"

namespace usmm::internal {

// Thread-safe.
class LeakList {
 public:
  using Receiver = std::function<void(const std::vector<Leak>&)>;

  explicit LeakList(Receiver receiver) : receiver_(std::move(receiver)) {}

  // What USMM_LEAKS asks for: the largest blocks, on standard error.
  static Receiver Printer(std::string pool_name);

  void Add(Leak block);
  void Remove(void* block);
  void Report();

 private:
  const Receiver receiver_;
  Mutex mutex_;
  absl::btree_map<void*, Leak> live_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_DIAGNOSTICS_LEAK_LIST_H_
