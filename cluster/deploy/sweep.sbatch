#!/usr/bin/env bash
# One sweep on Slurm. Activate an environment that every node sees, then:
#
#   sbatch cluster/deploy/sweep.sbatch spec.yaml out=/shared/runs/first
#
# A job that is requeued or submitted again resumes its run.
#SBATCH --job-name=cbm-tune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [ "$SLURM_JOB_NUM_NODES" -eq 1 ]; then
  exec cbm-tune sweep "$@"
fi

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://

head=$(hostname --short)
port=$((20000 + SLURM_JOB_ID % 10000))
address="$head:$port"
step=(srun --overlap --cpus-per-task="$SLURM_CPUS_PER_TASK")
start=(ray start --block --num-cpus="$SLURM_CPUS_PER_TASK")

# Slurm ends both steps with this script, and leaves other jobs' Ray processes alone.
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
  "${start[@]}" --head --port="$port" --include-dashboard=false &
workers=$((SLURM_JOB_NUM_NODES - 1))
"${step[@]}" --nodes="$workers" --ntasks="$workers" --exclude="$head" \
  "${start[@]}" --address="$address" &

# The sweep sizes its work by the nodes that it finds, so wait for all of them.
all_joined='import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))'
until timeout 60 python -c "$all_joined" "$address" "$SLURM_JOB_NUM_NODES" 2>/dev/null; do
  if [ "$SECONDS" -gt 300 ]; then
    echo "Ray's nodes did not all join $address within 5 minutes. See their messages above." >&2
    exit 1
  fi
  sleep 2
done

RAY_ADDRESS="$address" cbm-tune sweep "$@"
