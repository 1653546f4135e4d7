"""What the two drivers tell the launchers about their jobs."""

import json
import shlex

import numpy as np
import pytest
from helpers import flipping_domains, save_npz

from domainbed_daerm.cli import build_parser
from domainbed_daerm.launchers.commands import GIB, in_two_waves
from domainbed_daerm.plugin.sweeps import sized_commands
from domainbed_daerm.settings.job import Job
from domainbed_daerm.training.comparison import Comparison
from domainbed_daerm.training.holding_out import Plan
from domainbed_daerm.training.preparation import open_for_job


def sweep_of(algorithms, dataset, hparams, draws=3):
    lines = []
    for algorithm in algorithms:
        for draw in range(draws):
            flags = ["--algorithm", algorithm, "--dataset", dataset, "--hparams_seed", str(draw), "--test_envs", "0"]
            lines.append(shlex.join(["python", "-m", "domainbed.scripts.train", *flags, "--hparams", hparams]))
    return sized_commands(lines)


@pytest.mark.parametrize(
    "algorithms, dataset, hparams, first_wave",
    [
        (["DAMatch"], "RotatedDigits", {}, 1),
        (["DAMatch"], "PACS", {}, 3),
        (["DAMatch"], "RotatedDigits", {"backbone": "resnet18"}, 3),
        (["DAMatch"], "PACS", {"proto_steps": 10}, 1),
        (["DAERM"], "PACS", {"proto_steps": 0}, 3),
        (["DAERM"], "PACS", {"proto_source": "none"}, 3),
        (["ERM"], "PACS", {"proto_steps": 10}, 3),
        (["DAERM", "DACORAL"], "RotatedDigits", {}, 1),
        (["DAERM", "DAMatch"], "RotatedDigits", {}, 2),  # whose sketches differ, and so their cache entries
    ],
)
def test_the_waves_follow_the_resolved_settings(domainbed, algorithms, dataset, hparams, first_wave):
    jobs = sweep_of(algorithms, dataset, json.dumps(hparams))
    first, second = in_two_waves(jobs)
    assert (len(first), len(second)) == (first_wave, len(jobs) - first_wave)


@pytest.mark.parametrize("dataset, hparams", [("Nowhere", "{}"), ("PACS", "{"), ("PACS", "[1]")])
def test_a_bad_job_is_left_to_report_its_own_fault(domainbed, dataset, hparams):
    assert [job.needs.memory for job in sweep_of(["DAERM"], dataset, hparams, draws=1)] == [16 * GIB]


def commands_of(data, algorithms, **options):
    job = Job(data=str(data), output_dir=str(data.parent / "runs"), algorithm=algorithms[-1], **options)
    comparison = Comparison(Plan.of(open_for_job(job), job, algorithms, [], 1, 6), data.parent / "runs")
    return [comparison.command_for(job) for job in comparison.jobs()]


def test_a_backbone_gets_one_budget_in_a_sweep_and_in_a_comparison(domainbed, tmp_path):
    x = np.random.default_rng(0).integers(0, 255, (24, 224, 224, 3), dtype=np.uint8)
    np.savez(tmp_path / "d.npz", x=x, y=np.arange(24) % 2, domain=np.arange(24) // 6)
    for backbone, memory in (("resnet50", 16 * GIB), ("resnet18", 4 * GIB)):
        hparams = {"backbone": backbone}
        ours = commands_of(tmp_path / "d.npz", ["DAMatch"], hparams=hparams)
        theirs = sweep_of(["DAMatch"], "PACS", json.dumps(hparams), draws=1)
        assert {job.needs.memory for job in ours + theirs} == {memory}


def test_a_comparison_shares_pretrainings_and_may_stay_off_the_gpu(tmp_path):
    data = save_npz(tmp_path / "d.npz", flipping_domains([0, 1, 0]))
    jobs = commands_of(data, ["DAERM", "DACORAL"], device="cpu")
    _, second = in_two_waves(jobs)
    assert [job.flags["algorithm"] for job in second] == ["DACORAL"] * 3
    assert not any(job.needs.wants_gpu for job in jobs)


def test_names_that_start_with_a_dash_survive_a_jobs_command():
    job = Job(data="-data.npz", output_dir="run", test_envs=["-neg", "pos", "-90%"], val_envs=["a", "b"])
    args = build_parser().parse_args(job.words()[2:])
    assert (args.data, args.test_envs, args.val_envs) == ("./-data.npz", job.test_envs, job.val_envs)
