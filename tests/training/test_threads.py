"""Fitting and predicting beside other threads, as in a web server or with joblib's threads."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import TINY, image_tree, shifted_sites

from domainbed_daerm import adapt, fit

X, Y, SITES = shifted_sites(3, offset=0.5, size=60)


def trained(seed):
    return fit(X, Y, SITES, steps=50, hparams=TINY | {"mlp_dropout": 0.3}, seed=seed, quiet=True, device="cpu")


def test_fits_in_threads_give_what_they_give_alone():
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(trained, (0, 1)))
    for seed, model in enumerate(together):
        np.testing.assert_allclose(model.predict_proba(X), trained(seed).predict_proba(X), atol=1e-5)


def test_predicting_neither_sets_nor_moves_the_generators_of_the_process(tmp_path, monkeypatch):
    model = trained(0)
    pictures = [path for path, _, _ in image_tree(tmp_path)]
    of_pictures = fit(tmp_path, steps=1, hparams={"batch_size": 2, "proto_steps": 0}, quiet=True, device="cpu")
    network = torch.nn.Sequential(torch.nn.Linear(8, 3))
    before = torch.get_rng_state()

    with monkeypatch.context() as patch:
        for module, name in ((random, "seed"), (np.random, "seed"), (torch, "set_rng_state")):
            patch.setattr(module, name, lambda *args: pytest.fail("a generator of the process was set"))
        model.predict(X)
        model.predict(X[:5], support=X)
        model.adapt(X, labels=Y).predict(X)
        of_pictures.predict(pictures)
        adapt(network, X, reference=X)
    assert torch.equal(torch.get_rng_state(), before)
