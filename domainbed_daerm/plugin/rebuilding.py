"""Rebuilds the held-out data of a finished DomainBed job."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from ..core.errors import DaermError
from ..core.seeding import seeded
from ..data.identity import refuse_other_data
from ..data.inputs import Inputs
from .fit import find_checkout
from .inputs import inputs_of
from .provenance import dataset_digest
from .registration import register


def held_out_domains(
    args: dict[str, Any], hparams: dict[str, Any], digest: str | None
) -> Iterator[tuple[str, Inputs, DataLoader]]:
    """Split a job's test domains exactly as DomainBed's train script did.

    Parameters
    ----------
    args, hparams
        Those of one of the job's records.
    digest
        That of the job's data, if it took one.

    Yields
    ------
    For each test domain: its name, the inputs of its `out` split to adapt to, and labelled batches of its `in` split.
    """
    checkout = find_checkout()
    if checkout is None:
        raise DaermError(f"Reading {args['dataset']} needs DomainBed. Set DOMAINBED_DIR to your checkout.")
    sys.path.insert(0, str(checkout))
    register()
    from domainbed import datasets
    from domainbed.lib import misc

    dataset_class = datasets.get_dataset_class(args["dataset"])
    with seeded(args["seed"]):  # the MNIST datasets are shuffled by the job's seed
        dataset = dataset_class(args["data_dir"], args["test_envs"], hparams)
    refuse_other_data(dataset_digest(dataset), digest, f"{args['dataset']} in {args['data_dir']}")
    for env in args["test_envs"]:
        out_size = int(len(dataset[env]) * args["holdout_fraction"])
        seed = misc.seed_hash(args["trial_seed"], env)
        out_split, in_split = misc.split_dataset(dataset[env], out_size, seed)
        support = inputs_of(out_split, out_split._daerm_environment)
        yield dataset.ENVIRONMENTS[env], support, DataLoader(in_split, batch_size=64)
