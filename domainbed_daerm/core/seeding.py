"""Seeds, and blocks of code that neither read nor move their caller's random state."""

import hashlib
import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# torch's layers, torchvision's augmentations and users' own code all draw from the generators of the process, and take
# no others. So one thread at a time borrows those. Predicting never does.
_borrowing = threading.RLock()
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _forget_other_threads() -> None:
    """A forked worker would otherwise wait for ever for a thread that it does not have."""
    global _borrowing
    _borrowing = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_forget_other_threads)


def seed_of(*parts: object) -> int:
    """A seed that depends on all `parts`. It equals DomainBed's `seed_hash`: the low 31 bits of their text's MD5."""
    digest = hashlib.md5(repr(parts).encode()).digest()
    return int.from_bytes(digest, "big") % 2**31


def seed_cpu(seed: int) -> None:
    """Seed every generator that an augmentation may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed Python, NumPy, torch and any GPU `device` for this block, and restore their random states afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _borrowing, torch.random.fork_rng(devices=gpus):
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        seed_cpu(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def refusing_randomness(network: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Raise if the network draws random numbers in this block, which a trace of it would repeat for ever."""
    for layer in network.modules():
        if any(isinstance(member, _GENERATOR_TYPES) for member in vars(layer).values()):
            raise RuntimeError("it has a generator of random numbers of its own")
    with seeded(0, device):
        before = _random_states(device)
        yield
        if _random_states(device) != before:
            raise RuntimeError("it draws random numbers")


def _random_states(device: torch.device) -> list[object]:
    _, numpy_key, *numpy_rest = np.random.get_state()
    states: list[object] = [random.getstate(), list(numpy_key), numpy_rest, torch.get_rng_state().tolist()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device).tolist())
    return states
