"""The av tool: databases as plain tables."""

import json
import re

import pytest

import siyuan_mcp
from rig.world import ID, plain_cell

NOON = 1804161600000  # 2027-03-04 12:00 UTC
DAY = 86_400_000
COLUMNS = [
    {"name": "Title"},
    {"name": "Year", "type": "number"},
    {"name": "Status", "type": "select", "options": ["Todo", "Done"]},
]
ROWS = [
    {"Title": "P1", "Year": 2023, "Status": "Todo"},
    {"Title": "P2", "Year": 2025, "Status": "Done"},
    {"Title": "P3", "Year": 2024, "Status": "Todo"},
]


def create(world, mcp, name="Papers", columns=COLUMNS, rows=ROWS, notebook="NB"):
    world.notebook(notebook)
    return mcp("av.create", path=f"/{notebook}/{name}", name=name, columns=columns, rows=rows)["avID"]


@pytest.fixture
def db(world, mcp):
    return create(world, mcp)


def raw(world, db):
    return world.file(f"/data/storage/av/{db}.json")


def saved(world, db):
    return json.loads(raw(world, db))


def keys(world, db):
    return {each["key"]["name"]: each["key"] for each in saved(world, db)["keyValues"]}


def options(world, db, name):
    return [option["name"] for option in keys(world, db)[name]["options"]]


def cells(world, db, name):
    return [row[name] for row in world.table(db)]


def rendered(world, db, **more):
    return world.api("av/renderAttributeView", id=db, createIfNotExist=False, targetItemID="-", **more)["view"]


def titles(result):
    return [row["Title"] for row in result["rows"]]


def bare(rows):
    return [{name: cell for name, cell in row.items() if name != "$id" and cell is not None} for row in rows]


def where(column, op, value=None):
    return [{"column": column, "op": op, "value": value}]


def related(world, mcp, notebook="NB", **relation):
    """The database Authors, whose column Wrote points to Papers."""
    columns = [{"name": "Title"}, {"name": "Wrote", "type": "relation", "target": "Papers", **relation}]
    return create(world, mcp, "Authors", columns, [{"Title": "A", "Wrote": ["P1", "p3"]}], notebook)


def test_create_puts_a_table_in_a_note_and_query_finds_it_by_any_address(world, mcp, db):
    assert bare(world.table(db)) == [{**row, "Status": [row["Status"]]} for row in ROWS]
    (block,) = world.blocks("/NB/Papers")
    assert db in world.kramdown(block["id"])
    assert world.api("av/getMirrorDatabaseBlocks", avID=db)["refDefs"][0]["refID"] == block["id"]
    for address in ("papers", db, "/NB/Papers", block["id"]):
        assert mcp("av.query", db=address)["rows"] == [
            {"$id": id, **row} for id, row in zip(cells(world, db, "$id"), ROWS)
        ]
    assert "Papers" in mcp.fails("av.query", db="Books")
    assert "av upsert" in mcp.fails("av.create", path="/NB/Papers", name="Papers", columns=COLUMNS)


def test_a_select_shows_its_label_and_all_its_options(world, mcp):
    create(world, mcp, rows=ROWS[:1])
    text = mcp.text("av.query", db="Papers")
    assert "Status:select[Todo|Done]" in text
    assert text.endswith("| P1 | 2023 | Todo")


def test_every_type_is_written_by_create_and_update_read_back_and_emptied(world, mcp):
    # As typed, as the kernel holds it, and as read.
    values = {
        "text": ("a <b> & c\nd", "a <b> & c\nd", "a <b> & c\nd"),
        "number": ("0", 0, 0),
        "date": ("2027-03-04", NOON, "2027-03-04"),
        "select": ("New", ["New"], "New"),
        "mSelect": ("a, 乙", ["a", "乙"], ["a", "乙"]),
        "checkbox": ("yes", True, True),
        "url": ("https://example.com/?a=1&b=2",) * 3,
        "email": ("a@example.com",) * 3,
        "phone": ("+1 555 0100",) * 3,
        "mAsset": ("assets/a.png", ["assets/a.png"], ["assets/a.png"]),
    }
    typed, held, read = ({kind: forms[at] for kind, forms in values.items()} for at in range(3))
    columns = [{"name": "Title"}, *({"name": kind, "type": kind} for kind in values)]
    db = create(world, mcp, columns=columns, rows=[{"Title": "A & <B>", **typed}, {"Title": "A"}])
    mcp("av.update", db=db, where=where("Title", "=", "A"), set={**typed, "Title": "A & <B>"}, expect=1)
    assert bare(world.table(db)) == [{"Title": "A & <B>", **held}] * 2
    assert bare(mcp("av.query", db=db)["rows"]) == [{"Title": "A & <B>", **read}] * 2
    assert (options(world, db, "select"), options(world, db, "mSelect")) == (["New"], ["a", "乙"])
    emptied = mcp("av.update", db=db, where=where("Title", "not_empty"), set=dict.fromkeys(values))
    assert bare(world.table(db)) == [{"Title": "A & <B>"}] * 2
    mcp("history.undo", id=emptied["undo"])
    assert bare(world.table(db)) == [{"Title": "A & <B>", **held}] * 2


def test_a_date_goes_from_a_range_to_a_time_to_a_day(world, mcp):
    db = create(world, mcp, columns=[{"name": "Title"}, {"name": "Due", "type": "date"}], rows=[])
    for typed, held in (
        ("2027-03-04 → 2027-03-06", (NOON, NOON + 2 * DAY, True)),
        ("2027-03-04 13:00", (NOON + DAY // 24, False, False)),
        ("2027-03-05", (NOON + DAY, False, True)),
    ):
        mcp("av.upsert", db=db, rows=[{"Title": "A", "Due": typed}])
        date = rendered(world, db)["rows"][0]["cells"][1]["value"]["date"]
        assert (date["content"], date["hasEndDate"] and date["content2"], date["isNotTime"]) == held
        assert mcp("av.query", db=db)["rows"][0]["Due"] == typed


def test_computed_columns_are_read_filtered_and_never_written(world, mcp, db):
    columns = [
        {"name": "Title"},
        {"name": "Wrote", "type": "relation", "target": "Papers"},
        {"name": "Sum", "type": "rollup", "relation": "Wrote", "rollup": "Year", "calc": "sum"},
        {"name": "Years", "type": "rollup", "relation": "Wrote", "rollup": "Year"},
        {"name": "Hello", "type": "template", "template": "Hello .action{.Title}"},
        *({"name": kind, "type": kind} for kind in ("created", "updated", "lineNumber")),
    ]
    authors = create(world, mcp, "Authors", columns, [{"Title": "A", "Wrote": ["P1", "P3"]}, {"Title": "B"}])
    first, second = mcp("av.query", db=authors)["rows"]
    assert [first[name] for name in ("Wrote", "Sum", "Years", "Hello")] == [["P1", "P3"], 4047, [2023, 2024], "Hello A"]
    assert world.table(authors)[0]["Sum"] == [4047]
    assert (first["lineNumber"], second["lineNumber"], second["Years"]) == (1, 2, None)
    assert first["created"][:10] == first["updated"][:10] == siyuan_mcp.readable_time(first["$id"][:14])[:10]
    assert titles(mcp("av.query", db=authors, where=where("Sum", ">", 999))) == ["A"]
    assert "computed" in mcp.fails("av.upsert", db=authors, rows=[{"Title": "A", "Sum": 1}])


def test_names_and_options_match_as_people_type_them(world, mcp, db):
    rows = [{"title": "p1", "YEAR": "12", "status": "done"}, {"Title": "P4", "Status": "Late"}]
    mcp("av.upsert", db=db, rows=[*rows, {"Title": "P5", "Status": "late"}])
    assert cells(world, db, "Status") == [["Done"], ["Done"], ["Todo"], ["Late"], ["Late"]]
    assert cells(world, db, "Year")[0] == 12
    assert options(world, db, "Status") == ["Todo", "Done", "Late"]


def test_an_unfit_value_names_its_row_and_column_and_nothing_is_written(world, mcp, db):
    mcp("av.configure", db=db, columns=[{"name": "Due", "type": "date"}])
    before = world.data_files()
    for column, value in (("Year", "soon"), ("Due", "03/04/2027"), ("Status", ["Todo", "Done"]), ("Yaer", 1)):
        error = mcp.fails("av.upsert", db=db, rows=[{"Title": "Fine"}, {"Title": "Bad", column: value}])
        assert f"Row 2, column '{column}'" in error
        assert "Nothing was written" in error
    assert "Row 1, column 'Title'" in mcp.fails("av.upsert", db=db, rows=[{"Year": 1}])
    assert "Row 1, column '$note'" in mcp.fails("av.upsert", db=db, rows=[{"Title": "A", "$note": "/NB/Absent"}])
    assert "Row 1" in mcp.fails("av.create", path="/NB/New", name="N", columns=COLUMNS, rows=[{"Year": "x"}])
    assert "Types:" in mcp.fails("av.add_column", avID=db, keyName="X", keyType="colour")
    assert "2 rows match" in mcp.fails(
        "av.update", db=db, where=where("Status", "=", "Todo"), set={"Year": 1}, expect=1
    )
    assert "where or rowIDs" in mcp.fails("av.update", db=db, set={"Year": 1})
    assert world.data_files() == before


def test_upsert_matches_by_title_or_key_and_a_rerun_adds_no_row(world, mcp, db):
    rows = [{"Title": "P2", "Year": 2026}, {"Title": "P4", "Year": 2020}, {"Title": "P4", "Status": "Done"}]
    first = mcp("av.upsert", db=db, rows=rows)
    assert (first["addedRows"], first["updatedRows"]) == (1, 1)
    after = [ROWS[0], {**ROWS[1], "Year": 2026}, ROWS[2], {"Title": "P4", "Year": 2020, "Status": "Done"}]
    assert bare(mcp("av.query", db=db)["rows"]) == after
    before = raw(world, db)
    assert mcp("av.upsert", db=db, rows=rows)["rowIDs"] == first["rowIDs"]
    assert raw(world, db) == before
    mcp("av.upsert", db=db, key="Year", rows=[{"Year": "2023", "Title": "First"}, {"Year": 1999}])
    assert cells(world, db, "Title") == ["First", "P2", "P3", "P4", None]
    assert "2 rows match" in mcp.fails("av.upsert", db=db, key="Status", rows=[{"Status": "Todo", "Year": 1}])


def test_query_filters_sorts_picks_fields_and_pages(world, mcp, db):
    mcp("av.upsert", db=db, rows=[{"Title": "P4"}])
    assert titles(mcp("av.query", db=db, where=[*where("Year", ">=", "2024"), *where("status", "=", "todo")])) == ["P3"]
    assert titles(mcp("av.query", db=db, where=where("Year", "empty"))) == ["P4"]
    assert titles(mcp("av.query", db=db, sort=["-Year"])) == ["P2", "P3", "P1", "P4"]
    assert titles(mcp("av.query", db=db, sort=["Status", "Year desc"])) == ["P3", "P1", "P2", "P4"]
    first = mcp("av.query", db=db, fields=["Title"], pageSize=3)
    last = mcp("av.query", db=db, fields=["Title"], pageSize=3, **first["next"])
    assert (first["total"], bare(last["rows"]), last["next"]) == (4, [{"Title": "P4"}], None)
    assert "'Year'" in mcp.fails("av.query", db=db, where=where("Year", ">", "many"))


def test_30_rows_of_5_columns_read_in_under_3_kb(world, mcp):
    columns = [*COLUMNS, {"name": "Due", "type": "date"}, {"name": "Venue"}]
    rows = [
        {"Title": f"Paper number {n}", "Year": 2000 + n, "Status": "Todo", "Due": f"2027-03-{n:02}", "Venue": "Journal"}
        for n in range(1, 31)
    ]
    text = mcp.text("av.query", db=create(world, mcp, columns=columns, rows=rows))
    assert text.count("Paper number") == 30
    assert len(text.encode()) < 3_000


def test_a_one_way_relation_is_set_by_title(world, mcp, db):
    authors = related(world, mcp)
    assert cells(world, authors, "Wrote") == [cells(world, db, "$id")[::2]]
    assert list(keys(world, db)) == ["Title", "Year", "Status"]
    assert "0 rows of Papers" in mcp.fails("av.upsert", db=authors, rows=[{"Title": "A", "Wrote": "P9"}])
    mcp("av.update", db=db, where=where("Title", "=", "P2"), set={"Title": "P1"})
    assert "2 rows of Papers" in mcp.fails("av.upsert", db=authors, rows=[{"Title": "A", "Wrote": "P1"}])


def test_a_two_way_relation_fills_the_other_side_on_every_write_and_undo(world, mcp, db):
    authors = related(world, mcp, backColumn="By")
    a = cells(world, authors, "$id")
    assert cells(world, db, "By") == [a, None, a]
    changed = mcp("av.upsert", db=authors, rows=[{"Title": "A", "Wrote": ["P2", "P3"]}, {"Title": "B", "Wrote": "P2"}])
    assert cells(world, db, "By") == [None, changed["rowIDs"], a]
    assert [row["By"] for row in mcp("av.query", db=db)["rows"]] == [None, ["A", "B"], ["A"]]
    mcp("history.undo", id=changed["undo"])
    assert cells(world, db, "By") == [a, None, a]
    before = world.state()
    mcp("history.undo", id=mcp("av.remove_rows", avID=db, srcIDs=cells(world, db, "$id")[2:])["undo"])
    assert world.state() == before
    mcp.confirmed("av.remove_column", avID=authors, columnID="Wrote", removeRelationDest=True)
    assert "By" not in keys(world, db)


def test_undo_of_a_removed_row_restores_the_relations_that_pointed_to_it(world, mcp, db):
    related(world, mcp)
    before = world.state()
    mcp("history.undo", id=mcp("av.remove_rows", avID=db, srcIDs=cells(world, db, "$id")[:1])["undo"])
    assert world.state() == before


def test_a_cell_set_by_the_id_of_the_bound_note_changes_the_row_and_leaves_no_orphan(world, mcp, db):
    note = world.note("/NB/Plan")
    (added,) = mcp("av.add_rows", avID=db, blockIDs=[note])["rows"]
    status = keys(world, db)["Status"]["id"]
    mcp("av.set_cell", avID=db, rowID=note, columnID=status, valueType="select", option="Done")
    assert world.table(db)[-1] == {
        "$id": added["rowID"],
        "$note": note,
        "Title": "Plan",
        "Year": None,
        "Status": ["Done"],
    }
    values = [value for each in saved(world, db)["keyValues"] for value in each["values"]]
    assert {value["blockID"] for value in values} == set(cells(world, db, "$id"))
    assert world.attrs(note)["custom-avs"] == db
    assert "not a row" in mcp.fails("av.set_cell", avID=db, rowID=values[-1]["id"], columnID=status, option="Todo")
    assert mcp("av.add_rows", avID=db, blockIDs=[note])["rows"] == [added]
    mcp("av.remove_rows", avID=db, srcIDs=[note])
    assert cells(world, db, "Title") == ["P1", "P2", "P3"]
    assert "custom-avs" not in world.attrs(note)


def test_100_rows_with_a_note_a_date_and_a_select_are_added_in_one_call(world, mcp):
    db = create(world, mcp, columns=[*COLUMNS, {"name": "Due", "type": "date"}], rows=[])
    made = mcp("document.create_many", documents=[{"path": f"/NB/Lit/N{n}"} for n in range(100)])["documents"]
    rows = [{"$note": note["path"], "Due": "2027-03-04", "Status": "Todo"} for note in made]
    ids = mcp("av.upsert", db=db, rows=rows)["rowIDs"]
    assert world.table(db) == [
        {"$id": id, "$note": note["block_id"], "Title": f"N{n}", "Year": None, "Status": ["Todo"], "Due": NOON}
        for n, (id, note) in enumerate(zip(ids, made))
    ]
    assert mcp("av.upsert", db=db, rows=rows)["addedRows"] == 0


def test_a_row_is_bound_rebound_and_unbound_and_keeps_a_title_of_its_own(world, mcp, db):
    one, two = world.note("/NB/One"), world.note("/NB/Two")
    before = world.state()
    undos = []
    for path, note in (("/NB/One", one), ("/NB/Two", two), (None, None)):
        undos.append(mcp("av.upsert", db=db, key="Year", rows=[{"Title": "P1", "Year": 2023, "$note": path}])["undo"])
        row = world.table(db)[0]
        assert (row["Title"], row["Year"], row.get("$note")) == ("P1", 2023, note)
        assert [id for id in (one, two) if "custom-avs" in world.attrs(id)] == [note] * bool(note)
    for undo in reversed(undos):
        mcp("history.undo", id=undo)
    assert world.state() == before


def test_add_rows_takes_its_place_and_the_values_that_the_view_implies(world, mcp, db):
    one, two, three = (block["id"] for block in world.blocks(world.note("/NB/Text", "one\n\ntwo\n\nthree")))
    view = mcp("av.configure", db=db, view="Open", layout="table", where=where("Status", "=", "Todo"))["viewID"]
    mcp("av.add_rows", avID=db, blockIDs=[one], viewID=view, previousID=cells(world, db, "$id")[0])
    mcp("av.add_rows", avID=db, blockIDs=[two], viewID=view, ignoreDefaultFill=True)
    board = mcp("av.configure", db=db, view="Board", layout="kanban", group="Status")["viewID"]
    done = next(group["id"] for group in rendered(world, db, viewID=board)["groups"] if group["name"] == "Done")
    mcp("av.add_rows", avID=db, blockIDs=[three], viewID=board, groupID=done)
    rows = rendered(world, db, viewID=saved(world, db)["views"][0]["id"])["rows"]
    assert [[plain_cell(cell["value"]) for cell in row["cells"][::2]] for row in rows] == [
        ["P1", ["Todo"]],
        ["one", ["Todo"]],
        ["P2", ["Done"]],
        ["P3", ["Todo"]],
        ["two", None],
        ["three", ["Done"]],
    ]


def test_cells_are_set_with_each_value_field(world, mcp, db):
    paper = cells(world, db, "$id")[0]
    asset = {"type": "file", "content": "assets/a.pdf", "name": "A"}
    fields = {
        "text": ({"text": "words"}, "words"),
        "number": ({"number": 0.5, "numberFormat": "percent"}, 0.5),
        "date": ({"date": NOON, "endDate": "2027-03-05", "includeTime": False}, NOON),
        "checkbox": ({"checked": True}, True),
        "select": ({"option": "A"}, ["A"]),
        "multi_select": ({"options": ["A", "B"]}, ["A", "B"]),
        "relation": ({"relationBlockIDs": [paper]}, [paper]),
        "url": ({"url": "https://example.com"}, "https://example.com"),
        "email": ({"email": "a@example.com"}, "a@example.com"),
        "phone": ({"phone": "555"}, "555"),
        "mAsset": ({"assets": [asset]}, ["assets/a.pdf"]),
    }
    columns = [{"name": kind, "type": kind, **({"target": db} if kind == "relation" else {})} for kind in fields]
    wide = create(world, mcp, "Wide", [{"name": "Title"}, *columns], [{"Title": "A"}])
    (row,), ids = cells(world, wide, "$id"), {name: key["id"] for name, key in keys(world, wide).items()}
    items = [{"rowID": row, "columnID": ids[kind], "valueType": kind, **given} for kind, (given, _) in fields.items()]
    before = raw(world, wide)
    for bad in ({"columnID": row}, {"rowID": paper}, {"columnID": ids["number"]}, {"url": "https://example.com"}):
        mcp.fails("av.batch_set_cells", avID=wide, items=[*items, {**items[0], **bad}])
    assert raw(world, wide) == before
    mcp("av.batch_set_cells", avID=wide, items=items)
    assert bare(world.table(wide)) == [{"Title": "A", **{kind: held for kind, (_, held) in fields.items()}}]
    assert keys(world, wide)["number"]["numberFormat"] == "percent"
    assert mcp("av.query", db=wide)["rows"][0]["date"] == "2027-03-04 → 2027-03-05"
    mcp("av.set_cell", avID=wide, rowID=row, columnID=ids["checkbox"], valueType="checkbox", checked=False)
    assert cells(world, wide, "checkbox") == [None]


def test_columns_are_added_in_place_and_removed_after_confirmation(world, mcp, db):
    last = mcp("av.add_column", avID=db, keyName="Notes", keyType="text")["keyID"]
    own, title = "20270102093000-abc1234", keys(world, db)["Title"]["id"]
    mcp("av.add_column", avID=db, keyID=own, keyName="Tags", keyType="mSelect", keyIcon="1f4d4", previousKeyID=title)
    shown = rendered(world, db)["columns"]
    assert [column["name"] for column in shown] == ["Title", "Tags", "Year", "Status", "Notes"]
    assert (shown[1]["id"], shown[1]["type"], shown[1]["icon"]) == (own, "mSelect", "1f4d4")
    assert "of its own" in mcp.fails("av.add_column", avID=db, keyName="notes", keyType="text")
    assert "primary" in mcp.fails("av.remove_column", avID=db, keyID=title)
    mcp.confirmed("av.remove_column", avID=db, keyID=last)
    mcp.confirmed("av.remove_column", avID=db, columnID=own)
    assert list(keys(world, db)) == ["Title", "Year", "Status"]


def test_the_reads_agree_with_the_kernel_and_change_no_file(world, mcp, db):
    other = create(world, mcp, "Old papers", rows=[])
    mcp("av.configure", db=db, where=where("Year", ">", 2023), sort=["Year"])
    block, view = world.blocks("/NB/Papers")[0]["id"], saved(world, db)["viewID"]
    before = world.data_files()
    whole = mcp("av.get", id=db)
    assert (titles(whole), [each["id"] for each in whole["views"]]) == (["P1", "P2", "P3"], [view])
    listed = mcp("av.get_attribute_view_keys", id=db)["keys"]
    assert {key["name"]: key["id"] for key in listed} == {name: key["id"] for name, key in keys(world, db).items()}
    assert titles(mcp("av.render_attribute_view", id=db, blockID=block, page=1, pageSize=9, groupPaging={})) == [
        "P3",
        "P2",
    ]
    assert titles(mcp("av.render_attribute_view", id=db, viewID=view, query="done")) == ["P2"]
    mcp.fails("av.render_attribute_view", id="20270102093000-abc1234", createIfNotExist=False)
    settings = mcp("av.get_attribute_view_filter_sort", id=db, blockID=block)
    assert settings["sorts"] == [{"column": "Year", "order": "ASC"}]
    assert '{"column": "Year", "operator": ">", "value": 2023}' in json.dumps(settings["filters"])
    assert {each["avID"] for each in mcp("av.search", keyword="PAPER")["databases"]} == {db, other}
    assert [each["avID"] for each in mcp("av.search", keyword="paper", excludes=[db])["databases"]] == [other]
    (found,) = mcp("av.get_primary_key_values", avID=db, keyword="p2", page=1, pageSize=9)["rows"]
    assert (found["rowID"], found["title"]) == (whole["rows"][1]["$id"], "P2")
    assert mcp("av.get_primary_key_values", avID=db, page=9)["rows"] == []
    assert world.data_files() == before


def test_every_layout_gives_each_of_120_rows_once_and_leaves_the_file_alone(world, mcp):
    rows = [
        {"Title": f"P{n}", "Status": ("Todo", "Done", None)[n % 7 // 5 + (n == 6)], "Tags": "a, b"} for n in range(120)
    ]
    db = create(world, mcp, columns=[COLUMNS[0], COLUMNS[2], {"name": "Tags", "type": "mSelect"}], rows=rows)
    views = {"Grouped": ("table", "Tags"), "Gallery": ("gallery", None), "Board": ("kanban", "Status")}
    for name, (layout, group) in views.items():
        mcp("av.configure", db=db, view=name, layout=layout, group=group)
    assert [view["type"] for view in saved(world, db)["views"]] == ["table", "table", "gallery", "kanban"]
    before = raw(world, db)
    for name in ("Table", *views):
        pages = [mcp("av.query", db=db, view=name, page=page) for page in (1, 2, 3)]
        assert sorted(title for page in pages for title in titles(page)) == sorted(row["Title"] for row in rows)
        assert [page["next"] for page in pages] == [{"page": 2}, {"page": 3}, None]
    board = mcp("av.render_attribute_view", id=db, viewID=saved(world, db)["views"][-1]["id"])
    assert sorted(group["rows"] for group in board["groups"]) == [1, 33, 86]
    assert raw(world, db) == before


def test_computed_cells_are_read_in_rows_that_the_only_view_filters_out(world, mcp):
    db = create(world, mcp, columns=[*COLUMNS, {"name": "Hi", "type": "template", "template": "Hi .action{.Title}"}])
    mcp("av.configure", db=db, where=where("Status", "=", "Done"))
    assert [row["Hi"] for row in mcp("av.query", db=db)["rows"]] == ["Hi P1", "Hi P2", "Hi P3"]


def test_configure_changes_names_types_and_options(world, mcp, db):
    columns = [
        {"name": "Title", "rename": "Paper"},
        {"name": "Status", "rename": "State", "options": ["todo", "Late"], "renameOptions": {"Todo": "Open"}},
        {"name": "Kind", "options": ["Book"]},
    ]
    before = raw(world, db)
    plan = mcp("av.configure", db=db, name="Reading", columns=columns, dryRun=True)["plan"]
    assert raw(world, db) == before
    mcp("av.configure", plan=plan)
    assert (saved(world, db)["name"], list(keys(world, db))) == ("Reading", ["Paper", "Year", "State", "Kind"])
    assert (options(world, db, "State"), options(world, db, "Kind")) == (["Open", "Done", "Late"], ["Book"])
    mcp.confirmed("av.configure", db="Reading", columns=[{"name": "State", "removeOptions": ["Done"]}])
    assert cells(world, db, "State") == [["Open"], None, ["Open"]]
    mcp.confirmed("av.configure", db=db, columns=[{"name": "State", "type": "mSelect"}])
    assert keys(world, db)["State"]["type"] == "mSelect"
    assert "no option 'Gone'" in mcp.fails(
        "av.configure", db=db, columns=[{"name": "State", "removeOptions": ["Gone"]}]
    )
    assert "Columns:" in mcp.fails("av.configure", db=db, columns=[{"name": "Yaer", "rename": "When"}])
    assert "something to change" in mcp.fails("av.configure", db=db)


def test_configure_can_be_repeated(world, mcp, db):
    columns = [{"name": "Kind", "options": ["Book"]}, {"name": "Cites", "target": db, "backColumn": "Cited by"}]
    mcp("av.configure", db=db, columns=columns)
    before = keys(world, db)
    assert list(before) == ["Title", "Year", "Status", "Kind", "Cites", "Cited by"]
    mcp("av.configure", db=db, columns=columns)
    assert keys(world, db) == before
    mcp("av.configure", db=db, columns=columns[:1])


def test_configure_adds_a_relation_a_rollup_over_it_and_a_template(world, mcp, db):
    authors = create(world, mcp, "Authors", [{"name": "Title"}], [{"Title": "A"}])
    columns = [
        {"name": "Wrote", "target": "Papers", "backColumn": "By"},
        {"name": "Latest", "type": "rollup", "relation": "Wrote", "rollup": "Year", "calc": "max"},
        {"name": "Hello", "type": "template", "template": "Hello .action{.Title}"},
    ]
    mcp("av.configure", db=authors, columns=columns)
    mcp("av.update", db=db, where=where("Status", "=", "Todo"), set={"By": "A"})
    (row,) = world.table(authors)
    assert (row["Wrote"], row["Latest"], row["Hello"]) == (cells(world, db, "$id")[::2], [2024], "Hello A")
    assert "sum" in mcp.fails("av.configure", db=authors, columns=[{**columns[1], "calc": "total"}]).lower()


def test_configure_saves_and_clears_the_filters_sorts_and_groups_of_one_view(world, mcp):
    columns = [*COLUMNS, *({"name": kind, "type": kind} for kind in ("date", "checkbox", "mSelect"))]
    db = create(
        world, mcp, columns=columns, rows=[{**ROWS[0], "date": "2027-03-04", "checkbox": 1, "mSelect": "a"}, *ROWS[1:]]
    )
    table, block = saved(world, db)["viewID"], world.blocks("/NB/Papers")[0]["id"]
    view = mcp("av.configure", db=db, view="New", layout="table", sort=["-Year"])["viewID"]
    world.api("av/setDatabaseBlockView", id=block, avID=db, viewID=table)
    for condition, shown in (
        (where("Status", "=", "todo"), ["P3", "P1"]),
        (where("Title", "contains", "2"), ["P2"]),
        (where("date", "<=", "2027-03-04"), ["P1"]),
        (where("date", "empty"), ["P2", "P3"]),
        (where("checkbox", "=", "no"), ["P2", "P3"]),
        (where("mSelect", "!=", "a"), ["P2", "P3"]),
        ([], ["P2", "P3", "P1"]),
    ):
        mcp("av.configure", db=db, view="New", where=condition)
        assert [plain_cell(row["cells"][0]["value"]) for row in rendered(world, db, viewID=view)["rows"]] == shown
    mcp("av.configure", db=db, view="New", renameView="By status", group="Status", sort=[])
    grouped = rendered(world, db, viewID=view)
    assert (grouped["name"], grouped["sorts"] or []) == ("By status", [])
    assert {group["name"]: len(group["rows"]) for group in grouped["groups"] if group["rows"]} == {"Todo": 2, "Done": 1}
    mcp("av.configure", db=db, view=view, group="")
    assert len(rendered(world, db, viewID=view)["rows"]) == 3
    assert (saved(world, db)["viewID"], cells(world, db, "Title")) == (table, ["P1", "P2", "P3"])


def test_duplicate_inserts_an_independent_copy(world, mcp, db):
    note = world.note("/NB/Other", "first\n\nlast")
    mcp("av.upsert", db=db, rows=[{"$note": note}])
    before = world.state()
    copy = mcp("av.duplicate_block", avID=db, previousID=world.blocks(note)[0]["id"])
    assert world.blocks(note)[1]["id"] == copy["blockID"]
    assert bare(world.table(copy["avID"])) == bare(before[db])
    assert world.table(db) == before[db]
    mcp("history.undo", id=copy["undo"])
    assert world.state() == before
    beside = mcp("av.duplicate_block", avID=db)
    assert world.blocks("/NB/Papers")[1]["id"] == beside["blockID"]
    assert "Several databases" in mcp.fails("av.query", db="/NB/Papers")


def test_rows_and_cells_are_previewed_and_undone(world, mcp, db):
    note, (first, second, _) = world.note("/NB/Plan"), cells(world, db, "$id")
    before = world.state()
    for action, arguments, preview in (
        ("av.create", {"path": "/NB/Plan", "name": "N", "columns": COLUMNS, "rows": [{"$note": note}]}, "+ row Plan"),
        ("av.upsert", {"db": db, "rows": [{"Title": "P4"}, {"Title": "P1", "Year": 1}]}, "P1, Year: 2023 → 1"),
        ("av.update", {"db": db, "rowIDs": [second], "set": {"Status": None}}, "P2, Status: Done → (empty)"),
        ("av.add_rows", {"avID": db, "blockIDs": [note], "previousID": first}, "+ row Plan"),
        ("av.remove_rows", {"avID": db, "srcIDs": [first, second]}, "- row P2"),
    ):
        files = world.data_files()
        planned = mcp(action, **arguments, dryRun=True)
        assert preview in planned["diff"]
        assert world.data_files() == files
        undo = mcp(action, plan=planned["plan"])["undo"]
        assert world.state() != before
        mcp("history.undo", id=undo)
        assert world.state() == before, action


def test_neither_a_plan_nor_an_undo_overwrites_a_later_edit(world, mcp, db):
    arguments = {"db": db, "where": where("Title", "=", "P1")}
    undo = mcp("av.update", **arguments, set={"Year": 1})["undo"]
    plan = mcp("av.update", **arguments, set={"Year": 2}, dryRun=True)["plan"]
    cell = {"keyID": keys(world, db)["Year"]["id"], "itemID": cells(world, db, "$id")[0]}
    world.api("av/setAttributeViewBlockAttr", avID=db, **cell, value={"number": {"content": 3, "isNotEmpty": True}})
    assert "changed" in mcp.fails("av.update", plan=plan)
    mcp.fails("history.undo", id=undo)
    assert cells(world, db, "Year")[0] == 3


def test_a_write_that_the_kernel_drops_is_not_reported_as_done(world, proxy, db):
    mcp = world.server(SIYUAN_URL=proxy.url)
    before = world.table(db)
    for endpoint, action, arguments in (
        ("av/batchSetAttributeViewBlockAttrs", "av.upsert", {"db": db, "rows": [{"Title": "P1", "Year": 1}]}),
        ("av/appendAttributeViewDetachedBlocksWithValues", "av.upsert", {"db": db, "rows": [{"Title": "P4"}]}),
        ("av/removeAttributeViewBlocks", "av.remove_rows", {"avID": db, "srcIDs": [before[0]["$id"]]}),
        ("transactions", "av.add_column", {"avID": db, "keyName": "X", "keyType": "text"}),
    ):
        proxy.spoil(endpoint, "lie")
        mcp.fails(action, **arguments)
    assert world.table(db) == before


def test_the_note_that_holds_a_database_decides_who_may_use_it(world, db):
    row, before = cells(world, db, "$id")[0], world.data_files()
    hidden, reader, writer = (world.server(SIYUAN_PERMISSIONS=f"NB/Papers={level}") for level in ("none", "r", "rw"))
    for address in (db, "Papers", "/NB/Papers"):
        assert "P1" not in hidden.fails("av.query", db=address)
    assert hidden("av.search", keyword="")["databases"] == []
    assert titles(reader("av.query", db=db)) == ["P1", "P2", "P3"]
    assert "Permission denied" in reader.fails("av.upsert", db=db, rows=[{"Title": "P4"}])
    assert "Permission denied" in reader.fails("av.configure", db=db, name="Mine")
    assert "Permission denied" in writer.fails("av.remove_rows", avID=db, srcIDs=[row])
    assert "Permission denied" in writer.fails("av.remove_column", avID=db, keyID="Year")
    assert world.data_files() == before
    writer("av.update", db=db, rowIDs=[row], set={"Year": 1})
    assert cells(world, db, "Year")[0] == 1


def test_a_row_is_as_hidden_or_read_only_as_its_note(world, mcp, db):
    world.note("/Diary/zebra")
    (secret,) = mcp("av.upsert", db=db, rows=[{"$note": "/Diary/zebra", "Year": 1999}])["rowIDs"]
    authors = related(world, mcp)
    rollup = {"name": "Names", "type": "rollup", "relation": "Wrote", "rollup": "Title"}
    mcp("av.configure", db=authors, columns=[rollup])
    mcp("av.upsert", db=authors, rows=[{"Title": "A", "Wrote": ["P1", "zebra"]}])
    hidden, reader = (world.server(SIYUAN_PERMISSIONS=f"Diary={level}") for level in ("none", "r"))
    assert hidden("av.query", db=db)["total"] == 3
    for action, name in (("query", "db"), ("render_attribute_view", "id"), ("get_primary_key_values", "avID")):
        assert "zebra" not in "".join(hidden.text(f"av.{action}", **{name: each}) for each in (db, authors))
    assert "not a row" in hidden.fails("av.update", db=db, rowIDs=[secret], set={"Year": 1})
    assert "Permission denied" in reader.fails("av.update", db=db, rowIDs=[secret], set={"Year": 1})
    assert "Permission denied" in hidden.fails("av.remove_column", avID=db, keyID="Year")
    assert "Permission denied" in reader.fails("av.remove_column", avID=db, keyID="Year")
    hidden("av.update", db=db, where=where("Year", "not_empty"), set={"Year": 1}, expect=3)
    hidden("av.upsert", db=authors, rows=[{"Title": "A", "Wrote": "P2"}])
    assert cells(world, db, "Year") == [1, 1, 1, 1999]
    assert set(cells(world, authors, "Wrote")[0]) == {cells(world, db, "$id")[1], secret}


def test_a_two_way_relation_needs_write_access_to_both_sides(world, mcp, db):
    authors = related(world, mcp, "Other", backColumn="By")
    before, server = world.data_files(), world.server(SIYUAN_PERMISSIONS="NB=r")
    assert "Permission denied" in server.fails("av.upsert", db=authors, rows=[{"Title": "A", "Wrote": "P2"}])
    assert world.data_files() == before


@pytest.mark.live("too large to record")
def test_10000_rows_are_created_queried_and_updated(world, mcp):
    rows = [{"Title": f"P{n}", "Year": n, "Status": "Todo"} for n in range(10_000)]
    db = create(world, mcp, rows=rows)
    assert mcp("av.upsert", db=db, rows=rows)["addedRows"] == 0
    mcp("av.update", db=db, where=where("Year", ">=", 9_990), set={"Status": "Done"}, expect=10)
    assert titles(mcp("av.query", db=db, where=where("Status", "=", "Done"))) == [f"P{n}" for n in range(9_990, 10_000)]
    assert bare(world.table(db)) == [{**row, "Status": ["Todo" if row["Year"] < 9_990 else "Done"]} for row in rows]


def as_read(value):
    """What the app shows for a cell that the kernel rendered."""
    kind, held = value["type"], plain_cell(value)
    if kind == "date" and held:
        date = value["date"]
        ends = [held, *[date["content2"]] * (date["hasEndDate"] and date["isNotEmpty2"])]
        times = (siyuan_mcp.readable_time(siyuan_mcp.timestamp(ms / 1000)) for ms in ends)
        return " → ".join(time[: 10 if date["isNotTime"] else 16] for time in times)
    if kind == "relation":
        return [each["block"]["content"] for each in value["relation"].get("contents") or ()] or None
    if kind == "rollup":
        parts = [part for part in map(as_read, value["rollup"].get("contents") or ()) if part is not None]
        return parts[0] if len(parts) == 1 else parts or None
    return bool(held) if kind == "checkbox" else held and ", ".join(held) if kind == "select" else held


def steady(cell):
    """One template in the guides prints IDs and times that the kernel makes anew at each rendering."""
    return re.sub(rf'"({ID}|[\d-]{{10}}T[\d:.]+Z)"|At": \d{{13}}', "", cell) if isinstance(cell, str) else cell


@pytest.mark.live("reads the user guide")
@pytest.mark.parametrize("language", ["english", "chinese"])
def test_every_view_of_every_database_in_the_user_guide_reads_as_the_kernel_renders_it(world, mcp, language):
    world.open_guide(language)
    blocks = world.sql("SELECT markdown FROM blocks WHERE type='av' LIMIT 999")
    named = {re.search(f'data-av-id="({ID})', block["markdown"])[1] for block in blocks}
    databases = {db for db in named if raw(world, db)}
    for db in named - databases:  # the guides have a block whose database is not shipped
        mcp.fails("av.render_attribute_view", id=db)
        assert raw(world, db) is None
    assert {each["avID"] for each in mcp("av.search", keyword="")["databases"]} == databases != set()
    for db in sorted(databases):
        current, names = saved(world, db)["viewID"], {key["id"]: name for name, key in keys(world, db).items()}
        views = [view["id"] for view in saved(world, db)["views"]]
        results = [mcp("av.query", db=db, view=view, pageSize=1_000)["rows"] for view in views]
        everything = {row["$id"]: row for row in mcp("av.query", db=db, pageSize=1_000)["rows"]}
        assert saved(world, db)["viewID"] == current  # not its bytes: rendering upgrades a file of an older format
        for view, rows in zip(views, results):
            shown = rendered(world, db, viewID=view, pageSize=1_000)
            parts = [shown, *(shown.get("groups") or ())]
            items = {item["id"]: item for part in parts for item in part.get("rows") or part.get("cards") or ()}
            assert [row["$id"] for row in rows] == list(items)
            for row in rows:
                for value in (cell["value"] for cell in items[row["$id"]].get("cells") or items[row["$id"]]["values"]):
                    name = names[value["keyID"]]
                    if value["type"] in ("created", "updated", "lineNumber"):
                        assert row[name]
                    else:
                        assert steady(row[name]) == steady(everything[row["$id"]][name]) == steady(as_read(value)), name


def test_a_new_option_is_reported_and_a_row_is_removed_by_its_title(world, mcp, db):
    reply = mcp.text("av.update", db=db, set={"Status": "Doen"}, where=[{"column": "Title", "value": "P1"}])
    assert "'Doen' is a new option of Status" in reply
    mcp("av.remove_rows", db="Papers", rowIDs=["P2"])
    assert sorted(value["block"]["content"] for value in saved(world, db)["keyValues"][0]["values"]) == ["P1", "P3"]


def test_a_search_that_no_block_answers_finds_databases_by_name_and_row(world, mcp, db):
    hit = {"name": "Papers", "avID": db, "note": "/NB/Papers", "matchingRows": 1}
    assert mcp("search.fulltext", query="p2 done")["databases"] == [hit]
    assert not mcp("search.fulltext", query="p2 todo").get("databases")
    assert not mcp("search.fulltext", query="p2 done", exclude=["/NB"]).get("databases")


@pytest.mark.parametrize("row", ["P1", "P9"], ids=["a cell", "a new row"])
def test_undo_takes_a_new_option_away_and_redo_brings_it_back(world, mcp, db, row):
    rows = [{"Title": row, "Status": "On hold"}]
    assert "+ option On hold of Status" in mcp("av.upsert", db=db, rows=rows, dryRun=True)["diff"]
    redo = mcp("history.undo", id=mcp("av.upsert", db=db, rows=rows)["undo"])["undo"]
    assert options(world, db, "Status") == ["Todo", "Done"]
    mcp("history.undo", id=redo)
    assert options(world, db, "Status") == ["Todo", "Done", "On hold"]


def test_undo_leaves_a_new_option_that_has_come_into_use(world, mcp, db):
    first = mcp("av.upsert", db=db, rows=[{"Title": "P1", "Status": "Later"}, {"Title": "P3", "Status": "Never"}])
    mcp("av.upsert", db=db, rows=[{"Title": "P2", "Status": "Later"}])
    mcp("av.configure", db=db, where=[{"column": "Status", "op": "!=", "value": "Never"}])
    mcp("history.undo", id=first["undo"])
    assert options(world, db, "Status") == ["Todo", "Done", "Later", "Never"]
    assert [row["Status"] for row in world.table(db)] == [["Todo"], ["Later"], ["Todo"]]


def test_the_journal_hides_earlier_writes_to_a_database_or_row_that_is_hidden_now(world, mcp, db):
    secret = create(world, mcp, "Secrets", notebook="Diary")
    world.note("/Diary/zebra")
    handles = [
        mcp("av.upsert", db=secret, rows=[{"Title": "zebra"}])["undo"],
        mcp("av.upsert", db=db, rows=[{"$note": "/Diary/zebra"}])["undo"],
        mcp("av.upsert", db=db, rows=[{"Title": "zebra", "Year": 1}])["undo"],
        mcp("av.remove_rows", db=db, rowIDs=["zebra"])["undo"],
    ]
    shown = mcp("av.upsert", db=db, rows=[{"Title": "P1", "Year": 1}])["undo"]
    agent = world.server(SIYUAN_PERMISSIONS="Diary=none")
    for handle in handles:
        assert "no such write" in agent.fails("history.diff", id=handle)
    latest, _ = agent("history.list")["writes"]
    assert (latest["id"], latest["notes"]) == (shown, "/NB/Papers")
    assert agent("history.list", path="/NB/Papers")["writes"][0] == latest


def test_operators_are_taken_as_other_tools_spell_them(mcp, db):
    for op, titles in (("eq", ["P3"]), ("==", ["P3"]), ("<>", ["P1", "P2"]), ("lt", ["P1"]), ("GTE", ["P2", "P3"])):
        rows = mcp("av.query", db=db, where=[{"column": "Year", "op": op, "value": 2024}])["rows"]
        assert [row["Title"] for row in rows] == titles


@pytest.mark.parametrize("closed", [False, True], ids=["open", "closed"])
def test_the_journal_hides_rows_that_have_come_to_be_hidden(world, mcp, db, closed):
    secret = world.note("/Diary/Day", "text")
    other = create(world, mcp, "Pays")
    handles = [mcp("av.upsert", db=each, rows=[{"Title": "zebra"}])["undo"] for each in (db, other)]
    mcp("av.update", db=db, rowIDs=["zebra"], set={"$note": secret})
    world.api("block/moveBlock", id=world.blocks("/NB/Pays")[0]["id"], parentID=secret)
    if closed:
        world.api("notebook/closeNotebook", notebook=world.notebook("Diary"))
    for handle in handles:
        assert "no such write" in world.server(SIYUAN_PERMISSIONS="Diary=none").fails("history.diff", id=handle)


def test_an_option_that_only_hidden_rows_have_is_hidden(world, mcp, db):
    mcp("av.upsert", db=db, rows=[{"$note": world.note("/Diary/Day"), "Status": "zebra"}])
    agent = world.server(SIYUAN_PERMISSIONS="Diary=none")
    assert "Status:select[Todo|Done]" in agent("av.query", db=db)["columns"]
    assert "zebra" not in agent.text("av.get", id=db)


@pytest.mark.parametrize("rebound", [True, False], ids=["rebound", "unbound"])
def test_a_block_keeps_no_title_of_a_row_that_has_left_it(world, mcp, db, rebound):
    first, second = world.note("/NB/First"), world.note("/NB/Second")
    (row,) = mcp("av.upsert", db=db, rows=[{"$note": first}])["rowIDs"]
    cells = {"$note": second} if rebound else {"$note": None, "Title": "Own"}
    mcp("history.undo", id=mcp("av.update", db=db, rowIDs=[row], set=cells)["undo"])
    assert world.table(db)[-1]["Title"] == "First"
    assert not [name for id in (first, second) for name in world.attrs(id) if name.startswith("custom-sy-av-s-text")]


def test_undo_unbinds_a_block_that_the_same_batch_edited(world, mcp, db):
    block = world.blocks(world.note("/NB/A", "teh"))[0]["id"]
    steps = [{"do": "fs.replace", "args": {"path": block, "old": "teh", "new": "the"}}]
    steps.append({"do": "av.upsert", "args": {"db": db, "rows": [{"$note": block}]}})
    mcp("history.undo", id=mcp("batch.run", steps=steps)["undo"])
    assert world.texts("/NB/A") == ["teh"] and "custom-avs" not in world.attrs(block)


def test_upsert_keeps_apart_rows_that_only_look_alike(world, mcp, db):
    notes = [world.note(f"/NB/{year}/Notes") for year in (2026, 2027)]
    rows = [{"Title": "Notes", "$note": note} for note in notes] + [{"Title": "x²"}, {"Title": "x2"}]
    rows += [{"$id": world.table(db)[0]["$id"], "Title": "Old"}, {"Title": "P1", "Year": 1}]
    mcp("av.upsert", db=db, rows=rows)
    assert mcp("av.upsert", db=db, rows=rows)["unchanged"]
    assert [row["Title"] for row in world.table(db)] == ["Old", "P2", "P3", "Notes", "Notes", "x²", "x2", "P1"]


def test_undo_refuses_to_take_later_rows_or_links_with_it(world, mcp, db):
    columns = [{"name": "Title"}, {"name": "Paper", "type": "relation", "target": db}]
    made = mcp("av.create", path="/NB/Reviews", name="Reviews", columns=columns)
    added = mcp("av.upsert", db=db, rows=[{"Title": "P4"}])
    linked = mcp("av.upsert", db="Reviews", rows=[{"Title": "R", "Paper": "P4"}])
    for write in (made, added):
        assert f"row {linked['rowIDs'][0]} of Reviews" in mcp.fails("history.undo", id=write["undo"])
    for write in (linked, added, made):
        mcp("history.undo", id=write["undo"])


@pytest.mark.parametrize("kind", ["text", "mSelect", "checkbox"])
def test_undo_refuses_once_a_column_has_another_type(world, mcp, db, kind):
    removal = mcp("av.remove_rows", db=db, rowIDs=["P1"])
    mcp.confirmed("av.configure", db=db, columns=[{"name": "Year", "type": kind}])
    before = raw(world, db)
    assert "the type of column Year" in mcp.fails("history.undo", id=removal["undo"])
    assert raw(world, db) == before


def test_a_day_stands_for_all_its_times_and_contains_reads_digits(world, mcp):
    columns = [{"name": "Title"}, {"name": "Due", "type": "date"}, {"name": "N", "type": "number"}]
    db = create(world, mcp, columns=columns, rows=[{"Title": "A", "Due": "2027-03-01", "N": 150}])

    def total(column, op, value):
        return mcp("av.query", db=db, where=[{"column": column, "op": op, "value": value}])["total"]

    assert (total("Due", "<", "2027-03-01 09:00"), total("Due", ">=", "2027-03-01 00:00")) == (0, 1)
    assert total("N", "contains", 5) == 1
    assert "more digits" in mcp.fails("av.upsert", db=db, rows=[{"Title": "A", "N": 2**53 + 1}])


def test_options_are_renamed_all_at_once_and_a_merge_is_confirmed(world, mcp, db):
    mcp("av.configure", db=db, columns=[{"name": "Status", "renameOptions": {"Todo": "Done", "Done": "Todo"}}])
    assert [row["Status"] for row in world.table(db)] == [["Done"], ["Todo"], ["Done"]]
    merge = [{"name": "Status", "renameOptions": {"Todo": "Done"}}]
    assert "merging of options" in mcp.fails("av.configure", db=db, columns=merge)


def test_keys_that_differ_in_case_stay_apart_where_that_is_meant(world, mcp):
    columns = [{"name": "Title"}, {"name": "Link", "type": "url"}]
    db = create(world, mcp, columns=columns, rows=[{"Title": "MW", "Link": "http://x/aB"}, {"Title": "Maße"}])
    mcp("av.upsert", db=db, rows=[{"Title": "mW"}, {"Title": "MW"}, {"Title": "Masse"}])
    mcp("av.upsert", db=db, key="Link", rows=[{"Title": "Other", "Link": "http://x/Ab"}])
    assert [row["Title"] for row in world.table(db)] == ["MW", "Maße", "mW", "Masse", "Other"]


def test_a_select_column_sorts_by_its_options_and_takes_only_filters_that_siyuan_has(mcp, db):
    assert [row["Status"] for row in mcp("av.query", db=db, sort=["Status"])["rows"]] == ["Todo", "Todo", "Done"]
    assert "no filter contains" in mcp.fails(
        "av.configure", db=db, where=[{"column": "Status", "op": "contains", "value": "o"}]
    )
