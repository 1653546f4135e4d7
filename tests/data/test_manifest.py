from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbed_daerm import DaermError
from domainbed_daerm.data.readers.frames import listing_of
from domainbed_daerm.data.readers.tables import read_tables
from domainbed_daerm.data.text import write_csv
from domainbed_daerm.settings.reading import Reading


def read_manifest(path, **options):
    reading = Reading(**options)
    table = read_tables([path], reading)
    assert table.is_manifest
    return listing_of(table, reading)


CLEAN = "path,label,domain\nd/é 1.png,NA,007\nd/2.png,007,x\n"
FORMS = {
    "bom": ("\ufeff" + CLEAN).encode(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "case and spaces": CLEAN.replace("path,label,domain", "Path ,LABEL,Domain").replace(",", ", ").encode(),
    "title and blanks": ("My images, 2026\n\n" + CLEAN.replace("\nd/2", "\n,,\n\nd/2")).encode(),
    "joined files": CLEAN.replace("\nd/2", "\npath,label,domain\nd/2").encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "drive letter": CLEAN.replace("d/", "C:\\Users\\me\\d\\").encode(),
    "other columns": 'n,domain,label,path,\n1,007,NA,"d/é 1.png",\n2,x,007,d/2.png'.encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_untidy_forms_read_alike(tmp_path, form):
    (tmp_path / "d").mkdir()
    for name in ("é 1.png", "2.png"):
        (tmp_path / "d" / name).touch()
    (tmp_path / "m.csv").write_bytes(FORMS[form])
    listing = read_manifest(tmp_path / "m.csv")
    assert listing.paths == [str(tmp_path / "d/é 1.png"), str(tmp_path / "d/2.png")]
    assert (listing.labels, listing.domains) == (["NA", "007"], ["007", "x"])


@pytest.mark.parametrize(
    "text, message",
    [
        ("a.png,cat,x\n", "no header"),
        ("path,label,domain\n", "no rows"),
        ("path,label,domain\n\na.png,,x\n", "1 rows have no label; the first is .*line 3"),
        ("path,label,domain\na,b.png,cat,x\n", "line 2 has 4 cells"),
        ("path,label,domain\na.png,cat,x\n./a.png,dog,y\n", "line 3 repeats the image of .*line 2"),
        ('path,label,domain\na.png,cat,"x\nb.png,dog,y\n', "quotation marks"),
        ("path,label,label,domain\na.png,cat,dog,x\n", "several columns named 'label'"),
        ("path,label,domain,is_train\na.png,cat,x,maybe\n", "true or false"),
        ("path,label,domain,split\na.png,cat,x,0\n", "line 2: split is '0'.*columns='split='"),
        ("path,label,domain,data_split\na.png,cat,x,train\nb.png,cat,x,test\nc.png,cat,x,\n", "line 4: split is ''"),
        ("path,label,domain,split,is_train\na.png,cat,x,test,1\n", "disagree"),
        ("path,label,domain,split\na.png,cat,x,train\na.png,cat,y,test\n", "both trained on"),
        ("path,label,domain\na.png,1,x\nb.png,NA,x\nc.png,2,x\nd.png,nan,x\n", "2 rows have no label.*line 3"),
        ("path,label,domain\na.png,cat,x\nb.png,cat,#N/A\n", "1 rows have no domain"),
        (",filename,y,location\n0,a.png,cat,x\n", "found are 'filename', 'y', 'location'.*columns="),
    ],
)
def test_faults_are_located(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(DaermError, match=message):
        read_manifest(tmp_path / "m.csv")


NAMES = st.text("abé ,;\"'=+-@7\t", min_size=1).filter(lambda name: name == name.strip())


@pytest.mark.filterwarnings("ignore:.*rows have no")
@given(st.lists(st.tuples(NAMES, NAMES), min_size=1), st.sampled_from(["m.csv", "m.tsv"]))
def test_any_names_survive_writing_and_reading(tmp_path, rows, name):
    write_csv(tmp_path / name, ["path", "label", "domain"], [(f"{i}.png", *row) for i, row in enumerate(rows)])
    listing = read_manifest(tmp_path / name, allow_suspect=True)
    assert list(zip(listing.labels, listing.domains)) == rows


def test_formulas_are_written_as_text(tmp_path):
    write_csv(tmp_path / "m.csv", ["a"], [["=1+1"], ["-3"], ["@x"]])
    assert (tmp_path / "m.csv").read_text().split() == ["a", "'=1+1", "-3", "'@x"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.sampled_from([b"", CLEAN.encode(), b"path;labels;domain;is_train\n"]),
    st.binary() | st.text('a,;|"\\:\n\r1é').map(str.encode),
)
def test_any_bytes_give_rows_or_a_clear_error(tmp_path, start, rest):
    (tmp_path / "m.csv").write_bytes(start + rest)
    with suppress(DaermError):
        listing = read_manifest(tmp_path / "m.csv")
        assert len(listing.paths) == len(listing.labels) == len(listing.domains) > 0
        assert all(listing.labels) and all(listing.domains)


def test_other_columns_numbers_and_splits(tmp_path):
    rows = [
        "File Name;y;site;part;is_train",
        "a.png;1;2;Training;1.0",
        "b.png;1,0;2.0;id_val;0.0",
        "c.png;2.0;3;TEST;0",
    ]
    (tmp_path / "m.csv").write_text("\n".join([*rows, "d.png;007;3;train;TRUE"]))
    listing = read_manifest(tmp_path / "m.csv", columns="label=y, domain=Site,split=part")
    assert (listing.labels, listing.domains) == (["1", "1", "2", "007"], ["2", "2", "3", "3"])
    assert listing.splits == [0, 1, 2, 0]
    assert read_manifest(tmp_path / "m.csv", columns="label=y,domain=site").splits == [0, 1, 1, 0]
    for columns, message in (
        ("lable=y", "Did you mean 'label'"),
        ("label=z,domain=site", "no column 'z' for the label"),
    ):
        with pytest.raises(DaermError, match=message):
            read_manifest(tmp_path / "m.csv", columns=columns)


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "m.csv").write_bytes("path,label,domain\na.png,птица,x\n".encode("cp1251"))
    assert read_manifest(tmp_path / "m.csv", encoding="cp1251").labels == ["птица"]
    with pytest.raises(DaermError, match="Unknown encoding="):
        read_manifest(tmp_path / "m.csv", encoding="klingon")


@pytest.mark.parametrize(
    "name, message", [("a.zip", "Unpack it"), ("a.npy", "savez"), ("a.xlsx", "as CSV"), ("a", "not a text")]
)
def test_other_kinds_of_file_are_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"PK\0\0")
    with pytest.raises(DaermError, match=message):
        read_manifest(tmp_path / name)
