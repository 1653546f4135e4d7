import csv
import importlib
import itertools
import json
import re
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import scipy.stats
from helpers import CHECKOUT, flipping_domains, records_of, save_npz
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgba

from domainbed_daerm import DaermError
from domainbed_daerm.report import plots
from domainbed_daerm.report.contents import build
from domainbed_daerm.report.runs import read_run
from domainbed_daerm.report.selection import METHODS, Gain, differences, select
from domainbed_daerm.report.sweep import read_sweep
from domainbed_daerm.report.tables import render

STOCK = {
    "training-domain": "IIDAccuracySelectionMethod",
    "leave-one-out": "LeaveOneOutSelectionMethod",
    "oracle": "OracleSelectionMethod",
}


def write_sweep(folder, seed=0, pairs=True, keep=1.0, dataset="PACS"):
    """Accuracies take few values, so that ties are common."""
    rng = np.random.default_rng(seed)
    held_out = [list(envs) for size in (1, 2)[: 1 + pairs] for envs in itertools.combinations(range(4), size)]
    for algorithm, trial, draw, envs in itertools.product(["ERM", "DAERM"], range(3), range(2), held_out):
        if rng.random() < keep:
            run = folder / f"{algorithm}-{trial}-{draw}-{''.join(map(str, envs))}"
            run.mkdir(parents=True)
            args = {
                "dataset": dataset,
                "algorithm": algorithm,
                "trial_seed": trial,
                "hparams_seed": draw,
                "test_envs": envs,
            }
            scores = [
                {f"env{e}_{split}_acc": rng.integers(1, 4) / 10 for e in range(4) for split in ("in", "out")}
                for _ in range(3)
            ]
            records = [
                {"step": step, "args": args, "hparams": {"lr": 0.1**draw, "x": 1}, **s} for step, s in enumerate(scores)
            ]
            (run / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
            (run / "done").touch()
    return folder


def cells(text):
    """The rows of the accuracy tables, in order of appearance within each algorithm."""
    rows = [line.split() for line in text.splitlines() if re.fullmatch(r"(DA)?ERM +[-+/X. \d]+", line)]
    return sorted(rows, key=lambda row: row[0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sweep", ["theirs", "whole", "with gaps"])
def test_tables_equal_collect_results(domainbed, daerm, tmp_path, capsys, method, sweep):
    folder = (
        CHECKOUT / "domainbed/misc/test_sweep_data"
        if sweep == "theirs"
        else write_sweep(tmp_path, keep=1 if sweep == "whole" else 0.7)
    )
    collect = importlib.import_module("domainbed.scripts.collect_results")
    collect.print_results_tables(
        collect.reporting.load_records(str(folder)), getattr(collect.model_selection, STOCK[method]), False
    )
    theirs = capsys.readouterr().out
    ours = daerm("report", folder, "--selection", method)
    ours = ours.split("== Gain")[0].replace("*", "")  # we mark an average that lacks a domain
    if sweep != "whole":  # where a cell has one trial, DomainBed prints an error of 0 and we print none
        theirs, ours = (text.replace("+/- 0.0", "") for text in (theirs, ours))
    assert cells(theirs) and cells(ours) == cells(theirs)


def test_the_gain_has_a_paired_t_interval(tmp_path):
    selected = select(read_sweep(write_sweep(tmp_path)).records, METHODS["training-domain"])
    by_trial = 100 * selected.groupby(["algorithm", "trial"])["test"].mean()
    interval = scipy.stats.ttest_rel(by_trial["DAERM"], by_trial["ERM"]).confidence_interval()
    gain = Gain.of(differences(selected))
    assert (gain.mean - gain.margin, gain.mean + gain.margin, gain.trials) == (
        pytest.approx(interval.low),
        pytest.approx(interval.high),
        len(by_trial["ERM"]),
    )
    assert np.isnan(Gain.of(differences(selected[selected["trial"] == 0])).margin)


def test_a_gain_from_one_trial_says_what_it_cannot_show(daerm, tmp_path):
    sweep = write_sweep(tmp_path / "sweep", pairs=False)
    assert "one trial" not in daerm("report", sweep)
    for run in sweep.iterdir():
        if read_run(run, [])[0]["args"]["trial_seed"] != 0:
            shutil.rmtree(run)
    assert "Warning: A gain that rests on one trial has no interval" in daerm("report", sweep)
    assert re.search(r"\\caption{Gain.*rests on one trial", daerm("report", sweep, "--format", "latex"))


def test_latex_has_the_winners_only_if_there_was_a_search(daerm, tmp_path):
    sweep = write_sweep(tmp_path / "sweep", pairs=False)
    assert "Winning settings" in daerm("report", sweep)
    for run in sweep.iterdir():
        if read_run(run, [])[0]["args"]["hparams_seed"] != 0:
            shutil.rmtree(run)
    has_winners = {
        form: "Winning settings" in daerm("report", sweep, "--format", form)
        for form in ("text", "latex", "markdown", "csv")
    }
    assert has_winners == {"text": True, "latex": False, "markdown": True, "csv": True}


def test_empty_cells_name_their_jobs_and_errors(daerm, tmp_path):
    write_sweep(tmp_path, pairs=False)
    for run in tmp_path.glob("DAERM-*-2"):
        for path in run.iterdir():
            path.unlink()
    args = {"algorithm": "DAERM", "dataset": "PACS", "hparams_seed": 1, "test_envs": [2], "trial_seed": 2}
    (run / "out.txt").write_text("Args:\n" + "".join(f"\t{key}: {value}\n" for key, value in args.items()))
    (run / "err.txt").write_text("Traceback (most recent call last):\nRuntimeError: out of memory\n")
    printed = daerm("report", tmp_path)
    assert re.search(
        r"DAERM +P +empty +6 of 6 jobs are missing: trial_seed 2, hparams_seed 1, test_envs \[2\] .*out of memory",
        printed,
    )
    assert "without --single_test_envs" in printed and "lr=0.1" in printed and "x=1" not in printed


def test_torn_and_repeated_records_cost_a_warning(daerm, tmp_path):
    clean = daerm("report", write_sweep(tmp_path))
    for name, change in (
        ("ERM-0-0-0", lambda text: text + text[:50]),
        ("ERM-0-0-01", lambda text: text.replace("0.1", "0.9") + text),
    ):
        (tmp_path / name / "results.jsonl").write_text(change((tmp_path / name / "results.jsonl").read_text()))
    printed = daerm("report", tmp_path)
    assert printed.startswith(clean) and "line 4: skipped" in printed and "starts again at line 4" in printed


def test_names_stay_text_in_every_format_and_plot(daerm, tmp_path):
    write_sweep(tmp_path / "s", pairs=False, dataset="=a_b|$&%^{")
    assert r"=a\_b\textbar{}\$\&\%\textasciicircum{}\{" in daerm("report", tmp_path / "s", "--format", "latex")
    assert r"=a\_b\|\$\&" in daerm("report", tmp_path / "s", "--format", "markdown")
    daerm("report", tmp_path / "s", "--format", "csv", "--output", tmp_path / "r.csv", "--plots", tmp_path / "plots")
    rows = list(csv.reader((tmp_path / "r.csv").read_text().splitlines()))
    assert {len(row) for row in rows} == {6} and not any(cell.startswith("=") for row in rows for cell in row)
    assert sorted(path.suffix for path in (tmp_path / "plots").iterdir()) == [".pdf"] * 3 + [".png"] * 3


JUNK = (
    st.none()
    | st.booleans()
    | st.integers(-1, 9)
    | st.floats()
    | st.text(max_size=2)
    | st.lists(st.integers(-1, 5), max_size=4)
)
FIELDS = [
    "step",
    "hparams",
    "args",
    "env0_in_acc",
    "env3_out_acc",
    "val_acc",
    "dataset",
    "test_envs",
    "trial_seed",
    "env_names",
]


@given(st.sampled_from(FIELDS), JUNK, st.binary(max_size=20))
def test_any_record_gives_a_report_or_a_clear_error(tmp_path, field, junk, tail):
    args = {"dataset": "D", "algorithm": "ERM", "trial_seed": 0, "hparams_seed": 0, "test_envs": [0], "env_names": None}
    good = {"step": 0, "args": args, "hparams": {}, **{f"env{e}_{s}_acc": 0.5 for e in range(4) for s in ("in", "out")}}
    bad = {**good, "step": 1, **({"args": {**args, field: junk}} if field in args else {field: junk})}
    (tmp_path / "results.jsonl").write_bytes(f"{json.dumps(good)}\n{json.dumps(bad)}\n".encode() + tail)
    with suppress(DaermError):
        assert "== " in render(build(read_sweep(tmp_path), list(METHODS)), "text")


def edit(run, change):
    records = [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]
    (run / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in change(records)))


FAULTS = {
    "is unfinished": lambda run: (run / "done").unlink(),
    "lacks records": lambda run: edit(run, lambda records: records[1:]),
    "differ in x": lambda run: edit(run, lambda records: [r | {"hparams": r["hparams"] | {"x": 2}} for r in records]),
}


@pytest.mark.parametrize("form", ["text", "markdown", "latex", "csv"])
@pytest.mark.parametrize("reason", FAULTS)
def test_a_doubtful_run_marks_what_rests_on_it(daerm, tmp_path, form, reason):
    def report():
        daerm(
            "report", tmp_path / "s", "--selection", "training-domain", "--format", form, "--output", tmp_path / "out"
        )
        return (tmp_path / "out").read_text().replace("\\*", "*").splitlines()

    write_sweep(tmp_path / "s", pairs=False)
    assert not any("*" in line for line in report())
    FAULTS[reason](tmp_path / "s/DAERM-1-0-2")
    marked = [line for line in report() if "*" in line]
    assert any(reason in line for line in marked) and len(marked) > 4
    assert not any(line.strip("| ").startswith("ERM") or ",ERM*" in line for line in marked)
    if form == "text":
        accuracy, average, gain = (line.count("*") for line in marked[:3])
        assert (accuracy, average, gain) == (5 if "differ" in reason else 2, 2, 3)


def test_the_report_never_replaces_a_runs_file(daerm, tmp_path):
    target = write_sweep(tmp_path, pairs=False) / "ERM-0-0-0/results.jsonl"
    before = target.read_bytes()
    assert "another file" in daerm("report", tmp_path, "--output", target, code=2) and target.read_bytes() == before


def test_several_folders_give_a_row_for_each_fixed_setting_with_its_own_baseline(daerm, tmp_path):
    folders = [write_sweep(tmp_path / str(seed), seed, pairs=False) for seed in range(3)]
    alone = [cells(daerm("report", folder, "--selection", "oracle")) for folder in folders]
    for folder, text in zip(folders[1:], ('{"lr": 0.5}', '{"proto_scale": 0.0, "eval_train_points": 5}')):
        for run in folder.iterdir():
            edit(run, lambda records, text=text: [r | {"args": r["args"] | {"hparams": text}} for r in records])
    for run in folders[2].glob("ERM*"):
        (run / "results.jsonl").unlink()
    printed = daerm("report", *folders, folders[0], "--selection", "oracle")
    for label, own in zip(("DAERM", "DAERM (lr=0.5)", "DAERM (proto_scale=0)"), alone):
        assert [*label.split(), *own[0][1:]] in [line.split() for line in printed.splitlines()]
    assert re.search(r"DAERM \(lr=0.5\) +ERM \(lr=0.5\)", printed) and re.search(r"scale=0\) +ERM +-?\d", printed)
    assert "*" not in printed


def test_latex_has_the_best_of_each_column_in_bold(daerm, tmp_path):
    table = daerm("report", write_sweep(tmp_path), "--format", "latex").split(r"\midrule")[1].split(r"\bottomrule")[0]
    for column in list(zip(*(line.split(" & ") for line in table.strip().splitlines())))[1:]:
        values = [float(re.search(r"[\d.]+", cell)[0]) for cell in column]
        assert ["textbf" in cell for cell in column] == [value == max(values) for value in values]


def test_plots_show_the_tables_intervals_in_one_colour_for_each_algorithm(tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr(plots, "save", lambda axes, path: drawn.update({path.stem: axes}))
    sweep = read_sweep(write_sweep(tmp_path))
    plots.plot_sweep(sweep.records, select(sweep.records, METHODS["training-domain"]), tmp_path)
    accuracy, _, gain, *_ = build(sweep, ["training-domain"])
    bars, gains = (drawn[f"PACS-{kind}"].containers[-1] for kind in ("accuracy", "gain"))
    whiskers = [[ends[:, 1] for ends in each.errorbar.lines[2][0].get_segments()] for each in (bars, gains)]
    np.testing.assert_allclose(whiskers[0][:4], [[s.mean - s.error, s.mean + s.error] for s in accuracy.rows[1][1:5]])
    np.testing.assert_allclose(whiskers[1][-1], [bound.mean for bound in gain.rows[0][4:6]])
    assert bars[0].get_facecolor() == gains[0].get_facecolor() == to_rgba(drawn["PACS-curves"].lines[2].get_color())


def test_a_winners_config_and_a_runs_own_command_repeat_it(daerm, stock_train, tmp_path, monkeypatch):
    daerm("dataset", "add", "Flips", save_npz(tmp_path / "d.npz", flipping_domains([0, 1, 0])))
    importlib.reload(importlib.import_module("domainbed.datasets"))
    monkeypatch.chdir(tmp_path)
    run = stock_train("Flips", "DAMatch", {"proto_steps": 2}, hparams_seed=3, test_envs=1)
    daerm("report", run, "--configs", "won")
    daerm("train", "--config", "won/Flips-DAMatch-d1.json")
    ours, theirs = (records_of(folder)[0] for folder in (tmp_path / "runs/Flips-DAMatch-d1", run))
    assert all(ours["hparams"][name] == value for name, value in theirs["hparams"].items() if name in ours["hparams"])
    assert ours["args"]["test_envs"] == [1] and ours["hparams"]["lr"] != 1e-3

    for folder in (run, tmp_path / "runs/Flips-DAMatch-d1"):
        about = json.loads((folder / "provenance.json").read_text())
        subprocess.run(about["command"], shell=True, check=True, capture_output=True)
        assert records_of(tmp_path / "repeated-run") == records_of(folder) and "torch" in about["versions"]
        shutil.rmtree("repeated-run")
    commit = json.loads((run / "provenance.json").read_text())["domainbed_commit"]
    if (CHECKOUT / ".git").exists():
        assert commit.startswith(
            subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True).strip()
        )
    else:
        assert commit is None


def test_a_gain_over_a_baseline_with_another_budget_is_marked(daerm, tmp_path):
    for run in write_sweep(tmp_path, pairs=False).glob("DAERM*"):
        edit(run, lambda rs: [r | {"args": r["args"] | {"steps": 3, "hparams": '{"backbone": "b"}'}} for r in rs])
    assert "steps=3) and its baseline ERM on PACS differ in --steps, backbone" in daerm("report", tmp_path)
