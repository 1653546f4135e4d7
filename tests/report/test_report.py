import csv
import importlib
import itertools
import json
import re
from contextlib import suppress

import numpy as np
import pytest
import scipy.stats
from helpers import CHECKOUT
from hypothesis import given
from hypothesis import strategies as st

from domainbed_daerm import DaermError
from domainbed_daerm.report.records import read_sweep
from domainbed_daerm.report.rendering import render
from domainbed_daerm.report.selection import METHODS, select
from domainbed_daerm.report.statistics import Gain, differences
from domainbed_daerm.report.tables import build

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
    theirs = cells(capsys.readouterr().out)
    assert theirs and cells(daerm("report", folder, "--selection", method)) == theirs


def test_the_gain_has_a_paired_t_interval(tmp_path):
    selected = select(read_sweep(write_sweep(tmp_path)).records, METHODS["training-domain"])
    by_trial = 100 * selected.groupby(["algorithm", "trial"])["test"].mean()
    interval = scipy.stats.ttest_rel(by_trial["DAERM"], by_trial["ERM"]).confidence_interval()
    gain = Gain.of(differences(selected))
    assert (gain.mean - gain.margin, gain.mean + gain.margin, gain.unit) == (
        pytest.approx(interval.low),
        pytest.approx(interval.high),
        "trials",
    )
    assert Gain.of(differences(selected[selected["trial"] == 0])).unit == "domains"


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
    assert len(list((tmp_path / "plots").glob("*.png"))) == 2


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
    "differ in backbone": lambda run: edit(
        run, lambda rs: [r | {"hparams": r["hparams"] | {"backbone": "b"}} for r in rs]
    ),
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
