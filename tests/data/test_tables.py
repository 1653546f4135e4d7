"""Tables of features in files, as programs and spreadsheets save them."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbed_daerm import DaermError
from domainbed_daerm.data.identity import data_digest
from domainbed_daerm.data.readers import formats
from domainbed_daerm.data.readers.cells import number_in
from domainbed_daerm.data.sources import Checking, open_checked
from domainbed_daerm.data.summary import summary
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.reading import Reading

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAN = np.nan
CLEAN = "dose,drug,cost,label,domain\n0.5,None,1200,ill,a\n,zinc,1300.25,well,a\n-2,,15,ill,b\n3.125,zinc,,well,b\n"
ROWS = [[0.5, 0, 1200], [NAN, 1, 1300.25], [-2, NAN, 15], [3.125, 1, NAN]]


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_checked(str(path), Settings(), Reading(**options), Checking(show=None))


def rows_of(dataset):
    return np.concatenate([domain.inputs.read(np.arange(len(domain))) for domain in dataset.domains])


def assert_as_clean(dataset):
    np.testing.assert_array_equal(rows_of(dataset), np.float32(ROWS))
    assert dataset.columns.names == ["dose", "drug", "cost"]
    assert dataset.columns.categories == {"drug": ["None", "zinc"]}
    assert (dataset.classes, dataset.names) == (["ill", "well"], ["a", "b"])
    assert [domain.labels.tolist() for domain in dataset.domains] == [[0, 1], [0, 1]]


def table_with(**columns):
    """A CSV with a sound feature, and the given columns in place of or beside its own."""
    rows = len(next(iter(columns.values())))
    rng = np.random.default_rng(0)
    sound = {"x": rng.normal(size=rows), "label": rng.integers(0, 2, rows), "domain": np.resize(["a", "b"], rows)}
    return pd.DataFrame(sound | columns).to_csv(index=False)


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "grouped by points": GERMAN.replace("1200", "1.200").replace("1300", "1.300"),
    "grouped by commas": CLEAN.replace("1200", '"1,200"').replace("1300.25", '"$1,300.25"'),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines()),
    "marks for missing": CLEAN.replace("\n,", "\n?,").replace("-2,,", "-2,NA,").replace("zinc,,", "zinc,#DIV/0!,"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "titles": "sep=,\nTrial 7, by label,,,\n,,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("a\n-2", "a\n\n,,,,\n-2") + ",,,,\n\n",
    "joined files": CLEAN.replace("a\n-2", "a\n\ufeffdose,drug,cost,label,domain\n-2"),
    "unused columns": CLEAN.replace("\n", ",,\n"),
    "a delimiter after each row": CLEAN.replace(",a\n", ",a,\n").replace(",b\n", ",b,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "capital roles": CLEAN.replace("label,domain", "Class,DOMAIN"),
    "Windows-1252": CLEAN.replace("-2,,", "-2,\u00a0,").encode("cp1252"),
    "bounds": CLEAN.replace("15", "< 15").replace("3.125", "\u22653.125"),
    "minus signs": CLEAN.replace("-2", "\u22122"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert_as_clean(read(tmp_path / "t.csv", content))


@pytest.mark.parametrize("name", ["clean", "decimal commas", "marks for missing", "UTF-16"])
def test_what_lies_past_the_start_of_a_large_file_reads_the_same(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "_MOST_SAMPLE_ROWS", 1)
    monkeypatch.setattr(formats, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(formats, "_FEWEST_CHUNK_ROWS", 1)
    assert_as_clean(read(tmp_path / "t.csv", SAVED[name]))


def test_parquet_reads_as_the_csv_does(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    frame = pd.read_csv(tmp_path / "t.csv", keep_default_na=False, na_values=[""])
    frame.astype({"drug": "category", "cost": "Float64"}).set_index("domain").to_parquet(tmp_path / "t.parquet")
    assert_as_clean(read(tmp_path / "t.parquet"))
    with pytest.raises(DaermError, match=r"Cannot read .* as parquet"):
        read(tmp_path / "u.parquet", CLEAN)


def test_a_file_for_each_site_is_joined_by_the_names_of_its_columns(tmp_path):
    (tmp_path / "a.csv").write_text("dose,drug,cost,label\n0.5,None,1200,ill\n,zinc,1300.25,well\n")
    (tmp_path / "b.csv").write_text("label;cost;dose;drug\nill;15;-2,0;\nwell;;3,125;zinc\n")
    assert_as_clean(read(tmp_path / "*.csv"))
    (tmp_path / "c.csv").write_text("dose,drug,label\n1,zinc,ill\n")
    with pytest.raises(DaermError, match=r"c\.csv has the columns 'cost'"):
        read(tmp_path / "*.csv")


def test_columns_are_named_and_dropped(tmp_path):
    lines = CLEAN.replace("label,domain", "outcome,site").splitlines()
    extras = ['file,"notes\nof the nurse"', 'a.wav,"two\nlines"', 'b.wav,5" disk', "c.wav,", 'd.wav,"a, b"']
    content = "".join(f"{extra},{line}\n" for extra, line in zip(extras, lines))
    dataset = read(tmp_path / "t.csv", content, columns="label=outcome,domain=Site", drop="file,notes of the nurse")
    assert_as_clean(dataset)
    assert summary(dataset).splitlines()[4:] == [
        "  3 features, with the label in 'outcome' and the domain in 'site', without 'file', 'notes of the nurse':",
        "    dose  numbers from -2 to 3.125; 1 missing",
        "    drug  2 categories: 'None', 'zinc'; 1 missing",
        "    cost  numbers from 15 to 1300.25; 1 missing",
    ]


def test_names_keep_their_spelling(tmp_path):
    dataset = read(tmp_path / "t.csv", "x,label,domain\n1,007,NA\n2,010,NA\n3,010,EU\n")
    assert (dataset.classes, dataset.names) == (["007", "010"], ["EU", "NA"])


def test_a_column_gives_the_splits_only_if_it_names_them(tmp_path):
    with_splits = read(tmp_path / "t.csv", table_with(phase=["train", "train", "test", "val"]))
    assert with_splits.columns.names == ["x"]
    assert [domain.splits.tolist() for domain in with_splits.domains] == [[0, 2], [0, 1]]
    without = read(tmp_path / "t.csv", table_with(phase=["gas", "solid", "gas", "gas"]))
    assert without.columns.names == ["x", "phase"]
    assert not without.is_split


REFUSED = {
    r"'x' has '1\.200' \(.*line 2\), in which the mark": "x;label;domain\n1.200;ill;a\n15;well;b\n",
    r"'x' has '1,200'": 'x,label,domain\n"1,200",ill,a\n15,well,b\n',
    r"'cost' holds numbers, but also 'low' \(.*line 5\)": "title\n" + CLEAN.replace("15", "low"),
    r"'cost' mixes the units": CLEAN.replace("1200", "$1200").replace("15", "€15"),
    r"'cost' has a value that is infinite or too large.*line 4": CLEAN.replace("15", "1e99"),
    r"line 2 has 6 cells, and the header has 5": CLEAN.replace("0.5", "0,5"),
    r"line 3 is not valid CSV": CLEAN.replace(",zinc,1300", ',"zinc,1300'),
    r"1 rows have no label; the first is .*line 6": CLEAN + "1.625,,2515.25,,\n",
    r"several columns named 'dose'": CLEAN.replace("cost", "dose"),
    r"several columns named 'label'": CLEAN.replace("cost", "label"),
    r"columns='label=NAME'": CLEAN.replace("label", "outcome"),
    r"a header but no rows": CLEAN.splitlines()[0],
    r"'patient' looks like an id\.\nTo leave that out, pass drop='patient'": table_with(patient=range(100, 200)),
    r"drop='Unnamed: 3'": table_with(**{"": range(100)}),
    r"'name' looks like an id": table_with(name=[f"P{number:x}x" for number in range(100)]),
    r"'day' looks like ids, dates": table_with(day=[f"2024-01-{1 + number % 28:02}" for number in range(100)]),
    r"'stage' looks like a copy of the label": table_with(label=[0, 1, 1] * 30, stage=[0, 1, 2] * 30),
    r"looks continuous.*no regression": table_with(label=np.linspace(0, 1, 100)),
    r"columns='path=scan'": table_with(scan=["a.png", "b.JPG"]),
    r"'notes' has 4000 different texts": table_with(notes=[f"w{n}" for n in range(4000)]),
    r"'share' has percentages, but also '45'": table_with(share=["12%", "45", "30%", "0"]),
    r"The label in 'label' has 100 different values in 100 rows": table_with(label=range(100)),
    r"The domain in 'domain' has 60 different values in 100 rows": table_with(domain=np.arange(100) % 60),
    r"The labels of 'b' start at 1, and those of the others at 0": table_with(label=[0, 1, 1, 2] * 10),
    r"'record' looks like an id.*\n.*subject=record": table_with(record=np.tile(np.arange(100) ** 2, 3)),
    r"Among the labels, 'A', 'a' differ only in their letter case": table_with(label=["a", "A", "b", "b"]),
    r"Among the categories of 'genotype', 'AaBb', 'aaBb' differ": table_with(genotype=["AaBb", "aaBb"] * 2),
    r"The domains 'site 1', 'site_1' count as different": table_with(domain=["site 1", "site_1"] * 20),
}


@pytest.mark.parametrize("message, content", REFUSED.items(), ids=range(len(REFUSED)))
def test_what_would_be_misread_is_refused(tmp_path, message, content):
    with pytest.raises(DaermError, match=message):
        read(tmp_path / "t.csv", content)


def test_doubtful_cells_are_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="1 rows .* fewer cells than the header; the first is line 3"):
        read(tmp_path / "t.csv", "label,domain,x,y\nill,a,1,2\nwell,a,3")
    with pytest.warns(UserWarning, match=r"'well\.' is in one row only \(.*line 22\)"):
        read(tmp_path / "t.csv", table_with(label=["ill", "ill", "well", "well"] * 5 + ["well."]))
    with pytest.warns(UserWarning, match="so they would count as categories"):
        dataset = read(tmp_path / "t.csv", table_with(children=["1", "2", "many", "1"] * 5), allow_suspect=True)
    assert dataset.columns.categories == {"children": ["1", "2", "many"]}


def test_bounds_are_numbers_only_beside_plain_numbers(tmp_path):
    dataset = read(tmp_path / "t.csv", table_with(age=["90+", "31", "45", "> 89"], protein=["0", "1+", "2+", "3+"]))
    assert dataset.columns.categories == {"protein": ["0", "1+", "2+", "3+"]}
    assert sorted(rows_of(dataset)[:, 1]) == [31, 45, 89, 90]


def test_text_that_begins_far_down_a_column_keeps_the_spelling_of_the_cells_above(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(formats, "_FEWEST_CHUNK_ROWS", 2)
    dataset = read(tmp_path / "t.csv", table_with(ward=["01", "02", "east", "01", "west", "east", "west", "east"]))
    assert dataset.columns.categories == {"ward": ["01", "02", "east", "west"]}


def test_names_in_several_letter_cases_read_as_the_clean_table_does(tmp_path):
    clean = {
        "label": ["no", "yes", "yes"] * 6,
        "domain": ["St Mary", "north"] * 9,
        "sex": ["male"] * 9 + ["female"] * 9,
    }
    typed = {name: [cells[0].upper(), cells[1].title(), *cells[2:]] for name, cells in clean.items()}
    typed["domain"][2] = "st  mary"
    expected = read(tmp_path / "clean.csv", table_with(**clean))
    dataset = read(tmp_path / "typed.csv", table_with(**typed))
    assert (dataset.names, dataset.classes, dataset.columns) == (expected.names, expected.classes, expected.columns)
    assert data_digest(dataset, "typed") == data_digest(expected, "clean")


def test_letters_that_differ_in_case_stay_apart_if_that_is_meant(tmp_path):
    with pytest.warns(UserWarning, match="'A', 'a'"):
        dataset = read(tmp_path / "t.csv", table_with(label=["a", "a", "A", "A"] * 2), allow_suspect=True)
    assert dataset.classes == ["A", "a"]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_na_values_empty_all_columns_or_one(tmp_path, suffix):
    frame = pd.DataFrame(
        {"dose": [0.5, -7, 0, 1], "cost": ["0", "12.5", "Unknown", "-7.0"], "drug": ["p", "q", "unknown", "unknown"]}
    )
    frame = frame.assign(label=[0, 1, 0, 1], domain=list("aabb"))
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    dataset = read(tmp_path / f"t{suffix}", na_values="-7,unknown,cost=0")
    np.testing.assert_array_equal(rows_of(dataset), [[0.5, NAN, 0], [NAN, 12.5, 1], [0, NAN, NAN], [1, NAN, NAN]])
    with pytest.raises(DaermError, match="`na_values` names 'age'"):
        read(tmp_path / f"t{suffix}", na_values="age=0")


@pytest.mark.parametrize("declared", ["category of text", "category of integers", "text"])
@pytest.mark.parametrize("source", ["all.parquet", "sites/*.parquet", "partitioned"])
def test_codes_stay_categories_where_parquet_declares_them(tmp_path, source, declared):
    frame = pd.read_csv(io.StringIO(table_with(ward=[101, 205, 101, 990] * 3)))
    frame = frame.astype({"ward": int if declared == "category of integers" else str, "label": str})
    types = {} if declared == "text" else {"ward": "category"}
    frame.astype(types).to_parquet(tmp_path / "all.parquet")
    frame.astype(types).to_parquet(tmp_path / "partitioned", partition_cols=["domain"])
    (tmp_path / "sites").mkdir()
    for site, rows in frame.groupby("domain"):
        rows.astype(types).to_parquet(tmp_path / f"sites/{site}.parquet")
    dataset = read(tmp_path / source)
    assert dataset.columns.categories == {"ward": ["101", "205", "990"]}
    assert (dataset.names, dataset.size, dataset.has_text_labels) == (["a", "b"], 12, True)


def test_an_index_that_was_saved_twice_can_be_dropped(tmp_path):
    content = pd.read_csv(io.StringIO(table_with(**{"Unnamed: 0": range(100)}))).to_csv()
    with pytest.raises(DaermError, match=r"drop='Unnamed: 0\.1,Unnamed: 0'"):
        read(tmp_path / "t.csv", content)
    assert read(tmp_path / "t.csv", drop="Unnamed: 0.1,Unnamed: 0").columns.names == ["x"]


def test_one_message_names_every_leak_and_its_advice_mends_them(tmp_path):
    rng = np.random.default_rng(1)
    ill = rng.integers(2, size=400)
    columns = {
        "label": ill,
        "subtype": np.where(rng.random(400) < 0.02, 0, ill * rng.integers(1, 4, 400)),
        "interviewed": np.where((ill == 1) & (rng.random(400) < 0.6), rng.normal(size=400), NAN),
        "discharged": np.where((ill == 1) & (rng.random(400) < 0.5), NAN, rng.normal(size=400)),
        "visit_id": rng.permutation(400),
        "marker": (4 * ill + rng.normal(size=400)).round(1),
        "at_one_site": np.where(np.arange(400) % 2, rng.normal(size=400), NAN),
    }
    with pytest.raises(DaermError, match=r"drop='subtype,interviewed,discharged,visit_id'\."):
        read(tmp_path / "t.csv", table_with(**columns))
    dataset = read(tmp_path / "t.csv", drop="subtype,interviewed,discharged,visit_id")
    assert dataset.columns.names == ["x", "marker", "at_one_site"]


@pytest.mark.parametrize("for_the_healthy", [NAN, 0, -999])
def test_a_size_that_only_a_rare_illness_has_is_a_leak(tmp_path, for_the_healthy):
    rng = np.random.default_rng(0)
    ill = rng.random(1000) < 0.06
    size = np.where(ill, rng.gamma(4, 5, 1000).round(1), for_the_healthy)
    with pytest.raises(DaermError, match="'tumour' gives the label away"):
        read(tmp_path / "t.csv", table_with(label=ill.astype(int), tumour=size))


def test_the_files_of_a_parquet_folder_may_lack_a_column(tmp_path):
    for site, dose in {"a": {}, "b": {"dose": [1, 2]}, "c": {"dose": [0.5, None]}}.items():
        (tmp_path / f"t/domain={site}").mkdir(parents=True)
        pd.DataFrame({"x": [ord(site), -ord(site)], "label": [0, 1], **dose}).to_parquet(
            tmp_path / f"t/domain={site}/0.parquet"
        )
    np.testing.assert_array_equal(rows_of(read(tmp_path / "t"))[:, 1], [NAN, NAN, 1, 2, 0.5, NAN])


def test_sites_may_be_named_like_splits_and_spell_their_headers_in_capitals(tmp_path):
    for number, site in enumerate(["all_saints", "mercy", "val_de_grace"]):
        (tmp_path / f"{site}.csv").write_text(f"{'DOSE' if number else 'dose'},label\n{number},ill\n9.{number},well\n")
    dataset = read(tmp_path / "*.csv")
    assert (dataset.names, dataset.columns.names) == (["all_saints", "mercy", "val_de_grace"], ["dose"])


def test_a_column_that_only_a_site_of_the_ill_has_is_no_leak(tmp_path):
    sites = np.repeat(list("abc"), 100)
    ill = np.where(sites == "a", 1, np.arange(300) % 2)
    scan = np.where(sites == "a", np.random.default_rng(0).normal(size=300), NAN)
    assert read(tmp_path / "t.csv", table_with(label=ill, domain=sites, scan=scan)).size == 300


def test_sites_of_one_class_each_are_named_with_the_suspect_columns(tmp_path):
    sites = np.arange(120) // 30
    with pytest.raises(DaermError, match=r"(?s)'scanner' looks like a copy.*Each domain has a single class"):
        read(tmp_path / "t.csv", table_with(label=sites % 2, domain=sites, scanner=sites))


def test_drop_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(DaermError, match="`drop` names 'age'"):
        read(tmp_path / "t.csv", CLEAN, drop="age")
    with pytest.raises(DaermError, match="`drop` is for a table of features"):
        read(tmp_path / "t.csv", "path,label,domain,age\na.png,dog,a,3\n", drop="age")


@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_numbers_are_read_under_any_grouping(cents, marks):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert number_in(cell).by_mark == {marks[1]: cents / 100}
