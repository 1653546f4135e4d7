#!/usr/bin/env bash
# Fine-tunes a ResNet-18 on PACS, at a size that a CPU can afford. It needs no DomainBed.
# After an interruption, the same command goes on. docs/results.md has the table and the time that it takes.
# Usage: sweeps/resnet18.sh PACS_DIR OUTPUT_DIR
set -euo pipefail

data=${1:-}
output=${2:?Usage: $0 PACS_DIR OUTPUT_DIR}
settings='{"image_size": 96, "batch_size": 16, "lr": 3e-4, "fast": true, "bf16": true, "eval_train_points": 16}'

# train NAME ALGORITHM MORE_SETTINGS: one run, with the current $trial and $domain. All runs of a trial share their seed.
train() {
    local folder=$output/$1-$domain-$trial
    if [ ! -f "$folder/done" ]; then
        daerm train "$data" --algorithm "$2" --test_envs "$domain" --trial_seed "$trial" --seed "$trial" \
            --steps 101 --checkpoint_freq 100 --hparams "$settings" --hparams "$3" --output_dir "$folder"
    fi
}

for trial in 0 1 2; do
    for domain in art_painting cartoon photo sketch; do
        train erm ERM '{}'
        # As in the paper, pretraining has a fifth as many steps as the main phase.
        train daerm DAERM '{"proto_steps": 20}'
        train damatch DAMatch '{}'
        # This has DAMatch's averaging and calibration, and no prototype.
        train calibrated-erm ERM '{"weight_average": true, "average_power": 1, "calibrate": "auto"}'
    done
done
daerm report "$output" --selection training-domain --baseline ERM
