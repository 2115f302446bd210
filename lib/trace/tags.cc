#include <string>
#include <vector>

#include "lib/base/at_load.h"
#include "lib/base/per_thread.h"
#include "lib/trace/recorder.h"
#include "usmm/trace.h"

namespace usmm {
namespace {

struct Tags {
  std::string joined;
  std::vector<std::size_t> starts;
};

using ThreadTags = internal::PerThread<Tags>;

USMM_CREATE_AT_LOAD(ThreadTags::Key());

}  // namespace

void PushTag(std::string_view tag) {
  Tags& tags = ThreadTags::FindOrCreate();
  // With the room secured, only the first of the changes can fail.
  tags.joined.reserve(tags.joined.size() + 1 + tag.size());
  tags.starts.push_back(tags.joined.size());
  if (!tags.joined.empty() && !tag.empty()) tags.joined += '/';
  tags.joined += tag;
}

void PopTag() {
  Tags* tags = ThreadTags::Find();
  if (tags == nullptr || tags->starts.size() <= 1) return ThreadTags::Replace(nullptr);
  tags->joined.resize(tags->starts.back());
  tags->starts.pop_back();
}

std::string internal::CurrentTag() {
  const Tags* tags = ThreadTags::Find();
  return tags != nullptr ? tags->joined : std::string();
}

}  // namespace usmm
