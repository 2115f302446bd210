#ifndef USMM_TESTS_PROCESS_EXPORTER_H_
#define USMM_TESTS_PROCESS_EXPORTER_H_

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <optional>

#include "usmm/usmm.h"

namespace usmm {

// A second process, which shares one block of the default device for as long as this object lives.
// A GPU's driver does not survive a fork, so make it before this process loads one.
class Exporter {
 public:
  static constexpr std::size_t kBytes = 1000;

  Exporter() {
    std::array<int, 2> ends = {};
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
    child_ = fork();
    socket_ = ends[child_ == 0 ? 1 : 0];
    close(ends[child_ == 0 ? 0 : 1]);
    if (child_ == 0) Serve();
    if (ExportedBlock ticket; read(socket_, &ticket, sizeof ticket) > 0) ticket_ = ticket;
  }
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter() {
    close(socket_);
    waitpid(child_, nullptr, 0);
  }

  // Empty if the device cannot share.
  const std::optional<ExportedBlock>& ticket() const { return ticket_; }

 private:
  [[noreturn]] void Serve() const {
    PoolOptions options;
    options.shareable = true;
    const Result<Pool> pool = Device::Open()->CreatePool(Kind::kDevice, options);
    if (!pool) _exit(0);
    pool->Allocate(kBytes).value();  // So that the shared block has an offset.
    ExportedBlock ticket = *Export(*pool->Allocate(kBytes));
    _exit(write(socket_, &ticket, sizeof ticket) > 0 && read(socket_, &ticket, 1) == 0 ? 0 : 1);
  }

  pid_t child_ = 0;
  int socket_ = -1;
  std::optional<ExportedBlock> ticket_;
};

}  // namespace usmm

#endif  // USMM_TESTS_PROCESS_EXPORTER_H_
