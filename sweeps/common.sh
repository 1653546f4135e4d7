# Shared by the scripts in this folder. DOMAINBED_DIR is the checkout; LAUNCHER is parallel, slurm or local.
set -euo pipefail

checkout=${DOMAINBED_DIR:-$HOME/DomainBed}
if [ ! -f "$checkout/domainbed/algorithms.py" ]; then
    echo "There is no DomainBed in $checkout. Clone it there, or set DOMAINBED_DIR." >&2
    exit 2
fi
checkout=$(cd "$checkout" && pwd)
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
launcher=${LAUNCHER:-parallel}

# sweep OUTPUT_DIR [flags]: launch the jobs that have not been launched, then print the tables.
sweep() {
    if [ -d "$1" ] && [ "$launcher" != slurm ]; then # DomainBed would not repeat the jobs that an interruption cut short
        python -m domainbed.scripts.sweep delete_incomplete --command_launcher "$launcher" --output_dir "$@"
    fi
    python -m domainbed.scripts.sweep launch --command_launcher "$launcher" --output_dir "$@"
    case $launcher in
        parallel | local) python -m domainbed.scripts.collect_results --input_dir "$1" ;;
        *) echo "When the jobs have finished, run: daerm report $1" ;;
    esac
}

# paper DATASET DATA_DIR OUTPUT_DIR [flags]: 20 draws by 8 trials, with the baselines, on the paper's
# backbone: ResNet-50 with torchvision's ILSVRC12 weights and frozen batch-norm statistics.
# The paper's Table 1 is the table by leave-one-domain-out selection. docs/sweeps.md has the cost.
paper() {
    sweep "${3:?Usage: $0 DATA_DIR OUTPUT_DIR}" \
        --datasets "$1" --data_dir "$2" --algorithms ERM MMD CORAL DAERM DAMMD DACORAL \
        --n_hparams 20 --n_trials 8 \
        --hparams '{"resnet18": false, "resnet50_augmix": false, "freeze_bn": true}' "${@:4}"
}
