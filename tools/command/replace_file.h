#ifndef USMM_TOOLS_COMMAND_REPLACE_FILE_H_
#define USMM_TOOLS_COMMAND_REPLACE_FILE_H_

#include <string>
#include <string_view>
#include <system_error>

namespace usmm::command {

// Makes `text` the file's content, or leaves the file as it was, as on a full disk. Links, the
// owner and the permissions stay. Pipes, devices and standard output are simply written to.
std::error_code ReplaceFile(const std::string& path, std::string_view text);

}  // namespace usmm::command

#endif  // USMM_TOOLS_COMMAND_REPLACE_FILE_H_
