#include <string>
#include <utility>
#include <vector>

#include "lib/trace/recorder.h"
#include "usmm/trace.h"

namespace usmm {
namespace {

struct Tags {
  std::string joined;
  std::vector<std::size_t> starts;
};

// A plain pointer, because destructors of statics and thread-locals may still allocate after a
// thread-local string would be gone. Null while the thread has no tag.
constinit thread_local Tags* t_tags = nullptr;

void DropTags() { delete std::exchange(t_tags, nullptr); }

}  // namespace

void PushTag(std::string_view tag) {
  thread_local const struct DropAtThreadExit {
    ~DropAtThreadExit() { DropTags(); }
  } drop_at_thread_exit;

  if (!t_tags) t_tags = new Tags();
  // With the room secured, only the first of the changes can fail.
  t_tags->joined.reserve(t_tags->joined.size() + 1 + tag.size());
  t_tags->starts.push_back(t_tags->joined.size());
  if (!t_tags->joined.empty() && !tag.empty()) t_tags->joined += '/';
  t_tags->joined += tag;
}

void PopTag() {
  if (!t_tags || t_tags->starts.size() <= 1) return DropTags();
  t_tags->joined.resize(t_tags->starts.back());
  t_tags->starts.pop_back();
}

std::string internal::CurrentTag() { return t_tags ? t_tags->joined : std::string(); }

}  // namespace usmm
