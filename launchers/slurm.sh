#!/usr/bin/env bash
# Trains on a Slurm cluster, with one process per node on all of its GPUs. From a checkout whose
# virtual environment is active:
#
#   sbatch launchers/slurm.sh --config pretrain_gnt:adversarial --config.output_dir=runs/gnt
#
# Five minutes before the time limit, the job saves a checkpoint and requeues itself. Slurm
# requeues it after a preemption or a node failure. Either way it resumes.
#SBATCH --job-name=nerfool
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

readonly INTERRUPTED_STATUS=130

for argument in "$@"; do
  if [[ $argument == --overwrite ]]; then
    echo "error: --overwrite would delete the checkpoints at every requeue. Remove it." >&2
    exit 2
  fi
done

status=0
# Some Slurm versions do not pass --cpus-per-task from sbatch to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" nerfool train --cluster "$@" || status=$?
if ((status == INTERRUPTED_STATUS)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
