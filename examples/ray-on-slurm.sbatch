#!/usr/bin/env bash
# Starts Ray on a Slurm allocation with InfiniBand, checks the fabric, and runs a command.
#
#     sbatch --nodes=4 examples/ray-on-slurm.sbatch python train.py
#
# Submit it from the Python environment that has Ray and Tensorway, on a shared file system.
#
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --propagate=NONE
set -euo pipefail

# Ray itself stays on the default network. Without tcp here, a broken fabric is an error.
export TENSORWAY_INTERFACES=${TENSORWAY_INTERFACES:-ib*}
export TENSORWAY_TRANSPORTS=${TENSORWAY_TRANSPORTS:-shm,rdma}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export RAY_ADDRESS=${nodes[0]}:6379

# Without --propagate=NONE, Slurm gives each step the login node's low limit on locked memory.
start_ray() {
    srun --propagate=NONE --overlap --nodes=1 --ntasks=1 --nodelist="$1" \
        --cpus-per-task="$SLURM_CPUS_ON_NODE" ray start --block "${@:2}" &
}

wait_for_nodes() {
    timeout 300 python - "$1" <<'PYTHON'
import logging, sys, time, ray

ray.init(logging_level=logging.ERROR)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)
PYTHON
}

# shellcheck disable=SC2046
trap 'kill $(jobs -p) 2>/dev/null' EXIT
start_ray "${nodes[0]}" --head --port=6379
until (: </dev/tcp/"${nodes[0]}"/6379) 2>/dev/null; do
    kill -0 $!
    sleep 1
done
for node in "${nodes[@]:1}"; do start_ray "$node" --address="$RAY_ADDRESS"; done
wait_for_nodes "${#nodes[@]}"

tensorway doctor --ray
"$@"
