#include "tools/trace/reader.h"

#include <iconv.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string_view>
#include <utility>

#include "lib/base/try.h"
#include "tools/trace/builder.h"
#include "tools/trace/header.h"
#include "tools/trace/rows.h"

namespace usmm::trace {
namespace {

// Small enough to stay in the cache. The header has to lie in the first chunk.
constexpr std::size_t kChunkSize = std::size_t{1} << 16;

Error CannotRead() {
  return {ErrorCode::kIo, std::string("cannot be read: ") + std::strerror(errno)};
}

Result<std::string_view> ReadChunk(std::istream& input, std::string& buffer) {
  input.read(buffer.data(), static_cast<std::streamsize>(buffer.size()));
  if (input.bad()) return CannotRead();
  return std::string_view(buffer.data(), input.gcount());
}

// PowerShell's `>` and a spreadsheet's "Unicode text" write UTF-16.
Result<std::string> FromUtf16(std::string text) {
  std::string result(text.size() / 2 * 3, '\0');
  char* from = text.data();
  char* to = result.data();
  std::size_t from_left = text.size();
  std::size_t to_left = result.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter == reinterpret_cast<iconv_t>(-1)) return CannotRead();
  iconv(converter, &from, &from_left, &to, &to_left);
  iconv_close(converter);
  if (from_left != 0)
    return ErrorAt(1, "the file is marked as UTF-16 but is not; save it as UTF-8");
  result.resize(result.size() - to_left);
  return result;
}

// `chunk` lies in `buffer`, and is the first of the file.
Result<Trace> ParseUtf8(std::istream& input, std::string& buffer, std::string_view chunk,
                        const OnProgress& on_progress) {
  USMM_ASSIGN(const Header header, FindHeader(chunk));
  Builder builder(header);
  RowSplitter splitter(header.separator, header.line + 1,
                       [&](const Row& row) { return builder.Add(row); });
  std::size_t bytes_read = chunk.size();
  chunk.remove_prefix(header.end);
  bool padded = false;
  do {
    // The recorder extends its file with zeros ahead of the rows, and a crash leaves them there.
    padded = chunk.ends_with('\0') && input.peek() <= 0;
    USMM_TRY(splitter.Feed(padded ? chunk.substr(0, chunk.find('\0')) : chunk));
    if (on_progress) on_progress(bytes_read);
    USMM_ASSIGN(chunk, ReadChunk(input, buffer));
    bytes_read += chunk.size();
  } while (!chunk.empty() && !padded);
  return std::move(builder).Finish(splitter.Finish(), padded);
}

}  // namespace

Result<Trace> Parse(std::istream& input, const OnProgress& on_progress) {
  std::string buffer(kChunkSize, '\0');
  USMM_ASSIGN(std::string_view chunk, ReadChunk(input, buffer));
  if (!chunk.starts_with("\xff\xfe") && !chunk.starts_with("\xfe\xff")) {
    return ParseUtf8(input, buffer, chunk, on_progress);
  }
  std::string whole(chunk);
  whole.append(std::istreambuf_iterator<char>(input), {});
  USMM_ASSIGN(whole, FromUtf16(std::move(whole)));
  std::istringstream converted(std::move(whole));
  USMM_ASSIGN(chunk, ReadChunk(converted, buffer));
  return ParseUtf8(converted, buffer, chunk, on_progress);
}

Result<Trace> Read(const std::string& path, const OnProgress& on_progress) {
  std::ifstream input(path, std::ios::binary);
  Result<Trace> trace = input ? Parse(input, on_progress) : CannotRead();
  if (!trace) return Error(trace.code(), path + ": " + trace.error().message);
  return trace;
}

}  // namespace usmm::trace
