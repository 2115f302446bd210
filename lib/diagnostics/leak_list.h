// Remembers a pool's live blocks with their tags, to list those that are left when it closes.
#ifndef USMM_LIB_DIAGNOSTICS_LEAK_LIST_H_
#define USMM_LIB_DIAGNOSTICS_LEAK_LIST_H_

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "lib/base/mutex.h"
#include "usmm/pool.h"

namespace usmm::internal {

// Thread-safe. Only Prepare can fail for the host's heap.
class LeakList {
  using Live = std::map<void*, Leak>;

 public:
  using Receiver = std::function<void(const std::vector<Leak>&)>;
  using Entry = Live::node_type;

  explicit LeakList(Receiver receiver) : receiver_(std::move(receiver)) {}

  // What USMM_LEAKS asks for: the largest blocks, on standard error.
  static Receiver Printer(std::string pool_name);

  // The entry for a block that is about to be allocated.
  Entry Prepare(std::size_t bytes, std::string tag);
  void Add(Entry entry, void* block);
  Entry Remove(void* block);
  // Once, as the pool closes.
  void Report();

 private:
  const Receiver receiver_;
  Mutex mutex_;
  Live live_;
  std::vector<Leak> report_;  // Empty until Report, but with room for it.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_DIAGNOSTICS_LEAK_LIST_H_
