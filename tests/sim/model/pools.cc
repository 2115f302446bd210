// Stream-ordered pools: first fit in chunks of a multiple of 32 MiB.
#include <algorithm>
#include <cstring>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

constexpr std::size_t kChunkUnit = std::size_t{32} << 20;

enum Attribute : int {
  kReleaseThreshold = 4,
  kReservedCurrent,
  kReservedHigh,
  kUsedCurrent,
  kUsedHigh,
};

std::shared_ptr<Pool> FindPool(Handle handle) {
  std::shared_ptr<Pool> pool = TheState().pools.Get(handle);
  if (pool->is_default) ++TheState().tally.default_pool_calls;
  return pool;
}

std::size_t BlockUnit() { return TheState().config.least_alignment ? 256 : 512; }

bool CapAllows(const Pool& pool, std::size_t growth) {
  if (pool.max_size == 0) return true;
  // HIP compares its cap with the high-water mark, so a trimmed pool refuses what would fit.
  if (TheState().driver.hip()) return pool.reserved_high + growth <= pool.max_size;
  return pool.reserved + growth <= RoundUp(pool.max_size, kChunkUnit);
}

bool Grow(const std::shared_ptr<Pool>& pool, std::size_t bytes) {
  State& state = TheState();
  const std::size_t size = RoundUp(bytes, kChunkUnit);
  if (!CapAllows(*pool, size)) return false;
  Pool::Chunk chunk;
  chunk.physical = NewPhysical(Memory::kDevice, pool->device, size);
  if (!chunk.physical) return false;
  const std::size_t skew = state.config.least_alignment ? 256 : 0;
  chunk.addresses = Mapping::Create(size + skew, kGranularity, /*accessible=*/false);
  if (!chunk.addresses) return false;
  const std::uintptr_t begin = chunk.addresses->begin() + skew;
  chunk.end = begin + size;
  chunk.gaps[begin].end = chunk.end;
  pool->chunks.emplace(begin, std::move(chunk));
  pool->reserved += size;
  pool->reserved_high = std::max(pool->reserved_high, pool->reserved);
  if (std::ranges::count(state.reserving_pools, pool) == 0) state.reserving_pools.push_back(pool);
  return true;
}

// With `may_wait`, takes memory that another stream is still using and waits for that stream.
void* Carve(const std::shared_ptr<Pool>& pool, std::size_t bytes,
            const std::shared_ptr<Stream>& stream, bool may_wait) {
  const std::size_t size = RoundUp(bytes, BlockUnit());
  for (auto& [chunk_begin, chunk] : pool->chunks) {
    const auto gap = std::ranges::find_if(chunk.gaps, [&](const auto& entry) {
      const auto& [end, freed] = entry.second;
      return end - entry.first >= size &&
             (may_wait || freed.done() || stream->lane.clock.Covers(freed));
    });
    if (gap == chunk.gaps.end()) continue;
    auto node = chunk.gaps.extract(gap);
    const std::uintptr_t begin = node.key();
    const Clock& freed = node.mapped().freed;
    // A free that the driver has seen finish needs no wait, on this stream or on any other.
    if (freed.done() && !stream->lane.clock.Covers(freed)) freed.Observe();
    Follow(stream, freed);
    node.key() += size;
    if (node.key() < node.mapped().end) chunk.gaps.insert(std::move(node));
    ++chunk.blocks;
    pool->used += size;
    pool->used_high = std::max(pool->used_high, pool->used);
    TheState().spans.emplace(begin, Span{.end = begin + bytes,
                                         .origin = Span::Origin::kPooled,
                                         .device = pool->device,
                                         .contents = chunk.physical->contents,
                                         .offset = begin - chunk_begin,
                                         .pool = pool});
    return Pointer(begin);
  }
  return nullptr;
}

// The allocation and the free count as writes, so that every use has to come between them.
void MarkBlock(const std::shared_ptr<Stream>& stream, Range range, const char* what) {
  Append(stream, nullptr);
  CheckUse({range, /*writes=*/true}, stream->lane.end(), stream->lane.clock, what);
}

}  // namespace

void Shrink(Pool& pool, std::size_t bytes_to_keep) {
  std::erase_if(pool.chunks, [&](const auto& entry) {
    const Pool::Chunk& chunk = entry.second;
    if (pool.reserved <= bytes_to_keep || chunk.blocks > 0) return false;
    const Clock& freed = chunk.gaps.begin()->second.freed;
    if (!freed.observed()) return false;
    CheckUse({{entry.first, chunk.end}, /*writes=*/true}, {}, {}, "a trim");
    pool.reserved -= chunk.end - entry.first;
    return true;
  });
}

bool HasPools(int device) {
  // HIP has the calls from 5.2, but reports no support until 6.2.
  return ConfigOf(device).pools && TheState().driver.AtLeast(1102, 602);
}

Handle NewPool(int device, std::size_t max_size) {
  Require(ConfigOf(device).pools, Status::kNotSupported);
  if (TheState().driver.hip() && TheState().driver.version >= 700) ForbidUnsafeCall();
  auto pool = std::make_shared<Pool>();
  pool->device = device;
  pool->access = DeviceSet{1} << device;
  pool->max_size = max_size;
  return TheState().pools.Add(std::move(pool));
}

Handle DefaultPool(int device) {
  ConfigOf(device);
  Handle& handle = TheState().devices[device].default_pool;
  if (handle == nullptr) {
    handle = NewPool(device, 0);
    TheState().pools.Get(handle)->is_default = true;
  }
  return handle;
}

void DeletePool(Handle handle) {
  Require(!FindPool(handle)->is_default);
  if (TheState().driver.hip() && TheState().driver.version >= 700) ForbidUnsafeCall();
  const std::shared_ptr<Pool> pool = TheState().pools.Remove(handle);
  pool->destroyed = true;
  Shrink(*pool, 0);
}

void ApplyReleaseThresholds() {
  std::erase_if(TheState().reserving_pools, [](const std::shared_ptr<Pool>& pool) {
    Shrink(*pool, pool->destroyed ? 0 : pool->release_threshold);
    return pool->chunks.empty();
  });
}

void SetPoolAttribute(Handle handle, int attribute, const void* value) {
  const std::shared_ptr<Pool> pool = FindPool(handle);
  // The three switches for reuse are ints, and the model always reuses.
  if (attribute > 0 && attribute < kReleaseThreshold) return;
  std::uint64_t number = 0;
  std::memcpy(&number, value, sizeof number);
  if (attribute == kReleaseThreshold) {
    pool->release_threshold = number;
    return;
  }
  Require(TheState().driver.AtLeast(1103, 0) && number == 0);
  Require(attribute == kReservedHigh || attribute == kUsedHigh);
  if (attribute == kReservedHigh) pool->reserved_high = pool->reserved;
  if (attribute == kUsedHigh) pool->used_high = pool->used;
}

void GetPoolAttribute(Handle handle, int attribute, void* value) {
  const std::shared_ptr<Pool> pool = FindPool(handle);
  Require(attribute > 0 &&
          attribute <= (TheState().driver.AtLeast(1103, 0) ? kUsedHigh : kReleaseThreshold));
  if (attribute < kReleaseThreshold) {
    *static_cast<int*>(value) = 1;
    return;
  }
  const std::array values = {pool->release_threshold, pool->reserved, pool->reserved_high,
                             pool->used, pool->used_high};
  std::memcpy(value, &values[attribute - kReleaseThreshold], sizeof(std::uint64_t));
}

void SetPoolAccess(Handle handle, int device, bool allowed) {
  const std::shared_ptr<Pool> pool = FindPool(handle);
  Require(device == pool->device ? allowed : CanAccessPeer(device, pool->device),
          Status::kInvalidDevice);
  pool->access = (pool->access & ~(DeviceSet{1} << device)) | DeviceSet{allowed} << device;
}

void TrimPool(Handle pool, std::size_t bytes_to_keep) {
  ForbidUnsafeCall();
  Shrink(*FindPool(pool), bytes_to_keep);
}

void* PoolAllocate(Handle handle, std::size_t bytes, Handle stream_handle) {
  const std::shared_ptr<Pool> pool = FindPool(handle);
  const std::shared_ptr<Stream> stream = FindStream(stream_handle);
  if (stream->capture) {
    Fault("a pool allocation on a capturing stream would belong to the graph, not to the pool");
    Refuse(Status::kNotSupported);
  }
  ForbidUnsafeCall();
  if (bytes == 0) return nullptr;
  Require(bytes <= ConfigOf(pool->device).total_bytes, Status::kOutOfMemory);
  OrderImplicitly(stream);
  void* block = Carve(pool, bytes, stream, /*may_wait=*/false);
  if (block == nullptr) {
    if (!Grow(pool, bytes)) {
      Shrink(*pool, 0);
      if (!Grow(pool, bytes)) block = Carve(pool, bytes, stream, /*may_wait=*/true);
    }
    if (block == nullptr) block = Carve(pool, bytes, stream, /*may_wait=*/false);
  }
  Report(block ? Status::kOk : Status::kOutOfMemory);
  if (block != nullptr) MarkBlock(stream, RangeOf(block, bytes), "a pool allocation");
  return block;
}

void FreePooledBlock(void* block, const Clock& freed) {
  auto node = TheState().spans.extract(Address(block));
  Pool& pool = *node.mapped().pool;
  const std::size_t size = RoundUp(node.mapped().end - node.key(), BlockUnit());
  Pool::Chunk& chunk = FirstEndingAfter(pool.chunks, node.key())->second;
  --chunk.blocks;
  pool.used -= size;
  const auto gap = chunk.gaps.emplace(node.key(), Pool::Gap{node.key() + size, freed}).first;
  const auto merge_with_next = [&](auto lower) {
    const auto upper = std::next(lower);
    if (upper == chunk.gaps.end() || upper->first != lower->second.end) return;
    lower->second.end = upper->second.end;
    lower->second.freed.Join(upper->second.freed);
    chunk.gaps.erase(upper);
  };
  merge_with_next(gap);
  if (gap != chunk.gaps.begin()) merge_with_next(std::prev(gap));
  if (pool.destroyed) Shrink(pool, 0);
}

void PoolFree(void* block, Handle stream_handle) {
  const std::shared_ptr<Stream> stream = FindStream(stream_handle);
  const auto it = TheState().spans.find(Address(block));
  Require(it != TheState().spans.end() && it->second.origin == Span::Origin::kPooled);
  // A captured free takes the graph's own allocations only.
  Require(!stream->capture);
  ForbidUnsafeCall();
  OrderImplicitly(stream);
  MarkBlock(stream, {it->first, it->second.end}, "a pool free");
  FreePooledBlock(block, stream->lane.clock);
}

}  // namespace sim::model
