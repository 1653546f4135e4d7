#!/usr/bin/env bash
# Fine-tunes a ResNet-18 on PACS until validation is flat. It needs no DomainBed. JOBS runs share the machine.
# After an interruption, the same command goes on. docs/results.md has the table and the time that it takes.
# Usage: [JOBS=12] sweeps/resnet18.sh PACS_DIR OUTPUT_DIR [more flags for daerm train]
set -euo pipefail

data=${1:-}
output=${2:?Usage: $0 PACS_DIR OUTPUT_DIR}
more_flags=("${@:3}")
settings='{"image_size": 112, "batch_size": 32, "lr": 2e-4, "fast": true, "eval_train_points": 16}'
mkdir -p "$output"

# train NAME ALGORITHM MORE_SETTINGS: one run, with the current $trial and $domain. All runs of a trial share their seed.
train() {
    local folder=$output/$1-$domain-$trial
    if [ -f "$folder/done" ]; then
        return
    fi
    while [ "$(jobs -pr | wc -l)" -ge "${JOBS:-1}" ]; do
        sleep 0.2
    done
    echo "Training $folder"
    daerm train "$data" --algorithm "$2" --test_envs "$domain" --trial_seed "$trial" --seed "$trial" \
        --steps 1501 --checkpoint_freq 100 --hparams "$settings" --hparams "$3" --output_dir "$folder" \
        ${more_flags[@]+"${more_flags[@]}"} >"$folder.log" 2>&1 &
    started+=("$folder")
}

started=()
for trial in 0 1 2; do
    for domain in art_painting cartoon photo sketch; do
        train erm ERM '{}'
        train control DAControl '{}'
        # As in the paper, pretraining has a fifth as many steps as the main phase.
        train daerm DAERM '{"proto_steps": 300}'
        train damatch DAMatch '{}'
        # This has DAMatch's averaging and calibration, and no prototype.
        train calibrated-erm ERM '{"weight_average": true, "average_power": 1, "calibrate": "auto"}'
    done
done
wait
for folder in ${started[@]+"${started[@]}"}; do
    if [ ! -f "$folder/done" ]; then
        echo "$folder has failed. See $folder.log" >&2
        exit 1
    fi
done
daerm report "$output" --selection training-domain --plots "$output"
