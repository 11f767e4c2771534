#!/usr/bin/env bash
# slurm.sh SHARDS OPTION...: runs `attncheck run OPTION...` as a Slurm array with a GPU for each shard, waits, and
# exits with the status of the whole run. The nodes must share this folder.
set -euo pipefail

shards=$1
shift
results=$(mktemp -d attncheck-results-XXXXXX) # a new folder, so that no earlier run's shard is merged

# The merged run decides. A shard that stops early leaves an incomplete report or none, and merge says so.
sbatch --wait --array="0-$((shards - 1))" --gpus=1 --time=30 --output="$results/shard-%a.log" /dev/stdin \
  "$shards" "$results" "$@" <<'JOB' || true
#!/usr/bin/env bash
exec attncheck run "${@:3}" --shard "$SLURM_ARRAY_TASK_ID/$1" --json "$2/shard-$SLURM_ARRAY_TASK_ID.json" --out "$2/failures"
JOB

echo "The results are in $results"
attncheck merge "$results"/shard-*.json --json "$results/all.json" --junit "$results/all.xml" --html "$results/all.html"
