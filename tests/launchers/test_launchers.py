import os
import shlex
import signal
import subprocess
import sys

import pytest
from helpers import children_of, is_alive, wait_for

from domainbed_daerm import DaermError
from domainbed_daerm.launchers import parallel
from domainbed_daerm.launchers.commands import Command, last_error
from domainbed_daerm.launchers.machine import slots_for
from domainbed_daerm.launchers.slurm import split_into_arrays
from domainbed_daerm.launchers.slurm_config import SlurmConfig
from domainbed_daerm.launchers.slurm_task import SlurmTask

GIB = 2**30
# A test runner in the background passes on an ignored SIGINT.
LAUNCH = """
import signal, sys
from domainbed_daerm.launchers import launch
signal.signal(signal.SIGINT, signal.default_int_handler)
launch("parallel", sys.argv[1:])
"""


def script(folder, body):
    """A job that runs a shell script in its folder."""
    folder.mkdir()
    return Command(shlex.join(["sh", "-c", f'cd "$2" || exit; {body}', "job", "--output_dir", str(folder)]))


def train(algorithm="ERM", dataset="PACS", env=0, draw=0):
    flags = f"--algorithm {algorithm} --dataset {dataset} --hparams_seed {draw} --test_envs {env}"
    return Command(f"python -m domainbed.scripts.train {flags}")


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
        parallel.launch([Command(command)])
    assert "Did you mean 'proto_steps'" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="Did you mean 'proto_steps'"):
        SlurmTask(command, os.getcwd(), 1)()


def test_slots_fit_the_machine(monkeypatch):
    def shape(jobs, gpus, cores, memory):
        return [(slot.threads, slot.gpu) for slot in slots_for(jobs, gpus, cores, memory * GIB)]

    assert shape([train(dataset="RotatedDigits")] * 9, [], 4, 16) == [(1, None)] * 4
    assert shape([train()] * 9, [], 8, 32) == [(4, None)] * 2
    assert shape([train()] * 9, ["2", "5"], 16, 8) == [(8, "2"), (8, "5")]
    monkeypatch.setenv("DAERM_JOBS", "3")
    assert shape([train()] * 9, ["2", "5"], 6, 8) == [(2, "2"), (2, "5"), (2, "2")]
    monkeypatch.setenv("DAERM_JOBS", "many")
    with pytest.raises(DaermError, match="DAERM_JOBS"):
        shape([train()], [], 1, 1)


def test_no_array_holds_a_job_together_with_its_pretraining():
    jobs = [
        train(name, env=env, draw=draw) for name in ("ERM", "DAERM", "DACORAL") for env in range(3) for draw in range(2)
    ]
    arrays = split_into_arrays(jobs, limit=4)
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
        SlurmTask(job.line, os.getcwd(), 1)()
    for _ in range(2):  # a requeue after the end must not run it again
        SlurmTask(job.line, os.getcwd(), 1)()
    assert (job.folder / "results.jsonl").read_text() == "new\n"


def test_the_error_of_a_slurm_log_is_the_jobs_own(tmp_path):
    (tmp_path / "log").write_text("RuntimeError: why\nsrun: error: node: task 0: Exited with exit code 1\n")
    assert last_error(tmp_path / "log") == "RuntimeError: why"
