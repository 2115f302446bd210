#!/bin/bash
# Checks that a shared libusmm is versioned, and exports its public headers' names and nothing else.
#
#   exports_test.sh LIBRARY INCLUDE_FOLDER
set -euo pipefail
library=$1
headers=$2/usmm

fail() {
  echo "$library $*"
  exit 1
}

[[ $(readelf -d "$library") =~ soname:\ \[libusmm\.so\.[0-9]+\] ]] || fail "has no versioned soname"

# Each line is one qualified name, without its version, parameters and ABI tag.
exported=$(nm -DC --defined-only --format=just-symbols "$library" | grep -v '^USMM_' |
  sed -E 's/^(typeinfo|typeinfo name|vtable) for //; s/[[(@].*//' | sort -u)
if grep -vE '^usmm(_|::)' <<<"$exported"; then fail "exports those names, which are not its own"; fi

public=$(sed 's|//.*||' "$headers"/*.h | grep -oE '\w+' | sort -u)
if grep -oE '\w+' <<<"$exported" | sort -u | grep -vxF "$public"; then
  fail "exports those names, which are in no public header"
fi
if grep -oP '\busmm_\w+(?=\()' "$headers/usmm_c.h" | grep -v '_t$' | grep -vxF "$exported"; then
  fail "lacks those functions of the C API"
fi
