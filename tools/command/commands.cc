#include "tools/command/commands.h"

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/try.h"
#include "tools/command/print.h"
#include "tools/command/progress.h"
#include "tools/command/replace_file.h"
#include "tools/report/page.h"
#include "usmm/text.h"

namespace usmm::command {
namespace {

using absl::StrCat;

void Tell(const std::string& message) { std::cerr << "usmm: " << message << '\n'; }

ExitStatus Fail(ExitStatus status, const std::string& message) {
  Tell(message);
  return status;
}

// A device that is there but does not work is no mistake of the caller's.
ExitStatus FailToOpen(const Arguments& arguments, const Error& error) {
  const bool named = !arguments.device.empty() && error.code != ErrorCode::kInvalidSetting;
  const bool broken = error.code == ErrorCode::kDriver || error.code == ErrorCode::kOutOfMemory;
  return Fail(broken ? kRefused : kBadInput,
              StrCat(named ? StrCat("--device ", arguments.device, ": ") : "", error.message));
}

template <typename T>
ExitStatus Print(const Arguments& arguments, const T& result, ExitStatus status = kFine) {
  return PrintText(arguments.json ? ToJson(result) : ToText(result), status);
}

// The device that was named, or else all.
Result<DeviceList> SelectDevices(const Arguments& arguments) {
  if (arguments.device.empty()) return ListDevices();
  USMM_ASSIGN(const Device device, Device::Open(arguments.device));
  return DeviceList{{device.info()}, {}};
}

Result<trace::Trace> ReadWithProgress(const std::string& path) {
  std::error_code no_size;  // As for a pipe.
  const auto size = static_cast<double>(std::filesystem::file_size(path, no_size));
  Progress progress("reading");
  return trace::Read(path, [&](std::size_t bytes) {
    if (no_size || size == 0) return progress.Show(FormatSize(bytes));
    progress.Show(static_cast<double>(bytes) / size);
  });
}

Result<trace::Trace> Load(const std::string& path) {
  Result<trace::Trace> trace = ReadWithProgress(path);
  if (trace && trace->cut_short) {
    Tell(StrCat(path, ": the trace is cut short; using the ", trace->events.size(),
                " events before the cut"));
  }
  return trace;
}

Result<replay::Outcome> ReplayWithProgress(const trace::Trace& trace, const Device& device,
                                           replay::Options options) {
  Progress progress("replaying");
  options.on_progress = [&](double fraction) { progress.Show(fraction); };
  return replay::Run(trace, device, options);
}

// Gives the trace the layout of a replay, or none if that is refused. Returns a note on which.
std::string LayOut(trace::Trace& trace, const Device& device) {
  trace::Layout layout;
  replay::Options options;
  options.layout = &layout;
  const Result<replay::Outcome> outcome = ReplayWithProgress(trace, device, options);
  const std::string replay = StrCat("a replay on ", device.info().id);
  if (outcome && !outcome->failure) {
    trace.layout = std::move(layout);
    return StrCat("Addresses and reserved bytes come from ", replay, ".");
  }
  trace.layout = {};
  const std::string why =
      StrCat(replay, " failed: ", (outcome ? *outcome->failure : outcome.error()).message);
  Tell("drawing without addresses and reserved bytes, as " + why);
  return "There are no addresses or reserved bytes, as " + why;
}

}  // namespace

ExitStatus PrintText(const std::string& text, ExitStatus status) {
  if (std::cout << text << std::flush) return status;
  return Fail(kBadInput, StrCat("cannot write the output: ", std::strerror(errno)));
}

ExitStatus Info(const Arguments& arguments) {
  const Result<DeviceList> list = SelectDevices(arguments);
  return list ? Print(arguments, *list) : FailToOpen(arguments, list.error());
}

ExitStatus Replay(const Arguments& arguments) {
  // Read first: opening a device starts a USMM_TRACE recording, which may name this very file.
  const Result<trace::Trace> trace = Load(arguments.trace);
  if (!trace) return Fail(kBadInput, trace.error().message);
  const Result<Device> device = Device::Open(arguments.device);
  if (!device) return FailToOpen(arguments, device.error());
  const Result<replay::Outcome> outcome = ReplayWithProgress(*trace, *device, arguments.replay);
  if (!outcome) return Fail(kRefused, outcome.error().message);
  if (outcome->failure) Tell(StrCat(arguments.trace, ": ", outcome->failure->message));
  return Print(arguments, Replayed{*trace, *outcome}, outcome->failure ? kRefused : kFine);
}

ExitStatus Check(const Arguments& arguments) {
  const Result<DeviceList> list = SelectDevices(arguments);
  if (!list) return FailToOpen(arguments, list.error());
  Checked checked;
  for (const DeviceInfo& device : list->devices) {
    Progress progress("checking");
    progress.Show(device.id);
    const Result<matrix::Report> report = matrix::Run(device.id);
    // A device that is listed but does not open counts as one failed case, and the rest go on.
    checked.reports.push_back(
        report ? *report
               : matrix::Report{device.id, {}, {StrCat(device.id, ": ", report.error().message)}});
    checked.cases += report ? report->cases() : 1;
    checked.failed += checked.reports.back().failures.size();
  }
  return Print(arguments, checked, checked.failed == 0 ? kFine : kRefused);
}

ExitStatus Report(const Arguments& arguments) {
  if (std::error_code absent;
      std::filesystem::equivalent(arguments.trace, arguments.output, absent)) {
    return Fail(kBadInput, StrCat("--output ", arguments.output, ": that is the trace itself"));
  }
  Result<trace::Trace> trace = Load(arguments.trace);
  if (!trace) return Fail(kBadInput, trace.error().message);

  std::string note = "Addresses and reserved bytes are as recorded.";
  if (trace->layout.addresses.empty() || !arguments.device.empty()) {
    // A replay touches no block, so the CPU can lay out a trace that is larger than its memory.
    DeviceOptions options;
    options.host_memory_size = std::size_t{1} << 40;
    const Result<Device> device =
        arguments.device.empty() ? Device::Open("cpu", options) : Device::Open(arguments.device);
    if (!device) return FailToOpen(arguments, device.error());
    note = LayOut(*trace, *device);
  }

  const std::string page =
      report::RenderPage(*trace, std::filesystem::path(arguments.trace).filename(), note);
  if (const std::error_code error = ReplaceFile(arguments.output, page)) {
    return Fail(kBadInput, StrCat("--output ", arguments.output, ": ", error.message()));
  }
  if (IsStandardOutput(arguments.output)) return kFine;
  return Print(arguments, Drawn{*trace, arguments.output});
}

}  // namespace usmm::command
