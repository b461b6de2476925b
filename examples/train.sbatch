#!/bin/bash
# sbatch train.sbatch train.py [ARGUMENTS...]
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Every node must see this folder. After a failed rank, the job leaves a file `again` in it.
export LIGHTNING_RESILIENCE_LOOP="$PWD/.resilience-$SLURM_JOB_ID"

while true; do
    # The other ranks must outlive a failed one, in order to save.
    srun --kill-on-bad-exit=0 --wait=0 python "$@"
    status=$?
    rm "$LIGHTNING_RESILIENCE_LOOP/again" 2>/dev/null || break
done
[ "$status" -eq 0 ] && rm -rf "$LIGHTNING_RESILIENCE_LOOP"
exit "$status"
