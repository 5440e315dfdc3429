#!/bin/sh
# Installs Open MPI and the tools that build Horovod and our extension, where they are missing and we may.
# With the argument aarch64, also what builds and runs programs for that CPU; with slurm, also Slurm.
set -eu

missing=""
has() { command -v "$1" >/dev/null; }
has mpirun || missing="$missing openmpi-bin"
echo '#include <mpi.h>' | mpicxx -E -x c++ - >/dev/null 2>&1 || missing="$missing libopenmpi-dev"
has g++ || missing="$missing g++"
if [ "${1:-}" = aarch64 ]; then
    has aarch64-linux-gnu-gcc || missing="$missing gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
    has qemu-aarch64 || missing="$missing qemu-user"
fi
if [ "${1:-}" = slurm ]; then
    has slurmd || missing="$missing slurmctld slurmd slurm-client munge"
fi
[ -n "$missing" ] || exit 0

install="apt-get update -qq && apt-get install -y -qq --no-install-recommends$missing"
if has apt-get && [ "$(id -u)" = 0 ]; then
    DEBIAN_FRONTEND=noninteractive sh -c "$install"
elif has apt-get && sudo -n true 2>/dev/null; then
    sudo sh -c "$install"
else
    echo "The tests need$missing. On Debian or Ubuntu, run:" >&2
    echo "    sudo sh -c '$install'" >&2
    exit 1
fi
