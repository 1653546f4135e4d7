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
    daerm dataset add "$1" "$output/$1.npz" --checkpoint_freq 50
}

# rows FOLDER SETTINGS ALGORITHM...: sweep these algorithms on both datasets, in 5 draws and 3 trials.
rows() {
    # DomainBed would draw batches of up to 512 for a small network, at several times the cost. 32 is its size for PACS.
    # No selection method reads the training domains' `in` splits, so only a sample of them is scored.
    local flags=(
        --hparams "{\"batch_size\": 32, \"eval_train_points\": 64${2:+, $2}}" --algorithms "${@:3}"
        --n_hparams 5 --n_trials 3 --steps 301 --data_dir unused --skip_confirmation
        ${more_flags[@]+"${more_flags[@]}"}
    )
    # Leave-one-domain-out selection also holds out each pair of domains. Office-31 would have one left to train on.
    sweep "$output/pacs/$1" --datasets PACSDINOv2 "${flags[@]}"
    sweep "$output/office/$1" --datasets OfficeDINOv2 --single_test_envs "${flags[@]}"
}

add_features PACSDINOv2 "$1"
add_features OfficeDINOv2 "$2"

rows main '' ERM MMD CORAL DAControl DAERM DAMMD DACORAL DAMatch
# These two are ERM with other settings. In the same folder, collect_results would pool the three.
rows probe '"mlp_depth": 1' ERM
rows calibrated '"weight_average": true, "average_power": 1, "calibrate": "auto"' ERM

daerm report "$output"/pacs/*/ --selection leave-one-out
daerm report "$output"/office/*/ --selection training-domain
