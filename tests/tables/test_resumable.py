import pytest
from veduta.tables.area_fractions import AreaFractionRow, AreaFractionSchema
from veduta.tables.editable import EditableTable
from veduta.tables.resumable import PhotoListing, ResumableTable, read_journal

SCHEMA = AreaFractionSchema(["sky"])
ROWS = [
    AreaFractionRow("a.jpg", [0.25], digest="sha256:0a", model="id:1"),
    AreaFractionRow("two\r\nlines.jpg", [], error="=unreadable", model="id:1"),
    AreaFractionRow("c.jpg", [1.0], unfamiliar=True, model="id:1"),
]


def create_table(directory, resumed_rows=()):
    return ResumableTable(
        SCHEMA,
        PhotoListing([directory / row.path for row in ROWS], directory),
        directory / "out.csv",
        directory / "out.csv.partial",
        resumed_rows={row.path: row for row in resumed_rows},
        is_update=False,
    )


def write_table(table, rows):
    with table.open_journal():
        for row in rows:
            table.append_row(row.path, row)
    table.commit_rows()
    return table.path.read_bytes()


def test_journal_truncated_at_any_byte_resumes_to_the_same_table(tmp_path):
    expected = write_table(create_table(tmp_path), ROWS)
    journal_path = tmp_path / "out.csv.partial"
    row_counts = []
    for length in range(len(expected) + 1):
        journal_path.write_bytes(expected[:length])
        rows = read_journal(SCHEMA, journal_path)
        assert rows == ROWS[: len(rows)]
        assert write_table(create_table(tmp_path, rows), ROWS[len(rows) :]) == expected
        assert not journal_path.exists()
        row_counts.append(len(rows))
    assert set(row_counts) == {0, 1, 2, 3}


@pytest.mark.parametrize("row_count", [0, 1])
def test_interrupt_preserves_the_output_and_keeps_only_a_non_empty_journal(tmp_path, row_count):
    table = create_table(tmp_path)
    EditableTable.from_rows(SCHEMA, ROWS[2:]).save_table(table.path)
    expected = table.path.read_bytes()
    with pytest.raises(KeyboardInterrupt), table.open_journal():
        for row in ROWS[:row_count]:
            table.append_row(row.path, row)
        raise KeyboardInterrupt
    assert (table.path.read_bytes(), table.journal_path.exists()) == (expected, bool(row_count))
