import importlib
import json

import numpy as np
import pytest
import torch
from helpers import ADAPTIVE, ALGORITHMS, TINY, flipping_domains, image_tree, python, records_of, save_npz

from domainbed_daerm import register
from domainbed_daerm.core.seeding import seed_of
from domainbed_daerm.data.splits import holdout


@pytest.mark.parametrize("disabled, finders", [("", 1), ("1", 0)])
def test_starting_python_loads_only_the_hook(tmp_path, disabled, finders):
    code = "import sys; print(sum('Daerm' in repr(f) for f in sys.meta_path), *sys.modules)"
    count, *modules = python("-c", code, cwd=tmp_path, DAERM_DISABLE=disabled).stdout.split()
    assert int(count) == finders and "_domainbed_daerm_hook" in modules
    assert not {"domainbed_daerm", "torch", "numpy"} & set(modules)


def test_the_hook_is_silent_when_the_package_has_moved(domainbed, tmp_path):
    code = (
        "import sys; sys.modules['domainbed_daerm'] = None; import domainbed.command_launchers as c; print(*c.REGISTRY)"
    )
    result = python("-c", code, cwd=tmp_path)
    assert "parallel" not in result.stdout and "local" in result.stdout and "daerm" not in result.stderr


def test_other_algorithms_records_do_not_change(domainbed, tmp_path):
    # One process each way, since start-up is most of the time.
    code = """if True:
        import runpy, sys
        from domainbed import algorithms, datasets
        assert ('DAERM' in algorithms.ALGORITHMS) == (sys.argv[1] == 'on')
        datasets.Debug28.N_WORKERS, folder = 0, sys.argv[1]
        for name in ('ERM', 'CORAL', 'Mixup'):
            sys.argv = ['train', '--dataset', 'Debug28', '--algorithm', name, '--steps', '4', '--checkpoint_freq', '2',
                        '--hparams_seed', '3', '--hparams', '{"batch_size": 4}', '--output_dir', f'{folder}/{name}']
            runpy.run_module('domainbed.scripts.train', run_name='__main__', alter_sys=True)
    """
    python("-c", code, "on", cwd=tmp_path)
    python("-c", code, "off", cwd=tmp_path, DAERM_DISABLE="1")
    for name in ("ERM", "CORAL", "Mixup"):
        assert records_of(tmp_path / "on" / name) == records_of(tmp_path / "off" / name)


def test_registering_twice_changes_nothing(domainbed):
    before = list(domainbed.algorithms.ALGORITHMS), list(domainbed.datasets.DATASETS), domainbed.lib.misc.accuracy
    register()
    assert before == (domainbed.algorithms.ALGORITHMS, domainbed.datasets.DATASETS, domainbed.lib.misc.accuracy)


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize("dataset, like", [("PACS",) * 2, ("DomainNet",) * 2, ("RotatedDigits", "RotatedMNIST")])
def test_draws_equal_the_baselines(domainbed, name, dataset, like):
    registry = domainbed.hparams_registry
    for seed in range(5):
        stock = {
            key: draw for key, (_, draw) in registry._hparams.__wrapped__(ALGORITHMS[name].baseline, like, seed).items()
        }
        ours = json.loads(json.dumps(registry.random_hparams(name, dataset, seed)))
        assert stock.items() <= ours.items()
        assert ours["proto_lr"] == (1e-3 if dataset == "RotatedDigits" else 1e-6)


@pytest.mark.parametrize("small, dataset", [(True, "RotatedMNIST"), (False, "PACS")])
def test_our_protocol_equals_domainbeds(domainbed, small, dataset):
    misc = domainbed.lib.misc
    for trial, number in np.ndindex(3, 4):
        stock = domainbed.hparams_registry.random_hparams("MMD", dataset, misc.seed_hash(number + 1, trial))
        drawn = ALGORITHMS["MMD"].drawn_hparams(not small, seed_of(number + 1, trial))
        assert len(drawn) == 5 and drawn.items() <= stock.items()
        out_split, in_split = misc.split_dataset(range(417), int(417 * 0.2), misc.seed_hash(trial, number))
        assert [rows.tolist() for rows in holdout(417, 0.2, trial, number)] == [in_split.keys, out_split.keys]


@pytest.mark.parametrize(
    "name, hparams", [("DANN", {}), ("MTL", {}), ("ARM", {"digits_as_images": True, "batch_size": 2})]
)
def test_domainbeds_algorithms_run_on_rotated_digits(domainbed, name, hparams):
    hparams = domainbed.hparams_registry.default_hparams(name, "RotatedDigits") | hparams
    dataset = domainbed.datasets.RotatedDigits(None, [0], hparams)
    algorithm = domainbed.algorithms.get_algorithm_class(name)(dataset.input_shape, 10, 2, hparams)
    batches = [next(iter(torch.utils.data.DataLoader(dataset[env], 2))) for env in (1, 2)]
    assert all(np.isfinite(list(algorithm.update(batches).values())))
    assert dataset.input_shape == ((1, 28, 28) if name == "ARM" else (196,)) and hparams["lr"] == 1e-3


def test_an_added_image_dataset_has_one_class_list(domainbed, daerm, stock_train, tmp_path, monkeypatch):
    monkeypatch.setenv("DAERM_WORKERS", "0")  # in this process, each worker would take 5 s to collect
    image_tree(tmp_path / "data")
    for path in (tmp_path / "data/b/dark").iterdir():
        path.unlink()
    daerm("dataset", "add", "Sites", tmp_path / "data")
    monkeypatch.setattr(domainbed.datasets, "DATASETS", [])
    importlib.import_module("domainbed_daerm.plugin.datasets").extend(domainbed.datasets)
    assert {label for _, label in domainbed.datasets.Sites(None, [0], {})[1]} == {1}
    run = stock_train("Sites", hparams={"proto_steps": 0, "proto_scale": 0, "batch_size": 4}, steps=30)
    daerm("predict", run, tmp_path / "data/a", "--output", tmp_path / "out.csv")
    labels = [line.split(",")[1] for line in (tmp_path / "out.csv").read_text().splitlines()[1:]]
    assert labels == ["dark"] * 5 + ["light"] * 5


def test_the_stock_sweep_fills_the_tables_with_either_launcher(domainbed, daerm, tmp_path):
    daerm("dataset", "add", "Flips", save_npz(tmp_path / "flips.npz", flipping_domains([0, 1, 0])))

    def sweep(launcher, *more):
        options = ["--datasets", "Flips", "--n_hparams", 1, "--n_trials", 1, "--steps", 5, "--data_dir", "."]
        options += ["--hparams", json.dumps(TINY), "--output_dir", tmp_path / launcher]
        options += ["--command_launcher", launcher, "--skip_confirmation"]
        python("-m", "domainbed.scripts.sweep", "launch", *options, *more, DAERM_JOBS="2", OMP_NUM_THREADS="1")

    sweep("parallel", "--algorithms", "ERM", "DAERM", "DAMMD", "DACORAL")
    ours = tmp_path / "parallel/ours"
    daerm("train", "Flips", "--algorithm", "DAERMPlus", "--test_envs", 1, "--steps", 2, "--output_dir", ours)
    lines = python("-m", "domainbed.scripts.collect_results", "--input_dir", tmp_path / "parallel").stdout.splitlines()
    rows = [line.split() for line in lines if line.startswith(("ERM ", "DAERM ", "DAMMD ", "DACORAL "))]
    assert len(rows) == 4 * 6 and not any("X" in row for row in rows)
    assert any(line.split()[:2] == ["DAERMPlus", "X"] and "+/-" in line for line in lines)

    # `local` costs a start-up per job, so leave it just one.
    theirs = {path.parent.name: path.parent for path in (tmp_path / "parallel").glob("*/launcher.log")}
    chosen = next(name for name, run in sorted(theirs.items()) if "proto_acc" in records_of(run)[0])
    for name in theirs.keys() - {chosen}:
        (tmp_path / "local" / name).mkdir(parents=True)
    sweep("local", "--algorithms", "ERM", "DAERM", "DAMMD", "DACORAL")
    for a, b in zip(records_of(tmp_path / "local" / chosen), records_of(theirs[chosen]), strict=True):
        assert (a.pop("args"), a.pop("hparams")) == (b.pop("args"), b.pop("hparams"))
        assert a == pytest.approx(b, abs=1e-4)
