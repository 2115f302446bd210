#include "backends/cuda/sanitizer.h"

#if __has_include(<nvtx3/nvToolsExtMem.h>)

#include <nvtx3/nvToolsExtMem.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>
#include <optional>

namespace usmm::internal::cuda {
namespace {

template <typename Descriptor>
Descriptor Blank() {
  Descriptor descriptor{};
  descriptor.extCompatID = NVTX_EXT_COMPATID_MEM;
  descriptor.structSize = sizeof descriptor;
  return descriptor;
}

// The tool knows heaps, and in each the disjoint regions that may be used. It adds and removes only
// whole regions, so this class keeps a copy of them to cut and join. A heap for which that copy
// finds no memory goes unchecked, so that the tool reports no false errors. Thread-safe.
class Sanitizer final : public MemoryChecker {
 public:
  explicit Sanitizer(Gpu<Api>& gpu) : gpu_(gpu) {}

  void AddHeap(void* base, std::size_t bytes) override {
    Update(base, bytes, [&](Span span) {
      if (!CanBeHeap(base)) return;
      // The tool takes no call before a context exists, so the domain waits until now.
      if (domain_ == nullptr) domain_ = nvtxDomainCreateA("usmm");
      const nvtxMemVirtualRangeDesc_t range = {bytes, base};
      auto heap = Blank<nvtxMemHeapDesc_t>();
      heap.usage = NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR;
      heap.type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
      heap.typeSpecificDescSize = sizeof range;
      heap.typeSpecificDesc = &range;
      Heap& entry = heaps_[span.end];  // First, since it may throw.
      entry = {span.begin, nvtxMemHeapRegister(domain_, &heap)};
    });
  }

  void RemoveHeap(void* base, std::size_t bytes) override {
    Update(base, bytes, [&](Span span) {
      if (const auto heap = heaps_.find(span.end); heap != heaps_.end()) DropHeap(heap);
    });
  }

  void Allow(void* address, std::size_t bytes) override {
    Update(address, bytes, [&](Span span) { AddRegions(RemoveRegions(span)); });
  }

  void Forbid(void* address, std::size_t bytes) override {
    Update(address, bytes, [&](Span span) {
      const Span removed = RemoveRegions(span);
      AddRegions({removed.begin, span.begin});
      AddRegions({span.end, removed.end});
    });
  }

 private:
  struct Span {
    char* begin;
    char* end;
  };
  struct Heap {
    char* begin;
    nvtxMemHeapHandle_t handle;
  };
  using Heaps = std::map<char*, Heap>;

  template <typename Change>
  void Update(void* address, std::size_t bytes, Change change) {
    if (bytes == 0 || gpu_.context.WasReset()) return;
    char* const begin = static_cast<char*>(address);
    gpu_.AskInContext(OwnDefault(), [&] {
      const RelaxedMode relaxed(gpu_.api);
      const std::lock_guard lock(mutex_);
      const Span span = {begin, begin + bytes};
      try {
        change(span);
      } catch (const std::bad_alloc&) {
        DropHeapsIn(span);
      }
      return Reply<Api>();
    });
  }

  Heaps::iterator DropHeap(Heaps::iterator heap) {
    RemoveRegions({heap->second.begin, heap->first});
    nvtxMemHeapUnregister(domain_, heap->second.handle);
    return heaps_.erase(heap);
  }

  // No region crosses the end of a heap, so these are all the heaps that a change may have touched.
  void DropHeapsIn(Span span) {
    auto it = heaps_.upper_bound(span.begin);
    while (it != heaps_.end() && it->second.begin < span.end) it = DropHeap(it);
  }

  // The tool counts a mapped page as an error. Of all device memory, only those have no classic
  // IPC handle.
  bool CanBeHeap(void* base) const {
    const Api& api = gpu_.api;
    if (!api.Has(kPages)) return true;
    if (!api.pointer_query) return false;
    const Result<std::optional<Kind>> kind = api.KindOf(base, gpu_.ordinal);
    if (kind && *kind != Kind::kDevice) return true;
    unsigned has_handle = 0;
    api.pointer_query.call(&has_handle, Api::kHasClassicIpcHandle, gpu_.ToPointer(base));
    return has_handle != 0;
  }

  // One region for each heap that `span` touches.
  void AddRegions(Span span) {
    if (span.begin == span.end) return;
    for (auto it = heaps_.upper_bound(span.begin); it != heaps_.end(); ++it) {
      char* const begin = std::max(span.begin, it->second.begin);
      char* const end = std::min(span.end, it->first);
      if (begin >= end) return;
      const nvtxMemVirtualRangeDesc_t range = {static_cast<std::size_t>(end - begin), begin};
      auto batch = Blank<nvtxMemRegionsRegisterBatch_t>();
      batch.regionType = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
      batch.heap = it->second.handle;
      batch.regionCount = 1;
      batch.regionDescElementSize = sizeof range;
      batch.regionDescElements = &range;
      regions_[end] = begin;
      nvtxMemRegionsRegister(domain_, &batch);
    }
  }

  // Removes every region that overlaps `span`, and returns `span` widened to cover them.
  Span RemoveRegions(Span span) {
    Span covered = span;
    auto it = regions_.upper_bound(span.begin);
    for (; it != regions_.end() && it->second < span.end; it = regions_.erase(it)) {
      covered = {std::min(covered.begin, it->second), std::max(covered.end, it->first)};
      const nvtxMemRegionRef_t region = {.pointer = it->second};
      auto batch = Blank<nvtxMemRegionsUnregisterBatch_t>();
      batch.refType = NVTX_MEM_REGION_REF_TYPE_POINTER;
      batch.refCount = 1;
      batch.refElementSize = sizeof region;
      batch.refElements = &region;
      nvtxMemRegionsUnregister(domain_, &batch);
    }
    return covered;
  }

  Gpu<Api>& gpu_;
  std::mutex mutex_;
  nvtxDomainHandle_t domain_ = nullptr;
  // Both are keyed by the end, so that upper_bound finds the first that reaches past an address.
  Heaps heaps_;
  std::map<char*, char*> regions_;
};

}  // namespace

std::unique_ptr<MemoryChecker> AttachedSanitizer(Gpu<Api>& gpu) {
  // Profilers take NVTX calls too, and must see usmm at its usual speed.
  if (std::getenv("NV_SANITIZER_INJECTION_PORT_BASE") == nullptr) return nullptr;
  return std::make_unique<Sanitizer>(gpu);
}

}  // namespace usmm::internal::cuda

#else

namespace usmm::internal::cuda {

std::unique_ptr<MemoryChecker> AttachedSanitizer(Gpu<Api>& /*gpu*/) { return nullptr; }

}  // namespace usmm::internal::cuda

#endif
