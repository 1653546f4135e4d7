"""A user's own algorithm."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import TINY, code_blocks, flipping_domains, records_of, save_npz

import domainbed_daerm
from domainbed_daerm import DAERM, DaermError, DAERMPlus, Setting, load, register_algorithm
from domainbed_daerm.core import extensions
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.storage.files import cache_folder
from domainbed_daerm.variants import registry

DOMAINS = flipping_domains([0, 1, 0, 1])
EXAMPLE = code_blocks("docs/python.md", "An algorithm of your own")[0]


def numbers(run):
    return [{key: value for key, value in record.items() if key != "args"} for record in records_of(run)]


@pytest.fixture
def loop_train(daerm, tmp_path):
    def run(name, *flags, hparams=TINY, code=0):
        data, folder = save_npz(tmp_path / "d.npz", DOMAINS), tmp_path / "loop" / name
        options = ["--test_envs", 0, "--steps", 6, "--hparams", hparams, "--output_dir", folder, "--overwrite"]
        printed = daerm("train", data, "--algorithm", name, *options, *flags, code=code)
        return printed if code else folder

    return run


@pytest.mark.parametrize("parent", ["DAERMPlus", "DACORAL"])
def test_an_empty_subclass_gives_its_parents_records(stock_train, loop_train, parent):
    register_algorithm(type("DAMine", (getattr(domainbed_daerm, parent),), {}))
    given = {"mlp_width": 8, "proto_dim": 4} | ({"proto_steps": 3} if parent == "DACORAL" else {})
    mine, theirs = (stock_train(DOMAINS, name, given, seed=5, hparams_seed=2) for name in ("DAMine", parent))
    assert numbers(mine) == numbers(theirs) and load(mine).algorithm == "DAMine"
    mine, theirs = (loop_train(name, "--seed", 5, "--hparams_seed", 2, hparams=given) for name in ("DAMine", parent))
    assert numbers(mine) == numbers(theirs) and load(mine).algorithm == "DAMine"


@pytest.mark.parametrize("parent", ["the package's", "DomainBed's copy"])
def test_a_subclass_put_into_domainbed_by_hand_gets_the_full_protocol(stock_train, domainbed, parent):
    base = DAERMPlus if parent == "the package's" else domainbed.algorithms.DAERMPlus
    domainbed.algorithms.ByHand = type("ByHand", (base,), {})
    assert numbers(stock_train(DOMAINS, "ByHand", {"lr": 0.01})) == numbers(
        stock_train(DOMAINS, "DAERMPlus", {"lr": 0.01})
    )


def test_one_that_escapes_the_bridge_stops(stock_train, domainbed, monkeypatch):
    monkeypatch.setattr(domainbed.algorithms, "get_algorithm_class", lambda name: DAERM)
    with pytest.raises(DaermError, match="get_algorithm_class"), pytest.warns(UserWarning, match="by hand"):
        stock_train(DOMAINS, "DAERM", TINY)


def test_own_defaults_ranges_and_layers_reach_both_drivers_alike(stock_train, loop_train, domainbed):
    @register_algorithm
    class DAMine(DAERM):
        defaults, small_defaults = {"lr": 0.002, "proto_points": 9}, {"proto_steps": 2}
        own_settings = {"proto_pull": Setting(0.5, ge=0, draw=lambda rng: rng.uniform(2, 3))}

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.target = torch.nn.Parameter(torch.zeros(()))

        def extra_losses(self, outputs):
            return {"pull": (self.hparams["proto_pull"], (self.target - 1).square())}

    given = {"mlp_width": 8, "mlp_depth": 2, "mlp_dropout": 0}
    for draw in (0, 3):
        stock = stock_train("RotatedDigits", "DAMine", given, hparams_seed=draw)
        ours, theirs = (records_of(run) for run in (loop_train("DAMine", "--hparams_seed", draw, hparams=given), stock))
        names = ["lr", "proto_points", "proto_steps", "proto_pull"]
        values = [theirs[0]["hparams"][name] for name in names]
        assert values == [ours[0]["hparams"][name] for name in names]
        assert values == [0.002, 9, 2, 0.5] if draw == 0 else values[0] != 0.002 and 2 <= values[3] <= 3
        assert ours[0]["pull"] == theirs[0]["pull"] == 1 > max(ours[-1]["pull"], theirs[-1]["pull"])
        assert load(stock).trained.target == read_torch_file(stock / "model.pkl")["model_dict"]["target"] > 0
    stock_train(DOMAINS, "DAERM", TINY | {"proto_pull": 1})  # one --hparams serves a whole sweep
    assert "proto_pull must be a number >= 0" in loop_train("DAMine", hparams={"proto_pull": -1}, code=2)
    with pytest.raises(DaermError, match="Did you mean 'proto_pull'"):
        stock_train(DOMAINS, "DAMine", {"proto_pul": 1})


def test_faulty_classes_are_refused_with_the_cause(stock_train, loop_train, domainbed):
    for kind, message in (
        (type("Typo", (DAERM,), {"defaults": {"proto_step": 1}}), "Did you mean 'proto_steps'"),
        (type("Range", (DAERM,), {"small_defaults": {"proto_steps": -1}}), "must be an integer >= 0"),
        (type("DAMMD", (DAERM,), {}), "already has an algorithm DAMMD"),
        (torch.nn.Linear, "Derive it from"),
    ):
        with pytest.raises(DaermError, match=message):
            register_algorithm(kind)
    register_algorithm(type("IRM", (DAERM,), {}))
    with pytest.raises(DaermError, match="Both DomainBed and"):
        stock_train(DOMAINS, "IRM", TINY)
    register_algorithm(type("Own", (DAERM,), {"update": lambda self, *a: DAERM.update(self, *a) | {"mine": 1.0}}))
    assert records_of(stock_train(DOMAINS, "Own", TINY))[-1]["mine"] == 1
    assert "overrides update()" in loop_train("Own", code=2)


def test_a_model_file_names_a_missing_algorithm_and_imports_nothing(loop_train, tmp_path, monkeypatch):
    (tmp_path / "confident.py").write_text(EXAMPLE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with monkeypatch.context() as patch:
        patch.setenv("DAERM_IMPORT", str(tmp_path / "confident.py"))
        run = loop_train("DAConfident")
        assert load(run).algorithm == "DAConfident"
        patch.setenv("DAERM_IMPORT", "no_such_module")
        assert "Cannot import no_such_module" in loop_train("DAERM", code=2)
    del registry._registered["DAConfident"], sys.modules["confident"]
    with pytest.raises(DaermError, match=r"'DAConfident'.*DAERM_IMPORT"):
        load(run)
    assert "confident" not in sys.modules


def test_an_entry_point_is_imported(loop_train, tmp_path, monkeypatch):
    (tmp_path / "pointed.py").write_text(EXAMPLE)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[domainbed_daerm.algorithms]\nmine = pointed\n")
    monkeypatch.syspath_prepend(tmp_path)
    extensions._import_once.cache_clear()
    assert "entropy" in records_of(loop_train("DAConfident"))[0]


def test_the_docs_example_runs_in_the_stock_sweep_and_the_report(domainbed, daerm, tmp_path):
    assert len(EXAMPLE.splitlines()) <= 15
    (tmp_path / "confident.py").write_text(EXAMPLE + "from domainbed.algorithms import DAERM\n")
    daerm("dataset", "add", "Flips", save_npz(tmp_path / "flips.npz", DOMAINS[:3]))

    def python(*words):
        environment = {**os.environ, "DAERM_IMPORT": "confident"}
        result = subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    options = "--datasets Flips --algorithms ERM DAConfident --n_hparams 2 --n_trials 1 --steps 3 --single_test_envs"
    options += " --data_dir . --output_dir sweep --command_launcher parallel --skip_confirmation"
    python("domainbed.scripts.sweep", "launch", *options.split(), "--hparams", json.dumps({"mlp_width": 8}))
    records = [records_of(done.parent)[-1] for done in tmp_path.glob("sweep/*/done")]
    mine = [record for record in records if record["args"]["algorithm"] == "DAConfident"]
    assert len(mine) == 6 and all(0 < r["entropy"] < 0.7 and r["hparams"]["proto_redraw"] == 16 for r in mine)
    assert len({record["hparams"]["entropy_weight"] for record in mine}) == 2
    assert re.search(r"Flips +DAConfident +ERM +-?\d", python("domainbed_daerm", "report", "sweep"))


def test_a_subclass_keeps_its_own_backbone_search_and_pretraining(stock_train, domainbed):
    @register_algorithm
    class DAMine(domainbed_daerm.DAMMD):
        baseline = "DAMMD"

        def make_backbone(self, settings):
            layer = torch.nn.Linear(8, 12)
            layer.n_outputs = 12
            return layer

    run = stock_train(DOMAINS, "DAMine", TINY, hparams_seed=1)
    assert load(run).trained.network.featurizer.out_features == 12 and not list(cache_folder().glob("*.safetensors"))
    stock = domainbed.hparams_registry.random_hparams("MMD", "PACS", domainbed.lib.misc.seed_hash(1, 0))
    assert records_of(run)[0]["hparams"]["mmd_gamma"] == stock["mmd_gamma"]
