"""Check that DomainBed sweeps will work here, and say how to fix what will not."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..plugin import hook
from ..plugin.checkout import find_checkout
from ..plugin.fit import why_unfit
from ..storage.home import cache_folder

Finding = tuple[str, str, str]  # verdict, what was found, fix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backbone", metavar="NAME", help="load this timm model, in place of looking for the defaults")
    parser.add_argument("--backbone_weights", metavar="FILE")


def run(args: argparse.Namespace) -> int:
    failed = False
    for check in (_hook(), _python(), _domainbed(), _weights(args), _fast()):
        for verdict, found, fix in check:
            print(f"{verdict:<5} {found}" + (f"\n      Fix: {fix}" if fix else ""), flush=True)
            failed |= verdict == "FAIL"
    return int(failed)


def _hook() -> Iterator[Finding]:
    if hook.is_installed():
        yield "ok", "The start-up hook is active.", ""
    elif os.environ.get("DAERM_DISABLE"):
        yield "FAIL", "The start-up hook is turned off.", "Unset DAERM_DISABLE."
    else:
        yield "FAIL", "The start-up hook is not installed.", "Install with pip or uv; PYTHONPATH is not enough."


def _python() -> Iterator[Finding]:
    python, question = shutil.which("python"), "import sys; print(sys.prefix)"
    prefix = python and subprocess.run([python, "-c", question], capture_output=True, text=True).stdout
    if prefix and Path(prefix.strip()).resolve() == Path(sys.prefix).resolve():
        yield "ok", "The `python` on PATH, which runs a sweep's jobs, is this one.", ""
    else:
        fix = f"Activate this environment, or put {Path(sys.executable).parent} first on PATH."
        yield "FAIL", f"The `python` on PATH is {python or 'missing'}, not {sys.executable}.", fix


def _domainbed() -> Iterator[Finding]:
    checkout = find_checkout()
    if checkout is None:
        fix = "Clone github.com/facebookresearch/DomainBed, and set DOMAINBED_DIR to it."
        yield "FAIL", "No DomainBed checkout was found.", fix
        return
    yield "ok", f"DomainBed is in {checkout}.", ""
    if reason := why_unfit(checkout / "domainbed"):
        yield "FAIL", f"It does not fit, so the plugin leaves it as it is: {reason}.", "Use an unmodified checkout."
        return
    with tempfile.TemporaryDirectory() as scratch:
        job = ["--algorithm", "DAERM", "--dataset", "RotatedDigits", "--steps", "1", "--hparams", '{"proto_steps": 1}']
        command = [sys.executable, "-m", "domainbed.scripts.train", *job, "--output_dir", scratch]
        environment = {**os.environ, "DAERM_CACHE": "0"}
        result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        yield "ok", "It fits: a one-step DAERM job ran in it.", ""
        return
    error = (result.stderr.strip().splitlines() or [f"exit code {result.returncode}"])[-1]
    if not hook.is_installed():
        fix = "Fix the start-up hook first."
    elif error.startswith(("ModuleNotFoundError", "ImportError")):
        fix = 'In this project\'s folder, run `pip install ".[domainbed]"`.'
    else:
        fix = "Use an unmodified checkout; commit b93c22a is tested."
    yield "FAIL", f"A one-step DAERM job failed: {error}", fix


def _weights(args: argparse.Namespace) -> Iterator[Finding]:
    import torch
    from huggingface_hub import try_to_load_from_cache

    from ..networks.choice import DEFAULT_BACKBONE, make_backbone
    from ..settings.declared import Settings

    if args.backbone or args.backbone_weights:
        try:
            make_backbone((3, 224, 224), Settings.read(vars(args)))
            yield "ok", f"The weights of {args.backbone} load.", ""
        except DaermError as error:
            yield "FAIL", f"The weights of {args.backbone} do not load.", str(error)
        return

    def cached(name: str) -> bool:
        return isinstance(try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str)

    stock = cached("resnet50.ram_in1k") and any(Path(torch.hub.get_dir(), "checkpoints").glob("resnet50-*.pth"))
    for what, at_hand in (
        ("DomainBed's default ResNet-50", stock),
        (f"{DEFAULT_BACKBONE}, for `daerm train`", cached(DEFAULT_BACKBONE)),
    ):
        if at_hand:
            yield "ok", f"The weights are at hand for {what}.", ""
        else:
            fix = "They download on first use. For nodes without internet, set `backbone` and `backbone_weights`."
            yield "note", f"The weights are not downloaded yet for {what}.", fix


def _fast() -> Iterator[Finding]:
    import torch

    from ..networks.fast.forward import PATIENCE, accelerate, uses_bf16
    from ..networks.small import WideResNet

    stores, folder = list(cache_folder().glob("*.images")), cache_folder()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    taken = sum(path.stat().st_size for path in stores)
    yield (
        "ok",
        f"`fast` keeps {len(stores)} image stores of {taken / 1e9:.1f} GB in {folder}; {free / 1e9:.0f} GB are free.",
        "",
    )
    if not torch.cuda.is_available():
        yield "note", "There is no GPU, so `fast` runs in float32 without graphs, and `parallel` fills the cores.", ""
        return
    device = torch.device("cuda")
    card, precision = torch.cuda.get_device_properties(device), "bfloat16" if uses_bf16(None, device) else "float32"
    found = f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 1e9:.0f} GB"
    yield "ok", f"`fast` runs in {precision} on {found}. `parallel` shares a card by its jobs' measured memory.", ""
    network: Any = accelerate(WideResNet(3).to(device), None)
    for _ in range(PATIENCE + 2):
        network(torch.rand(8, 3, 32, 32, device=device)).sum().backward()
    if any(network.forward.recordings.values()):
        yield "ok", "A replayed CUDA graph gives the outputs and gradients of an eager step.", ""
    else:
        yield (
            "note",
            "CUDA graphs are off or do not work here, so `fast` gains less.",
            "Unset DAERM_GRAPHS, or upgrade torch.",
        )
