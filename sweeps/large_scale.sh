#!/usr/bin/env bash
# Trains the baselines and our algorithms in turn under torchrun, on this machine or, through sbatch, on several.
# Usage: [sbatch --nodes N] sweeps/large_scale.sh CONFIG MANIFEST OUTPUT_DIR [more flags for daerm train]
# RANKS is the number of processes per node (default: one per GPU). ALGORITHMS narrows the list.
# Run it again to continue after an interruption; a requeued job does that by itself.
#SBATCH --job-name=daerm
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

output=${3:?Usage: large_scale.sh CONFIG MANIFEST OUTPUT_DIR}
torchrun=(python -m torch.distributed.run --nproc_per_node "${RANKS:-gpu}")
if [ -n "${SLURM_JOB_ID:-}" ]; then
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    torchrun=(srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_ON_NODE" "${torchrun[@]}"
        --nnodes "$SLURM_JOB_NUM_NODES" --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID"
        --rdzv_endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))")
else
    torchrun+=(--standalone)
fi

for algorithm in ${ALGORITHMS:-ERM MMD CORAL DAERM DAMMD DACORAL DAERMPlus}; do
    [ -e "$output/$algorithm/done" ] || "${torchrun[@]}" -m domainbed_daerm train "$2" \
        --config "$1" --algorithm "$algorithm" --output_dir "$output/$algorithm" "${@:4}"
done
python -m domainbed_daerm report "$output"
