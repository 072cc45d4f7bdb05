#!/usr/bin/env bash
# A campaign on Slurm. This script is tested with stand-ins for Slurm's commands, and has never met a real Slurm.
#
#   sbatch cluster/deploy/slurm.sbatch RUN PATH... [options of kernelopt bench]
#
# RUN, and the environment with kernelopt in it, must be on a filesystem that all nodes share:
# a requeued job may start on another node.
#
#SBATCH --job-name=kernelopt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

run=$(realpath -m "${1:?Name the directory of the run, and then the problems.}")
shift
mkdir -p "$(dirname "$run")"
private=$(mktemp -d "$run.ray.XXXXXX")
steps=()

finish() {
    # Ending our own steps ends our Ray, and leaves those of other jobs on these nodes alone.
    kill "${steps[@]}" 2>/dev/null || true
    wait
    rm -rf "$private"
}
trap finish EXIT

# With this file in its HOME, Ray queries no cloud metadata address.
echo '{}' >"$private/ray_bootstrap_config.yaml"
python -c 'import secrets; print(secrets.token_hex(32), end="")' >"$private/token"
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$private/token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + 2 * (SLURM_JOB_ID % 5000))) # jobs may share a node
address=$SLURMD_NODENAME:$port

start_ray() {
    local node=$1
    shift
    # The inner shell reads the counts, which Slurm sets for each node. Actors get the real HOME back.
    srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        env HOME="$private" KERNELOPT_USERS_HOME="$HOME" PYTHONUSERBASE="$(python -m site --user-base)" \
        RAY_TMPDIR="/tmp/ko$SLURM_JOB_ID" \
        bash -c 'exec ray start --block --num-gpus="$SLURM_GPUS_ON_NODE" --num-cpus="$SLURM_CPUS_PER_TASK" "$@"' ray \
        --object-store-memory=$((2 ** 28)) --min-worker-port=0 --max-worker-port=0 \
        --dashboard-agent-listen-port=0 "$@" &
    steps+=($!)
}

head=(--head --port="$port" --include-dashboard=false)
# With grpc, Ray starts a client server, by default on the same port for every job. Without, it refuses this option.
if python -c 'import grpc' 2>/dev/null; then
    head+=(--ray-client-server-port=$((port + 1)))
fi
start_ray "$SLURMD_NODENAME" "${head[@]}"
until (: <>"/dev/tcp/$SLURMD_NODENAME/$port") 2>/dev/null; do
    if ! kill -0 "${steps[0]}" 2>/dev/null; then
        echo "error: Ray's head did not start on $address. Its own message is above." >&2
        exit 2
    fi
    sleep 1
done
for node in "${nodes[@]}"; do
    [[ $node == "$SLURMD_NODENAME" ]] || start_ray "$node" --address="$address"
done

kernelopt bench "$@" --out "$run" --resume --device cuda --ray-address "$address" &
campaign=$!
out_of_time=
trap 'out_of_time=1; kill -TERM $campaign 2>/dev/null || true' USR1
trap 'kill -TERM $campaign 2>/dev/null || true' TERM # cancelled, or preempted and requeued by Slurm itself

# A signal cuts `wait` short. Only the last one gives the campaign's own status.
while kill -0 $campaign 2>/dev/null; do wait $campaign || true; done
status=0
wait $campaign || status=$?
if [[ $out_of_time && $status == 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
