#ifndef USMM_TOOLS_COMMAND_REPLACE_FILE_H_
#define USMM_TOOLS_COMMAND_REPLACE_FILE_H_

#include <string>
#include <string_view>
#include <system_error>

namespace usmm::command {

bool IsStandardOutput(const std::string& path);

// Puts a new file with `text` in the file's place, or leaves the file as it was, as on a full disk.
// Symbolic links and the permissions stay, and the owner if the user may set it. Pipes, devices and
// open files such as /dev/fd/3 are simply written to.
std::error_code ReplaceFile(const std::string& path, std::string_view text);

}  // namespace usmm::command

#endif  // USMM_TOOLS_COMMAND_REPLACE_FILE_H_
