#include "lib/trace/recording.h"

#include <atomic>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/trace/format.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

using absl::StrAppend;

constexpr char kHeader[] =
    "op,id,bytes,stream,kind,alignment,thread,time,device,pool,address,reserved,tag,note\n";
constexpr char kUpToNote[] = ",,,,,,,,,,,,,";
constexpr char kEndRow[] = "end,,,,,,,,,,,,,\n";

// Keeps a row well below the reader's limit.
constexpr std::size_t kLongestText = std::size_t{1} << 16;

// A zero byte is replaced, because it marks where a crash cut the file.
void AppendText(std::string& row, std::string_view text) {
  if (text.empty()) return;
  text = text.substr(0, kLongestText);
  StrAppend(&row, trace::NeedsApostrophe(text) ? "\"'" : "\"",
            absl::StrReplaceAll({text.data(), text.size()},
                                {{"\"", "\"\""}, {absl::string_view("\0", 1), "\ufffd"}}),
            "\"");
}

std::uint64_t ThreadNumber() {
  static constinit std::atomic<std::uint64_t> next{0};
  thread_local const std::uint64_t number = next++;
  return number;
}

template <typename Map, typename Key>
std::size_t Renumber(Map& numbers, Key key) {
  return numbers.try_emplace(key, numbers.size()).first->second;
}

}  // namespace

Recording::Recording(const std::string& path)
    : file_(path), no_heap_(file_.CannotWrite("the host's heap ran out")) {}

Result<std::unique_ptr<Recording>> Recording::Start(const std::string& path) {
  // All memory is secured before the file is touched.
  const std::string first_rows =
      absl::StrCat(kHeader, "start", kUpToNote, "version ", trace::kFormatVersion, "\n");
  std::unique_ptr<Recording> recording(new Recording(path));
  USMM_TRY(recording->file_.Open());
  recording->Write(first_rows);
  if (recording->failed()) return recording->Finish().error();
  return recording;
}

void Recording::AddAllocation(const TracedRequest& request, const void* block,
                              std::string_view tag) {
  live_ids_[block] = next_id_;
  Add(request, {.op = "alloc", .id = next_id_++, .block = block, .tag = tag});
}

void Recording::AddFree(const TracedRequest& request, const void* block) {
  const auto live = live_ids_.extract(block);
  if (live) Add(request, {.op = "free", .id = live.mapped(), .block = block});
}

void Recording::AddRefusal(const TracedRequest& request, const Error& error, std::string_view tag) {
  Add(request, {.op = "refused", .tag = tag, .note = error.message});
}

Result<void> Recording::Finish() noexcept {
  if (!IfHeapAllows([&] { Write(kEndRow); })) FailForLackOfHeap();
  Result<void> finished = no_heap_;
  IfHeapAllows([&] { finished = file_.Finish(); });
  if (!failed()) outcome_ = finished;
  return outcome_;
}

void Recording::Add(const TracedRequest& request, const Row& row) {
  const std::chrono::nanoseconds time = Clock::now() - start_;
  text_.clear();
  StrAppend(&text_, row.op, ",");
  if (row.block) StrAppend(&text_, row.id);
  StrAppend(&text_, ",", request.bytes, ",");
  if (request.stream != 0) StrAppend(&text_, Renumber(streams_, request.stream));
  StrAppend(&text_, ",", ToString(request.kind), ",", request.alignment, ",", ThreadNumber(), ",",
            time.count(), ",");
  AppendText(text_, request.device->id);
  StrAppend(&text_, ",", Renumber(pools_, request.pool), ",");
  // In hexadecimal, which a spreadsheet leaves alone. It would round so long a number.
  if (row.block) StrAppend(&text_, "0x", absl::Hex(row.block));
  StrAppend(&text_, ",", request.reserved_bytes, ",");
  AppendText(text_, row.tag);
  text_ += ',';
  AppendText(text_, row.note);
  text_ += '\n';
  Write(text_);
}

void Recording::Write(std::string_view text) {
  if (!failed()) outcome_ = file_.Append(text);
}

}  // namespace usmm::internal
