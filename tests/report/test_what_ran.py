"""A table says only what ran, and pools or pairs only runs on the same data and weights."""

import importlib
import json
import re
import shutil

import numpy as np
import pytest
import scipy.stats

from domainbed_daerm.report import plots
from domainbed_daerm.report.rows import STOCK_SETTINGS
from domainbed_daerm.report.selection import TRAINING_DOMAIN, select
from domainbed_daerm.report.sweep import read_sweep


def write_runs(folder, algorithm, score, *, given=None, drawn=None, identity=None, trials=1, domains=3, **args):
    """Hold out each domain in turn. `score` is the accuracy, or a function of the trial and the test domain.

    With `data_dir` the runs are of `daerm train`, and else of DomainBed. `drawn` has each draw's settings.
    """
    args = {"dataset": "features", "algorithm": algorithm, "hparams": json.dumps(given or {}), **args}
    if "data_dir" in args:
        args["env_names"] = list("abcd"[:domains])
    for trial, draw, env in np.ndindex(trials, len(drawn or [{}]), domains):
        run = folder / f"{algorithm}-{trial}-{draw}-{env}"
        run.mkdir(parents=True)
        value = score(trial, env) if callable(score) else score
        record = {f"env{each}_{split}_acc": value for each in range(domains) for split in ("in", "out")}
        record["args"] = args | {"trial_seed": trial, "hparams_seed": draw, "test_envs": [env]}
        record |= {"step": 0, "hparams": (drawn[draw] if drawn else {}) | (given or {})}
        (run / "results.jsonl").write_text(json.dumps(record) + "\n")
        (run / "done").touch()
        if identity is not None:
            (run / "provenance.json").write_text(json.dumps({"version": 1, "identity": identity}))
    return folder


@pytest.fixture
def report(daerm):
    return lambda *words, **options: daerm("report", *words, "--selection", "training-domain", **options)


def rows_of(printed, title):
    """The cells of the first table whose title starts so, below its header."""
    if f"== {title}" not in printed:
        return []
    lines = printed.split(f"== {title}")[1].split("\n\n")[0].splitlines()[2:]
    return [re.split(r"  +", line) for line in lines if not line.startswith("Warning")]


def test_namesakes_with_different_digests_are_two_datasets(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4, data_dir="/x/weak/features.npz", identity={"data": "aa", "weights": None})
    write_runs(tmp_path, "DAMatch", 0.9, data_dir="/x/strong/features.npz", identity={"data": "bb", "weights": None})
    printed = report(tmp_path)
    assert rows_of(printed, "features (weak)") == [["ERM", *["40.0"] * 4]]
    assert rows_of(printed, "features (strong)") == [["DAMatch", *["90.0"] * 4]]
    assert "Gain" not in printed and "*" not in printed


def test_an_overwritten_file_is_told_apart_by_the_runs_folders_or_else_by_digest(report, tmp_path):
    for folder, algorithm, digest in (("old", "ERM", "a" * 64), ("new", "ERM", "b" * 64), ("new", "MMD", "c" * 64)):
        write_runs(tmp_path / folder, algorithm, 0.5, data_dir="features.npz", identity={"data": digest})
    printed = report(tmp_path / "old", *(tmp_path / "new").glob("ERM*"))
    assert "== features (old)" in printed and "== features (new)" in printed
    assert "== features (digest cccccccc)" in report(tmp_path / "new")


@pytest.mark.parametrize(
    "erm_digest, path, digest, gain",
    [
        ("aa", "/moved/features.npz", "aa", "50.0"),
        (None, "/x/features.npz", None, "50.0"),
        (None, "/x/features.npz", "aa", "50.0"),
        (None, "/other/features.npz", None, "50.0*"),
        (None, "/other/features.npz", "aa", "50.0*"),
    ],
)
def test_data_in_another_place_needs_digests_to_be_paired_unmarked(report, tmp_path, erm_digest, path, digest, gain):
    write_runs(tmp_path, "ERM", 0.4, data_dir="/x/features.npz", identity=erm_digest and {"data": erm_digest})
    write_runs(tmp_path, "DAMatch", 0.9, data_dir=path, identity={"data": digest})
    printed = report(tmp_path)
    assert rows_of(printed, "Gain")[0][3] == gain
    assert ("'/other/features.npz', '/x/features.npz'" in printed) == gain.endswith("*")


def test_one_relative_path_from_two_working_folders_is_doubted(report, tmp_path):
    for algorithm, place in (("ERM", "/weak"), ("DAMatch", "/strong")):
        for run in write_runs(tmp_path / algorithm, algorithm, 0.5, data_dir="features.npz").iterdir():
            (run / "provenance.json").write_text(json.dumps({"working_folder": place}))
    assert rows_of(report(tmp_path / "ERM", tmp_path / "DAMatch"), "Gain")[0][3] == "0.0*"


@pytest.mark.parametrize(
    "erm_digest, path, digest, gain",
    [
        (None, "a.pth", None, "50.0"),
        ("11", "copy.pth", "11", "50.0"),
        (None, "b.pth", None, "50.0*"),
        (None, "b.pth", "11", "50.0*"),
        (None, None, None, "50.0*"),
        ("11", "a.pth", "22", "50.0*"),
    ],
)
def test_a_gain_across_other_weights_is_marked(report, tmp_path, erm_digest, path, digest, gain):
    backbone = {"backbone": "resnet18"}
    write_runs(tmp_path, "ERM", 0.4, given=backbone | {"backbone_weights": "a.pth"}, identity={"weights": erm_digest})
    write_runs(tmp_path, "DAMatch", 0.9, given=backbone | {"backbone_weights": path}, identity={"weights": digest})
    printed = report(tmp_path)
    assert rows_of(printed, "Gain")[0][3] == gain
    assert ("differ in backbone_weights" in printed) == gain.endswith("*")


def test_each_set_of_weights_has_its_own_rows_and_its_own_baseline(report, tmp_path):
    given = {"backbone": "resnet18", "backbone_weights": "last.pth"}
    for digest, score in (("11", 0.2), ("22", 0.6)):
        write_runs(tmp_path / digest, "ERM", score, given=given, identity={"weights": digest})
        write_runs(tmp_path / digest, "DAMatch", score + 0.1, given=given, identity={"weights": digest})
    gains = [row[1:4] for row in rows_of(report(tmp_path / "11", tmp_path / "22"), "Gain")]
    labels = ["(backbone_weights=last.pth@11)", "(backbone_weights=last.pth@22)"]
    assert gains == [[f"DAMatch {label}", f"ERM {label}", "10.0"] for label in labels]


def test_a_backbone_from_a_classs_defaults_marks_the_gain(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4)
    write_runs(tmp_path, "DAMatch", 0.9, drawn=[{"backbone": "resnet50"}])
    assert rows_of(report(tmp_path), "Gain")[0][3] == "50.0*"


def test_a_damaged_provenance_file_costs_a_warning(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4)
    (tmp_path / "ERM-0-0-0/provenance.json").write_text("[")
    assert "provenance.json cannot be read" in report(tmp_path)


@pytest.mark.parametrize(
    "algorithm, given, args, label",
    [
        ("ERM", {"proto_steps": 5}, {}, None),
        ("ERM", {"proto_steps": 5}, {"data_dir": "d"}, None),
        ("ERM", {"irm_lambda": 5, "mmd_gamma": 2}, {}, None),
        ("ERM", {"resnet_dropout": 0.5}, {"dataset": "RotatedDigits"}, None),
        ("ERM", {"weight_average": True}, {}, None),
        ("ERM", {"weight_average": True}, {"data_dir": "d"}, "ERM (averaged)"),
        ("IRM", {"irm_lambda": 5, "proto_steps": 5}, {}, "IRM (irm_lambda=5)"),
        ("DAERM", {"mmd_gamma": 2, "proto_steps": 0, "proto_lr": 1}, {}, "DAERM (proto_steps=0)"),
        ("DACORAL", {"mmd_gamma": 2}, {}, "DACORAL (mmd_gamma=2)"),
        ("Mine", {"irm_lambda": 5}, {}, "Mine (irm_lambda=5)"),
    ],
)
def test_a_label_has_only_the_settings_that_took_effect(report, tmp_path, algorithm, given, args, label):
    write_runs(tmp_path / "main", algorithm, 0.4, **args)
    write_runs(tmp_path / "ablation", algorithm, 0.4, given=given, **args)
    printed = report(tmp_path / "main", tmp_path / "ablation")
    assert [row[0] for row in rows_of(printed, "Averages")] == [algorithm, *([label] if label else [])]
    assert "*" not in printed
    assert ("3 runs, such as" in printed) == (label is None)


@pytest.mark.parametrize(
    "fixed, listed",
    [
        ({"mlp_width": 256}, ["lr"]),
        ({}, ["lr", "resnet_dropout"]),
        ({"vit": True}, ["lr", "vit_dropout"]),
        ({"vit": True, "backbone": "resnet18"}, ["lr", "resnet_dropout"]),
    ],
)
def test_winning_settings_are_those_of_the_network_that_ran(report, tmp_path, fixed, listed):
    drawn = [fixed | dict.fromkeys(["lr", "resnet_dropout", "vit_dropout"], value) for value in (0.1, 0.5)]
    write_runs(tmp_path, "ERM", 0.4, drawn=drawn)
    assert rows_of(report(tmp_path), "Winning")[0][-1] == ", ".join(f"{name}=0.5" for name in listed)


def test_the_settings_of_domainbeds_algorithms_are_those_in_its_registry(domainbed):
    defaults = importlib.import_module("domainbed.hparams_registry").default_hparams
    general = defaults("ERM", "PACS").keys() | {"mlp_width", "mlp_depth", "mlp_dropout"}
    for algorithm, names in STOCK_SETTINGS.items():
        if algorithm in domainbed.algorithms.ALGORITHMS:
            assert set(names.split()) == defaults(algorithm, "PACS").keys() - general, algorithm


def test_one_trial_has_no_standard_error(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4)
    assert rows_of(report(tmp_path), "features") == [["ERM", *["40.0"] * 4]]
    for form in ("text", "markdown", "latex"):
        assert not re.search(r"\+/-|±|\\pm|standard error", report(tmp_path, "--format", form))


def test_some_domains_of_daerm_train_give_no_average(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4, data_dir="d")
    assert rows_of(report(tmp_path / "ERM-0-0-0"), "Averages") == [["ERM", "X", "X"]]


@pytest.mark.parametrize(
    "options, advice",
    [({}, "without --single_test_envs"), ({"domains": 2}, "three domains"), ({"data_dir": "d"}, "each pair")],
)
def test_the_advice_for_leave_one_out_can_help(daerm, tmp_path, options, advice):
    printed = daerm("report", write_runs(tmp_path, "ERM", 0.4, **options), "--selection", "leave-one-out")
    assert advice in printed and ("--single_test_envs" in printed) == (not options)


SCORES = np.random.default_rng(0).uniform(0.3, 0.9, (3, 4, 3))  # by algorithm, trial and domain


@pytest.fixture
def three_algorithms(tmp_path):
    for algorithm, scores in zip(("ERM", "GroupDRO", "DAMatch"), SCORES):
        write_runs(tmp_path / "s", algorithm, lambda trial, env, scores=scores: scores[trial, env], trials=4)
    return tmp_path / "s"


def test_any_row_can_be_the_baseline(report, three_algorithms, tmp_path):
    expected = []
    for name, scores in (("DAMatch", SCORES[2]), ("ERM", SCORES[0])):
        ours, theirs = 100 * scores.mean(1), 100 * SCORES[1].mean(1)
        numbers = [(ours - theirs).mean(), *scipy.stats.ttest_rel(ours, theirs).confidence_interval()]
        expected.append(["features", name, "GroupDRO", *(f"{number:.1f}" for number in numbers), "4 trials"])
    assert [row[:-1] for row in rows_of(report(three_algorithms, "--baseline", "GroupDRO"), "Gain")] == expected
    assert "Did you mean 'GroupDRO'" in report(three_algorithms, "--baseline", "GroupDR0", code=2)

    ablation = write_runs(tmp_path / "ablation", "DAMatch", 0.2, given={"calibrate": "none"}, trials=4)
    printed = report(three_algorithms, ablation, "--baseline", "DAMatch(calibrate=none)")
    gain = f"{100 * SCORES[2].mean() - 20:.1f}"
    assert rows_of(printed, "Gain")[0][1:4] == ["DAMatch", "DAMatch (calibrate=none)", gain]


def test_every_bar_of_the_gain_plot_has_its_interval(three_algorithms, monkeypatch):
    drawn = {}
    monkeypatch.setattr(plots, "save", lambda axes, path: drawn.update({path.stem: axes}))
    records = read_sweep(three_algorithms).records
    plots.plot_sweep(records, select(records, TRAINING_DOMAIN), three_algorithms)
    whiskers = drawn["features-gain"].containers[-1].errorbar.lines[2][0].get_segments()
    for env in range(3):
        interval = scipy.stats.ttest_rel(100 * SCORES[2, :, env], 100 * SCORES[0, :, env]).confidence_interval()
        np.testing.assert_allclose(whiskers[env][:, 1], interval)

    first_trial = records[records["trial"] == 0]
    plots.plot_sweep(first_trial, select(first_trial, TRAINING_DOMAIN), three_algorithms)
    assert drawn["features-gain"].get_ylabel() == "points, in one trial"
    assert "error" not in drawn["features-accuracy"].get_ylabel()


def test_every_latex_table_has_a_caption_that_stays_text(report, tmp_path):
    for algorithm in ("ERM", "DAMatch"):
        write_runs(tmp_path, algorithm, 0.4, dataset="a_b", trials=2)
    printed = report(tmp_path, "--format", "latex")
    assert printed.count(r"\caption{") == printed.count(r"\begin{tabular}") == printed.count(r"\end{table}") == 3
    assert r"\label{tab:a-b-by-training-domain-validation}" in printed
    assert r"\caption{a\_b, by training-domain validation. Accuracy in percent" in printed
    assert r"paired 95\% t interval" in printed


def test_a_baseline_with_other_settings_is_labelled_and_its_gain_is_marked(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4, given={"mlp_depth": 1, "lr": 0.0001, "batch_size": 8}, dataset="RotatedDigits")
    usual = [{"mlp_depth": 3, "lr": 0.001}]
    write_runs(tmp_path, "DAERM", 0.7, given={"batch_size": 8}, drawn=usual, dataset="RotatedDigits")
    printed = report(tmp_path)
    assert rows_of(printed, "Gain")[0][1:4] == ["DAERM", "ERM (lr=0.0001, mlp_depth=1)", "30.0*"]
    assert "differ in lr, mlp_depth" in printed
    assert [row[1] for row in rows_of(printed, "Averages")] == ["40.0", "70.0"]


@pytest.mark.parametrize("name, values", [("proto_scale", (1, 3)), ("class_balanced", (False, True))])
def test_runs_that_differ_in_a_default_get_rows_of_their_own(report, tmp_path, name, values):
    for score, value in zip((0.4, 0.6), values):
        write_runs(tmp_path / str(value), "DAERM", score, drawn=[{name: value}])
    rows = rows_of(report(*tmp_path.iterdir()), "Averages")
    labels = [f"DAERM ({name}={json.dumps(value)})" for value in values]
    assert [row[:2] for row in rows] == [[labels[0], "40.0"], [labels[1], "60.0"]]


@pytest.mark.parametrize("more, reason", [({"drawn": [{}, {}]}, "has 2 draws"), ({"trials": 2}, "has 2 trials")])
def test_a_gain_from_a_larger_search_is_marked(report, tmp_path, more, reason):
    write_runs(tmp_path, "ERM", 0.4)
    write_runs(tmp_path, "DAERM", 0.5, **more)
    printed = report(tmp_path)
    assert rows_of(printed, "Gain")[0][3] == "10.0*" and reason in printed


def test_daerm_is_also_paired_with_its_control_and_each_gain_says_what_it_includes(report, tmp_path):
    additions = [{"weight_average": True, "centred_scale": 3.0}]
    write_runs(tmp_path, "ERM", 0.4)
    write_runs(tmp_path, "DAERM", 0.7, drawn=additions)
    assert rows_of(report(tmp_path), "Gain")[0][-1] == "the prototype, a larger head, averaging, centring"
    write_runs(tmp_path, "DAControl", 0.6, drawn=additions)
    printed = report(tmp_path)
    assert [[*row[1:4], row[-1]] for row in rows_of(printed, "Gain")][:2] == [
        ["DAControl", "ERM", "20.0", "a larger head, averaging, centring"],
        ["DAERM", "DAControl", "10.0", "the prototype"],
    ]
    assert "and not its seeds" in printed


def test_the_length_of_pretraining_does_not_set_daerm_apart_from_its_control(report, tmp_path):
    write_runs(tmp_path, "DAControl", 0.6, drawn=[{"proto_steps": 0}])
    write_runs(tmp_path, "DAERM", 0.7, given={"proto_steps": 300})
    assert rows_of(report(tmp_path), "Gain")[0][1:4] == ["DAERM", "DAControl", "10.0"]


def with_provenance(folder, **algorithm):
    for run in folder.iterdir():
        (run / "provenance.json").write_text(json.dumps({"algorithm": algorithm}))
    return folder


def test_no_gain_vanishes_in_silence(report, tmp_path):
    mine = write_runs(tmp_path / "mine", "Mine", 0.5)
    assert "Mine has no gain, since its runs name no baseline" in report(mine)
    with_provenance(mine, baseline="CORAL")
    assert "since its baseline CORAL has no results" in report(mine)
    coral = write_runs(tmp_path / "coral", "CORAL", 0.4)
    assert rows_of(report(mine, coral), "Gain")[0][1:4] == ["Mine", "CORAL", "10.0"]


def test_runs_from_before_and_after_an_edit_get_rows_of_their_own(report, tmp_path):
    folders = [with_provenance(write_runs(tmp_path / code, "Mine", 0.5), code=code) for code in ("aa", "bb")]
    assert [row[0] for row in rows_of(report(*folders), "Averages")] == ["Mine (code=aa)", "Mine (code=bb)"]


def test_an_average_over_some_test_domains_says_so(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4)
    write_runs(tmp_path, "DAERM", 0.5)
    shutil.rmtree(tmp_path / "DAERM-0-0-2")
    printed = report(tmp_path)
    assert [row[1] for row in rows_of(printed, "Averages")] == ["40.0", "50.0*"]
    assert "only some of the test domains" in printed
    assert rows_of(printed, "Gain")[0][6] == "1 trial, 2 of 3 domains"


def test_one_table_for_a_paper_states_its_protocol_and_each_cell_has_its_folder(report, tmp_path):
    write_runs(tmp_path, "ERM", 0.4, trials=3, drawn=[{}, {}])
    write_runs(tmp_path, "DAERM", 0.5, trials=3, drawn=[{"support_sizes": [57]}] * 2)
    latex = report(tmp_path, "--format", "latex", "--table", "features")
    assert latex.count(r"\begin{table}") == 1
    for words in ("training-domain validation", "standard error", "hyperparameters: 2. Trials: 3.", "DAERM saw 57 unl"):
        assert words in latex
    assert "ERM saw" not in latex.replace("DAERM", "")
    assert rows_of(report(tmp_path, "--table", "winners"), "Winning")[0][-2] == "DAERM-0-1-0"
    assert "Did you mean 'gains'" in report(tmp_path, "--table", "gain", code=2)
