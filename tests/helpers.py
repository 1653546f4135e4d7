"""Data with known answers, and small tools that several tests share."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from domainbed_daerm.algorithm.first_phase import Driver
from domainbed_daerm.data.feed import Feed
from domainbed_daerm.data.inputs import TensorInputs
from domainbed_daerm.variants.registry import registered

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ALGORITHMS = registered()
ADAPTIVE = [name for name, kind in ALGORITHMS.items() if name != kind.baseline]
CHECKOUT = Path(os.environ.get("DOMAINBED_DIR") or "~/DomainBed").expanduser()
ROOT = Path(__file__).parent.parent
TINY = {"mlp_width": 32, "mlp_depth": 3, "mlp_dropout": 0.0, "bottleneck_dim": 32, "lr": 0.01, "batch_size": 16}
TINY |= {"proto_steps": 5, "proto_lr": 0.001, "proto_scale": 1, "rehearsal_steps": 0}
# What docs/upgrading.md gives for the paper's model on a network that is trained from scratch.
UNMENDED = {"centred_scale": None, "proto_sketch": 0, "virtual_domains": 0, "proto_redraw": 0, "weight_average": False}


def flipping_domains(kinds, size=200, seed=0):
    """Only the right prototype gives the right label.

    The label is the sign of x[0], flipped in domains of kind 1. The kind moves the other 7 coordinates by
    a quarter of their noise: too little to read from one input, plain in the mean of many.
    """
    generator = torch.Generator().manual_seed(seed)
    domains = []
    for kind in kinds:
        x = torch.randn(size, 8, generator=generator)
        x[:, 0] += x[:, 0].sign()
        x[:, 1:] += 0.25 if kind else -0.25
        domains.append(TensorDataset(x, (x[:, 0] > 0).long() ^ kind))
    return domains


def shifted_sites(count, offset, size=240, classes=6):
    """Arrays x, y and sites. The classes are overlapping clusters, and each site adds an offset of this size."""
    rng = np.random.default_rng(0)
    sites = np.arange(count * size) // size
    y = rng.integers(classes, size=len(sites))
    class_means = rng.normal(size=(classes, 8))
    offsets = offset * rng.normal(size=(count, 8))
    x = class_means[y] + offsets[sites] + 0.7 * rng.normal(size=(len(y), 8))
    return x.astype(np.float32), y, sites


def prepared(algorithm, inputs, device="cpu", **of_driver):
    """After phase 1 on `inputs`, a tensor for each training domain."""
    feed = Feed([TensorInputs(x) for x in inputs], torch.device(device))
    algorithm.to(device).start(Driver(feed, **of_driver))
    return algorithm


def save_npz(path, domains):
    x, y = (torch.cat(column).numpy() for column in zip(*(domain.tensors for domain in domains)))
    np.savez(path, x=x, y=y, domain=np.repeat([f"d{i}" for i in range(len(domains))], [len(d) for d in domains]))
    return path


def image_tree(root, domains=("a", "b", "c"), classes=("dark", "light"), count=5, side=12):
    """Grey noise, brighter for each later class. Returns (path, class, domain) for each file."""
    rng, rows = np.random.default_rng(0), []
    for domain in domains:
        for level, label in enumerate(classes):
            (root / domain / label).mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(0, 60, (side, side), dtype=np.uint8) + 150 * level // max(len(classes) - 1, 1)
                rows.append((root / domain / label / f"{number}.png", label, domain))
                Image.fromarray(pixels).convert("RGB").save(rows[-1][0])
    return rows


def records_of(folder):
    """Without what differs between two runs of the same job."""
    records = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    for record in records:
        del record["step_time"], record["mem_gb"], record["args"]["output_dir"]
    return records


def assert_same_tensors(a, b, **tolerance):
    assert a.keys() == b.keys() and a
    for name in a:
        torch.testing.assert_close(
            a[name].cpu(), b[name].cpu(), **(tolerance or {"rtol": 0, "atol": 0}), msg=lambda m, n=name: f"{n}: {m}"
        )


class Operations(TorchDispatchMode):
    """Lists the operations that torch runs within it. On a GPU, each would be about one launch."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.names.append(operation.__name__)
        return operation(*args, **(kwargs or {}))


def code_blocks(page, section=None, language="python"):
    """The examples in this language on a page, whose path starts at the repository's root, or in one section of it."""
    text = (ROOT / page).read_text(encoding="utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def python(*arguments, cwd=None, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **environment},
    )
    assert result.returncode == 0, result.stderr
    return result


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children_of(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return sorted(found)
