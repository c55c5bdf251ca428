#!/usr/bin/env bash
# One sweep on Slurm. Activate an environment that every node sees, then:
#
#   sbatch cluster/deploy/sweep.sbatch spec.yaml out=/shared/runs/first
#
# sbatch's own options override those below: sbatch --nodes=1 --partition=gpu cluster/deploy/...
# Three minutes before its time limit, the job checkpoints and requeues itself. A job that is
# requeued, pre-empted or submitted again resumes its run.
#SBATCH --job-name=cbm-tune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --mem=32G
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, Slurm's signals reach the program that acts on them.
exec python -P -m cbmtune.cluster.runtime.slurm run cbm-tune sweep "$@"
