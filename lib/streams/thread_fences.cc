#include "lib/streams/thread_fences.h"

#include <utility>

#include "lib/base/blocking_thread.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

// Fences are numbered, and a wait that succeeds proves the earlier ones too.
class Threaded final : public Fences {
 public:
  explicit Threaded(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

  Timeline::Source source() const override { return Timeline::Source::kDevice; }

  bool CanRecord() override { return !thread_.busy(); }

  Result<Fence> Record(NativeStream, std::optional<Fence>) override {
    NoteSuccess();
    USMM_TRY(thread_.Start(*backend_,
                           [backend = backend_] { return backend->streams().SynchronizeAll(); }));
    return ++recorded_;
  }

  Result<bool> IsDone(Fence fence) override {
    const bool busy = thread_.busy();
    NoteSuccess();
    if (fence <= succeeded_ || busy) return fence <= succeeded_;
    return thread_.outcome().error();
  }

  void Release(Fence) override {}
  void OnDeviceIdle() override { thread_.AwaitEndOrBlock(); }

 private:
  void NoteSuccess() {
    if (!thread_.busy() && thread_.outcome()) succeeded_ = recorded_;
  }

  const std::shared_ptr<Backend> backend_;
  BlockingThread thread_;
  Fence recorded_ = 0;
  Fence succeeded_ = 0;
};

}  // namespace

std::unique_ptr<Fences> ThreadFences(std::shared_ptr<Backend> backend) {
  return std::make_unique<Threaded>(std::move(backend));
}

}  // namespace usmm::internal
