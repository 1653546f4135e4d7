"""Straightening skewed columns, and the table network that takes them."""

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import shifted_sites
from hypothesis import given, settings
from hypothesis import strategies as st

from domainbed_daerm import ERM, fit
from domainbed_daerm.data.columns import Straightening, StraighteningLayer


def straightened(training, rows):
    mean, deviation = training.mean(0), training.std(0)
    layer = StraighteningLayer(Straightening.of((training - mean) / deviation))
    return layer(torch.tensor((rows - mean) / deviation).float()).numpy()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_log_normal_column_comes_back_nearly_normal_and_a_normal_one_stays(sign):
    normal = np.random.default_rng(0).normal(size=2000)
    columns = np.stack([sign * np.exp(sign * 1.2 * normal), normal], 1)
    result = straightened(columns, columns)
    assert abs(scipy.stats.skew(columns[:, 0])) > 4 > 0.5 > abs(scipy.stats.skew(result[:, 0]))
    assert np.corrcoef(result[:, 0], normal)[0, 1] > 0.98
    assert np.corrcoef(result[:, 1], normal)[0, 1] > 0.995


@settings(max_examples=50)
@given(st.lists(st.integers(-1000, 1000), min_size=2, max_size=80).filter(lambda cells: len(set(cells)) > 1))
def test_any_column_keeps_its_order_and_stays_bounded(cells):
    column = np.array(cells, dtype=float)[:, None]
    rows = np.sort(np.concatenate([column, [[-1e30], [1e30]]]), axis=0)
    result = straightened(column, rows)[:, 0]
    assert (np.diff(result) >= -1e-4).all() and np.abs(result).max() <= 5


def test_the_table_network_learns_a_band_in_a_skewed_column_that_domainbeds_mlp_misses():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(1600, 6))
    x = np.exp(2 * hidden).astype(np.float32)
    y = np.abs(hidden[:, 0] + 0.7) < 0.5
    sites = np.arange(1600) % 4

    def accuracy(**hparams):
        model = fit(x[:1200], y[:1200], sites[:1200], "ERM", 100, hparams, quiet=True, device="cpu")
        return np.mean(model.predict(x[1200:]) == y[1200:])

    assert accuracy() > 0.93 > 0.85 > accuracy(table_network=False)


def test_a_step_has_as_many_rows_among_a_hundred_sites_as_among_four(monkeypatch):
    sizes = set()
    step = ERM.step
    monkeypatch.setattr(ERM, "step", lambda self, batch: sizes.add(len(batch.x)) or step(self, batch))
    for count in (4, 100):
        fit(*shifted_sites(count, offset=0, size=20), "ERM", steps=2, quiet=True, device="cpu")
    assert sizes == {256}
