// The vtable between usmm's front end and one device. Implement it to plug in a device of your own:
//
//   usmm::Result<usmm::Device> device = usmm::Device::FromBackend(std::make_unique<MyBackend>());
//
// A backend translates calls and errors, and holds no policy. The front end has validated every
// argument. Rules for every method in this file:
//   - Any thread may call it, at any time, with any driver context current. It leaves the caller's
//     context as it found it.
//   - Exhaustion is ErrorCode::kOutOfMemory. Another driver failure is kDriver. Both carry the
//     driver's own code and name. A failed call leaves nothing behind.
//   - It does not break a graph capture on another stream, unless it says that it waits for the
//     whole device.
//   - It may throw std::bad_alloc, and has then changed nothing. Methods that return no Result
//     throw nothing, and those that give something back allocate only to report a failure.
#ifndef USMM_BACKEND_H_
#define USMM_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "usmm/export.h"
#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm {

class Backend;

// The base of the interfaces below. They are used through pointers and never copied.
class USMM_API Interface {
 public:
  Interface() = default;
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface() = default;
};

// A point in a stream's work, such as a CUevent.
using NativeFence = void*;

struct StreamIdentity {
  enum class Role : std::uint8_t {
    kOrdinary,
    kDefault,    // The stream that handle 0 means. It is never destroyed.
    kPerThread,  // A handle that means a different stream in each thread.
  };
  Role role = Role::kOrdinary;
  // Never repeats in this process, though handles do. Empty if the driver has no such number.
  std::optional<std::uint64_t> id;
  // The default and per-thread handles mean other streams while a part of the device's context,
  // such as a green context, is current. This is a number for that part, which never repeats, or 0.
  std::uint64_t subcontext = 0;
};

// In-order streams and the fences between them. Handle 0 is the device's default stream.
class USMM_API Streams : public Interface {
 public:
  // The new stream does not synchronise with the default one.
  virtual Result<NativeStream> Create() = 0;
  // Returns at once. Queued work still runs, and fences already recorded still finish.
  virtual void Destroy(NativeStream stream) = 0;
  // Called just after Backend::WasReset.
  virtual Result<StreamIdentity> Identify(NativeStream stream) = 0;
  // False if the stream is known to belong to another device.
  virtual Result<bool> Owns(NativeStream stream) = 0;

  // Runs `work` on a host thread, in the stream's order.
  virtual Result<void> Enqueue(NativeStream stream, std::function<void()> work) = 0;
  virtual Result<void> Synchronize(NativeStream stream) = 0;
  // Waits for the whole device: all work queued so far, on streams that usmm never saw too.
  virtual Result<void> SynchronizeAll() = 0;

  virtual Result<NativeFence> CreateFence() = 0;
  // The fence may be unfinished, and streams may be waiting for it.
  virtual void DestroyFence(NativeFence fence) = 0;
  // Moves the fence to the end of the stream's work. Earlier waits keep the earlier point.
  virtual Result<void> RecordFence(NativeFence fence, NativeStream stream) = 0;
  // Whether the work before the fence has finished. Never blocks.
  virtual Result<bool> QueryFence(NativeFence fence) = 0;
  // Makes the stream's later work wait for the fence, which may come from another device with the
  // same Backend::family(). Never blocks.
  virtual Result<void> WaitForFence(NativeStream stream, NativeFence fence) = 0;

  // A handle that means the default stream of the device's own context, whichever is current.
  virtual NativeStream own_default() const { return nullptr; }
  // The one question that a hit on a bare handle asks: the stream's ID, if it is an ordinary stream
  // for which Captures::MayBeDiverted is false. Without one, the request takes the general path.
  virtual std::optional<std::uint64_t> IdIfUndiverted(NativeStream /*stream*/) {
    return std::nullopt;
  }
};

// Fences over all of a device's streams. Without them, usmm has a thread of its own call
// Streams::SynchronizeAll.
class USMM_API DeviceFences : public Interface {
 public:
  // Moves a fence of Streams::CreateFence to the end of the work queued so far, on streams that are
  // destroyed or that usmm never saw too. Never blocks, but breaks captures as SynchronizeAll does.
  virtual Result<void> Record(NativeFence fence) = 0;

  // The rest is for a backend whose work may itself call usmm. It numbers the pieces of work on all
  // its streams, from 1, in the order in which they are queued.

  // None of these includes the piece that the calling thread is running.
  enum class Scope : std::uint8_t {
    kRunning,       // The piece that each other stream is running.
    kOtherStreams,  // All work of the other streams.
    kOtherWork,     // That, and the rest of the caller's own stream.
  };

  // The piece that the calling thread is running, or 0.
  virtual std::uint64_t CurrentWork() const { return 0; }
  // The last piece that has been queued anywhere, and the last on the current piece's stream.
  virtual std::uint64_t LastWork() const { return 0; }
  virtual std::uint64_t LastOwnWork() const { return 0; }
  // As Record, for a caller inside work.
  virtual Result<void> RecordInsideWork(NativeFence fence, Scope /*scope*/) {
    return Record(fence);
  }
};

// Copies, fills and hints, in stream order.
class USMM_API Transfers : public Interface {
 public:
  // Either side may be any memory that the driver can address, pageable host memory included.
  // With a height of 1 the pitches mean nothing. Widths and pitches may exceed 32 bits.
  virtual Result<void> Copy(NativeStream stream, void* to, std::size_t to_pitch, const void* from,
                            std::size_t from_pitch, Extent2D extent) = 0;
  // Repeats the low `value_size` bytes of `value`: 1, 2 or 4, a divisor of `to`, the pitch and the
  // width. `to` is memory of any kind.
  virtual Result<void> Set(NativeStream stream, void* to, std::size_t pitch, std::uint32_t value,
                           std::size_t value_size, Extent2D extent) = 0;

  // For shared memory only. A hint that the device lacks succeeds and does nothing.
  virtual Result<void> Prefetch(NativeStream /*stream*/, const void* /*address*/,
                                std::size_t /*bytes*/, Location /*to*/) {
    return {};
  }
  virtual Result<void> Advise(const void* /*address*/, std::size_t /*bytes*/, Advice /*advice*/) {
    return {};
  }
};

// Physical pages, and the addresses at which they are mapped.
class USMM_API PageMapper : public Interface {
 public:
  using Page = std::uintptr_t;  // The backend's own token for one physical page.

  // A power of two. Every address and size below is a multiple of it.
  virtual std::size_t granularity() const = 0;
  // Whether Backing::kAuto should choose pages over slabs.
  virtual bool recommended() const { return true; }
  // Whether a mapped page gets its memory piece by piece, as it is first touched.
  virtual bool faults_on_touch() const { return false; }
  // Whether a page can be mapped at several addresses at once, with work on each seeing the earlier
  // work on the others. If not, usmm maps each page only once in its life.
  virtual bool can_map_twice() const { return false; }

  virtual Result<Page> Create(std::size_t bytes) = 0;
  // The page is mapped nowhere.
  virtual void Release(Page page, std::size_t bytes) = 0;

  virtual Result<void*> Reserve(std::size_t bytes, std::size_t alignment) = 0;
  virtual void Unreserve(void* address, std::size_t bytes) = 0;
  // Maps one whole page, and lets this device read and write it there.
  virtual Result<void> Map(void* address, std::size_t bytes, Page page) = 0;
  // Undoes one Map. No work uses that address any more.
  virtual Result<void> Unmap(void* address, std::size_t bytes) = 0;
  // Tells that mapped addresses will hold small blocks, and so be touched all over.
  virtual void ExpectDenseUse(void* /*address*/, std::size_t /*bytes*/) {}
  // Grants or revokes another device's access to one whole page.
  virtual Result<void> SetPeerAccess(void* /*address*/, std::size_t /*bytes*/, Backend& /*peer*/,
                                     bool /*allowed*/) {
    return {};
  }
};

// One of the vendor's stream-ordered pools of device memory. Destroying the object destroys a pool
// that it created, and leaves an adopted one. Its streams are never capturing.
class USMM_API DriverPool : public Interface {
 public:
  struct Usage {
    std::size_t reserved_bytes = 0;
    std::size_t peak_reserved_bytes = 0;
  };

  virtual NativePool native() const = 0;
  virtual Result<void*> Allocate(std::size_t bytes, NativeStream stream) = 0;
  virtual Result<void> Free(void* block, NativeStream stream) = 0;
  virtual Result<void> SetReleaseThreshold(std::size_t bytes) = 0;
  virtual Result<void> Trim(std::size_t bytes_to_keep) = 0;
  // kUnsupported where the driver keeps no counters.
  virtual Result<Usage> GetUsage() = 0;
  virtual Result<void> ResetPeak() = 0;
  virtual Result<void> SetPeerAccess(Backend& peer, bool allowed) = 0;
};

class USMM_API DriverPools : public Interface {
 public:
  // A `max_size` of 0 means none. The front end keeps the cap as well, so a backend may leave out a
  // field that is faulty; one that refuses the cap returns kUnsupported.
  virtual Result<std::unique_ptr<DriverPool>> Create(std::size_t max_size) = 0;
  virtual Result<std::unique_ptr<DriverPool>> Adopt(NativePool pool) = 0;
};

// Tells when a stream records into a graph, and when that graph can run no more.
class USMM_API Captures : public Interface {
 public:
  // True also for a capture that has been invalidated, when the query fails, and for the default
  // stream while using it would break a capture. Called on every request, so it has to be quick.
  virtual bool MayBeCapturing(NativeStream stream) = 0;
  // The capture's number, unique in this process. Empty if the stream itself is not capturing.
  virtual Result<std::optional<std::uint64_t>> CaptureId(NativeStream stream) = 0;
  // Calls `released` from any thread once the graph that the stream is recording, its copies and
  // their launches are all gone. kUnsupported where the driver cannot tell.
  // If `released` holds a plain function pointer, this allocates only to report a driver's failure.
  virtual Result<void> OnGraphReleased(NativeStream stream, std::function<void()> released) = 0;

  // The one question that a hit asks: whether work on the handle may not go to its usual stream
  // now. That is so in a capture, in a subcontext for handle 0, and after a reset.
  virtual bool MayBeDiverted(NativeStream stream) { return MayBeCapturing(stream); }
  // Whether a wait for this device also breaks the captures on the others of its family.
  virtual bool waits_break_all_captures() const { return false; }
};

// Memory that other processes can open.
class USMM_API Sharing : public Interface {
 public:
  // As Backend::Allocate and Backend::Free.
  virtual Result<void*> Allocate(std::size_t bytes) = 0;
  virtual Result<void> Free(void* base, std::size_t bytes) = 0;
  virtual Result<IpcHandle> Export(void* base) = 0;
  // Returns the allocation's base in this process.
  virtual Result<void*> Open(const IpcHandle& handle) = 0;
  virtual Result<void> Close(void* base) = 0;
  // The size of an allocation that Open returned, against which tickets are checked.
  virtual Result<std::size_t> SizeOf(void* /*base*/) { return kUnlimited; }
};

// Direct access to the memory of another device of the same family.
class USMM_API Peers : public Interface {
 public:
  virtual Result<bool> CanAccess(Backend& owner) = 0;
  // Covers the owner's plain allocations, present and future. Repeating a call succeeds.
  virtual Result<void> SetAccess(Backend& owner, bool allowed) = 0;
};

// Memory that usmm did not allocate.
class USMM_API ForeignMemory : public Interface {
 public:
  struct Allocation {
    Kind kind = Kind::kDevice;
    void* base = nullptr;
    std::size_t size = 0;
  };

  // Pins the caller's host memory for every device.
  virtual Result<void> Register(void* address, std::size_t bytes) = 0;
  virtual Result<void> Unregister(void* address) = 0;
  // The driver's allocation around `address`. Empty if the driver does not know it.
  virtual Result<std::optional<Allocation>> Query(const void* address) = 0;
};

// A tool such as AddressSanitizer, which sees only the driver's allocations unless it is told of
// the blocks inside them. Ranges may overlap earlier ones in any way.
class USMM_API MemoryChecker : public Interface {
 public:
  // A page or slab joins a pool, or is about to leave it.
  virtual void AddHeap(void* base, std::size_t bytes) = 0;
  virtual void RemoveHeap(void* base, std::size_t bytes) = 0;
  virtual void Allow(void* address, std::size_t bytes) = 0;
  // Work that is already queued may still use the range.
  virtual void Forbid(void* address, std::size_t bytes) = 0;
};

class USMM_API Backend : public Interface {
 public:
  // The device's own limits, asked once. Of the abilities, only oversubscription is read: the front
  // end derives the rest from the optional interfaces.
  virtual DeviceInfo Describe() = 0;
  // Equal for backends whose devices can wait for each other's fences, such as all CUDA devices.
  virtual const void* family() const { return this; }
  // True if the backend works in a forked child and while the process exits, as no GPU driver does.
  virtual bool survives_fork_and_exit() const { return false; }
  // Whether Free waits for the whole device, as cuMemFree does.
  virtual bool free_waits() const { return true; }

  // An error if a pool of device memory with the driver strategy cannot have a max_size.
  virtual Result<void> CheckDriverCap() { return {}; }

  // One plain allocation, aligned to DeviceInfo::default_alignment at least. Host and shared memory
  // can be used by every device of the family. Align sizes from 64 KiB up to 64 KiB if you can: an
  // arena pads slabs that are not, and then cannot fill its cap to the last byte.
  virtual Result<void*> Allocate(Kind kind, std::size_t bytes) = 0;
  virtual Result<void> Free(Kind kind, void* base, std::size_t bytes) = 0;
  // The device memory that is free right now. An estimate, never a limit.
  virtual Result<std::size_t> FreeBytes() = 0;

  virtual Streams& streams() = 0;
  virtual Transfers& transfers() = 0;

  // Optional abilities: null where the device or its driver lacks them.
  virtual PageMapper* page_mapper(Kind /*kind*/) { return nullptr; }
  virtual DriverPools* driver_pools() { return nullptr; }  // For device memory.
  virtual Captures* captures() { return nullptr; }
  virtual Sharing* sharing(Kind /*kind*/) { return nullptr; }
  virtual Peers* peers() { return nullptr; }
  virtual ForeignMemory* foreign_memory() { return nullptr; }
  virtual MemoryChecker* checker() { return nullptr; }  // Only while a tool is watching.
  virtual DeviceFences* device_fences() { return nullptr; }

  // Whether the program has reset the device, which destroys the streams, fences and plain
  // allocations made before. The answer then stays true, and the backend only winds down: every
  // fence has finished, calls that give something back succeed, and the rest are kDriverGone.
  // Called on every request that is not a stream's hit, so it has to be quick.
  virtual bool WasReset() { return false; }
  // Whether the caller may destroy the context unnoticed, once the Device and its blocks are gone.
  virtual bool borrows_context() const { return false; }
  // That time has come, but other devices' pools may still hold fences, so the backend lives on. It
  // never uses the context again. `finished` is how a last wait for all work ended. If the work is
  // over, or a fault has stopped it, the backend acts as after a reset. Otherwise every call fails,
  // and the work is lost from sight.
  virtual void ReturnContext(const Result<bool>& /*finished*/) {}
  virtual bool work_is_lost() const { return false; }
};

}  // namespace usmm

#endif  // USMM_BACKEND_H_
