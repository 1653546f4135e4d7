#!/usr/bin/env bash
# Leave-one-domain-out tables on the frozen DINOv2-small features of PACS and Office-31. It needs no GPU.
# After an interruption, the same command goes on. docs/results.md has the tables and the time that they take.
# Usage: sweeps/dinov2.sh PACS_DIR OFFICE31_DIR OUTPUT_DIR [more flags for DomainBed's sweep]
source "$(dirname "$0")/common.sh"

output=${3:?Usage: $0 PACS_DIR OFFICE31_DIR OUTPUT_DIR}
more_flags=("${@:4}")
mkdir -p "$output"
# The datasets' names and the cached pretrainings stay with this sweep, and cannot clash with your own.
DAERM_HOME=$(cd "$output" && pwd)/home
export DAERM_HOME

# add_features NAME IMAGE_DIR: run the backbone once, and give its features a name that DomainBed knows.
add_features() {
    if [ ! -f "$output/$1.npz" ]; then
        daerm features "$2" --backbone transformers:facebook/dinov2-small --image_size 224 --output "$output/$1.npz"
    fi
    # Pruning can rank the draws only at an evaluation, so short jobs need frequent ones.
    daerm dataset add "$1" "$output/$1.npz" --checkpoint_freq 25
}

# pruned_sweep SELECTION FOLDER [flags]: DomainBed's 20 draws and 3 trials, pruned by that selection method.
pruned_sweep() {
    DAERM_PRUNE=$1 sweep "$output/$2" \
        --n_hparams 20 --n_trials 3 --steps 301 --data_dir unused --skip_confirmation \
        "${@:3}" ${more_flags[@]+"${more_flags[@]}"}
}

add_features PACSDINOv2 "$1"
add_features OfficeDINOv2 "$2"

# No selection method reads the training domains' `in` splits, so only a sample of them is scored.
settings='{"eval_train_points": 64}'
probe_settings='{"eval_train_points": 64, "mlp_depth": 1}'

for dataset in OfficeDINOv2 PACSDINOv2; do
    pruned_sweep training-domain main --datasets "$dataset" --single_test_envs --hparams "$settings" \
        --algorithms ERM MMD CORAL DAERM DAMMD DACORAL DAMatch
done
# The probe is ERM with other settings. In the same folder, collect_results would pool the two.
pruned_sweep training-domain probe --datasets PACSDINOv2 OfficeDINOv2 --single_test_envs --hparams "$probe_settings" \
    --algorithms ERM
# This selection also holds out each pair of domains. That is many more jobs, so they get half the steps.
pruned_sweep leave-one-out leave-one-out --datasets PACSDINOv2 --hparams "$settings" --steps 151 \
    --algorithms ERM DAERM DAMatch

daerm report "$output/main" "$output/probe"
daerm report "$output/leave-one-out"
