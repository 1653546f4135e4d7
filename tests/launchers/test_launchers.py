import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import children_of, is_alive, wait_for

from domainbed_daerm import DaermError
from domainbed_daerm.launchers import slurm
from domainbed_daerm.launchers.commands import Attempt, Command, Needs, last_error
from domainbed_daerm.launchers.machine import Cards, slots_for
from domainbed_daerm.launchers.slurm import SlurmConfig, split_into_arrays
from domainbed_daerm.launchers.slurm_task import SlurmTask
from domainbed_daerm.plugin.sweeps import sized_commands

GIB = 2**30
# A test runner in the background passes on an ignored SIGINT.
LAUNCH = """
import signal, sys
from domainbed_daerm.launchers.commands import Command
from domainbed_daerm.launchers.launching import launch
signal.signal(signal.SIGINT, signal.default_int_handler)
launch("parallel", [Command(line) for line in sys.argv[1:]])
"""


def script(folder, body):
    """A job that runs a shell script in its folder."""
    folder.mkdir()
    return Command(shlex.join(["sh", "-c", f'cd "$2" || exit; {body}', "job", "--output_dir", str(folder)]))


def train(algorithm="ERM", dataset="PACS", env=0, draw=0, hparams=None):
    flags = f"--algorithm {algorithm} --dataset {dataset} --hparams_seed {draw} --test_envs {env}"
    if hparams:
        flags += f" --hparams {shlex.quote(json.dumps(hparams))}"
    return sized_commands([f"python -m domainbed.scripts.train {flags}"])[0]


def test_parallel_lists_failures_and_retries_a_killed_job_without_duplicates(tmp_path):
    jobs = [
        script(tmp_path / "it's $(fine)", "echo 1 >> results.jsonl; touch done"),
        script(tmp_path / "fails", "echo 1 >> results.jsonl; echo out of luck >&2; exit 3"),
        script(
            tmp_path / "killed", "echo 1 >> results.jsonl; [ -e again ] || { touch again; kill -9 $$; }; touch done"
        ),
    ]
    result = subprocess.run([sys.executable, "-c", LAUNCH, *(job.line for job in jobs)], capture_output=True, text=True)
    assert (
        result.returncode == 1 and "1 of 3 jobs failed" in result.stderr and "exit code 3: out of luck" in result.stderr
    )
    assert [job.is_done() for job in jobs] == [True, False, True]
    assert (
        (tmp_path / "killed/results.jsonl").read_text()
        == (tmp_path / "killed/results.attempt1.jsonl").read_text()
        == "1\n"
    )
    assert not (tmp_path / "fails/results.jsonl").exists()  # or the tables would count it


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "victim, number", [("launcher", signal.SIGINT), ("launcher", signal.SIGKILL), ("scheduler", signal.SIGKILL)]
)
def test_stopping_leaves_no_orphans(tmp_path, victim, number):
    jobs = [script(tmp_path / name, "echo 1 > results.jsonl; sleep 300 & echo $! > p; mv p pid; wait") for name in "ab"]
    launcher = subprocess.Popen(
        [sys.executable, "-c", LAUNCH, *(job.line for job in jobs)], env={**os.environ, "DAERM_JOBS": "1"}
    )
    wait_for((tmp_path / "a/pid").exists)
    grandchild = int((tmp_path / "a/pid").read_text())
    (scheduler,) = children_of(launcher.pid)
    os.kill(launcher.pid if victim == "launcher" else scheduler, number)
    assert launcher.wait(30) != 0
    wait_for(lambda: not is_alive(grandchild), 10)
    if victim == "launcher":  # the job that never began can be launched again
        wait_for(lambda: not (tmp_path / "b").exists() and not (tmp_path / "a/results.jsonl").exists(), 10)


def test_a_failing_domainbed_job_is_reported_with_its_exception(domainbed, tmp_path, capfd):
    words = ["--algorithm", "DAERM", "--dataset", "RotatedDigits", "--hparams", '{"proto_stepz": 1}']
    words += ["--output_dir", str(tmp_path)]
    command = shlex.join(["python", "-m", "domainbed.scripts.train", *words])
    with pytest.raises(SystemExit):
        domainbed.command_launchers.REGISTRY["parallel"]([command])
    assert "Did you mean 'proto_steps'" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="Did you mean 'proto_steps'"):
        SlurmTask([command], os.getcwd(), 1, 60)()


def test_slots_fit_the_machine(domainbed, monkeypatch):
    def shape(jobs, gpus, cores, memory):
        return [(slot.threads, slot.gpu) for slot in slots_for(jobs, gpus, cores, memory * GIB)]

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert shape([train(dataset="RotatedDigits")] * 9, [], 4, 16) == [(2, None)] * 2
    assert slots_for([train()], [], 16, GIB)[0].environment()["OMP_NUM_THREADS"] == "2"
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert shape([train(dataset="RotatedDigits")] * 9, [], 4, 16) == [(1, None)] * 4
    assert shape([train()] * 9, [], 8, 32) == [(4, None)] * 2
    assert shape([train()] * 9, ["2", "5"], 16, 8) == [(8, "2"), (8, "5")]
    monkeypatch.setenv("DAERM_JOBS", "3")
    assert shape([train()] * 9, ["2", "5"], 6, 8) == [(2, "2"), (2, "5"), (2, "2")]
    monkeypatch.setenv("DAERM_JOBS", "many")
    with pytest.raises(DaermError, match="DAERM_JOBS"):
        shape([train()], [], 1, 1)


def test_no_array_holds_a_job_together_with_its_pretraining(domainbed):
    jobs = [
        train(name, env=env, draw=draw) for name in ("ERM", "DAERM", "DACORAL") for env in range(3) for draw in range(2)
    ]
    for room in range(1, len(jobs)):
        tasks = [task for array in split_into_arrays(jobs, 4, room) for task in array]
        assert len(tasks) <= room and sorted(job.line for task in tasks for job in task) == sorted(j.line for j in jobs)
    arrays = [[job for (job,) in array] for array in split_into_arrays(jobs, 4, len(jobs))]
    assert sorted(job.line for array in arrays for job in array) == sorted(job.line for job in jobs)
    assert max(map(len, arrays)) == 4
    for env in "012":
        counts = [sum(j.flags["test_envs"] == env and j.flags["algorithm"] != "ERM" for j in array) for array in arrays]
        assert counts[0] == 1


def test_slurm_options_come_from_a_file_then_the_environment(tmp_path, monkeypatch):
    (tmp_path / "slurm.toml").write_text('partition = "a"\ngpus = 0\nmax_running = 3\n[sbatch]\nnice = 5\n')
    for name, value in {"CONFIG": tmp_path / "slurm.toml", "PARTITION": "007", "WAIT": "1", "TIME_MIN": "9"}.items():
        monkeypatch.setenv(f"DAERM_SLURM_{name}", str(value))
    config = SlurmConfig.from_environment()
    assert config.wait and "gpus_per_node" not in config.parameters()
    assert {"partition": "007", "time": 9, "array_parallelism": 3}.items() <= config.parameters().items()
    for name, value, message in (
        ("TIME_MIN", "1:00:00", "must be an integer"),
        ("PARTITON", "a", "Did you mean 'partition'"),
    ):
        with monkeypatch.context() as patch, pytest.raises(DaermError, match=message):
            patch.setenv(f"DAERM_SLURM_{name}", value)
            SlurmConfig.from_environment()


def test_a_slurm_task_starts_clean_and_passes_on_the_error(tmp_path):
    job = script(
        tmp_path / "job",
        "echo new >> results.jsonl; [ -e again ] || { touch again; echo why >&2; exit 4; }; touch done",
    )
    (job.folder / "results.jsonl").write_text("old\n")
    with pytest.raises(RuntimeError, match="exit code 4: why"):
        SlurmTask([job.line], os.getcwd(), 1, 60)()
    for _ in range(2):  # a requeue after the end must not run it again
        SlurmTask([job.line], os.getcwd(), 1, 60)()
    assert (job.folder / "results.jsonl").read_text() == "new\n"


def test_the_error_of_a_slurm_log_is_the_jobs_own(tmp_path):
    (tmp_path / "log").write_text("RuntimeError: why\nsrun: error: node: task 0: Exited with exit code 1\n")
    assert last_error(tmp_path / "log") == "RuntimeError: why"


def test_two_attempts_in_one_folder_leave_each_others_records_alone(tmp_path):
    job = script(tmp_path / "job", "true")
    old, new, third = Attempt(job), Attempt(job), Attempt(job)
    assert old.begin()
    shutil.rmtree(job.folder)  # by delete_incomplete, and then the sweep is launched again
    assert new.begin()
    (job.folder / "results.jsonl").write_text("live\n")
    old.end()
    assert not third.begin() and (job.folder / "results.jsonl").read_text() == "live\n"
    new.end()
    assert not (job.folder / "results.jsonl").exists() and third.begin()


def test_a_packed_task_goes_on_after_a_failure_and_asks_for_new_time(tmp_path, monkeypatch):
    jobs = [
        script(tmp_path / name, body) for name, body in {"a": "exit 3", "b": "touch done", "c": "touch done"}.items()
    ]
    with pytest.raises(RuntimeError, match="exit code 3"):
        SlurmTask([job.line for job in jobs[:2]], os.getcwd(), 1, 60)()
    assert jobs[1].is_done() and "exit code 3" in last_error(tmp_path / "a/launcher.log")

    task = SlurmTask([jobs[0].line, jobs[2].line], os.getcwd(), 1, minutes=1)
    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(task.checkpoint().function))
    with pytest.raises(SystemExit) as requeued:
        task()
    signal.signal(signal.SIGUSR2, before)
    assert requeued.value.code.lines == [jobs[2].line] and not jobs[2].is_done()


def test_a_job_that_outlasts_its_time_twice_makes_way_for_the_next(tmp_path, monkeypatch):
    jobs = [
        script(tmp_path / "slow", f"sleep 0.3; kill -USR2 {os.getpid()}; sleep 60"),
        script(tmp_path / "b", "touch done"),
    ]
    task, now = SlurmTask([job.line for job in jobs], os.getcwd(), 1, minutes=60), time.monotonic

    def at_the_limit(*_):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: now() + 3500)
            sys.exit(task.checkpoint().function)

    before = signal.signal(signal.SIGUSR2, at_the_limit)
    for left in (2, 1):
        with pytest.raises(SystemExit) as requeued:
            task()
        task = requeued.value.code
        assert len(task.lines) == left
    signal.signal(signal.SIGUSR2, before)
    assert "Raise time_min" in last_error(tmp_path / "slow/launcher.log")


def test_an_accounts_limit_makes_the_launcher_pack(tmp_path, monkeypatch, capsys):
    """Stands in for a cluster that lets a user queue 3 jobs."""
    programs = {
        "scontrol": "echo MaxJobCount = 10000",
        "squeue": "true",
        "sbatch": 'grep -Eq "array=0-[0-2]%" "$1" || { echo error: QOSMaxSubmitJobPerUserLimit >&2; exit 1; }\n'
        f'cp "$1" {tmp_path}/script; echo Submitted batch job 7',
    }
    for name, body in {**programs, "srun": "true"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    slurm.launch([script(tmp_path / f"job{number}", "touch done") for number in range(12)])
    assert "Submitted 12 jobs in 3 tasks" in capsys.readouterr().out
    assert "--cpus-per-task=8 " in (tmp_path / "script").read_text().partition("\nsrun")[2]


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ["cpus-per-task=8", "gpus-per-node=1", "mem=32G"]),
        ({"cpus-per-task": 3, "gpus-per-node": 2}, ["cpus-per-task=3", "gpus-per-node=2", "mem=32G"]),
        ({"gres": "gpu:a100:1", "mem-per-cpu": "2G"}, ["cpus-per-task=8", "gres=gpu:a100:1", "mem-per-cpu=2G"]),
    ],
)
def test_a_job_asks_for_what_the_user_gave_and_not_for_what_the_launchers_job_has(
    tmp_path, monkeypatch, options, expected
):
    sbatch = f'cd {tmp_path}; cp "$1" script; env > variables; echo Submitted batch job 1'
    for name, body in {"scontrol": "true", "squeue": "true", "srun": "true", "sbatch": sbatch}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "slurm.json").write_text(json.dumps({"sbatch": options}))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DAERM_SLURM_CONFIG", str(tmp_path / "slurm.json"))
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_NODE", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "5")
    slurm.launch([script(tmp_path / "job", "true")])
    assert re.findall(r"#SBATCH --((?:cpus|gpus|gres|mem).*)", (tmp_path / "script").read_text()) == expected
    passed_on = re.findall(r"^(?:SLURM|SBATCH)_\w+", (tmp_path / "variables").read_text(), re.M)
    assert sorted(passed_on) == ["SBATCH_ACCOUNT", "SLURM_CONF"] and os.environ["SLURM_JOB_ID"] == "5"


def test_slurm_chains_the_second_wave_to_the_first_and_waits_for_both(tmp_path, monkeypatch):
    """Stands in for a cluster on which the second job is killed outright."""
    programs = {
        "scontrol": "true",
        "squeue": "true",
        "srun": "true",
        "sbatch": f'cd {tmp_path}; echo >> count; n=$(wc -l < count); cp "$1" script$n; echo Submitted batch job $n',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DAERM_SLURM_WAIT", "True")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    jobs = [Command(script(tmp_path / name, "true").line, Needs(pretraining="shared")) for name in "ab"]
    (tmp_path / "a/done").touch()
    (tmp_path / "b/results.jsonl").write_text("partial\n")
    with pytest.raises(SystemExit, match=r"(?s)1 of 2 jobs failed.*/b\n.*it never started"):
        slurm.launch(jobs)
    assert "--dependency" not in (tmp_path / "script1").read_text()
    assert "--dependency=afterany:1" in (tmp_path / "script2").read_text()
    assert (tmp_path / "b/results.attempt1.jsonl").read_text() == "partial\n"


@pytest.mark.skipif(not os.environ.get("TEST_ON_SLURM"), reason="set TEST_ON_SLURM=1 to submit jobs to your cluster")
def test_a_real_slurm_runs_more_jobs_than_it_may_queue(tmp_path, monkeypatch):
    """On several nodes, give pytest a --basetemp that they share."""
    for name, value in {"GPUS": 0, "CPUS": 1, "MEM_GB": 0, "TIME_MIN": 5, "WAIT": 1, "MAX_QUEUED": 3}.items():
        monkeypatch.setenv(f"DAERM_SLURM_{name}", str(value))
    jobs = [script(tmp_path / str(n), "echo $SLURM_JOB_ID >> results.jsonl; touch done") for n in range(11)]
    with pytest.raises(SystemExit, match=r"(?s)1 of 12 jobs failed.*exit code 3: out of luck"):
        slurm.launch([script(tmp_path / "bad", "echo out of luck; exit 3"), *jobs])
    ids = [int((job.folder / "results.jsonl").read_text()) for job in jobs if job.is_done()]
    assert len(ids) == 11 and len(set(ids)) == 3


def test_fast_jobs_share_a_card_by_their_measured_memory(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    small, large, other = (
        Command(f"train --algorithm {name} --hparams '{{\"fast\": true}}'", Needs(rows_per_step=rows))
        for name, rows in [("ERM", 1), ("ERM", 3), ("Fish", 1)]
    )
    assert [slot.gpu for slot in slots_for([small] * 9, ["0", "1"], 16, 64 * GIB)] == list("010101")
    cards = Cards({"0": 40 * GIB})
    assert cards.admits("0", small, []) and not cards.admits("0", small, [small])
    cards.measured(small, 10 * GIB)
    assert cards.admits("0", small, [small] * 2) and not cards.admits("0", small, [small] * 3)
    assert not cards.admits("0", large, [small]) and not cards.admits("0", small, [other])


def test_a_jobs_size_follows_its_draw(domainbed):
    seed = domainbed.lib.misc.seed_hash(4, 0)
    size = domainbed.hparams_registry.random_hparams("ERM", "PACS", seed)["batch_size"]
    assert train(env="0 2", draw=4).needs.rows_per_step == 2 * size
    assert train().needs.rows_per_step == 96


def test_a_job_that_runs_out_of_memory_on_a_shared_card_is_retried_alone(tmp_path):
    others = "touch ../$$.here; sleep 0.5; n=$(ls ../*.here | wc -l); sleep 0.3; rm ../$$.here; echo $n >> seen"
    jobs = [script(tmp_path / "a", f"{others}; [ $n = 1 ] || {{ echo CUDA out of memory; exit 1; }}; touch done")]
    jobs += [script(tmp_path / name, f"{others}; touch done") for name in "bc"]
    on_a_card = "from domainbed_daerm.launchers import scheduler as s\ns.gpus_here = lambda: {'0': 1}\ns.main()"
    request = json.dumps({"jobs": [{"line": job.line} for job in jobs], "import_path": sys.path, "parent": os.getpid()})
    subprocess.run([sys.executable, "-c", on_a_card], input=request, text=True, env={**os.environ, "DAERM_JOBS": "2"})
    assert all(job.is_done() for job in jobs) and (tmp_path / "a/seen").read_text().split() == ["2", "1"]
