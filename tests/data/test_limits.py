"""Faults in one column of one site: another unit, a code for "not measured", a wild cell."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from domainbed_daerm import fit, load
from domainbed_daerm.data.limits import UsualColumns

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def hospitals(offsets=(0, 0, 0, 0, 0)):
    """Four known ones and a new one. `marker` tells who is ill in 93% of rows, and `pulse` in 75%."""
    rng = np.random.default_rng(5)
    ill = rng.integers(2, size=1500)
    table = pd.DataFrame(
        {
            "marker": (70 * np.exp(rng.normal(0.6 * ill, 0.2))).round(1) + np.repeat(offsets, 300),
            "pulse": rng.normal(75 + 16 * ill, 12).round(),
            "height": rng.normal(170, 9, 1500).round(),
            "temperature": rng.normal(37, 0.4, 1500).round(1),
            "weight": rng.normal(75, 12, 1500).round(),
            "label": ill,
            "domain": np.repeat(list("vwxyz"), 300),
        }
    )
    return table[table.domain != "z"], table[table.domain == "z"]


KNOWN, NEW = hospitals()
FAULTS = {
    "smaller unit": ("marker", lambda cells: cells / 88.4),
    "larger unit": ("marker", lambda cells: cells * 10),
    "Fahrenheit": ("temperature", lambda cells: cells * 1.8 + 32),
    "inches": ("height", lambda cells: cells / 2.54),
    "pounds": ("weight", lambda cells: cells * 2.2),
    "all zero": ("marker", lambda cells: cells * 0),
    "all nines": ("marker", lambda cells: cells * 0 - 999),
}


def trained_on(table, algorithm="ERM", steps=100, **options):
    return fit(table, algorithm=algorithm, steps=steps, quiet=True, device="cpu", **options)


def accuracy(model, table):
    return np.mean(model.predict(table) == table.label)


def silently(call, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return call(*arguments)


@pytest.fixture(scope="module", params=["ERM", "DAMatch"])
def model(request):
    return trained_on(KNOWN, request.param)


@pytest.mark.parametrize("column, spoil", FAULTS.values(), ids=FAULTS)
def test_a_spoilt_column_of_a_new_site_is_named_and_counts_as_empty(model, column, spoil):
    with pytest.warns(UserWarning, match=f"Site 'z': The columns '{column}' are empty"):
        expected = model.predict_proba(NEW.assign(**{column: np.nan}))
    with pytest.warns(UserWarning, match=f"Site 'z': .*'{column}'"):
        probabilities = model.predict_proba(NEW.assign(**{column: spoil(NEW[column])}))
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)


def test_without_its_best_column_a_site_gets_nearly_what_the_others_can_give(model):
    by_pulse_alone = np.mean((NEW.pulse > 83) == NEW.label)
    assert silently(accuracy, model, NEW.assign(marker=np.nan)) > by_pulse_alone - 0.05


@pytest.mark.parametrize("column, spoil", FAULTS.values(), ids=FAULTS)
def test_a_spoilt_column_of_a_training_site_is_named_and_counts_as_empty(column, spoil):
    def with_cells_of_first_site(cells):
        return KNOWN.assign(**{column: KNOWN[column].where(KNOWN.domain != "v", cells)})

    with pytest.warns(UserWarning, match=f"Site 'v': .*'{column}'"):
        model = trained_on(with_cells_of_first_site(spoil(KNOWN[column])), steps=3)
    expected = silently(trained_on, with_cells_of_first_site(np.nan), "ERM", 3)
    np.testing.assert_allclose(model.predict_proba(NEW), expected.predict_proba(NEW), atol=1e-6)


@pytest.mark.parametrize("code, sites", [(0, "v"), (-1, "vz"), (888, "z"), (99.9, "z"), (-999, "vwxyz")])
def test_a_code_in_some_cells_counts_as_missing(code, sites):
    table = pd.concat([KNOWN, NEW])
    is_coded = table.domain.isin(list(sites)) & (table.index % 4 == 0)

    def probabilities(value):
        filled = table.assign(temperature=table.temperature.mask(is_coded, value))
        return trained_on(filled[filled.domain != "z"], steps=3).predict_proba(filled[filled.domain == "z"])

    with pytest.warns(UserWarning, match=f"{code} in 'temperature'"):
        coded = probabilities(code)
    np.testing.assert_allclose(coded, probabilities(np.nan), atol=1e-6)


MIXED = {
    "two codes": ("height", lambda cells: np.resize([-8, -9, 0], len(cells))),
    "two high codes": ("height", lambda cells: np.resize([888, 999], len(cells))),
    "a change of unit": ("temperature", lambda cells: cells * 1.8 + 32),
    "a code in a flag": ("flag", lambda cells: 9),
}


@pytest.mark.parametrize("site", "vz")
@pytest.mark.parametrize("column, spoil", MIXED.values(), ids=MIXED)
def test_so_does_a_cluster_of_strays(site, column, spoil):
    table = pd.concat([KNOWN, NEW]).assign(flag=lambda rows: (rows.weight > 75).astype(int))
    is_spoilt = (table.domain == site) & (table.index % 10 < 3)

    def probabilities(cells):
        filled = table.assign(**{column: np.where(is_spoilt, cells, table[column])})
        return trained_on(filled[filled.domain != "z"], steps=3).predict_proba(filled[filled.domain == "z"])

    with pytest.warns(UserWarning, match=f"Site '{site}': .* in '{column}'"):
        spoilt = probabilities(spoil(table[column]))
    np.testing.assert_allclose(spoilt, probabilities(np.nan), atol=1e-6)


@pytest.mark.parametrize("code", [-999, -1, 0])
def test_a_column_that_is_all_code_at_most_training_sites_is_learnt_from_the_others(code):
    def with_cells(value):
        return trained_on(KNOWN.assign(marker=KNOWN.marker.where(KNOWN.domain == "y", value)), steps=3)

    with pytest.warns(UserWarning, match="'marker'"):
        model = with_cells(code)
    np.testing.assert_allclose(model.predict_proba(NEW), silently(with_cells, np.nan).predict_proba(NEW), atol=1e-6)


def test_codes_in_most_columns_are_no_shift_of_the_site(model):
    def probabilities(value):
        return model.predict_proba(NEW.assign(height=value, temperature=value, weight=value))

    with pytest.warns(UserWarning, match="'height', 'temperature', 'weight'"):
        np.testing.assert_allclose(probabilities(-999), probabilities(np.nan), atol=1e-6)


def test_rows_that_come_after_the_support_in_another_unit_are_noticed(model):
    adapted = model.adapt(NEW)
    with pytest.warns(UserWarning, match="'marker' count as missing"):
        probabilities = adapted.predict_proba(NEW.assign(marker=NEW.marker / 10))
    np.testing.assert_allclose(probabilities, adapted.predict_proba(NEW.assign(marker=np.nan)), atol=1e-6)


def test_a_site_with_other_words_or_none_is_named():
    table = pd.concat([KNOWN, NEW]).assign(ward=lambda rows: np.where(rows.weight > 75, "icu", "general"))
    table["ward"] = table.ward.mask(table.domain == "z", table.ward.map({"icu": "ITS", "general": "Normal"}))
    with pytest.warns(UserWarning) as caught:
        model = trained_on(table, steps=1, test_envs="z")
    assert "'ward', the sites 'z' share no category" in str(caught[0].message)
    assert "Site 'z': The categories 'ITS', 'Normal' of 'ward' count as missing" in str(caught[1].message)
    with pytest.warns(UserWarning, match="'ward' are empty"):
        model.predict(NEW.assign(ward=None))


@pytest.mark.parametrize("cell", [-999, 0, 850, 1e30])
def test_a_wild_cell_in_a_scored_row_is_named_and_counts_as_missing(model, cell):
    patient = NEW.nlargest(1, "marker")
    adapted = model.adapt(NEW)
    for predict in (model.predict_proba, adapted.predict_proba, lambda row: model.predict_proba(row, support=NEW)):
        with pytest.warns(UserWarning, match=r"in 'pulse' \(row 0\)"):
            probabilities = predict(patient.assign(pulse=cell))
        np.testing.assert_array_equal(probabilities, predict(patient.assign(pulse=np.nan)))
        assert probabilities[0, 1] > 0.5


def test_an_extreme_patient_is_believed(model):
    model.predict(NEW.head(1).assign(marker=3 * KNOWN.marker.max(), pulse=190), support=NEW)


def test_natural_shifts_and_sites_of_one_class_pass():
    known, new = hospitals(offsets=(0, 45, -25, 70, 120))
    model = trained_on(known, steps=3)
    for rows in (new, new[new.label == 0], new[new.label == 1], new.assign(pulse=new.pulse * 1.4)):
        assert np.isfinite(model.predict_proba(rows)).all()


def test_a_site_that_is_far_in_every_column_keeps_them_all():
    rng = np.random.default_rng(0)
    usual, _ = UsualColumns.of(list(rng.normal(size=(3, 100, 6)).astype(np.float32)))
    far = (30 + rng.normal(size=(100, 6))).astype(np.float32)
    assert not usual.limits_for(far).rejects(far).any()


@pytest.mark.parametrize("hparams", [{}, {"standardize": False}], ids=["standardised", "unscaled"])
@pytest.mark.parametrize("constant", [np.nan, 3, "same"])
def test_a_column_that_never_varied_has_no_effect(constant, hparams):
    model = trained_on(KNOWN.assign(extra=constant), steps=3, hparams=hparams)
    expected = model.predict_proba(NEW.assign(extra=constant))
    for site in (NEW.assign(extra=NEW.weight), NEW.assign(extra="high"), NEW):
        np.testing.assert_array_equal(model.predict_proba(site), expected)


def test_so_has_such_a_column_of_an_array_that_keeps_its_scale():
    x = np.random.default_rng(0).normal(size=(100, 3)) * [1, 1, 0]
    model = fit(x, np.arange(100) % 2, np.arange(100) // 50, "ERM", 3, {"table_network": False}, quiet=True)
    np.testing.assert_array_equal(model.predict_proba(x + np.array([0, 0, 2])), model.predict_proba(x))


def test_a_saved_model_and_an_export_keep_the_limits(model, daerm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m.safetensors")
    assert load("m.safetensors").intake.transform == model.intake.transform
    site = NEW.assign(marker=NEW.marker / 88.4)
    site.to_csv("site.csv", index=False)
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        assert "'marker' count as missing" in daerm(
            "export", "m.safetensors", "--support", "site.csv", "--output", "m.pt2"
        )
    exported = torch.export.load("m.pt2").module()
    wild = model.preprocess(site.head(3).assign(pulse=-999))
    torch.testing.assert_close(exported(wild), exported(model.preprocess(site.head(3).assign(pulse=None, marker=None))))


def test_the_setting_turns_it_off():
    model = trained_on(KNOWN, steps=3, hparams={"screen_columns": False})
    row = NEW.head(1)
    assert not np.allclose(*(model.predict_proba(row.assign(pulse=cell)) for cell in (-999, np.nan)))


@pytest.mark.filterwarnings("error")
@given(arrays(np.float32, (3, 24, 2), elements=st.floats(-1e6, 1e6, width=32) | st.sampled_from([0, np.nan])))
def test_any_cells_give_limits_that_json_can_hold(sites):
    usual, limits = UsualColumns.of(list(sites[:2]))
    assert np.isfinite(list(usual.as_json().values())).all()
    assert UsualColumns.from_json(usual.as_json()) == usual
    for own in (*limits, usual.limits_for(sites[2])):
        assert not np.isnan([own.lows, own.highs]).any()
