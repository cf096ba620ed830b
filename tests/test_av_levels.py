"""Writes that reach further than the database they name: two-way relations, bound rows, assets."""

import pytest

from jobs import step


@pytest.fixture(autouse=True)
def databases(world, mcp):
    """A in /W and B in /R, with a1 linked to b1."""
    for name in "WR":
        world.notebook(name)
    mcp("av.create", path="/R/DB", name="B", columns=[{"name": "T"}], rows=[{"T": "b1"}, {"T": "b2"}])
    columns = [{"name": "T"}, {"name": "L", "type": "relation", "target": "B", "backColumn": "Back"}]
    mcp("av.create", path="/W/DB", name="A", columns=columns)
    mcp("av.upsert", db="A", rows=[{"T": "a1", "L": "b1"}, {"T": "a2"}])


def cells(mcp, db, column):
    return [row[column] for row in mcp("av.query", db=db)["rows"]]


def test_a_batch_step_sees_the_other_side_as_earlier_steps_left_it(mcp):
    link = step("av.update", db="A", rowIDs=["a2"], set={"L": "b2"})
    mark = step("av.update", db="B", where=[{"column": "Back", "op": "empty"}], set={"T": "orphan"})
    mcp("batch.run", steps=[link, mark])
    assert cells(mcp, "B", "T") == ["b1", "b2"]


@pytest.mark.parametrize("rules", ["W=rw", "R=r"])
def test_an_edit_takes_a_bound_row_along_only_where_it_could_remove_that(world, mcp, rules):
    block = world.blocks(world.note("/W/Note", "bound\n\nrest"))[0]["id"]
    mcp("av.upsert", db="A", rows=[{"$note": block, "L": "b2"}])
    edit = {"path": "/W/Note", "old": "bound", "new": ""}
    assert "Permission denied" in world.server(SIYUAN_PERMISSIONS=rules).fails("fs.replace", **edit)
    assert "1 row of the database A" in mcp.text("fs.replace", **edit)


def test_a_row_that_is_bound_to_a_read_only_note_cannot_be_changed_from_the_other_side(world, mcp):
    mcp("av.update", db="B", rowIDs=["b1"], set={"$note": world.note("/R/Locked"), "T": "b1"})
    agent, before = world.server(SIYUAN_PERMISSIONS="R/Locked=r", SIYUAN_CONFIRM="off"), world.state()
    assert "Permission denied" in agent.fails("av.update", db="A", rowIDs=["a2"], set={"L": "b1"})
    assert "Permission denied" in agent.fails("av.remove_rows", db="A", rowIDs=["a1"])
    assert "Permission denied" in agent.fails("av.remove_column", db="A", keyID="L", removeRelationDest=True)
    assert world.state() == before
    agent("av.update", db="A", rowIDs=["a2"], set={"L": "b2"})


def test_a_link_that_has_come_back_does_not_count_as_a_later_edit(mcp):
    linked = mcp("av.update", db="A", rowIDs=["a2"], set={"L": ["b1", "b2"]})
    mcp("history.undo", id=mcp("av.remove_rows", db="B", rowIDs=["b1"])["undo"])
    mcp("history.undo", id=linked["undo"])
    assert cells(mcp, "A", "L") == [["b1"], None]


@pytest.mark.parametrize("where", ["html", "cell"])
def test_an_asset_is_not_renamed_under_a_read_only_use(world, mcp, where):
    world.put_file("/data/assets/a.png", b"image")
    world.note("/W/Note", "![](assets/a.png)")
    if where == "html":
        world.note("/R/Page", '<div><img src="assets/a.png"></div>')
    else:
        mcp("av.configure", db="B", columns=[{"name": "File", "type": "mAsset"}])
        mcp("av.update", db="B", rowIDs=["b2"], set={"File": "assets/a.png"})
    agent = world.server(SIYUAN_PERMISSIONS="R=r")
    assert "Permission denied" in agent.fails("file.rename_asset", oldPath="assets/a.png", newName="b")
