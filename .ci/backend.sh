# shellcheck shell=bash
# What .ci/cuda and .ci/hip share. They source it from the top of the checkout.

# compile_backend VENDOR DESCRIPTION FLAG...
compile_backend() {
  echo "Compiling backends/$1 against $2"
  "${CXX:-g++}" -std=c++20 -Wall -Wextra -Werror -fsyntax-only -I. -Iinclude "${@:3}" \
    "backends/$1"/*.cc
}

# test_backend LABEL CMAKE_OPTION...
test_backend() {
  tools/configure build "${@:2}"
  cmake --build build --parallel "$(nproc)"
  ctest --test-dir build --label-regex "^$1\$" --no-tests=error --output-on-failure \
    --parallel "$(nproc)"
}

tools/setup
