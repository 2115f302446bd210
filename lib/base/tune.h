#pragma once
#include <cstdlib>
#define TUNE(name, value)                                                            \
  ([] {                                                                              \
    static const std::size_t v =                                                     \
        std::getenv(name) ? std::strtoull(std::getenv(name), nullptr, 10) : (value); \
    return v;                                                                        \
  }())
