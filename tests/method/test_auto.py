"""`calibrate: auto` on made-up sites for which the right recipe is known."""

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_tensors, shifted_sites

from domainbed_daerm import fit, load
from domainbed_daerm.adapters.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:This domain's prototype lies far")
HPARAMS = TINY | {"calibrate": "auto"}


def trained(x, y, sites, algorithm="ERM", hparams=HPARAMS, **options):
    return fit(x, y, sites, algorithm, 80, hparams, checkpoint_freq=80, device="cpu", **options)


def test_large_offsets_get_the_offset_step_which_is_printed_and_stored(capsys, tmp_path):
    x, y, sites = shifted_sites(7, offset=2.0)
    known = sites < 6
    trained(x[known], y[known], sites[known]).save(tmp_path / "model.safetensors")
    assert "calibrate auto chose the offset step" in capsys.readouterr().out

    model = load(tmp_path / "model.safetensors")
    assert model.trained.calibration.recipe.offset == 1
    chosen = np.mean(model.predict(x[~known]) == y[~known])
    fixed = np.mean(model.calibrated_by("both").predict(x[~known]) == y[~known])
    assert chosen > fixed + 0.05


def test_sites_that_are_alike_get_no_offset_step():
    assert trained(*shifted_sites(6, offset=0), quiet=True).trained.calibration.recipe.offset == 0


def test_too_few_domains_keep_the_default_unless_some_are_for_validation(capsys):
    x, y, sites = shifted_sites(5, offset=2.0)
    assert trained(x, y, sites, test_envs=["index:3", "index:4"]).trained.calibration.recipe == Recipe()
    assert "calibrate auto tries no others" in capsys.readouterr().out
    assert trained(x, y, sites, val_envs=["index:3", "index:4"]).trained.calibration.recipe.offset > 0
    assert "on the validation domains" in capsys.readouterr().out


@pytest.mark.parametrize("val_envs", [[], ["index:4"]], ids=["rehearsal", "validation"])
def test_no_test_domain_affects_the_choice_or_the_model(val_envs):
    x, y, sites = shifted_sites(6, offset=2.0)
    is_test = sites == 5
    other_x = np.where(is_test[:, None], -x, x)
    other_y = np.where(is_test, y[::-1], y)
    states = [
        trained(*data, sites, "DAMatch", test_envs=["index:5"], val_envs=val_envs, quiet=True).trained.state_dict()
        for data in ((x, y), (other_x, other_y))
    ]
    assert not torch.equal(states[0]["calibration.choice"], Recipe().as_tensor())
    assert_same_tensors(*states)


def test_choosing_leaves_the_main_training_as_it_is():
    data = shifted_sites(4, offset=2.0)
    auto, both = (
        trained(*data, "DAMatch", TINY | {"calibrate": recipe}, quiet=True).trained.network.state_dict()
        for recipe in ("auto", "both")
    )
    assert_same_tensors(auto, both)
