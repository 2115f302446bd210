// The subcommands of `usmm`. Each prints its result, and returns the exit status.
#ifndef USMM_TOOLS_COMMAND_COMMANDS_H_
#define USMM_TOOLS_COMMAND_COMMANDS_H_

#include <string>

#include "tools/replay/replay.h"

namespace usmm::command {

enum ExitStatus {
  kFine = 0,
  kRefused = 1,   // A request was refused, or a check failed.
  kBadInput = 2,  // Bad usage, or a file that cannot be read or written.
};

struct Arguments {
  std::string device;  // Empty if none was named.
  bool json = false;
  std::string trace;
  std::string output;
  replay::Options replay;
};

// Writes to standard output. Returns `status`, unless that fails.
ExitStatus PrintText(const std::string& text, ExitStatus status);

ExitStatus Info(const Arguments& arguments);
ExitStatus Replay(const Arguments& arguments);
ExitStatus Check(const Arguments& arguments);
ExitStatus Report(const Arguments& arguments);

}  // namespace usmm::command

#endif  // USMM_TOOLS_COMMAND_COMMANDS_H_
