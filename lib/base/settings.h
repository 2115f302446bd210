// The USMM_ environment variables. docs/settings.md describes them.
#ifndef USMM_LIB_BASE_SETTINGS_H_
#define USMM_LIB_BASE_SETTINGS_H_

#include <cstddef>
#include <string>

#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm::internal {

struct Settings {
  std::string device;
  std::string trace;
  Strategy strategy = Strategy::kArena;
  Backing backing = Backing::kAuto;
  std::size_t max_alloc_size = kUnlimited;
  std::size_t max_local_mem_size = kUnlimited;
  std::size_t max_size = 0;
  std::size_t release_threshold = kUnlimited;
  bool shareable = false;
  bool oversubscribe = false;
  bool guard = false;
  bool leaks = false;

  friend bool operator==(const Settings&, const Settings&) = default;
};

// `environment` is a null-terminated list of "NAME=value". An empty value means unset. An unknown
// name is an error if it resembles a setting's, and is ignored otherwise.
Result<Settings> ParseSettings(const char* const* environment);

// The process's own environment, as it is now.
Result<Settings> ReadSettings();

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_SETTINGS_H_
