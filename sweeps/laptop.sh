#!/usr/bin/env bash
# A sweep for a laptop: ERM and our five algorithms on RotatedDigits, each of the 12 angles held out in turn.
# Usage: sweeps/laptop.sh OUTPUT_DIR [more flags for DomainBed's sweep]
source "$(dirname "$0")/common.sh"

sweep "${1:?Usage: $0 OUTPUT_DIR}" \
    --datasets RotatedDigits --algorithms ERM DAERM DAMMD DACORAL DAERMPlus DAMatch \
    --n_hparams 1 --n_trials 1 --single_test_envs --data_dir unused --skip_confirmation "${@:2}"
