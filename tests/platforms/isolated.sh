#!/usr/bin/env bash
# Run a command with a network, a process table and a host name of its own. It can reach loopback
# only, and whatever it starts ends with it. Needs root, for Slurm's sake, and iproute2.
#
#   tests/platforms/isolated.sh COMMAND [ARGUMENT ...]
set -euo pipefail

# With 127.0.0.1 as the only address, getaddrinfo takes IPv4 for unconfigured and finds nothing.
setup='hostname localhost && ip link set lo up && ip address add 127.0.0.2/32 dev lo'
export CBM_TUNE_TEST_ISOLATED=1
exec unshare --net --uts --pid --fork --mount-proc --kill-child \
  bash -c "$setup"' && "$@"; exit $?' isolated "$@"
