// Plain allocations, registered host memory, and memory shared between processes.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

constexpr std::size_t kSystemPage = 4096;
constexpr std::size_t kMostBytes = std::size_t{1} << 46;

struct Ticket {
  pid_t process;
  int file;
  std::size_t size;
};

std::size_t& HeldBytes(Memory memory, int device) {
  return TheState().devices[device].held[static_cast<std::size_t>(memory)];
}

std::size_t RoomFor(Memory memory, int device) {
  const DeviceConfig& config = ConfigOf(device);
  std::size_t limit = config.granted_bytes.value_or(config.total_bytes);
  std::size_t held = HeldBytes(Memory::kDevice, device);
  if (memory == Memory::kPinned) {
    limit = TheState().config.max_pinned_bytes;
    held = 0;
    for (int i = 0; i < kMaxDevices; ++i) held += HeldBytes(memory, i);
  } else if (!config.oversubscription) {
    held += HeldBytes(Memory::kManaged, device);
  } else if (memory == Memory::kManaged) {
    return kMostBytes;
  }
  return std::min(limit - std::min(limit, held), kMostBytes);
}

const Span& SpanStartingAt(const void* base, Status otherwise = Status::kInvalidValue) {
  const auto it = TheState().spans.find(Address(base));
  Require(it != TheState().spans.end(), otherwise);
  return it->second;
}

void MapFile(Contents& contents, int file) {
  Require(mmap(contents.data(), contents.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
               0) != MAP_FAILED,
          Status::kUnknown);
  contents.file = file;
}

// Moves the contents into a file that another process can map. Untouched pages stay untouched.
void MoveToFile(Contents& contents) {
  const int file = memfd_create("sim", MFD_CLOEXEC);
  std::vector<unsigned char> resident(RoundUp(contents.size, kSystemPage) / kSystemPage);
  Require(file >= 0 && ftruncate(file, static_cast<off_t>(resident.size() * kSystemPage)) == 0 &&
              mincore(contents.data(), contents.size, resident.data()) == 0,
          Status::kUnknown);
  for (std::size_t page = 0; page < resident.size(); ++page) {
    const auto offset = static_cast<off_t>(page * kSystemPage);
    if ((resident[page] & 1) == 0) continue;
    Require(pwrite(file, contents.data() + offset, kSystemPage, offset) > 0, Status::kUnknown);
  }
  MapFile(contents, file);
}

}  // namespace

std::shared_ptr<Mapping> Mapping::Create(std::size_t bytes, std::size_t alignment,
                                         bool accessible) {
  if (bytes > kMostBytes || alignment > kMostBytes) return nullptr;
  bytes = RoundUp(bytes, kSystemPage);
  const std::size_t slack = alignment > kSystemPage ? alignment : 0;
  void* base = mmap(nullptr, bytes + slack, accessible ? PROT_READ | PROT_WRITE : PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  const std::uintptr_t begin = RoundUp(Address(base), std::max(alignment, kSystemPage));
  const std::size_t head = begin - Address(base);
  if (head > 0) munmap(base, head);
  if (slack > head) munmap(Pointer(begin + bytes), slack - head);
  return std::make_shared<Mapping>(Range{begin, begin + bytes});
}

Mapping::~Mapping() { munmap(Pointer(range_.begin), range_.size()); }

Contents::~Contents() {
  if (file >= 0) close(file);
}

std::byte* Contents::data() {
  if (!bytes) bytes = Mapping::Create(size, 0, /*accessible=*/true);
  Require(bytes != nullptr, Status::kOutOfMemory);
  return static_cast<std::byte*>(Pointer(bytes->begin()));
}

Physical::Physical(Memory memory, int device, std::size_t bytes)
    : memory(memory),
      device(device),
      serial(++TheState().last_serial),
      contents(std::make_shared<Contents>()) {
  contents->size = bytes;
  HeldBytes(memory, device) += bytes;
}

Physical::~Physical() { HeldBytes(memory, device) -= contents->size; }

std::shared_ptr<Physical> NewPhysical(Memory memory, int device, std::size_t bytes) {
  if (bytes <= RoomFor(memory, device)) return std::make_shared<Physical>(memory, device, bytes);
  Report(Status::kOutOfMemory);
  return nullptr;
}

std::size_t FreeBytes(int device) {
  const DeviceConfig& config = ConfigOf(device);
  const std::size_t held = std::min(config.total_bytes, HeldBytes(Memory::kDevice, device));
  return config.reported_free_bytes.value_or(config.total_bytes - held);
}

const std::pair<const std::uintptr_t, Span>* FindSpan(std::uintptr_t address) {
  const auto it = FirstEndingAfter(TheState().spans, address);
  return it != TheState().spans.end() && it->first <= address ? &*it : nullptr;
}

bool Reaches(const Context& context, const Span& span) {
  if (span.memory != Memory::kDevice) return true;
  if (span.origin == Span::Origin::kMapped) return (span.access >> context.device & 1) != 0;
  if (span.origin == Span::Origin::kPooled) return (span.pool->access >> context.device & 1) != 0;
  return span.device == context.device || (context.peers >> span.device & 1) != 0;
}

void RemoveSpan(std::uintptr_t begin, const char* what) {
  State& state = TheState();
  const auto it = state.spans.find(begin);
  CheckUnused(begin, it->second, what);
  state.spans.erase(it);
}

void* Allocate(Memory memory, std::size_t bytes) {
  State& state = TheState();
  Context& context = RequireContext().root();
  Require(bytes > 0);
  Require(memory != Memory::kManaged || ConfigOf(context.device).managed_memory,
          Status::kNotSupported);
  ForbidUnsafeCall();
  Span span{.memory = memory, .device = context.device, .context = &context};
  span.id = state.next_id++;
  if (memory == Memory::kDevice && bytes <= kUncountedBytes) {
    span.contents = std::make_shared<Contents>();
    span.contents->size = bytes;
  } else {
    span.physical = NewPhysical(memory, context.device, bytes);
    if (!span.physical) return nullptr;
    if (memory == Memory::kDevice) span.contents = span.physical->contents;
  }
  const std::size_t skew = state.config.least_alignment ? 256 : 0;
  span.addresses = Mapping::Create(bytes + skew, bytes >= kGranularity ? kGranularity : 0,
                                   /*accessible=*/memory != Memory::kDevice);
  Require(span.addresses != nullptr, Status::kOutOfMemory);
  const std::uintptr_t begin = span.addresses->begin() + skew;
  span.end = begin + bytes;
  state.spans.emplace(begin, std::move(span));
  return Pointer(begin);
}

void Free(void* base, bool pinned) {
  State& state = TheState();
  Context& current = RequireContext().root();
  if (base == nullptr) return;
  const Span& span = SpanStartingAt(base);
  ForbidUnsafeCall();
  if (span.origin == Span::Origin::kPooled && !pinned) {
    if (state.driver.hip() && state.driver.version < 700) Drain(current);
    CheckUse({{Address(base), span.end}, /*writes=*/true}, {}, {}, "a free");
    return FreePooledBlock(base, {});
  }
  Require(span.origin == Span::Origin::kPlain);
  Require(state.driver.hip() || pinned == (span.memory == Memory::kPinned));
  if (span.context != &current) ++state.tally.wrong_context_frees;
  Drain(*span.context);
  SpanStartingAt(base);  // Another thread may have freed it meanwhile.
  RemoveSpan(Address(base), "a free");
}

void RegisterHost(void* address, std::size_t bytes) {
  auto& spans = TheState().spans;
  Context& context = RequireContext().root();
  Require(address != nullptr && bytes > 0);
  ForbidUnsafeCall();
  const Range range = RangeOf(address, bytes);
  const auto next = FirstEndingAfter(spans, range.begin);
  if (next != spans.end() && next->first < range.end) {
    Refuse(next->second.origin == Span::Origin::kRegistered ? Status::kAlreadyRegistered
                                                            : Status::kInvalidValue);
  }
  const auto physical = NewPhysical(Memory::kPinned, context.device, bytes);
  if (!physical) return;
  spans.emplace(range.begin, Span{range.end, Span::Origin::kRegistered, Memory::kPinned,
                                  context.device, &context, physical});
}

void UnregisterHost(void* address) {
  RequireContext();
  const Span& span = SpanStartingAt(address, Status::kNotRegistered);
  Require(span.origin == Span::Origin::kRegistered, Status::kNotRegistered);
  ForbidUnsafeCall();
  RemoveSpan(Address(address), "unregistering");
}

std::optional<AllocationInfo> Describe(const void* address) {
  const auto* found = FindSpan(Address(address));
  if (found == nullptr) return std::nullopt;
  const auto& [begin, span] = *found;
  return AllocationInfo{
      span.memory,    span.device,      span.context ? span.context->handle : nullptr,
      Pointer(begin), span.end - begin, span.id};
}

void ExportMemory(const void* address, void* handle) {
  RequireContext();
  const auto* found = FindSpan(Address(address));
  Require(found && found->second.origin == Span::Origin::kPlain && found->second.contents);
  Contents& contents = *found->second.contents;
  if (contents.file < 0) MoveToFile(contents);
  const Ticket ticket = {getpid(), contents.file, contents.size};
  std::memset(handle, 0, 64);
  std::memcpy(handle, &ticket, sizeof ticket);
}

void* ImportMemory(const void* handle) {
  Context& context = RequireContext().root();
  Ticket ticket{};
  std::memcpy(&ticket, handle, sizeof ticket);
  Require(ticket.process != getpid(), Status::kInvalidContext);
  const std::string path =
      "/proc/" + std::to_string(ticket.process) + "/fd/" + std::to_string(ticket.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  Require(file >= 0, Status::kInvalidHandle);
  Span span{.origin = Span::Origin::kImported, .device = context.device, .context = &context};
  span.contents = std::make_shared<Contents>();
  span.contents->size = ticket.size;
  MapFile(*span.contents, file);
  span.addresses = Mapping::Create(ticket.size, kGranularity, /*accessible=*/false);
  Require(span.addresses != nullptr, Status::kOutOfMemory);
  const std::uintptr_t begin = span.addresses->begin();
  span.end = begin + ticket.size;
  TheState().spans.emplace(begin, std::move(span));
  return Pointer(begin);
}

void CloseMemory(void* base) {
  RequireContext();
  Require(SpanStartingAt(base).origin == Span::Origin::kImported);
  RemoveSpan(Address(base), "closing an import");
}

}  // namespace sim::model
