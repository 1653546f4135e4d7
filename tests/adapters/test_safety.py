"""Poor supports, as users bring them, on a model that has been trained on shifted clusters."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, shifted_sites

from domainbed_daerm import DaermError, fit
from domainbed_daerm.adapters.site import Screened
from domainbed_daerm.data.feed import Support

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
def test_junk_is_named_and_changes_nothing(columns):
    """As for frozen features, whose cells are all believed."""
    known = SITES < 3
    hparams = TINY | {"screen_columns": False}
    model = fit(X[known], Y[known], SITES[known], steps=20, hparams=hparams, quiet=True, device="cpu")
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


def test_a_support_that_lacks_classes_costs_nothing_unless_its_mix_is_asked_for(model):
    support = NEW_X[NEW_Y < 2]
    unadapted = accuracy(model.unadapted())
    assert accuracy(model.adapt(support)) > unadapted - 0.02
    assert np.mean(model.predict(NEW_X, support=support) == NEW_Y.numpy()) > unadapted - 0.02

    def share_of_its_classes(adapted):
        return adapted.predict_proba(NEW_X)[:, :2].sum(1).mean()

    asked = model.adapt(support, class_mix="support")
    assert share_of_its_classes(asked) > share_of_its_classes(model.adapt(support)) + 0.01


def test_the_class_mix_is_that_of_the_rows_that_are_scored(model):
    def recall(**options):
        return np.mean(
            [np.mean(model.predict(NEW_X[label == NEW_Y], support=NEW_X, **options) == label) for label in range(6)]
        )

    assert recall() > recall(class_mix="training") + 0.03


def test_a_site_of_one_class_loses_nothing(model):
    assert np.mean([np.mean(model.predict(NEW_X[label == NEW_Y]) == label) for label in range(6)]) >= accuracy(
        model.unadapted()
    )


@pytest.mark.parametrize("label", [0, 1])
def test_the_mean_of_a_site_of_one_class_is_not_taken_for_its_offset(label):
    """The training sites' offsets lie along the column that tells the classes apart, so matching would remove it."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1200)
    sites = np.arange(1200) // 240
    x = rng.normal(size=(1200, 4)) + y[:, None] * [3, 1.3, 0, 0]
    x[:, 0] += np.array([0, 2, -1.5, 3.5, 1])[sites]
    known = sites < 4
    rows = x[~known & (y == label)]
    shares_right = {}
    for algorithm in ("ERM", "DAMatch"):
        trained = fit(x[known], y[known], sites[known], algorithm, steps=100, quiet=True, device="cpu")
        shares_right[algorithm] = np.mean(trained.predict(rows) == label)
    assert shares_right["DAMatch"] >= shares_right["ERM"] - 0.05


def test_a_module_for_one_site_refuses_the_rows_of_several(tmp_path):
    table = pd.DataFrame(X).add_prefix("f").assign(label=Y, ward=SITES)
    model = fit(table, "label", "ward", steps=1, hparams=TINY, quiet=True, device="cpu")
    table.to_csv(tmp_path / "wards.csv", index=False)
    adapted = model.adapt(table[table.ward == 0])
    for call in (model.adapt, adapted.predict):
        for rows in (table, tmp_path / "wards.csv"):
            with pytest.raises(DaermError, match="column 'ward' names the 4 sites"):
                call(rows)


def test_an_adapted_modules_prediction_does_not_depend_on_the_other_rows(model):
    adapted = model.adapt(NEW_X)
    expected = adapted(NEW_X).softmax(1)
    np.testing.assert_allclose(adapted.predict_proba(NEW_X.numpy()), expected, atol=1e-6)
    assert adapted.predict(NEW_X[5].numpy()).tolist() == [expected[5].argmax()]


def test_the_summary_gives_the_predicted_mix_and_the_share_that_changed(model):
    adapted = model.adapt(NEW_X)
    after = adapted(NEW_X).argmax(1).numpy()
    before = model.unadapted()(NEW_X).argmax(1).numpy()
    assert f"{np.bincount(after).max() / len(after):.0%} '" in adapted.summary
    assert f"changed {np.mean(before != after):.0%} of" in adapted.summary
    assert "as far from the training sites" in adapted.summary


def test_adapting_leaves_the_model_no_surer_than_it_was(model):
    confidence = model.unadapted()(NEW_X).softmax(1).amax(1).mean()
    assert model.predict_proba(NEW_X).max(1).mean() <= confidence + 1e-3
