"""A file as people save it gives the clean file's numbers, or a message that names the cause."""

import csv
import datetime
import io
import re
import unicodedata
import zipfile
from contextlib import contextmanager

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayesuq._errors import DataError
from bayesuq._tabular.columns import parse
from bayesuq._tabular.preparing import prepare
from bayesuq._tabular.reading import BUNDLED, read_table

random = np.random.default_rng(0)
SIZE = 24
HOUSES = pd.DataFrame(
    {
        "id": [f"H{row:03}" for row in range(SIZE)],
        "sold on": pd.Timestamp("2024-01-01")
        + pd.to_timedelta(random.integers(300, size=SIZE), "D"),
        "area": random.uniform(40, 200, SIZE).round(2),
        "town": random.choice(["Zürich", "New York", "Oslo"], SIZE),
        "garden": random.random(SIZE) < 0.5,
        "price": random.uniform(900, 500_000, SIZE).round(2),
    }
)
CLEAN = HOUSES.to_csv(index=False)


def respelt(column, spell, **options):
    return HOUSES.assign(**{column: HOUSES[column].map(spell)}).to_csv(index=False, **options)


def european(mark):
    spell = lambda value: f"{value:_.2f}".replace(".", ",").replace("_", mark)  # noqa: E731
    return respelt("price", spell, sep=";", decimal=",")


def dated(pattern):
    return HOUSES.to_csv(index=False, date_format=pattern)


SAME = {
    "semicolons": HOUSES.to_csv(index=False, sep=";"),
    "tabs": HOUSES.to_csv(index=False, sep="\t"),
    "decimal commas": european(""),
    "thousands points": european("."),
    "thousands spaces": european("\u202f"),
    "quoted decimal commas": HOUSES.to_csv(index=False, decimal=","),
    "thousands commas": respelt("price", "{:,.2f}".format),
    "currency": respelt("price", "${:,.2f}".format),
    "unit": respelt("area", "{} m²".format),
    "exponents": respelt("area", "{:.6E}".format),
    "byte-order mark": "\ufeff" + HOUSES.iloc[:, ::-1].to_csv(index=False),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\nH005", "\n,,,,,\n  \nH005") + ",,,,,\n\n",
    "footer": CLEAN + "\nSource: a survey,,,,,\nPrices are in francs\n",
    "title": "Price,,,,,\n\n" + CLEAN,
    "export details": "# Exported, by hand\nsep=,\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": HOUSES.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "header case": HOUSES.rename(columns=str.upper).to_csv(index=False),
    "label case": CLEAN.replace("Oslo", "OSLO", 1).replace("True", "yes", 2),
    "decomposed accents": CLEAN.replace("ü", unicodedata.normalize("NFD", "ü"), 2),
    "row names": HOUSES.set_axis(random.permutation(99)[:SIZE]).to_csv(),
    "numbered identifier": HOUSES.assign(customerID=range(500, 500 + SIZE)).to_csv(index=False),
    "constant and empty": HOUSES.assign(checked="x", remarks="").to_csv(index=False),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "dotted dates": dated("%d.%m.%Y 00:00"),
    "month names": dated("%d %b %Y"),
    "long month names": dated("%B %d, %Y"),
    "zoned times": dated("%Y-%m-%dT02:00:00+02:00"),
}

REFUSED = {
    "empty": ("\n", "is empty"),
    "header only": (CLEAN.splitlines()[0], "no rows"),
    "no target": (CLEAN.replace("price", "prices"), "Did you mean 'prices'"),
    "repeated name": (CLEAN.replace("area", "town"), "more than one column named 'town'"),
    "extra cell": (CLEAN.replace("H003", "H003,x"), "line 5: .* has 7 cell"),
    "footnote": (CLEAN + "Source: a survey\n", "line 26: 'Source"),
    "open quote": (CLEAN.replace("H003", '"H003'), "line 5: a quoted cell never ends"),
    "gap": (CLEAN.replace(str(HOUSES.area[2]), ""), "line 4, column 'area'.*--missing drop"),
    "n/a": (CLEAN.replace(str(HOUSES.price[2]), "N/A"), "line 4, column 'price'.*missing"),
    "word": (CLEAN.replace(str(HOUSES.area[2]), "#DIV/0!"), "line 4.*'#DIV/0!' is not a number"),
    "overflow": (CLEAN.replace(str(HOUSES.area[2]), "1e999"), "line 4.*infinite"),
    "two marks": (CLEAN.replace(str(HOUSES.area[2]), '"12,5"'), "line 4.*'12,5'.*decimal point"),
    "two units": (SAME["unit"].replace("m²", "ft", 1), "line 2.*not in the unit"),
    "no such day": (CLEAN.replace(str(HOUSES["sold on"][0])[:10], "2024-13-01"), "not a date"),
    "labelled total": (CLEAN + "Total,2024-01-01,1,Oslo,True,1\n", "line 26.*summary"),
    "bare total": (CLEAN + f"H,2024-01-01,1,Oslo,True,{HOUSES.price.sum()}\n", "line 26.*sum of"),
}


@pytest.fixture
def table_of(tmp_path):
    def read(text, expected="price"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode())
        return read_table(str(path), [expected])

    return read


def assert_houses(table):
    data = prepare(table, "price").parts["training"]
    standardised = lambda values: (values - values.mean()) / values.std(ddof=0)  # noqa: E731
    days = (HOUSES["sold on"] - HOUSES["sold on"].min()).dt.days
    assert data["x"].shape == (SIZE, 5)
    np.testing.assert_allclose(data["x"][:, 0], standardised(HOUSES.area), atol=1e-12)
    np.testing.assert_allclose(abs(np.corrcoef(data["x"][:, 1], HOUSES.garden)[0, 1]), 1)
    np.testing.assert_allclose(data["x"][:, 2], standardised(days), atol=1e-12)
    assert len(set(zip(map(tuple, data["x"][:, 3:]), HOUSES.town, strict=True))) == 3
    np.testing.assert_allclose(data["y"], HOUSES.price)


@pytest.mark.parametrize("variant", SAME)
def test_variant_reads_as_the_clean_file(variant, table_of):
    assert_houses(table_of(SAME[variant]))


@pytest.mark.parametrize("variant", REFUSED)
def test_fault_is_named(variant, table_of):
    text, message = REFUSED[variant]
    with pytest.raises(DataError, match=message):
        prepare(table_of(text), "price")


def test_parquet_reads_as_the_clean_file(tmp_path):
    path = tmp_path / "houses.PARQUET"
    HOUSES.astype({"town": "category"}).set_index("area").to_parquet(path)
    assert_houses(read_table(str(path), ["price"]))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataError, match="cannot be read as Parquet"):
        read_table(str(path), ["price"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding, tmp_path):
    path = tmp_path / "houses.csv"
    path.write_text(CLEAN, encoding=encoding)
    with pytest.raises(DataError, match="--encoding"):
        read_table(str(path), ["price"])
    assert_houses(read_table(str(path), ["price"], encoding=encoding))


def days(*date):
    return (datetime.date(*date) - datetime.date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("cell", "option", "readings"),
    [
        ("1.234", "decimal", {"point": 1.234, "comma": 1234}),
        ("1,234", "decimal", {"point": 1234, "comma": 1.234}),
        (
            "01/02/2024",
            "date_order",
            {"day-first": days(2024, 2, 1), "month-first": days(2024, 1, 2)},
        ),
    ],
)
def test_ambiguity_is_never_guessed(cell, option, readings, table_of):
    text = f"a;b\n{cell};1\n"
    with pytest.raises(DataError, match=f"line 2.*'{cell}'.*--{option.replace('_', '-')}"):
        parse(table_of(text, "a"), "a")
    for choice, value in readings.items():
        for source in ("given", "usual"):
            table = table_of(text, "a")
            setattr(table, source, {option: choice})
            assert parse(table, "a").values.item() == value


def test_other_columns_settle_an_ambiguity(table_of):
    table = table_of("a;b;c;d\n1.234;0,5;01/02/2024;13/02/2024\n", "a")
    assert parse(table, "a").values.item() == 1234
    assert parse(table, "c").values.item() == days(2024, 2, 1)


def test_a_comma_separated_file_has_one_convention(table_of):
    table = table_of('a,b\n933,"0,5"\n1.088,"2,25"\n', "a")
    assert parse(table, "a").values.tolist() == [933, 1088]
    assert "--decimal comma" in table.notes[0]
    for text in ("a,b\n1.088,1\n2.125,2\n", "a,b\n1.088,0.5\n933,2\n", "a,b\n1.088,1\n2,2\n"):
        assert parse(table_of(text, "a"), "a").values.iloc[0] == 1.088


@pytest.mark.parametrize(
    "text", ['a,b,c\n1.088,"0,5",0.5\n', "a,b\n1.088,1\n933,2\n", "a,b\n12.500,1\n9,2\n"]
)
def test_a_point_that_may_mark_thousands_is_refused(text, table_of):
    with pytest.raises(DataError, match=r"line 2, column 'a'.*--decimal"):
        parse(table_of(text, "a"), "a")


def predicted_from(table_of, fitted, new, separator=","):
    rows = [f'"{cell}"{separator}{y}' for cell, y in zip(fitted, [11, 21, 41], strict=True)]
    text = "\n".join([f"a{separator}y", *rows])
    encoder = prepare(table_of(text, "y"), "y").encoder
    return encoder.read(table_of(f"a,b\n{new},x\n", "a"))["a"].values.item()


def test_a_short_file_follows_the_training_file_only_if_it_is_written_alike(table_of):
    fitted = ["1.088,25", "933,75", "12"]
    assert predicted_from(table_of, fitted, "1.088") == 1088
    with pytest.raises(DataError, match="--decimal"):
        predicted_from(table_of, fitted, "1.088", ";")


@pytest.mark.parametrize(
    ("fitted", "new", "is_same"),
    [
        ("{}%", "25%", True),
        ("{}%", "0.25", False),
        ("{}", "25%", False),
        ("{} k", "25000", False),
        ("{}", "25 Mio", False),
        ("{} kg", "25 lb", False),
        ("{} kg", "25", True),
        ("${}", "25", True),
        ("${}", "\u20ac25", False),
    ],
)
def test_a_new_file_must_be_in_the_fitted_unit(fitted, new, is_same, table_of):
    cells = [fitted.format(value) for value in (10, 20, 40)]
    if is_same:
        assert predicted_from(table_of, cells, new) == 25
    else:
        with pytest.raises(DataError, match=r"line 2, column 'a'.*as the fit is"):
            predicted_from(table_of, cells, new)


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return str(tmp_path / "book.xlsx")

    return write


def test_a_workbook_reads_as_the_clean_file(workbook):
    rows = [list(row) for row in HOUSES.itertuples(index=False)]
    for row in rows[::3]:
        row[2], row[5] = f" {row[2]}".replace(".", ","), f"{row[5]:,.2f}"
    top = [[], ["Houses sold"], [], list(HOUSES)]
    columns = [["Column", "Meaning"], ["price", "In francs"]]
    path = workbook(Notes=columns, Sales=[*top, *rows[:9], [], *rows[9:], [], ["Source: a survey"]])
    for sheet in (None, "sales", "2"):
        assert_houses(read_table(path, ["price"], sheet=sheet))
    with pytest.raises(DataError, match="no sheet 'Sale'; its sheets are 'Notes', 'Sales'"):
        read_table(path, ["price"], sheet="Sale")


def test_a_stored_number_has_no_spelling(workbook):
    table = read_table(workbook(Data=[["a", "b"], [1.088, 1.5], ["1.088", 2], ["0,5", 3]]), ["a"])
    assert parse(table, "a").values.tolist() == [1.088, 1088, 0.5]
    assert parse(table, "b").values.tolist() == [1.5, 2, 3]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["soon", 4.5], "sheet 'Data', row 7, column 'a': 'soon' is not a number"),
        (["#DIV/0!", 4.5], "row 7, column 'a'.*missing"),
        (["25%", 4.5], "row 7, column 'a'.*not in the unit"),
        ([4, 4.5, "checked"], "row 7: 'checked' stands to the right"),
    ],
)
def test_a_fault_in_a_workbook_is_named_by_its_row(row, message, workbook):
    path = workbook(Data=[[], ["a", "y"], [1, 1.5], [], [2, 2.5], [5, 3.5], row])
    with pytest.raises(DataError, match=message):
        prepare(read_table(path, ["y"]), "y")


@contextmanager
def editing(path):
    book = openpyxl.load_workbook(path)
    yield book
    book.save(path)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_by_its_name(state, workbook):
    path = workbook(Old=[["a", "y"], [1, 2]], New=[["a", "y"], [3, 4]])
    with editing(path) as book:
        book["Old"].sheet_state = state
    for sheet, y in ((None, 4), ("1", 4), ("old", 2)):
        table = read_table(path, ["y"], sheet=sheet)
        assert (table.cells["y"].tolist(), table.notes) == ([y], [])


def test_a_merged_cell_counts_in_each_of_its_rows(workbook):
    rows = [["Ely", 1.088, 1], [None, None, 2], ["Ayr", None, 3], [None, 5, 4], [None, None, 5]]
    path = workbook(Data=[["Yields"], [], ["town", "dose", "y"], *rows])
    with editing(path) as book:
        for area in ("A1:C2", "A4:A5", "A6:A8", "B4:B6", "F20:G21"):
            book["Data"].merge_cells(area)
    table = read_table(path, ["y"])
    assert parse(table, "town").values.tolist() == ["Ely", "Ely", "Ayr", "Ayr", "Ayr"]
    np.testing.assert_array_equal(parse(table, "dose").values, [1.088, 1.088, 1.088, 5, np.nan])


@pytest.mark.parametrize(("rows", "message"), [([["a", "y"]], "no rows of data"), ([], "is empty")])
def test_a_workbook_without_data_is_refused(rows, message, workbook):
    with pytest.raises(DataError, match=message):
        read_table(workbook(Data=rows), ["y"])


@pytest.mark.parametrize(
    ("kind", "result", "expected"),
    [("n", "", None), ("n", "0", None), ("n", "6", [1, 6]), ("str", "", [1, np.nan])],
)
def test_a_formula_needs_its_result(kind, result, expected, workbook, tmp_path):
    source = workbook(Data=[["a", "y"], [1, 2], ["=2*B3", 3]])
    path, cell = (
        str(tmp_path / "saved.xlsx"),
        f'<c r="A3" t="{kind}"><f>2*B3</f><v>{result}</v></c>',
    )
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(r'<c r="A3".*?</c>', cell, old.read(name).decode()))
    if expected is None:
        with pytest.raises(DataError, match="formula in A3 was never calculated"):
            read_table(path, ["y"])
    else:
        np.testing.assert_array_equal(parse(read_table(path, ["y"]), "a").values, expected)


def test_only_a_workbook_is_read_as_one(tmp_path):
    for name, sheet, message in [("a.xlsx", None, "as a workbook"), ("a.csv", "1", "--sheet")]:
        (tmp_path / name).write_text(CLEAN)
        with pytest.raises(DataError, match=message):
            read_table(str(tmp_path / name), ["price"], sheet=sheet)


def test_single_column_with_decimal_commas(table_of):
    assert parse(table_of("a\n1,5\n2,25\n", "a"), "a").values.tolist() == [1.5, 2.25]


@pytest.mark.parametrize(
    "labels", [["AA", "Aa", "aa"], ["None", "Some", "-"], ["1 year", "6 months", "2 years"]]
)
def test_distinct_labels_stay_distinct(labels, table_of):
    column = parse(table_of("a\n" + "\n".join(labels * 3), "a"), "a")
    assert column.values.tolist() == labels * 3


@pytest.mark.parametrize("seed", range(12))
def test_numbers_of_any_size_survive_any_spelling(seed, table_of):
    random = np.random.default_rng(seed)
    values = (random.normal(size=20) * 10.0 ** random.integers(-2, 9, 20)).round(4)
    group, mark = [(",", "."), (".", ","), (" ", ","), ("'", ".")][seed % 4]
    cells = [f"{value:_.4f}".replace(".", mark).replace("_", group) for value in values]
    text = io.StringIO()
    csv.writer(text, delimiter=",;\t"[seed % 3]).writerows([["a", "b"], *([c, 1] for c in cells)])
    np.testing.assert_array_equal(parse(table_of(text.getvalue(), "a"), "a").values, values)


@pytest.mark.parametrize(
    ("name", "likelihood", "inputs"),
    [
        ("diabetes", "normal", 10),
        ("breast_cancer", "bernoulli", 30),
        ("iris", "categorical", 4),
        ("wine", "categorical", 13),
        ("digits", "categorical", 61),
    ],
)
def test_bundled_data_sets(name, likelihood, inputs):
    prepared = prepare(read_table(name, []), BUNDLED[name])
    assert (prepared.model.likelihood, len(prepared.encoder.headings)) == (likelihood, inputs)
