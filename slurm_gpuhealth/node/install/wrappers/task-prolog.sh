#!/bin/sh
# Written by `gpuhc setup`, which replaces it. Slurm runs it as the job's user before each task, and obeys what it prints.
[ -n "${SLURM_JOB_GPUS:-}${SLURM_STEP_GPUS:-}${CUDA_VISIBLE_DEVICES:-}" ] || exit 0
# The output of gpuhc's own steps is not the job's, so the node's warnings must wait for another task.
[ -z "${GPUHC_HANG:-}${GPUHC_PREFLIGHT:-}" ] || exit 0
job=${SLURM_JOB_ID:-0}
run=$job.${SLURM_RESTART_COUNT:-0}

# A step inherits what this script gave the batch script, and so does a job that the batch script submits.
# Those values are not the user's, and may be of another node or another job.
forget() {
    unset "$1"
    echo "unset $1"
}
case ${TORCH_NCCL_DEBUG_INFO_TEMP_FILE:-} in */gpuhc-dumps.*) forget TORCH_NCCL_DEBUG_INFO_TEMP_FILE ;; esac
case ${TORCH_NCCL_DEBUG_INFO_PIPE_FILE:-} in /dev/shm/gpuhc-pipe.*) forget TORCH_NCCL_DEBUG_INFO_PIPE_FILE ;; esac
[ "${NCCL_RAS_ADDR:-}" != "${GPUHC_RAS_ADDR:-none}" ] || forget NCCL_RAS_ADDR

# PyTorch's flight recorder. Every release reads these older names, and prefers the newer TORCH_FR_ ones. So a
# program that sets either name later has its way.
[ -n "${TORCH_NCCL_TRACE_BUFFER_SIZE+set}${TORCH_FR_BUFFER_SIZE+set}" ] || echo "export TORCH_NCCL_TRACE_BUFFER_SIZE=2000"
# Each rank then writes its record when a collective times out. Without this, PyTorch also looks at the pipe only every
# eight minutes. How PyTorch handles errors is left alone: by default it already ends a process that has timed out.
[ -n "${TORCH_NCCL_DUMP_ON_TIMEOUT+set}" ] || echo "export TORCH_NCCL_DUMP_ON_TIMEOUT=1"

if [ -z "${TORCH_NCCL_DEBUG_INFO_TEMP_FILE+set}${TORCH_FR_DUMP_TEMP_FILE+set}" ]; then
    dumps=${GPUHC_DUMP_DIR:-${TMPDIR:-/tmp}}/gpuhc-dumps.$run
    [ -d "$dumps" ] || /bin/mkdir -m 700 "$dumps" 2>/dev/null
    # Another user may have taken the name first.
    # shellcheck disable=SC3067  # dash, bash and BusyBox all have -O
    if [ ! -L "$dumps" ] && [ -d "$dumps" ] && [ -O "$dumps" ]; then
        printf 'export TORCH_NCCL_DEBUG_INFO_TEMP_FILE=%s\n' "$dumps/step_${SLURM_STEP_ID:-batch}_rank_"
    fi
fi

# Writing to a rank's pipe makes it dump its record and go on. gpuhc removes neither the pipes nor the dumps.
# PyTorch ends the job if it cannot make the pipe. A folder of ours would be missing in a container, and on a node
# that a launcher reaches by ssh. /dev/shm is wherever NCCL runs, and the random name keeps jobs apart in it.
if [ -z "${TORCH_NCCL_DEBUG_INFO_PIPE_FILE+set}" ] && [ -w /dev/shm ] && read -r random </proc/sys/kernel/random/uuid; then
    echo "export TORCH_NCCL_DEBUG_INFO_PIPE_FILE=/dev/shm/gpuhc-pipe.$job.$random."
fi

# On NCCL's usual port, any of a node's jobs may answer. These ports lie above those that Linux hands out.
if [ -z "${NCCL_RAS_ADDR+set}" ] &&
    ! /bin/grep -qs '^NCCL_RAS_ADDR=' "${NCCL_CONF_FILE:-${HOME:-}/.nccl.conf}" /etc/nccl.conf; then
    address=localhost:$((63001 + job % 2500))
    echo "export NCCL_RAS_ADDR=$address"
    echo "export GPUHC_RAS_ADDR=$address"
fi

# Only the task that creates the folder prints the warnings, so that a job sees them once per node.
warnings=/run/gpuhc/${SLURMD_NODENAME:-}.warnings
said=${TMPDIR:-/tmp}/gpuhc-warned.${SLURMD_NODENAME:-}.$run
if [ -s "$warnings" ] && /bin/mkdir "$said" 2>/dev/null; then
    while IFS= read -r line; do printf 'print %s\n' "$line"; done <"$warnings"
fi
exit 0
