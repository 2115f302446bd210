#ifndef USMM_TOOLS_COMMAND_REPLACE_FILE_H_
#define USMM_TOOLS_COMMAND_REPLACE_FILE_H_

#include <string>
#include <string_view>
#include <system_error>

namespace usmm::command {

bool IsStandardOutput(const std::string& path);

// Gives the file the contents `text`, or leaves it as it was, as on a full disk. Its links, owner
// and permissions stay. Pipes and devices are simply written to.
std::error_code ReplaceFile(const std::string& path, std::string_view text);

}  // namespace usmm::command

#endif  // USMM_TOOLS_COMMAND_REPLACE_FILE_H_
