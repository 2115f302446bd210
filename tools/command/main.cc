// The `usmm` command's arguments. docs/command-line.md is the manual.
#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>
#include <new>
#include <sstream>
#include <string>

#include "tools/command/commands.h"
#include "usmm/text.h"

namespace usmm::command {
namespace {

// An option that is spelled as the library's settings are.
template <typename T>
CLI::Option* AddParsed(CLI::App& command, const std::string& name, std::optional<T>& target,
                       Result<T> (*parse)(std::string_view), const std::string& help) {
  const auto store = [&target, name, parse](const std::string& text) {
    const Result<T> value = parse(text);
    if (!value) throw CLI::ValidationError(name, value.error().message);
    target = *value;
  };
  return command.add_option_function<std::string>(name, store, help);
}

void AddReplayOptions(CLI::App& command, replay::Options& options) {
  AddParsed(command, "--strategy", options.strategy, ParseStrategy, "arena (default) or driver")
      ->type_name("NAME");
  AddParsed(command, "--backing", options.backing, ParseBacking, "auto (default), pages or slabs")
      ->type_name("NAME");
  AddParsed(command, "--max-size", options.max_size, ParseSize,
            "Cap each pool, such as 1073741824, 1GiB or 1.5g")
      ->type_name("SIZE");
  command.add_flag("--verify", options.verify,
                   "Check that blocks never overlap and keep marks written into them");
  CLI::Option* plain =
      command.add_flag("--plain", options.plain, "Use Allocate and Free, with no stream");
  command.add_option("--streams", options.spread, "Deal the blocks round-robin to N streams")
      ->type_name("N")
      ->check(CLI::Range(1U, replay::kMostStreams).description(""))
      ->excludes(plain);
  command.add_option("--passes", options.passes, "Run the trace N times through the same pools")
      ->type_name("N")
      ->check(CLI::Range(1, 1'000'000).description(""));
}

int Main(int argc, char** argv) {
  CLI::App app("Inspects devices, and replays and draws allocation traces.", "usmm");
  app.set_version_flag("--version", std::string("usmm ") + Version());
  app.require_subcommand(0, 1);
  app.footer(
      "Exit status: 0 fine, 1 a request was refused or a check failed,\n"
      "2 bad usage or an unreadable file.");
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return std::string("usmm: ") + error.what() + "\nRun with --help for the usage.\n";
  });

  Arguments arguments;
  ExitStatus (*chosen)(const Arguments&) = nullptr;
  const auto add_command = [&](const char* name, decltype(chosen) run, const char* help,
                               const std::string& default_device) {
    CLI::App* command = app.add_subcommand(name, help);
    command->callback([&chosen, run] { chosen = run; });
    command->add_option("--device", arguments.device, "cpu, cuda:N or hip:N; " + default_device)
        ->type_name("ID");
    command->add_flag("--json", arguments.json, "Print one JSON object");
    return command;
  };
  add_command("info", Info, "List devices, their limits, and why a backend is missing",
              "by default all");
  CLI::App* replay =
      add_command("replay", Replay, "Run a trace through a pool", "by default the best");
  add_command("check", Check, "Run the allocation-limit matrix", "by default all");
  CLI::App* report = add_command("report", Report, "Draw a trace as one HTML page",
                                 "draw a replay there, not the recorded layout");
  for (CLI::App* command : {replay, report}) {
    command->add_option("TRACE", arguments.trace, "CSV with the header op,id,bytes,stream")
        ->type_name("FILE")
        ->required();
  }
  AddReplayOptions(*replay, arguments.replay);
  report->add_option("-o,--output", arguments.output, "The page to write")
      ->type_name("FILE")
      ->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    std::ostringstream help;
    return app.exit(error, help) == 0 ? PrintText(help.str(), kFine) : kBadInput;
  }
  if (chosen) return chosen(arguments);
  std::cerr << app.help();
  return kBadInput;
}

}  // namespace
}  // namespace usmm::command

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file that is too large is then an error like a full disk.
  try {
    return usmm::command::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    std::cerr << "usmm: the host is out of memory\n";
    return usmm::command::kRefused;
  }
}
