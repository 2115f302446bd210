#include "tools/command/replace_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <optional>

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
  if (old != nullptr && fchown(descriptor, old->st_uid, old->st_gid) != 0) return LastError();
  // Some file systems have no permissions to set.
  fchmod(descriptor, old != nullptr ? old->st_mode & ALLPERMS : ModeOfNewFiles());
  if (const std::error_code error = WriteAll(descriptor, text)) return error;
  // A network file system may tell of a full disk only now.
  if (fsync(descriptor) != 0 || rename(name.c_str(), target.c_str()) != 0) return LastError();
  std::move(remove_file).Cancel();
  return {};
}

// Writes the part past the old end first, as that is what needs room, and can be taken back.
std::error_code Overwrite(int descriptor, const struct stat& old, std::string_view text) {
  // This limit also stops writes inside the old file.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < text.size()) {
    return std::make_error_code(std::errc::file_too_large);
  }
  const std::string_view head = text.substr(0, old.st_size);
  lseek(descriptor, old.st_size, SEEK_SET);
  std::error_code error = WriteAll(descriptor, text.substr(head.size()));
  if (!error && fsync(descriptor) != 0) error = LastError();
  if (error) return ftruncate(descriptor, old.st_size) == 0 ? error : LastError();
  lseek(descriptor, 0, SEEK_SET);
  if (error = WriteAll(descriptor, head); error) return error;
  return ftruncate(descriptor, static_cast<off_t>(text.size())) == 0 ? error : LastError();
}

// As in a folder that is read-only, for a file of another user, or for one that is mounted.
bool ForbidsRenaming(std::error_code error) {
  const int code = error.value();
  return code == EACCES || code == EPERM || code == EROFS || code == EBUSY || code == EINVAL;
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
  if (!S_ISREG(old.st_mode)) return WriteAll(descriptor, text);
  if (const std::optional<fs::path> target = FollowLinks(path); target && old.st_nlink == 1) {
    const std::error_code error = WriteAndRename(*target, &old, text);
    if (!ForbidsRenaming(error)) return error;
  }
  return Overwrite(descriptor, old, text);
}

}  // namespace usmm::command
