"""Rebuilds the held-out data of a finished DomainBed job."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from ..core.errors import DaermError
from ..core.seeding import seeded
from ..data.inputs import Inputs
from .checkout import find_checkout
from .inputs import inputs_of
from .registration import register


def held_out_domains(args: dict[str, Any], hparams: dict[str, Any]) -> Iterator[tuple[str, Inputs, DataLoader]]:
    """For each test domain: its name, the inputs of its `out` split, and batches of its `in` split."""
    checkout = find_checkout()
    if checkout is None:
        raise DaermError(f"Reading {args['dataset']} needs DomainBed. Set DOMAINBED_DIR to your checkout.")
    sys.path.insert(0, str(checkout))
    register()
    from domainbed import datasets
    from domainbed.lib import misc

    with seeded(args["seed"]):  # the MNIST datasets are shuffled by the job's seed
        dataset = datasets.get_dataset_class(args["dataset"])(args["data_dir"], args["test_envs"], hparams)
    for env in args["test_envs"]:
        cut = int(len(dataset[env]) * args["holdout_fraction"])
        support, scored = misc.split_dataset(dataset[env], cut, misc.seed_hash(args["trial_seed"], env))
        yield (dataset.ENVIRONMENTS[env], inputs_of(support, support._daerm_environment), DataLoader(scored, 64))
