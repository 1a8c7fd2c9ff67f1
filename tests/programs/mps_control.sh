#!/bin/sh
# Stands in for nvidia-cuda-mps-control, and notes in $SUITE_DIR/mps what it is asked.
# Its clients are the processes whose pids are in the pipe directory's file "clients".
set -eu
note() { echo "$*" >>"$SUITE_DIR/mps"; }
running() { [ -e "/proc/$1" ] && ! grep -qs '^State:.Z' "/proc/$1/status"; }
cd "$CUDA_MPS_PIPE_DIRECTORY"

if [ "${1-}" = -d ]; then
    if [ -n "${MPS_REFUSES-}" ]; then echo "$MPS_REFUSES" >&2 && exit 1; fi
    touch clients "$CUDA_MPS_LOG_DIRECTORY/control.log"
    note "start, GPUs: ${CUDA_VISIBLE_DEVICES-all}"
    exit
fi
note "$(cat)"
while read -r client; do
    while running "$client"; do sleep 0.02; done
done <clients
note gone
exit "${MPS_QUIT_STATUS-0}"
