"""Algorithms that are not ours in disguise: each documented hook, from training to `evaluate`."""

import copy
import csv
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, TINY, assert_same_tensors, code_blocks, flipping_domains, prepared, records_of, save_npz
from torch import nn

from domainbed_daerm import DAERM, ERM, DAMatch, load, register_algorithm
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.storage.upgrades import upgrade_state
from domainbed_daerm.training.runs import RunFolder
from domainbed_daerm.variants.registry import find_algorithm

DOMAINS = flipping_domains([0, 0, 1, 0], size=300)
BATCHES = [(x[:16], y[:16]) for x, y in (domain.tensors for domain in DOMAINS[1:])]
USERS_ALGORITHMS = (ROOT / "tests/algorithms/users_algorithms.py").read_text(encoding="utf-8")
EXAMPLES = [code_blocks("docs/python.md", "An algorithm of your own")[0], USERS_ALGORITHMS]


class CosineHead(nn.Linear):
    def forward(self, features):
        return 10 * F.normalize(features) @ F.normalize(self.weight).T + 0 * self.bias


@pytest.fixture
def train(daerm, tmp_path):
    def run(name, hparams=TINY, folder="run", code=0):
        options = ["--test_envs", 0, "--steps", 12, "--checkpoint_freq", 4, "--hparams", hparams]
        data = save_npz(tmp_path / "d.npz", DOMAINS)
        printed = daerm("train", data, "--algorithm", name, *options, "--output_dir", tmp_path / folder, code=code)
        return printed if code else tmp_path / folder

    return run


def assert_evaluate_repeats_training(daerm, run):
    daerm("evaluate", run, run.parent / "d.npz", "--test_envs", 0, "--output", run / "scores.csv")
    first_row = next(csv.DictReader((run / "scores.csv").read_text().splitlines()))
    selected = max(records_of(run), key=lambda record: record["val_acc"])
    assert float(first_row["accuracy"]) == pytest.approx(selected["test_acc"], abs=1e-4)


@pytest.mark.parametrize("how", ["make_head", "in __init__"])
def test_another_head_is_trained_averaged_and_stored(train, daerm, how):
    class ByHook(DAERM):
        def make_head(self, width):
            return CosineHead(width, self.num_classes)

    class Swapped(DAERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.network.classifier = CosineHead(32, 2)

    kind = register_algorithm(ByHook if how == "make_head" else Swapped)
    assert type(kind((8,), 2, 3, TINY).average.network.classifier) is CosineHead
    assert_evaluate_repeats_training(daerm, train(kind.name))
    assert "output of a torch.nn.Linear" in train(kind.name, TINY | {"calibrate": "classes"}, "refused", code=2)


@pytest.mark.parametrize("parent", [ERM, DAMatch])
def test_an_overridden_adapt_serves_every_command(train, stock_train, daerm, tmp_path, parent):
    @register_algorithm
    class Shifted(parent):
        def adapt(self, unlabelled):
            predict = super().adapt(unlabelled)
            mean = torch.cat(list(unlabelled)).mean(0)
            return lambda x: predict(x - mean + 1)

    run = train("Shifted")
    assert_evaluate_repeats_training(daerm, run)
    assert records_of(run)[-1]["test_acc"] != records_of(train(parent.name, folder="parent"))[-1]["test_acc"]
    site = save_npz(tmp_path / "site.npz", DOMAINS[:1])
    daerm("predict", run, site, "--output", tmp_path / "p.csv")
    if parent is ERM and hasattr(torch, "export"):
        assert "within" in daerm("export", run, "--support", site, "--output", tmp_path / "m.pt2")
    assert load(stock_train(DOMAINS, "Shifted", TINY)).adapt(BATCHES[0][0])(BATCHES[0][0]).shape == (16, 2)


@pytest.mark.parametrize("blending", [0, 1])
def test_outputs_have_each_rows_label(blending):
    seen = []

    class Watching(ERM):
        def extra_losses(self, outputs):
            seen.append(outputs)
            return {}

    # An input's value is its label, so a blend lies nearer to the label with the larger share.
    minibatches = [(torch.full((4, 1), float(label)), torch.full((4,), label)) for label in (0, 1)]
    algorithm = Watching((1,), 2, 2, {"virtual_domains": blending})
    for _ in range(6):
        algorithm.update(minibatches)
    for outputs in seen:
        assert torch.equal(outputs.labels, outputs.batch.x[:, 0].round().long())


def test_the_main_optimiser_leaves_the_parameters_of_another_alone():
    class Adversarial(ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.critic = nn.Linear(32, 1)
            self.probe = nn.Linear(32, 1)
            self.optimizers = {"critic": torch.optim.Adam(self.critic.parameters())}

        def extra_losses(self, outputs):
            features = torch.cat(outputs.features)
            return {"both": (1.0, (self.critic(features) + self.probe(features)).mean())}

    algorithm = Adversarial((8,), 2, 3, TINY)
    before = copy.deepcopy(algorithm.state_dict())
    algorithm.update(BATCHES)
    assert torch.equal(algorithm.critic.weight, before["critic.weight"])
    assert not torch.equal(algorithm.probe.weight, before["probe.weight"])


def test_an_adversary_trains_under_both_drivers_and_resumes(train, stock_train, monkeypatch):
    exec(USERS_ALGORITHMS, {"__name__": "mine"})
    whole = train("Adversarial", folder="whole")
    save = RunFolder.save

    def save_and_stop(folder, tensors, metadata):
        save(folder, tensors, metadata)
        if len(metadata["log"]["records"]) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", save_and_stop)
        train("Adversarial", code=130)
    assert records_of(train("Adversarial")) == records_of(whole)
    assert "adversary" in records_of(stock_train(DOMAINS, "Adversarial", TINY))[-1]


def test_every_documented_algorithm_trains_and_evaluates(train, daerm):
    for example in EXAMPLES:
        exec(example, {"__name__": "mine"})
        for name in re.findall(r"register_algorithm\nclass (\w+)", example):
            assert_evaluate_repeats_training(daerm, train(find_algorithm(name).name, folder=name))


def test_taking_the_state_runs_no_network():
    images = [(torch.rand(4, 3, 32, 32) + level, torch.arange(4) % 2) for level in range(2)]
    algorithm = prepared(DAMatch((3, 32, 32), 2, 2, {"proto_steps": 0}), [x for x, _ in images])
    algorithm.update(images)
    calls = []
    with nn.modules.module.register_module_forward_pre_hook(lambda *call: calls.append(call)):
        algorithm.state_dict()
    assert calls == []


def test_a_model_that_was_trained_by_hand_keeps_its_moments():
    images = [(torch.rand(4, 3, 32, 32) + level, torch.arange(4) % 2) for level in range(2)]
    trained, reloaded = (ERM((3, 32, 32), 2, 2, {"calibrate": "moments"}) for _ in range(2))
    trained.update(images)
    reloaded.load_state_dict(trained.state_dict())
    x = 3 * images[0][0]
    torch.testing.assert_close(reloaded.eval().predict(x), trained.eval().predict(x))
    assert not torch.allclose(reloaded.predict(x), reloaded.unadapted()(x), atol=1e-3)


@pytest.mark.parametrize("file", ["v1/DACORAL.pkl", "v1/DAERMPlus.pkl", "v2/DAMatch.pkl"])
def test_an_earlier_releases_model_pkl_reloads_the_usual_way(file):
    saved = read_torch_file(ROOT / "tests/fixtures" / file)
    arguments = [saved[f"model_{key}"] for key in ("input_shape", "num_classes", "num_domains", "hparams")]
    algorithm = find_algorithm(saved["args"]["algorithm"])(*arguments)
    algorithm.load_state_dict(saved["model_dict"])
    x = torch.randn(30, *algorithm.input_shape)
    with pytest.warns(UserWarning, match="by hand"):
        logits = algorithm.eval().predict(x)
    torch.testing.assert_close(
        logits, load(ROOT / "tests/fixtures" / file).adapt(x, "support")(x), atol=1e-4, rtol=1e-4
    )

    todays = algorithm.state_dict()
    upgrade_state(todays)
    assert_same_tensors(todays, algorithm.state_dict())
