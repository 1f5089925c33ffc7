"""Reading CSV tables in the dialects that spreadsheets write."""

import csv
import io

import numpy as np
import pytest

from gazecaps.app.errors import DataError
from gazecaps.app.storage.tables import read_table


def parse_table(tmp_path, content):
    """Write `content` to a file, and return the `file` and `x_px` values of each row."""
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.get_text("file"), row.parse_number("x_px")) for row in read_table(path, ["file"])]


@pytest.mark.parametrize("seed", range(40))
def test_random_dialect_gives_same_values(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = ["a,b.jpg", "c;d.jpg", 'e"f.jpg', "日本.png"]
    expected_rows = list(zip(names, rng.uniform(-2000, 2000, 4).round(2).tolist(), strict=True))
    decimal_mark = rng.choice([".", ","])
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=rng.choice([",", ";", "\t"]),
        lineterminator=rng.choice(["\n", "\r\n", "\r"]),
        quoting=int(rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
    )
    title_rows = [["Targets", ""], []]
    writer.writerows(title_rows[: rng.integers(3)])
    headers = [("file", "x_px"), (" File", "X px ")]
    writer.writerow(headers[rng.integers(2)])
    writer.writerows([name, str(x).replace(".", decimal_mark)] for name, x in expected_rows)
    writer.writerows([["", ""]] * rng.integers(3))
    encoding = rng.choice(["utf-8", "utf-8-sig"])
    assert parse_table(tmp_path, text.getvalue().encode(encoding)) == expected_rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("file,x_px\n", "no rows"),
        ("file,x_px\na,\n", "line 2: x_px is missing"),
        ("file,x_px\n\na,nan\n", "line 3: x_px = 'nan' is not a number"),
        ("file;x_px\na;1,470\n", "thousands or decimals"),
        ("file;x_px\na;1.209\n", "thousands or decimals"),
        ("file;x_px\na;1.209\nb;1,5\nc;2.5\n", "thousands or decimals"),
        ("file,x_px\na,1,5\n", "more cells"),
        ("file,x_px,x_px\na,1,5\n", "same name"),
        ("file,x_px\né,1\n".encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_table_raises_error_with_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        parse_table(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "expected_values"),
    [
        ("file;x_px\n1.5.png;1.209\nb;50,5\n", [1209, 50.5]),
        ("file;x_px;y_px\na;1.209;0,125\n", [1209]),
        ("file;x_px\na;1.209,5\nb;1.209\n", [1209.5, 1209]),
        ('file,x_px\na,"1,209.5"\n', [1209.5]),
        ("file,x_px\na,1.209\n", [1.209]),
        ("file;x_px\na;1.209\nb;50.5\n", [1.209, 50.5]),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(tmp_path, content, expected_values):
    assert [x for _, x in parse_table(tmp_path, content)] == expected_values
