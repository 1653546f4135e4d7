"""Speed and memory without `fast`, as ratios to stock DomainBed in the same run. Use a quiet machine."""

import functools
import itertools
import multiprocessing
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from ratios import DEVICE, Row, compared, print_rows, side_by_side
from torch import Tensor

from domainbed_daerm import ERM, DAMatch, coral_penalty, mmd_penalty
from domainbed_daerm.data.feed import Support
from domainbed_daerm.networks.backbones import without_weights

PENALTIES = {"CORAL": coral_penalty, "MMD": mmd_penalty}
FEATURE_WIDTH = 1024

Penalty = Callable[[list[Tensor]], Tensor]


class Size(NamedTuple):
    """A step's features, and how many times as fast each penalty should be on them."""

    domains: int
    rows: int
    repeats: int
    targets: dict[str, float]


PACS_STEP = Size(domains=3, rows=32, repeats=50, targets={"CORAL": 10, "MMD": 2.5})
LARGE_STEP = Size(domains=40, rows=80, repeats=3, targets={"CORAL": 100, "MMD": 8})


def startup() -> Iterator[Row]:
    """From Python's own import log, since the hook is lost in the noise of a whole start."""
    microseconds = []
    for _ in range(20):
        log = subprocess.run([sys.executable, "-X", "importtime", "-c", ""], capture_output=True, text=True).stderr
        for line in log.splitlines():
            if line.endswith("_domainbed_daerm_hook"):
                microseconds.append(int(line.split("|")[1]))
    yield Row("start-up hook", f"{statistics.median(microseconds) / 1000:.2f} ms", "", "", "5 ms")


def penalties() -> Iterator[Row]:
    """The forward and backward pass of CORAL's and MMD's penalty."""
    from domainbed import algorithms, hparams_registry

    for name, penalty in PENALTIES.items():
        algorithm = getattr(algorithms, name)((1, 28, 28), 2, 2, hparams_registry.default_hparams(name, "Debug28"))
        for size in (PACS_STEP, LARGE_STEP):
            features = _features(size)
            ours = functools.partial(_differentiate, penalty, features)
            stock = functools.partial(_differentiate, functools.partial(_pair_by_pair, algorithm), features)
            work = f"{name} penalty, {size.domains} x {size.rows}"
            yield compared(work, *side_by_side(ours, stock, size.repeats), size.targets[name])
        # A fork of a small server: a spawned process would start from this one's high-water mark.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            extra_bytes = pool.apply(_extra_memory, [penalty])
        yield Row(f"{work}, extra memory", f"{extra_bytes / 1e9:.2f} GB", "", "", "1 GB")


def _features(size: Size) -> list[Tensor]:
    torch.manual_seed(0)
    shifted = [torch.randn(size.rows, FEATURE_WIDTH, device=DEVICE) + 0.1 * domain for domain in range(size.domains)]
    return [features.relu().requires_grad_() for features in shifted]


def _differentiate(penalty: Penalty, features: list[Tensor]) -> None:
    torch.autograd.grad(penalty(features), features)


def _pair_by_pair(algorithm: Any, features: list[Tensor]) -> Tensor:
    """The penalty as DomainBed's `update` computes it."""
    pairs = [algorithm.mmd(first, second) for first, second in itertools.combinations(features, 2)]
    return sum(pairs) / len(pairs)


def _extra_memory(penalty: Penalty) -> int:
    _differentiate(penalty, _features(PACS_STEP))  # loads the libraries
    features = _features(LARGE_STEP)
    before = _peak_bytes()
    _differentiate(penalty, features)
    return _peak_bytes() - before


def _peak_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
def prediction() -> Iterator[Row]:
    """An adapted DAMatch against our own ERM, on the same ResNet-18."""
    x = torch.rand(16, 3, 224, 224, device=DEVICE)
    calls = []
    for kind in (DAMatch, ERM):
        with without_weights():
            algorithm = kind(x.shape[1:], 7, 3, {"backbone": "resnet18"})
        network = algorithm.to(DEVICE).eval().adapt(Support([x])).folded()
        calls.append(functools.partial(network.to(memory_format=torch.channels_last), x))
    yield compared("DAMatch's prediction against ERM's, ResNet-18", *side_by_side(*calls, repeats=15), target=0.98)


if __name__ == "__main__":
    print_rows(__doc__, [startup, penalties, prediction])
