"""`calibrate: auto` on made-up sites for which the right corrections are known."""

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_tensors, shifted_sites

from domainbed_daerm import fit, load
from domainbed_daerm.adapters.objective import shared_weights
from domainbed_daerm.variants import rehearsing

pytestmark = pytest.mark.filterwarnings("ignore:This domain's prototype lies far")
HPARAMS = TINY | {"calibrate": "auto", "rehearsal_steps": 40}


def trained(x, y, sites, algorithm="ERM", hparams=HPARAMS, **options):
    return fit(x, y, sites, algorithm, 80, hparams, checkpoint_freq=80, device="cpu", **options)


def test_weights_that_are_fitted_to_large_offsets_beat_the_shared_ones_and_are_stored(capsys, tmp_path):
    x, y, sites = shifted_sites(9, offset=2.0)
    known = sites < 6
    trained(x[known], y[known], sites[known], "DAMatch").save(tmp_path / "model.safetensors")
    assert "calibrate auto fitted its weights to 72 rehearsals" in capsys.readouterr().out

    def accuracy(model):
        return np.mean(model.predict(x[~known], sites[~known]) == y[~known])

    model = load(tmp_path / "model.safetensors")
    assert accuracy(model) > accuracy(model.calibrated_by("both")) + 0.02
    assert accuracy(model) > accuracy(model.calibrated_by("none")) + 0.2


def test_too_few_domains_keep_the_shared_weights(capsys):
    model = trained(*shifted_sites(2, offset=2.0))
    assert torch.equal(model.trained.calibrator.weights, shared_weights(2))
    assert "keeps the shared weights, since rehearsing needs 3 training domains" in capsys.readouterr().out


def test_no_site_is_rehearsed_on_a_network_that_has_seen_it(monkeypatch):
    events = []
    only, reader = rehearsing._only, rehearsing._reader
    monkeypatch.setattr(rehearsing, "_only", lambda feed, seen: events.append(set(seen)) or only(feed, seen))
    monkeypatch.setattr(rehearsing, "_reader", lambda feed, site: events.append(site) or reader(feed, site))
    trained(*shifted_sites(7, offset=1.0, size=40), quiet=True)
    rehearsed = set()
    for event in events:
        if isinstance(event, set):
            seen = event
        else:
            assert event not in seen
            rehearsed.add(event)
    assert rehearsed == set(range(7))


def test_no_held_out_domain_affects_the_weights_or_the_model():
    x, y, sites = shifted_sites(5, offset=2.0)
    is_test = sites == 4
    other_x = np.where(is_test[:, None], -x, x)
    other_y = np.where(is_test, y[::-1], y)
    states = [
        trained(*data, sites, "DAMatch", test_envs=["index:4"], quiet=True).trained.state_dict()
        for data in ((x, y), (other_x, other_y))
    ]
    assert not torch.equal(states[0]["calibrator.weights"], shared_weights(2))
    assert_same_tensors(*states)


def test_rehearsing_leaves_the_main_training_as_it_is():
    data = shifted_sites(4, offset=2.0)
    hparams = HPARAMS | {"mlp_dropout": 0.2}
    auto, both = (
        trained(*data, "DAMatch", hparams | {"calibrate": calibrate}, quiet=True).trained.network.state_dict()
        for calibrate in ("auto", "both")
    )
    assert_same_tensors(auto, both)
