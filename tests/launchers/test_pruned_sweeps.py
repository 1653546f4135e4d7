"""DAERM_PRUNE under DomainBed's own sweep script, and the report on what it leaves."""

import csv
import dataclasses
import importlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import ROOT, TINY, flipping_domains, records_of, save_npz

from domainbed_daerm.launchers import launching, slurm
from domainbed_daerm.launchers.commands import Attempt, Command, JobsFailed
from domainbed_daerm.plugin import datasets as our_datasets
from domainbed_daerm.report import plots
from domainbed_daerm.storage import catalog

FIXTURE = ROOT / "tests/fixtures/pruned-v1"


class KnownCurves:
    """Stands in for `parallel`, and writes records in place of training.

    On the training domains, draw 2 starts best. Draw 3 is third at first and best from step 600, so it must win.
    Draw 7 is hopeless until step 3000 and then the best of all, so it wins only the full sweep.
    """

    def __init__(self):
        self.rounds = []
        self.fails = lambda job: False
        self.jobs_before_a_kill = None

    def __call__(self, jobs, preload=None, whole=None):
        self.rounds.append(jobs)
        for job in jobs:
            attempt = Attempt(job)
            if attempt.begin():
                try:
                    self.train(job)
                except KeyboardInterrupt:
                    attempt._lock.release()  # as the system does for a process that is killed outright
                    raise
                attempt.end()
        if not all(job.is_done() for job in jobs):
            raise JobsFailed(1)

    def train(self, job):
        args = {name: job.flags[name] for name in ("dataset", "algorithm")}
        args |= {name: int(job.flags[name]) for name in ("trial_seed", "hparams_seed")}
        args["test_envs"] = [int(env) for env in job.flags["test_envs"].split()]
        last_step = int(job.flags.get("steps", 5001)) - 1
        with (job.folder / "results.jsonl").open("a") as file:
            for step in [*range(0, last_step, 300), last_step]:
                accuracy = self.accuracy(args["hparams_seed"], step)
                scores = {f"env{env}_{split}_acc": accuracy for env in range(3) for split in ("in", "out")}
                print(json.dumps({"step": step, "args": args, "hparams": {}, **scores}), file=file)
        if self.jobs_before_a_kill is not None:
            self.jobs_before_a_kill -= 1
            if self.jobs_before_a_kill == -1:
                raise KeyboardInterrupt
        if self.fails(job):
            (job.folder / "launcher.log").write_text("RuntimeError: out of luck\n")
        else:
            (job.folder / "done").touch()

    @staticmethod
    def accuracy(draw, step):
        if draw == 7 and step >= 3000:
            return 0.9
        if draw == 3 and step >= 600:
            return 0.8
        return {2: 0.7, 1: 0.6, 3: 0.5, 4: 0.4}.get(draw, 0.1)


@pytest.fixture
def curves(domainbed, monkeypatch):
    """Jobs on Debug28, which has three domains, with the 5,001 steps of DomainBed's image datasets."""
    monkeypatch.setattr(domainbed.datasets.Debug28, "CHECKPOINT_FREQ", 300)
    stand_in = KnownCurves()
    monkeypatch.setattr(launching, "launch_here", stand_in)
    return stand_in


@pytest.fixture
def sweep(domainbed, tmp_path, monkeypatch):
    """Runs DomainBed's sweep script in this process, into the folder `runs`."""
    monkeypatch.chdir(tmp_path)

    def run(prune="training-domain", command="launch", flags=""):
        words = f"sweep {command} --datasets Debug28 --algorithms ERM --n_trials 1 --data_dir . --output_dir runs"
        words += f" --command_launcher parallel --skip_confirmation {flags}"
        with monkeypatch.context() as patch:
            patch.setenv("DAERM_PRUNE", prune)
            patch.setattr(sys, "argv", shlex.split(words))
            runpy.run_module("domainbed.scripts.sweep", run_name="__main__", alter_sys=True)

    return run


def seen_by_collect_results(folder="runs"):
    """The last step of each job that DomainBed's tables would read, by its test domains and draw."""
    records = importlib.import_module("domainbed.lib.reporting").load_records(folder)
    jobs = [(tuple(record["args"]["test_envs"]), record["args"]["hparams_seed"]) for record in records]
    assert len(set(zip(jobs, records.select("step")))) == len(jobs), "a record is there twice"
    return dict(zip(jobs, records.select("step")))


def titles(report):
    return re.findall(r"^== (.*)", report, re.M)


WINNERS = {((env,), 3): 5000 for env in range(3)}


def test_only_the_winners_reach_collect_results_and_jobs_of_two_domains_never_run(sweep, curves):
    sweep()
    assert [len(jobs) for jobs in curves.rounds] == [60, 12, 3]
    assert {job.flags["hparams_seed"] for job in curves.rounds[1]} == set("1234")
    assert seen_by_collect_results() == WINNERS
    assert len(list(Path("runs").iterdir())) == 3 + 1  # and the folder `pruning`
    sweep()
    assert len(curves.rounds) == 3


def test_leave_one_out_ranks_by_the_jobs_of_two_domains(sweep, curves, daerm):
    sweep("leave-one-out")
    assert [{len(job.flags["test_envs"].split()) for job in jobs} for jobs in curves.rounds] == [{2}, {2}, {1, 2}]
    assert seen_by_collect_results() == WINNERS | {(pair, 3): 5000 for pair in [(0, 1), (0, 2), (1, 2)]}
    report = daerm("report", "runs")
    assert all(title.endswith("leave-one-domain-out validation (pruned)") for title in titles(report)[:-1])
    assert "missing" not in report and re.search(r"ERM +80.0 +80.0 +80.0", report)


@pytest.mark.parametrize("jobs_before_the_kill", [10, 65, 73])
@pytest.mark.parametrize("deletes", [False, True])
def test_after_a_kill_the_same_command_goes_on_to_the_same_winners(sweep, curves, jobs_before_the_kill, deletes):
    curves.jobs_before_a_kill = jobs_before_the_kill
    with pytest.raises(KeyboardInterrupt):
        sweep(flags="--single_test_envs")
    if deletes:
        sweep(command="delete_incomplete", flags="--single_test_envs")
    curves.rounds.clear()
    sweep(flags="--single_test_envs")
    assert seen_by_collect_results() == WINNERS
    assert sum(map(len, curves.rounds)) == 75 - jobs_before_the_kill


def test_without_the_variable_the_full_sweep_is_completed_and_loses_its_mark(sweep, curves, daerm):
    sweep()
    sweep(prune="")
    assert len(curves.rounds[-1]) == 120 - 3
    assert list(seen_by_collect_results().values()) == [5000] * 120
    report = daerm("report", "runs")
    assert "pruned" not in report and "oracle" in report and re.search(r"ERM +90.0 +90.0 +90.0", report)


def test_a_full_sweep_that_was_begun_serves_as_probes_and_hides_its_torn_run(sweep, curves):
    curves.jobs_before_a_kill = 25
    with pytest.raises(KeyboardInterrupt):
        sweep(prune="", flags="--single_test_envs")
    finished = {job.flags["output_dir"] for job in curves.rounds[0] if job.is_done()}
    sweep(flags="--single_test_envs")
    assert len(finished) == 25 and len(curves.rounds[1]) == 60 - 25
    assert WINNERS.items() <= seen_by_collect_results().items()
    assert len(seen_by_collect_results()) == len(list(Path("runs").glob("*/done")))


def best_draw_on_domain_0(job):
    return (job.flags["hparams_seed"], job.flags["test_envs"]) == ("3", "0")


def test_a_failed_probe_holds_up_its_own_cell_and_can_still_win(sweep, curves, daerm):
    curves.fails = best_draw_on_domain_0
    with pytest.raises(SystemExit, match=r"(?s)hparams_seed 3.*out of luck.*wait for a failed draw: 1"):
        sweep()
    assert seen_by_collect_results() == {((env,), 3): 5000 for env in (1, 2)}
    report = daerm("report", "runs")
    assert "its probe failed with RuntimeError: out of luck" in report and "20 of the jobs are neither" in report
    curves.fails = lambda job: False
    sweep()
    assert seen_by_collect_results() == WINNERS
    assert "out of luck" not in daerm("report", "runs")


def test_a_cell_goes_on_without_a_draw_that_fails_again_and_the_report_says_so(sweep, curves, daerm):
    curves.fails = best_draw_on_domain_0
    for message in ("wait for a failed draw: 1", "went on without a draw that keeps failing: 1"):
        with pytest.raises(SystemExit, match=message):
            sweep()
    assert seen_by_collect_results().keys() == {((0,), 2), ((1,), 3), ((2,), 3)}
    assert re.search(r"incomplete +1 of 20 jobs are missing.*hparams_seed 3.*out of luck", daerm("report", "runs"))


def test_a_winner_that_fails_is_reported_and_not_replaced(sweep, curves):
    curves.fails = lambda job: best_draw_on_domain_0(job) and "steps" not in job.flags
    with pytest.raises(SystemExit, match="out of luck"):
        sweep()
    assert seen_by_collect_results().keys() == {((1,), 3), ((2,), 3)}


def test_a_job_that_an_earlier_launch_still_runs_is_waited_for(sweep, curves, monkeypatch):
    def launch(jobs, *_):
        earlier = Attempt(jobs[0])
        has_begun = threading.Event()

        def finish_late():
            earlier.begin()
            has_begun.set()
            time.sleep(0.2)
            curves.train(jobs[0])
            earlier.end()

        threading.Thread(target=finish_late).start()
        has_begun.wait()
        curves(jobs[1:])

    monkeypatch.setattr(launching, "launch_here", launch)
    sweep(flags="--n_hparams 5")
    assert WINNERS.items() <= seen_by_collect_results().items()


def test_a_damaged_probe_is_named_and_not_ranked(sweep, curves):
    sweep()
    records = next(Path("runs/pruning/probes").glob("*-301/results.jsonl"))
    records.write_text(records.read_text().splitlines(keepends=True)[0])
    with pytest.raises(SystemExit, match=f"lacks or repeats records.*Delete {records.parent}"):
        sweep()


@pytest.mark.parametrize(
    "prune, flags, message",
    [
        ("training-domain", "--command_launcher local", "works only with .* `local` is neither"),
        ("training-domain", "--command_launcher later", "works only with .* `later` is neither"),
        ("training_domain", "", "Did you mean 'training-domain'"),
        ("oracle", "", "Choose from: training-domain, leave-one-out"),
        ("leave-one-out", "--single_test_envs", "Drop --single_test_envs"),
        ("training-domain", "--hparams {", "Check --hparams"),
    ],
)
def test_what_cannot_be_pruned_is_refused_and_leaves_nothing(
    domainbed, sweep, curves, monkeypatch, prune, flags, message
):
    monkeypatch.setitem(domainbed.command_launchers.REGISTRY, "later", print)
    with pytest.raises(SystemExit, match=message):
        sweep(prune, flags=flags)
    assert not curves.rounds and not list(Path().glob("runs/*"))


def test_a_script_that_is_not_the_sweep_is_refused(domainbed, monkeypatch):
    monkeypatch.setenv("DAERM_PRUNE", "training-domain")
    with pytest.raises(SystemExit, match="works only under"):
        domainbed.command_launchers.REGISTRY["parallel"](["true"])


def test_the_report_marks_every_table_and_plot_and_gives_the_share_of_steps(sweep, curves, daerm, monkeypatch):
    sweep(flags="--algorithms ERM DAERM")
    plot_titles = []
    monkeypatch.setattr(plots, "save", lambda axes, path: plot_titles.append(axes.get_title()))
    report = daerm("report", "runs", "--plots", "plots")
    assert len(plot_titles) == 6 and all("(pruned)" in title for title in plot_titles)
    *results, account = titles(report)
    assert len(results) == 4 and all(title.endswith("by training-domain validation (pruned)") for title in results)
    assert account == "How the sweep was pruned" and "missing" not in report
    steps = sum(int(job.flags.get("steps", 5001)) for jobs in curves.rounds for job in jobs)
    assert f"16%: {steps:,} of {120 * 5001:,}" in report
    assert re.search("We searched 20 random draws.*Jamieson.*6% to 30% .*trained 6 of 120 runs.*took 16%", report)
    assert re.search("Left out.*leave-one-domain-out.*oracle", report)

    captions = re.findall(r"\\caption.*", daerm("report", "runs", "--format", "latex"))
    daerm("report", "runs", "--format", "csv", "--output", "tables.csv")
    lines = list(csv.DictReader(io.StringIO(Path("tables.csv").read_text(encoding="utf-8"))))
    assert len(captions) == 5 and all("pruned" in title for title in captions + [line["table"] for line in lines])
    one_run = next(Path("runs").glob("*/done")).parent
    assert "(pruned)" in daerm("report", one_run)
    assert "Use --selection training-domain" in daerm("report", "runs", "--selection", "oracle", code=2)


def test_one_folder_can_be_pruned_by_both_methods_and_be_given_more_draws(sweep, curves, daerm):
    sweep(flags="--n_hparams 5")
    sweep()
    assert "We searched 20 random draws" in daerm("report", "runs")
    sweep("leave-one-out", flags="--output_dir other --algorithms CORAL")
    assert "each pruned sweep separately" in daerm("report", "runs", "other", code=2)
    sweep("leave-one-out")
    methods = {title.partition(", by ")[2] for title in titles(daerm("report", "runs"))[:-1]}
    assert methods == {"training-domain validation (pruned)", "leave-one-domain-out validation (pruned)"}


@pytest.mark.parametrize("selection", ["training-domain", "leave-one-out"])
def test_the_replay_takes_the_winners_and_the_steps_of_a_launch(sweep, curves, monkeypatch, selection):
    sweep(selection)
    steps = sum(int(job.flags.get("steps", 5001)) for jobs in curves.rounds for job in jobs)
    sweep(prune="")
    benchmark = runpy.run_path(str(ROOT / "benchmarks/pruning.py"))
    cells = benchmark["replay"](benchmark["read_finished_sweep"](Path("runs")), selection)
    assert cells["steps_run"].sum() == steps and list(cells["draw"]) == [3] * 3
    assert list(cells["pruned"] - cells["full"]) == pytest.approx([80 - 90] * 3)


def test_slurm_waits_for_each_round_before_it_submits_the_next(sweep, curves, tmp_path, monkeypatch):
    """Stands in for a cluster, which runs the submitted tasks' jobs only while the launcher waits."""
    for name, body in {"scontrol": "true", "squeue": "true", "srun": "true", "sbatch": "echo job $$"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    queue = []
    slurm_task = slurm.SlurmTask
    monkeypatch.setattr(slurm, "SlurmTask", lambda lines, *rest: queue.extend(lines) or slurm_task(lines, *rest))
    monkeypatch.setattr(slurm, "wait_for", lambda _: curves([Command(line) for line in queue]))
    sweep(flags="--command_launcher slurm")
    assert len(queue) == 75 and seen_by_collect_results() == WINNERS


def test_a_job_of_a_round_gets_the_threads_and_workers_that_it_has_in_the_whole_sweep(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # a card's only job would get every core
    job = Command(f"echo $OMP_NUM_THREADS $DAERM_WORKERS > {shlex.quote(str(tmp_path / 'sizes'))}; exit 1")
    with pytest.raises(JobsFailed):
        launching.launch("parallel", [job], whole=[job] * 1000)
    assert (tmp_path / "sizes").read_text() == "1 0\n"


def test_real_winners_have_the_records_of_the_full_sweep_and_probes_their_beginning(
    domainbed, sweep, daerm, monkeypatch
):
    daerm("dataset", "add", "Flips", save_npz(Path("flips.npz"), flipping_domains([0, 0, 0], size=40)))
    catalog.add(dataclasses.replace(catalog.entries()["Flips"], steps=9, checkpoint_freq=1))
    monkeypatch.setattr(domainbed.datasets, "DATASETS", list(domainbed.datasets.DATASETS))
    monkeypatch.setattr(domainbed.datasets, "Flips", None, raising=False)
    del domainbed.datasets.Flips
    our_datasets.extend(domainbed.datasets)

    def in_this_process(jobs, *_):
        for job in jobs:
            with monkeypatch.context() as patch:
                for name, value in (("argv", job.call), ("stdout", sys.stdout), ("stderr", sys.stderr)):
                    patch.setattr(sys, name, value)
                runpy.run_module(job.call[0], run_name="__main__", alter_sys=True)

    monkeypatch.setattr(launching, "launch_here", in_this_process)
    hparams = json.dumps({name: value for name, value in TINY.items() if name != "lr"})
    flags = f"--datasets Flips --algorithms DAERM --n_hparams 4 --single_test_envs --hparams '{hparams}'"
    sweep(flags=flags)
    sweep(prune="", flags=f"{flags} --output_dir full")

    winners = [done.parent for done in Path("runs").glob("*/done")]
    assert len(winners) == 9 and all(records_of(run) == records_of(Path("full", run.name)) for run in winners)
    probes = list(Path("runs/pruning/probes").iterdir())
    assert len(probes) == 12
    for probe in probes:
        whole = records_of(Path("full", probe.name.partition("-")[0]))
        assert [record | {"args": None} for record in records_of(probe)] == [r | {"args": None} for r in whole[:2]]

    for run in winners:
        shutil.rmtree(run)
    save_npz(Path("flips.npz"), flipping_domains([0, 0, 0], size=40, seed=1))
    with pytest.raises(SystemExit, match="Flips has changed since"):  # the probes ranked the draws on other data
        sweep(flags=flags)
