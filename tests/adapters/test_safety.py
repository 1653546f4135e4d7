"""Poor supports, as users bring them, on a model that has been trained on shifted clusters."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, shifted_sites

from domainbed_daerm import fit
from domainbed_daerm.adapters.screening import Screened
from domainbed_daerm.data.feeding.support import Support

X, Y, SITES = shifted_sites(4, offset=0.3)
NEW_X = torch.from_numpy(X[SITES == 3])
NEW_Y = torch.from_numpy(Y[SITES == 3])


@pytest.fixture(scope="module")
def model():
    known = SITES < 3
    return fit(X[known], Y[known], SITES[known], steps=80, hparams=TINY, quiet=True, device="cpu")


def accuracy(adapted):
    return float((adapted(NEW_X).argmax(1) == NEW_Y).float().mean())


@pytest.mark.parametrize("columns", [3, slice(None)], ids=["a cell", "a row"])
def test_junk_is_named_and_changes_nothing(model, columns):
    support = NEW_X[:100].clone()
    support[17, columns] = -999
    with pytest.warns(UserWarning, match="junk: rows 17,"):
        adapted = model.adapt(support)
    clean = model.adapt(torch.cat([support[:17], support[18:]]))
    torch.testing.assert_close(adapted(NEW_X), clean(NEW_X), atol=1e-3, rtol=1e-3)


def test_a_site_that_is_far_as_a_whole_has_no_junk():
    assert Screened(Support([NEW_X + 100]), input_size=1.0).junk == []


def test_blank_pictures_and_noise_are_junk_among_photographs():
    pictures = F.interpolate(torch.randn(20, 3, 4, 4), size=32, mode="bilinear")
    pictures[3] = -2
    pictures[11] = torch.randn(3, 32, 32)
    screened = Screened(Support(pictures.split(8)), input_size=1.0)
    assert screened.junk == [3, 11]
    assert len(torch.cat(list(screened))) == 18


@pytest.mark.filterwarnings("ignore")
def test_repeated_rows_count_once(model):
    repeated = model.adapt(NEW_X[:7].repeat(30, 1))
    torch.testing.assert_close(repeated(NEW_X), model.adapt(NEW_X[:7])(NEW_X), atol=1e-3, rtol=1e-3)
    assert "Adapted to 7 inputs, after leaving out 203 repeats" in repeated.summary


def test_rows_of_categories_repeat_by_chance_and_are_all_kept():
    answers = torch.randint(2, (200, 4)).float()
    assert Screened(Support([answers]), input_size=1.0).count == 200


def test_a_support_that_lacks_classes_gets_a_warning_whose_advice_works(model):
    support = NEW_X[NEW_Y < 2][:30]
    with pytest.warns(UserWarning, match="lack some classes.*class_mix"):
        misled = model.adapt(support)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "This domain's prototype lies far")
        careful = model.adapt(support, class_mix="training")
    assert accuracy(careful) > accuracy(misled)
    assert accuracy(careful) > accuracy(model.unadapted()) - 0.05


def test_the_summary_gives_the_predicted_mix_and_the_share_that_changed(model):
    adapted = model.adapt(NEW_X)
    after = adapted(NEW_X).argmax(1).numpy()
    before = model.unadapted()(NEW_X).argmax(1).numpy()
    assert f"{np.bincount(after).max() / len(after):.0%} '" in adapted.summary
    assert f"changed {np.mean(before != after):.0%} of" in adapted.summary
    assert "as far from the training sites" in adapted.summary


def test_the_class_step_leaves_the_model_no_surer_than_it_was(model):
    def confidence(recipe):
        return float(model.calibrated_by(recipe).adapt(NEW_X)(NEW_X).softmax(1).amax(1).mean())

    assert confidence("safe_classes") == pytest.approx(confidence("none"), abs=1e-3)
    assert confidence("classes") > confidence("none") + 0.01
