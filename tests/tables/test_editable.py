import pytest
from veduta.runtime.errors import DataError
from veduta.tables.area_fractions import AreaFractionRow, AreaFractionSchema
from veduta.tables.editable import EditableTable
from veduta.tables.predictions import PredictionSchema


def test_update_cells_changes_nothing_else_but_the_delimiter(tmp_path):
    (path := tmp_path / "table.csv").write_text(
        "sep=;\nSurvey\nnote;Label;path;confidence;unsure\nwet;bog;a.jpg;0,9;FALSCH;extra\n"
    )
    table = EditableTable.from_file(PredictionSchema(), path)
    table.update_cells(table.records[0], {"label": "fen", "labelled_by": "person"})
    table.save_table(path)
    assert path.read_text().splitlines() == [
        "Survey",
        "note,Label,path,confidence,unsure",
        'wet,fen,a.jpg,"0,9",FALSCH,extra',
    ]


@pytest.mark.filterwarnings("ignore:kept the rows")
def test_area_fraction_merge_replaces_rows_by_path_and_preserves_user_cells(tmp_path):
    (path := tmp_path / "shares.csv").write_text(
        "note,path,sky,model\nwet,a.jpg,0.1,id:1,extra\ndry,b.jpg,20%,id:1\n"
    )
    schema = AreaFractionSchema(["sky"])
    table = EditableTable.from_file(schema, path)
    new_rows = {name: AreaFractionRow(name, [0.5], model="id:1") for name in ("c.jpg", "a.jpg")}
    schema.merge_rows(table, new_rows)
    table.save_table(path)
    assert path.read_text().splitlines() == [
        "note,path,sky,model,,unfamiliar,error,map,digest",
        "wet,a.jpg,0.500000,id:1,extra,false,,,",
        "dry,b.jpg,20%,id:1,,,,,",
        ",c.jpg,0.500000,id:1,,false,,,",
    ]


def test_from_file_rejects_a_table_of_another_schema(tmp_path):
    (path := tmp_path / "labels.csv").write_text("path,label\na.jpg,bog\n")
    with pytest.raises(DataError, match="not as 'veduta map' wrote it"):
        EditableTable.from_file(AreaFractionSchema(["sky"]), path)


def test_cached_blocks_follow_updated_appended_and_removed_records(tmp_path):
    schema, rows = AreaFractionSchema([]), [AreaFractionRow(f"{i}.jpg") for i in range(1024)]
    for name in "cached.csv", "uncached.csv":
        table = EditableTable.from_rows(schema, rows)
        if name == "cached.csv":
            table.cache_blocks()
        for index in 0, 600, -1:
            table.append_record({"path": f"new {index}"})
            table.update_cells(table.records[index], {"error": "é"})
            table.remove_record(table.records[index - 2])
            table.save_table(tmp_path / name)
    lines = (tmp_path / "cached.csv").read_text("utf-8").splitlines()
    assert lines == (tmp_path / "uncached.csv").read_text("utf-8").splitlines()
    assert (len(lines), sum("é" in line for line in lines)) == (1025, 3)
