"""Check that DomainBed sweeps will work here, and say how to fix what will not."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..core.errors import DaermError
from ..plugin import hook
from ..plugin.fit import find_checkout, why_unfit
from ..storage.files import cache_folder

_ONLY_FOR_SWEEPS = "Only DomainBed's sweeps need this; `daerm compare`, `train` and `predict` work without it."


class Finding(NamedTuple):
    """One line of the command's output. Only a "FAIL" makes the command fail."""

    verdict: Literal["ok", "note", "FAIL"]
    found: str
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--backbone", metavar="NAME", help="load this timm model, in place of looking for the defaults")
    parser.add_argument("--backbone_weights", metavar="FILE")


def run(args: argparse.Namespace) -> int:
    """Print each finding as soon as it is made, and return 1 if any is a failure."""
    has_failed = False
    for finding in _findings(args):
        print(f"{finding.verdict:<5} {finding.found}", flush=True)
        if finding.fix:
            print(f"      Fix: {finding.fix}", flush=True)
        if finding.verdict == "FAIL":
            has_failed = True
    return 1 if has_failed else 0


def _findings(args: argparse.Namespace) -> Iterator[Finding]:
    yield _hook()
    yield _python_on_path()
    yield from _domainbed()
    if args.backbone or args.backbone_weights:
        yield _named_weights(args)
    else:
        yield from _default_weights()
    yield _image_stores()
    yield from _gpu()


def _hook() -> Finding:
    if hook.is_installed():
        return Finding("ok", "The start-up hook is active.")
    if os.environ.get("DAERM_DISABLE"):
        return Finding("FAIL", "The start-up hook is turned off.", "Unset DAERM_DISABLE.")
    return Finding("FAIL", "The start-up hook is not installed.", "Install with pip or uv; PYTHONPATH is not enough.")


def _python_on_path() -> Finding:
    python = shutil.which("python")
    if python and _is_this_environment(python):
        return Finding("ok", "The `python` on PATH, which runs a sweep's jobs, is this one.")
    return Finding(
        "FAIL",
        f"The `python` on PATH is {python or 'missing'}, not {sys.executable}.",
        f"Activate this environment, or put {Path(sys.executable).parent} first on PATH.",
    )


def _is_this_environment(python: str) -> bool:
    result = subprocess.run([python, "-c", "import sys; print(sys.prefix)"], capture_output=True, text=True)
    prefix = result.stdout.strip()
    return bool(prefix) and Path(prefix).resolve() == Path(sys.prefix).resolve()


def _domainbed() -> Iterator[Finding]:
    checkout = find_checkout()
    if checkout is None:
        fix = f"Clone github.com/facebookresearch/DomainBed, and set DOMAINBED_DIR to it. {_ONLY_FOR_SWEEPS}"
        yield Finding("FAIL" if os.environ.get("DOMAINBED_DIR") else "note", "No DomainBed checkout was found.", fix)
        return
    yield Finding("ok", f"DomainBed is in {checkout}.")
    reason = why_unfit(checkout / "domainbed")
    if reason:
        found = f"It does not fit, so the plugin leaves it as it is: {reason}."
        yield Finding("FAIL", found, "Use an unmodified checkout.")
    else:
        yield _one_step_job(checkout)


def _one_step_job(checkout: Path) -> Finding:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "domainbed.scripts.train", "--output_dir", scratch]
        command += ["--algorithm", "DAERM", "--dataset", "RotatedDigits"]
        command += ["--steps", "1", "--hparams", '{"proto_steps": 1}']
        environment = {**os.environ, "DAERM_CACHE": "0"}
        result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return Finding("ok", "It fits: a one-step DAERM job ran in it.")

    error_lines = result.stderr.strip().splitlines()
    error = error_lines[-1] if error_lines else f"exit code {result.returncode}"
    if not hook.is_installed():
        fix = "Fix the start-up hook first."
    elif error.startswith(("ModuleNotFoundError", "ImportError")):
        fix = f'Run `pip install "domainbed-daerm[domainbed]"`. {_ONLY_FOR_SWEEPS}'
    else:
        fix = "Use an unmodified checkout; commit b93c22a is tested."
    return Finding("FAIL", f"A one-step DAERM job failed: {error}", fix)


def _named_weights(args: argparse.Namespace) -> Finding:
    from ..networks.choice import make_backbone
    from ..settings.declared import Settings

    try:
        make_backbone((3, 224, 224), Settings.read(vars(args)))
    except DaermError as error:
        return Finding("FAIL", f"The weights of {args.backbone} do not load.", str(error))
    return Finding("ok", f"The weights of {args.backbone} load.")


def _default_weights() -> Iterator[Finding]:
    import torch

    from ..networks.choice import DEFAULT_BACKBONE

    # DomainBed downloads torchvision's ResNet-50 first, and then timm's, which takes its place.
    has_torchvisions = any(Path(torch.hub.get_dir(), "checkpoints").glob("resnet50-*.pth"))
    has_both = has_torchvisions and _is_downloaded("resnet50.ram_in1k")
    yield _download_finding("DomainBed's default ResNet-50", has_both)
    yield _download_finding(f"{DEFAULT_BACKBONE}, for `daerm train`", _is_downloaded(DEFAULT_BACKBONE))


def _is_downloaded(timm_name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(f"timm/{timm_name}", "model.safetensors"), str)


def _download_finding(network: str, is_downloaded: bool) -> Finding:
    if is_downloaded:
        return Finding("ok", f"The weights are at hand for {network}.")
    fix = "They download on first use. For nodes without internet, set `backbone` and `backbone_weights`."
    return Finding("note", f"The weights are not downloaded yet for {network}.", fix)


def _image_stores() -> Finding:
    folder = cache_folder()
    stores = list(folder.glob("*.images"))
    taken_gb = sum(path.stat().st_size for path in stores) / 1e9
    nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_gb = shutil.disk_usage(nearest_existing).free / 1e9
    found = f"`fast` keeps {len(stores)} image stores of {taken_gb:.1f} GB in {folder}; {free_gb:.0f} GB are free."
    return Finding("ok", found)


def _gpu() -> Iterator[Finding]:
    import torch

    from ..networks.fast import accelerate, is_replayed, uses_bf16
    from ..networks.graphs import PATIENCE
    from ..networks.small import WideResNet

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = "bfloat16" if uses_bf16(None, device) else "float32"
    if device.type == "cpu":
        found = f"There is no GPU, so `fast` runs in {precision} without graphs, and `parallel` fills the cores."
        yield Finding("note", found)
        return

    card = torch.cuda.get_device_properties(device)
    cards = f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 1e9:.0f} GB"
    found = f"`fast` runs in {precision} on {cards}. `parallel` shares a card by its jobs' measured memory."
    yield Finding("ok", found)

    # After enough steps, `fast` records a graph. It keeps the recording only if that agrees with an eager step.
    network: Any = accelerate(WideResNet(3).to(device), None)
    for _ in range(PATIENCE + 2):
        network(torch.rand(8, 3, 32, 32, device=device)).sum().backward()
    if is_replayed(network):
        yield Finding("ok", "A replayed CUDA graph gives the outputs and gradients of an eager step.")
    else:
        found = "CUDA graphs are off or do not work here, so `fast` gains less."
        yield Finding("note", found, "Unset DAERM_GRAPHS, or upgrade torch.")
