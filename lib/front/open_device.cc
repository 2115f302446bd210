// Finding and opening devices.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "backends/backends.h"
#include "lib/base/process_flags.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/pool_factory.h"
#include "lib/front/pool_state.h"
#include "lib/front/process.h"
#include "lib/trace/recorder.h"
#include "usmm/device.h"

namespace usmm {
namespace {

using internal::Access;
using internal::BackendFactory;
using internal::OpenDevice;
using internal::Process;
using internal::Settings;

struct DeviceName {
  const BackendFactory* factory;
  int ordinal;
};

bool IsCpu(const BackendFactory& factory) {
  return &factory == &internal::BuiltInBackends().back();
}

Result<int> CountDevices(const BackendFactory& factory) {
  if (IsCpu(factory)) return factory.count_devices();
  if (internal::DriversGone()) return internal::DriverGoneError(factory.name);
  Result<int> count = factory.count_devices();
  if (count) Process::Get().WatchDriver(&factory);
  return count;
}

Result<DeviceName> FindBest() {
  for (const BackendFactory& factory : internal::BuiltInBackends()) {
    const Result<int> count = CountDevices(factory);
    // A child that asks for the best device must not quietly get another than its parent did.
    if (count.code() == ErrorCode::kDriverGone) return count.error();
    if (count) return DeviceName{&factory, 0};
  }
  return Error(ErrorCode::kUnavailable, "there is no device");
}

Result<DeviceName> Find(std::string_view id) {
  const std::string text =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace({id.data(), id.size()}));
  if (text.empty()) return FindBest();
  const std::vector<std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const auto backends = internal::BuiltInBackends();
  const auto factory = std::find_if(backends.begin(), backends.end(),
                                    [&](const auto& backend) { return parts[0] == backend.name; });
  int ordinal = 0;
  if (factory == backends.end() ||
      (parts.size() > 1 && !(absl::SimpleAtoi(parts[1], &ordinal) && ordinal >= 0))) {
    return Error(ErrorCode::kInvalidArgument, absl::StrCat("unknown device \"", std::string(id),
                                                           "\"; write cpu, cuda:N or hip:N"));
  }

  const Result<int> count = CountDevices(*factory);
  if (count && ordinal < *count) return DeviceName{&*factory, ordinal};
  Error error = count ? Error(ErrorCode::kUnavailable,
                              absl::StrCat("the last one is ", factory->name, ":", *count - 1))
                      : count.error();
  error.message = absl::StrCat("device ", text, " is unavailable: ", error.message);
  return error;
}

Result<Settings> Configure() {
  USMM_ASSIGN(Settings settings, internal::ReadSettings());
  if (!settings.trace.empty()) USMM_TRY(internal::StartTraceFromSetting(settings.trace));
  return settings;
}

Result<std::shared_ptr<OpenDevice>> Assemble(std::unique_ptr<Backend> backend,
                                             const DeviceOptions& options,
                                             const Settings& settings) {
  USMM_ASSIGN(auto state, internal::DeviceState::Create(std::move(backend), options, settings));
  auto open =
      std::make_shared<OpenDevice>(state, options, state->Wrap(state->streams().DefaultHandle()));
  for (const Kind kind : kAllKinds) {
    USMM_ASSIGN(open->pools[kind], internal::CreateDefaultPool(state, kind));
  }
  return open;
}

bool SameOptions(const DeviceOptions& a, const DeviceOptions& b) {
  return a.max_alloc_size == b.max_alloc_size && a.max_local_mem_size == b.max_local_mem_size &&
         a.host_memory_size == b.host_memory_size &&
         a.oversubscribe_shared == b.oversubscribe_shared && a.context == b.context;
}

}  // namespace

Result<Device> Device::Open(std::string_view id, const DeviceOptions& options) {
  USMM_ASSIGN(const Settings settings, Configure());
  const bool from_setting = id.empty() && !settings.device.empty();
  const Result<DeviceName> name = Find(from_setting ? settings.device : id);
  if (!name) {
    Error error = name.error();
    if (from_setting) {
      error.message = absl::StrCat("USMM_DEVICE=", settings.device, ": ", error.message);
      if (error.code == ErrorCode::kInvalidArgument) error.code = ErrorCode::kInvalidSetting;
    }
    return error;
  }

  const std::string canonical = IsCpu(*name->factory)
                                    ? name->factory->name
                                    : absl::StrCat(name->factory->name, ":", name->ordinal);
  const auto oldest_match = [&]() -> std::shared_ptr<OpenDevice> {
    for (const auto& open : Process::Get().open_devices().Living(options.context)) {
      if (open->state->info().id == canonical && SameOptions(open->options, options) &&
          open->state->settings() == settings &&
          Access::Unwrap(*open->pools.device).CheckUsable()) {
        return open;
      }
    }
    return nullptr;
  };
  if (auto open = oldest_match()) return Device(std::move(open));

  Process::Get().DropResetMemory();
  Process::Get().Upkeep(nullptr);
  USMM_ASSIGN(auto backend, name->factory->open({name->ordinal, options.context,
                                                 internal::HostMemorySize(options)}));
  USMM_ASSIGN(const auto fresh, Assemble(std::move(backend), options, settings));
  // Threads that get here together all take the first device that was listed.
  Process::Get().open_devices().Add(fresh, options.context);
  const std::shared_ptr<OpenDevice> first = oldest_match();
  return Device(first != nullptr ? first : fresh);
}

Result<Device> Device::FromBackend(std::unique_ptr<Backend> backend, const DeviceOptions& options) {
  if (backend == nullptr) return Error(ErrorCode::kInvalidArgument, "the backend is null");
  USMM_ASSIGN(const Settings settings, Configure());
  if (!backend->survives_fork_and_exit()) Process::Get().WatchDriver(backend->family());
  USMM_ASSIGN(auto open, Assemble(std::move(backend), options, settings));
  return Device(std::move(open));
}

Result<DeviceList> ListDevices() {
  USMM_ASSIGN(const Settings settings, internal::ReadSettings());
  const std::size_t host_memory_size = internal::HostMemorySize({});
  DeviceList list;
  for (const BackendFactory& factory : internal::BuiltInBackends()) {
    const auto describe = [&](int ordinal) -> Result<DeviceInfo> {
      USMM_ASSIGN(const auto backend, factory.open({ordinal, nullptr, host_memory_size}));
      return internal::DescribeDevice(*backend, {}, settings);
    };
    const Result<int> count = CountDevices(factory);
    if (!count) list.unavailable.push_back({factory.name, count.error().message});
    for (int ordinal = 0; count && ordinal < *count; ++ordinal) {
      if (Result<DeviceInfo> info = describe(ordinal)) {
        list.devices.push_back(*std::move(info));
      } else {
        list.unavailable.push_back(
            {factory.name, absl::StrCat("device ", ordinal, ": ", info.error().message)});
      }
    }
  }
  return list;
}

const char* Version() { return USMM_VERSION; }

}  // namespace usmm
