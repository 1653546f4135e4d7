"""Seeds, and blocks of code that neither read nor move their caller's random state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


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
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        seed_cpu(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
