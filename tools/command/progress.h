// One line on stderr that shows how far a long step has come. It appears only on a terminal, only
// once the command has run for a moment, and is erased when the step ends.
#ifndef USMM_TOOLS_COMMAND_PROGRESS_H_
#define USMM_TOOLS_COMMAND_PROGRESS_H_

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>
#include <utility>

namespace usmm::command {

class Progress {
 public:
  explicit Progress(std::string step) : step_(std::move(step)) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (shown_) std::fputs("\r\033[K", stderr);
  }

  void Show(double fraction) { Show(std::to_string(static_cast<int>(100 * fraction)) + "%"); }

  void Show(const std::string& amount) {
    const Clock::time_point now = Clock::now();
    if (!on_terminal_ || now < next_update_) return;
    std::fprintf(stderr, "\r%s: %s\033[K", step_.c_str(), amount.c_str());
    next_update_ = now + std::chrono::milliseconds(100);
    shown_ = true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static inline Clock::time_point next_update_ = Clock::now() + std::chrono::milliseconds(300);

  const std::string step_;
  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
};

}  // namespace usmm::command

#endif  // USMM_TOOLS_COMMAND_PROGRESS_H_
