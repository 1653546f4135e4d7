import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_same_tensors, children_of, flipping_domains, records_of, save_npz, wait_for
from torch.utils.data import TensorDataset

from domainbed_daerm import load

NAMES = ["DAERM", "DAMMD", "DACORAL", "DAERMPlus", "DAMatch", "CORAL", "DAERM-1"]


def torchrun(ranks, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags, *map(str, arguments)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("DAERM_CACHE", "0")  # so that one process pretrains as often as two
    if torch.cuda.device_count() < 2:  # NCCL takes one rank for each card
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    return save_npz(tmp_path / "flips.npz", flipping_domains([0, 1, 0, 1]))


def test_two_ranks_match_one_in_gradients_and_records(data, tmp_path):
    """The last job has more ranks than domains in a step."""
    script = Path(__file__).with_name("ranks_script.py")
    subprocess.run([sys.executable, script, data, tmp_path / "one", *NAMES], check=True, timeout=200)
    subprocess.run(torchrun(2, script, data, tmp_path / "two", *NAMES), check=True, timeout=200)
    alone = torch.load(tmp_path / "one/gradients0.pt")
    assert len(alone) == 6 * 8 + 5
    for rank in range(2):
        # MMD's narrowest kernel multiplies the rounding of a distance by 1,000.
        assert_same_tensors(alone, torch.load(tmp_path / f"two/gradients{rank}.pt"), atol=2e-4, rtol=1e-3)
    for name in NAMES:
        for one, two in zip(records_of(tmp_path / "one" / name), records_of(tmp_path / "two" / name), strict=True):
            for key in ("args", "hparams", "support_sizes"):
                assert one.pop(key, None) == two.pop(key, None)
            areas = [key for key in one if key.endswith("auroc")]  # rounding may swap the ranks of two rows
            assert [one.pop(key) for key in areas] == pytest.approx([two.pop(key) for key in areas], abs=2e-3)
            assert one == pytest.approx(two, abs=1e-5)


def test_two_ranks_match_one_with_live_batch_norm(data, tmp_path):
    """32x32 images get a WideResNet. The domains differ in brightness, so a share's own statistics would not do."""
    domains = [TensorDataset(torch.rand(10, 1, 32, 32) + level, torch.arange(10) % 2) for level in range(4)]
    images = save_npz(tmp_path / "images.npz", domains)
    script = Path(__file__).with_name("ranks_script.py")
    subprocess.run([sys.executable, script, images, tmp_path / "one", "ERM"], check=True, timeout=200)
    subprocess.run(torchrun(2, script, images, tmp_path / "two", "ERM"), check=True, timeout=200)
    one, two = (torch.load(tmp_path / name / "gradients0.pt")["ERM lr 0"] for name in ("one", "two"))
    assert (one - two).norm() < 0.01 * one.norm()  # rounding may flip a ReLU
    one, two = (load(tmp_path / name / "ERM").state_dict() for name in ("one", "two"))
    assert_same_tensors(one, two, atol=2e-3, rtol=1e-2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_rank_ends_the_job_and_the_same_command_resumes(data, tmp_path):
    def command(folder):
        options = ["--steps", 150, "--checkpoint_freq", 30, "--save_every", 0.05]
        options += ["--hparams", json.dumps(TINY | {"mlp_dropout": 0.1})]
        return torchrun(2, "-m", "domainbed_daerm", "train", data, *options, "--output_dir", tmp_path / folder)

    subprocess.run(command("whole"), check=True, timeout=200)
    with subprocess.Popen(command("broken"), stderr=subprocess.DEVNULL) as job:
        wait_for((tmp_path / "broken/results.jsonl").exists)
        os.kill(children_of(job.pid)[-1], signal.SIGKILL)
        assert job.wait(60) != 0 and not (tmp_path / "broken/done").exists()
    resumed = subprocess.run(command("broken"), check=True, timeout=200, capture_output=True, text=True)
    assert "Resuming at step" in resumed.stdout and records_of(tmp_path / "broken") == records_of(tmp_path / "whole")
