// Holds one arena to the waste rule. The pages and slabs, and whether work is unfinished, come from
// the simulated driver, and the blocks and their peak from the fuzzer's own ledger.
//
// When a request grows the arena beyond the widest tolerance, no page or slab may be left over that
// could have paid for it. For episodes with one thread.
#ifndef USMM_TESTS_FUZZ_API_WASTE_CHECK_H_
#define USMM_TESTS_FUZZ_API_WASTE_CHECK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "tests/sim/sim.h"
#include "usmm/usmm.h"

namespace usmm::fuzz {

class WasteCheck {
 public:
  struct Request {
    std::size_t bytes = 0;
    std::size_t alignment = 0;
    sim::Glance before;
    sim::Glance after;
    bool bare_handles = false;  // Whether the episode has any.
    bool judged = false;        // It succeeded, and met no injected failure.
  };

  // `lane` tells streams apart.
  void Allocated(const void* base, std::size_t size, std::uint64_t lane);
  void Freed(const void* base);
  void ResetPeak() { peak_ = live_bytes_; }
  // A graph may use the block's memory until `graph` expires.
  void NoteGraphUse(const void* base, std::size_t size, std::weak_ptr<const void> graph);
  // usmm cannot tell when a bare handle's work has finished, short of a fence over the device.
  void NoteBareHandle() { met_bare_handle_ = true; }

  // Call after every request, once its block is in the ledger.
  void AfterRequest(const Pool& pool, bool pages, const Request& request);
  // The pages or slabs that hold some part of a live block.
  std::size_t PinnedBytes() const;

 private:
  struct Live {
    std::uintptr_t end = 0;
    std::uint64_t lane = 0;
  };
  struct GraphUse {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    std::weak_ptr<const void> graph;
  };

  std::vector<sim::Piece> OwnPieces() const;
  bool HoldsBlock(const sim::Piece& piece) const;
  bool ServesGraph(const sim::Piece& piece) const;
  std::size_t WorkingBytes() const;
  void Judge(const Pool& pool, bool pages, const Request& request);

  absl::btree_map<std::uintptr_t, Live> live_;
  std::size_t live_bytes_ = 0;
  std::size_t peak_ = 0;
  // The serials that each of its requests used up, after the first and up to the second.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> serials_;
  std::vector<GraphUse> graph_uses_;
  bool met_bare_handle_ = false;
};

}  // namespace usmm::fuzz

#endif  // USMM_TESTS_FUZZ_API_WASTE_CHECK_H_
