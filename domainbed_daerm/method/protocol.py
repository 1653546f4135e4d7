"""DomainBed's protocol: how it seeds splits and draws hyperparameters. Tests hold these equal to its own."""

import hashlib
from typing import Any

import numpy as np


def seed_of(*parts: Any) -> int:
    """DomainBed's `seed_hash`: the low 31 bits of the MD5 of the tuple's text."""
    return int.from_bytes(hashlib.md5(repr(parts).encode()).digest(), "big") & 0x7FFFFFFF


def holdout(size: int, fraction: float, trial_seed: int, env: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers of the `in` and `out` splits of a domain."""
    order = np.random.RandomState(seed_of(trial_seed, env)).permutation(size)
    cut = int(size * fraction)
    return order[cut:], order[:cut]


def random_draw(hparams_seed: int, trial_seed: int, small: bool) -> dict[str, Any]:
    """The searched settings of ERM, MMD and CORAL for one draw. Draw 0 is the defaults."""
    if hparams_seed == 0:
        return {}

    def generator(name: str) -> np.random.RandomState:
        return np.random.RandomState(seed_of(seed_of(hparams_seed, trial_seed), name))

    return {
        "lr": 10 ** generator("lr").uniform(*((-4.5, -2.5) if small else (-5, -3.5))),
        "batch_size": int(2 ** generator("batch_size").uniform(3, 9 if small else 5.5)),
        "weight_decay": 0.0 if small else 10 ** generator("weight_decay").uniform(-6, -2),
        "resnet_dropout": float(generator("resnet_dropout").choice([0, 0.1, 0.5])),
        "mmd_gamma": 10 ** generator("mmd_gamma").uniform(-1, 1),
    }
