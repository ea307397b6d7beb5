#!/bin/bash
# A capture on two nodes that have no internet. It requeues itself on SIGTERM, and then resumes.
#
# Run it on a login node, with Tailrace's environment active. It downloads the model and the data,
# and then submits itself:
#
#   bash deploy/capture.sbatch meta-llama/Meta-Llama-3-70B mmlu/test runs/70b [OPTIONS]
#
# Or take those steps yourself:
#
#   hf download meta-llama/Meta-Llama-3-70B --exclude 'original/*'
#   hf download cais/mmlu --repo-type dataset --include 'all/*'
#   sbatch deploy/capture.sbatch meta-llama/Meta-Llama-3-70B mmlu/test runs/70b [OPTIONS]
#
# The environment, the hub's cache, the data and the store must be on a file system that both nodes
# see. The store may also be on s3://.
#
#SBATCH --job-name=tailrace
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=256G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Ray's processes get a home of their own below, so they are told where the user's files are.
export HF_HOME="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"
export AWS_CONFIG_FILE="${AWS_CONFIG_FILE:-$HOME/.aws/config}"
export AWS_SHARED_CREDENTIALS_FILE="${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}"

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    # `plan` reads all that the capture will: the data, its examples, the tokenizer and any adapter.
    tailrace plan "${@:1:2}" "${@:4}" --gpus 8 --download
    exec sbatch "$0" "$@"
fi

export HF_HUB_OFFLINE=1
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
ray_home=$(mktemp -d /tmp/ray-XXXXXX)
# Without this file in its home, Ray's head asks metadata addresses which cloud it is on.
echo '{}' > "$ray_home/ray_bootstrap_config.yaml"

# Only this job's own processes are ended: `ray stop` would end other jobs' too.
finish() {
    jobs -p | xargs --no-run-if-empty kill 2> /dev/null || true
    wait
    rm -rf "$ray_home"
}
# scancel sends SIGTERM too, but to a job that is no longer running.
requeue() {
    if [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
    exit 143
}
trap finish EXIT
trap requeue TERM

address_of() { getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }'; }
start_ray() {
    local node=$1
    shift
    srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        env HOME="$ray_home" ray start --block --node-ip-address="$(address_of "$node")" \
        --num-cpus="$SLURM_CPUS_PER_TASK" --min-worker-port=0 --max-worker-port=0 "$@" &
}
await_nodes() {
    local check='import sys; from tailrace.engine.parallel import cluster
cluster.connect(sys.argv[1]); sys.exit(len(cluster.nodes()) < int(sys.argv[2]))'
    for _ in {1..60}; do
        python -c "$check" "$address" "$1" 2> /dev/null && return
        sleep 2
    done
    echo "Ray did not start on $1 nodes." >&2
    exit 1
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address=$(address_of "${nodes[0]}"):$port
start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false --temp-dir="$ray_home"
await_nodes 1
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done
await_nodes "${#nodes[@]}"

# In the background, since bash holds a signal until its foreground command ends.
tailrace capture "$@" --address "$address" &
wait $!
