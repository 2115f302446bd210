#include "backends/hip/retired_streams.h"

#include <algorithm>
#include <cstdint>
#include <list>
#include <mutex>

#include "lib/base/at_load.h"
#include "lib/base/try.h"

namespace usmm::internal::hip {
namespace {

struct Entry {
  hipStream_t stream = nullptr;
  int ordinal = 0;
  std::uint64_t generation = 0;
};

struct Lists {
  std::mutex mutex;  // Guards both.
  std::list<Entry> retired;
  std::list<Entry> room;  // A blank entry for each stream in use.
};

Lists& TheLists() {
  static auto* const lists = new Lists;
  return *lists;
}

USMM_CREATE_AT_LOAD(TheLists());

// Whether to keep the stream for later. One that is capturing is not kept, because it must not be
// queried and only its destruction ends the capture. One whose query fails is.
bool IsBusy(Gpu<Api>& gpu, hipStream_t stream) {
  const Api& api = gpu.api;
  constexpr Reply<Api> kIdle = {};
  return !gpu.AskInContext(OwnDefault(), [&] {
    Api::CaptureStatus capture = Api::kNotCapturing;
    if (api.is_capturing) (void)Invoke(api, api.is_capturing, stream, &capture);
    if (capture != Api::kNotCapturing) return kIdle;
    const RelaxedMode relaxed(api);
    return Ask(api, api.stream_query, stream);
  });
}

// True if the stream is gone afterwards. One of another generation died in a reset.
bool TryDestroy(Gpu<Api>& gpu, const Entry& entry) {
  if (gpu.context.WasReset()) return entry.generation == gpu.context.generation();
  if (entry.generation != gpu.context.generation()) return gpu.context.generation() != 0;
  if (IsBusy(gpu, entry.stream)) return false;
  gpu.GiveBack(Resource::kStream, gpu.api.stream_destroy, entry.stream);
  return true;
}

}  // namespace

Result<hipStream_t> CreateRetirableStream(Gpu<Api>& gpu) {
  std::list<Entry> room(1);
  hipStream_t stream = nullptr;
  USMM_TRY(gpu.Call(gpu.api.stream_create, &stream, Api::kNonBlocking));
  Lists& lists = TheLists();
  const std::lock_guard lock(lists.mutex);
  lists.room.splice(lists.room.end(), room);
  return stream;
}

void RetireStream(Gpu<Api>& gpu, hipStream_t stream) {
  const Entry entry = {stream, gpu.ordinal, gpu.context.generation()};
  const bool destroyed = TryDestroy(gpu, entry);
  Lists& lists = TheLists();
  const std::lock_guard lock(lists.mutex);
  if (destroyed) return lists.room.pop_front();
  lists.room.front() = entry;
  lists.retired.splice(lists.retired.end(), lists.room, lists.room.begin());
}

void DestroyIdleStreams(Gpu<Api>& gpu, std::size_t limit) {
  Lists& lists = TheLists();
  std::list<Entry> taken;
  {
    const std::lock_guard lock(lists.mutex);
    for (std::size_t left = std::min(limit, lists.retired.size()); left > 0; --left) {
      taken.splice(taken.end(), lists.retired, lists.retired.begin());
    }
  }
  taken.remove_if(
      [&](const Entry& entry) { return entry.ordinal == gpu.ordinal && TryDestroy(gpu, entry); });
  const std::lock_guard lock(lists.mutex);
  lists.retired.splice(lists.retired.end(), taken);
}

}  // namespace usmm::internal::hip
