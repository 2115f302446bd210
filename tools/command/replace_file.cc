#include "tools/command/replace_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <tuple>

#include "absl/cleanup/cleanup.h"

namespace usmm::command {
namespace {

namespace fs = std::filesystem;

std::error_code LastError() { return {errno, std::generic_category()}; }

std::error_code WriteAll(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) return LastError();
    if (written > 0) text.remove_prefix(written);
  }
  return {};
}

// Where the symbolic links end, which need not exist. Empty for a link such as /dev/fd/3, which
// stands for an open file and not for a name.
std::optional<fs::path> FollowLinks(fs::path path) {
  for (std::error_code no_link;;) {
    const fs::path target = fs::read_symlink(path, no_link);
    if (no_link) return path;
    struct statfs folder = {};
    if (statfs(path.parent_path().c_str(), &folder) == 0 && folder.f_type == PROC_SUPER_MAGIC) {
      return std::nullopt;
    }
    path = path.parent_path() / target;
  }
}

mode_t ModeOfNewFiles() {
  const mode_t mask = umask(0);
  umask(mask);
  return 0666 & ~mask;
}

// Writes a new file beside `target`, like `old` if there is one, and renames it.
std::error_code WriteAndRename(const fs::path& target, const struct stat* old,
                               std::string_view text) {
  std::string name = target.parent_path() / ".usmm-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return LastError();
  const absl::Cleanup close_file = [&] { close(descriptor); };
  absl::Cleanup remove_file = [&] { unlink(name.c_str()); };
  // Only root can give a file away, but a member of its group can keep the group.
  if (old != nullptr && fchown(descriptor, old->st_uid, old->st_gid) != 0) {
    std::ignore = fchown(descriptor, static_cast<uid_t>(-1), old->st_gid);
  }
  // Some file systems have no permissions to set.
  fchmod(descriptor, old != nullptr ? old->st_mode & ALLPERMS : ModeOfNewFiles());
  if (const std::error_code error = WriteAll(descriptor, text)) return error;
  // A network file system may tell of a full disk only now.
  if (fsync(descriptor) != 0 || rename(name.c_str(), target.c_str()) != 0) return LastError();
  std::move(remove_file).Cancel();
  return {};
}

}  // namespace

bool IsStandardOutput(const std::string& path) {
  struct stat file = {};
  struct stat output = {};
  return stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
         file.st_dev == output.st_dev && file.st_ino == output.st_ino;
}

std::error_code ReplaceFile(const std::string& path, std::string_view text) {
  if (IsStandardOutput(path)) return WriteAll(STDOUT_FILENO, text);
  const int descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY);
  if (descriptor < 0) {
    if (errno != ENOENT) return LastError();
    return WriteAndRename(FollowLinks(path).value_or(path), nullptr, text);
  }
  const absl::Cleanup close_file = [&] { close(descriptor); };
  struct stat old = {};
  if (fstat(descriptor, &old) != 0) return LastError();
  if (S_ISREG(old.st_mode)) {
    if (const auto target = FollowLinks(path)) return WriteAndRename(*target, &old, text);
    if (ftruncate(descriptor, 0) != 0) return LastError();
  }
  return WriteAll(descriptor, text);
}

}  // namespace usmm::command
