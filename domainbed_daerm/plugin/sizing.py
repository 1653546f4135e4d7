"""How large a sweep's job is, before it starts."""

import json
from collections.abc import Mapping


def rows_per_step(flags: Mapping[str, str]) -> int:
    """From the flags of DomainBed's train script."""
    from domainbed import datasets, hparams_registry
    from domainbed.lib import misc

    names, draw = (flags["algorithm"], flags["dataset"]), int(flags.get("hparams_seed", 0))
    seed = misc.seed_hash(draw, int(flags.get("trial_seed", 0)))
    hparams = hparams_registry.random_hparams(*names, seed) if draw else hparams_registry.default_hparams(*names)
    domains = datasets.num_environments(flags["dataset"]) - len(flags.get("test_envs", "0").split())
    return int({**hparams, **json.loads(flags.get("hparams") or "{}")}["batch_size"]) * domains
