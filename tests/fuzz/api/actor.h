// One thread of a random but correct program. It keeps the caller's side of the stream contract and
// no more, so every race that the checker finds is usmm's.
#ifndef USMM_TESTS_FUZZ_API_ACTOR_H_
#define USMM_TESTS_FUZZ_API_ACTOR_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "tests/fuzz/api/world.h"

namespace usmm::fuzz {

class Actor {
 public:
  // Made, run and destroyed on one thread.
  Actor(World& world, std::uint64_t seed, bool verbose);
  // Frees its blocks, and destroys its graphs and streams.
  ~Actor();

  void Run(std::uint64_t operations);

 private:
  enum class Sort : std::uint8_t {
    kCreated,
    kAdopted,
    kCallbacks,
    kDefault,
    kBare,
    kBareLegacy,
    kBarePerThread,
  };

  struct Queue {
    Sort sort = Sort::kCreated;
    int device = 0;
    NativeStream native = nullptr;
    std::optional<Stream> stream;  // Empty for a bare handle.
    bool capturing = false;
    std::uint64_t serial = 0;
  };

  struct Graph {
    sim::Handle executable = nullptr;
    int device = 0;
    std::shared_ptr<Family> capture;
    std::shared_ptr<Family> pool;  // Null unless it has joined a graph pool.
    bool after_fixed_queue = false;
  };

  struct SharedGraphs {
    std::optional<GraphPool> pool;
    std::shared_ptr<Family> family;
  };

  // Queue 0 and queue 1 are plain streams of devices 0 and 1, never replaced or captured.
  static constexpr int kFixedQueues = 2;

  struct Operation {
    const char* name;
    int weight;
    void (Actor::*run)();
  };
  static const std::vector<Operation>& Operations();

  // Blocks.
  void AllocateAsync();
  void Allocate();
  void FreeAsync();
  void Free();
  void FreeIdle();
  void UseElsewhere();
  void MoveOn();
  void Transfer();
  void Misuse();
  void HandOver();
  // Pools and devices.
  void Spill();
  void Trim();
  void Retune();
  void ReplacePool();
  void SynchronizeDevice();
  void Audit();
  // Streams.
  void ReplaceStream();
  void SynchronizeStream();
  void Progress();
  void JoinStreams();
  // Graphs.
  void BeginCapture();
  void ForkCapture();
  void EndCapture();
  void LaunchGraph();
  void DestroyGraph();
  void JoinGraphPool();
  void InheritBlock();
  void DropGraphPool();
  // Bursts.
  void RunOnBareHandle();
  void UseShortLivedStreams();
  void CaptureSeveral();
  void AllocateWhenIdle();
  // Trouble.
  void InjectFailure();
  void InjectHeapFailure();
  void Stall();
  void EndStall();
  void UseAnotherDevice();
  void FaultKernel();
  void CallDeadContext(int device);

  void AllocateOn(int queue, const std::shared_ptr<Account>& account);
  void AllocateOn(int queue, const std::shared_ptr<Account>& account, std::size_t size,
                  std::size_t alignment);
  void BeginCaptureOn(int queue, const std::shared_ptr<Account>& account);
  void FreeOn(std::size_t index, int queue);
  // Makes a request, and notes what the driver had before and after.
  template <typename Body>
  Result<void*> Ask(std::size_t alignment, const Body& body);
  // Takes the result of the last request into the ledger, and writes the block on its home.
  void Admit(const Result<void*>& result, Block block, std::uint64_t lane);
  // Tells the waste check of a stream that has to do with the block.
  void NoteUse(const Block& block, const Queue& queue) const;
  // Calls `free` on blocks_[index], which is live again if that fails.
  template <typename FreeBlock>
  void Release(std::size_t index, FreeBlock free);
  std::size_t AnySize(const Pool& pool);
  std::size_t AnyAlignment();
  std::optional<std::size_t> AnyBlock();

  Queue NewQueue(int index);
  void Close(Queue& queue);
  void Replace(int index);
  // A stream that the program may put work on now.
  int AnyQueue();
  bool Usable(const Queue& queue) const;
  bool CanCapture(int index) const;
  bool Reaches(const Queue& queue, const Account& account) const;
  bool HomeIsCapturing(const Block& block) const;
  StreamRef Ref(const Queue& queue) const;
  void Log(const char* what, const Block& block, int queue) const;

  World& world_;
  Random random_;
  const bool verbose_;
  std::array<Queue, 6> queues_;
  std::vector<Block> blocks_;
  int capture_origin_ = -1;
  bool capture_reads_older_blocks_ = false;
  std::shared_ptr<Family> capture_;  // The one in progress,
  std::shared_ptr<Family> joined_;   // and its graph pool.
  std::vector<Graph> graphs_;
  std::array<SharedGraphs, 2> graph_pools_;
  WasteCheck::Request request_;
  std::uint64_t queues_made_ = 0;
  std::uint64_t operations_done_ = 0;
  Heap heap_;
  // Work that only this actor can release, and so must not wait for.
  std::optional<sim::Gate> stall_;
  std::uint64_t operations_until_release_ = 0;
};

}  // namespace usmm::fuzz

#endif  // USMM_TESTS_FUZZ_API_ACTOR_H_
