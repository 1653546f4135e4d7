"""Finding GPUs, with stand-ins for nvidia-smi and for the torch that the launcher asks in another process."""

import os

import pytest

from domainbed_daerm import DaermError
from domainbed_daerm.launchers import machine

LISTING = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)
  MIG 3g.20gb     Device  0: (UUID: MIG-big)
  MIG 1g.5gb      Device  1: (UUID: MIG-small)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb)
"""
# Like CUDA, it shows a process only the first of the MIG instances that are visible to it.
CUDA = """
import os, types
SIZES = {"MIG-big": 20, "MIG-small": 5, "GPU-bb": 40, "0": 16, "1": 32}
names = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if name]
names = [name for name in names if name.startswith("MIG")][:1] or names
def device_count():
    return len(names)
def get_device_properties(number):
    if os.environ.get("OLD_DRIVER"):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\\nMore advice.")
    return types.SimpleNamespace(total_memory=SIZES[names[number]])
"""


@pytest.fixture
def listing(tmp_path, monkeypatch):
    """The file that nvidia-smi prints."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/cuda.py").write_text(CUDA)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat '{tmp_path}/listing'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "listing").write_text("GPU 0: T4 (UUID: GPU-aa)\nGPU 1: V100 (UUID: GPU-bb)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "_DRIVER_FILES", [tmp_path])
    return tmp_path / "listing"


def test_whole_cards_keep_their_numbers(listing, monkeypatch):
    assert machine.gpus_here() == {"0": 16, "1": 32}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert machine.gpus_here() == {"1": 32}


def test_every_mig_instance_is_a_gpu(listing, monkeypatch):
    listing.write_text(LISTING)
    assert machine.gpus_here() == {"MIG-big": 20, "MIG-small": 5, "GPU-bb": 40}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-small,MIG-big")
    assert machine.gpus_here() == {"MIG-small": 5, "MIG-big": 20}


def test_a_driver_that_is_too_old_is_named_with_a_way_out_that_works(listing, monkeypatch):
    monkeypatch.setenv("OLD_DRIVER", "1")
    with pytest.raises(DaermError, match=r"too old \(found version 11040\).*set CUDA_VISIBLE_DEVICES to nothing"):
        machine.gpus_here()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.gpus_here() == {}
