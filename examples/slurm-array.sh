#!/usr/bin/env bash
# Submit one job for each participant, then a group job that waits for them all.
# Usage: slurm-array.sh BIDS_DIR OUTPUT_DIR [group options]
# For a container: CONNECTOMAP="singularity run --cleanenv connectomap.sif" slurm-array.sh ...
set -euo pipefail
bids=$(realpath "$1") output=$(realpath --canonicalize-missing "$2")
shift 2
export CONNECTOMAP=${CONNECTOMAP:-connectomap}
resources=(--cpus-per-task=2 --mem=6G --time=1:00:00)
participants=("$bids"/sub-*/)

array=$(sbatch --parsable "${resources[@]}" --array="0-$((${#participants[@]} - 1))" \
    /dev/stdin "$bids" "$output" <<'JOB'
#!/usr/bin/env bash
participants=("$1"/sub-*/)
participant=$(basename "${participants[$SLURM_ARRAY_TASK_ID]}")
$CONNECTOMAP "$1" "$2" participant --participant-label "$participant" \
    --nprocs "$SLURM_CPUS_PER_TASK" ${SLURM_MEM_PER_NODE:+--mem "$SLURM_MEM_PER_NODE"}
JOB
)

# afterany: a failed participant is listed in the group report, and does not block the group job.
sbatch --parsable "${resources[@]}" --dependency="afterany:${array%%;*}" \
    /dev/stdin "$bids" "$output" "$@" <<'JOB'
#!/usr/bin/env bash
$CONNECTOMAP "$1" "$2" group \
    --nprocs "$SLURM_CPUS_PER_TASK" ${SLURM_MEM_PER_NODE:+--mem "$SLURM_MEM_PER_NODE"} "${@:3}"
JOB
