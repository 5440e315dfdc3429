#!/bin/sh
# Checks the format of the C code, and that it compiles without a warning.
set -eu

native=adapters/_transport/native
clang-format --dry-run --Werror "$native"/*.[ch] tests/shared_memory/*.c
headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
cc -std=c11 -O2 -Wall -Wextra -Werror -shared -fPIC -I"$headers" "$native"/*.c -o /dev/null
