"""The notebook tool, apart from access levels."""


def listed(world):
    return {notebook["name"]: notebook for notebook in world.api("notebook/lsNotebooks")["notebooks"]}


def test_list_agrees_with_the_kernel(world, mcp):
    assert mcp("notebook.list")["notebooks"] == []
    world.api("notebook/setNotebookIcon", notebook=world.notebook("工作"), icon="1f4d4")
    world.api("notebook/closeNotebook", notebook=world.notebook("Old"))
    fields = ("id", "name", "icon", "sort", "closed")
    expected = [{**{name: row[name] for name in fields}, "level": "rwd"} for row in listed(world).values()]
    assert mcp("notebook.list")["notebooks"] == expected


def test_a_new_notebook_can_be_used_at_once_and_its_notes_are_indexed_once(world, mcp):
    id = mcp("notebook.create", name="Projects", icon="📔")["id"]
    note = mcp("document.create", notebook=id, path="/Plan", markdown="text")["id"]
    assert listed(world)["Projects"].items() >= {"id": id, "icon": "1f4d4", "closed": False}.items()
    assert len(world.sql(f"SELECT id FROM blocks WHERE root_id='{note}'")) == 2


def test_rename_and_set_icon(world, mcp):
    box, note = world.notebook("NB"), world.note("/NB/A", "text")
    mcp("notebook.rename", notebook=box, name="R&D <新>")
    assert mcp("fs.read", path=note)["path"] == "/R&D <新>/A"
    # The kernel indexes a new notebook's own note twice, and renaming it in that state corrupts the search index.
    assert world.sql(f"SELECT content FROM blocks WHERE id='{box}'") == [{"content": "R&D <新>"}]
    for given, stored in (("1F4D4", "1f4d4"), ("👩‍💻", "1f469-200d-1f4bb"), ("", "")):
        mcp("notebook.set_icon", notebook=box, icon=given)
        assert listed(world)["R&D <新>"]["icon"] == stored


def test_a_notebook_closes_and_is_searchable_as_soon_as_it_is_open(world, mcp):
    box, note = world.notebook("NB"), world.note("/NB/A", "zebra")
    mcp("notebook.set_open_state", notebook=box, opened=False)
    assert listed(world)["NB"]["closed"]
    assert mcp("fs.search", query="zebra")["total"] == 0
    assert mcp("notebook.set_open_state", notebook=box, opened=False)["unchanged"]
    assert mcp("notebook.get_conf", notebook=box)["conf"]["closed"]
    for action, arguments in [
        ("notebook.get_child_docs", {"notebook": box}),
        ("notebook.rename", {"notebook": box, "name": "New"}),
        ("document.create", {"notebook": box, "path": "/B"}),
        ("document.create_daily_note", {"notebook": box}),
    ]:
        assert "set_open_state" in mcp.fails(action, **arguments)
    assert "closed notebook" in mcp.fails("block.get", id=note)
    mcp("notebook.set_open_state", notebook="NB", opened=True)
    assert not listed(world)["NB"]["closed"]
    assert [row["id"] for row in mcp("notebook.get_child_docs", notebook=box)["notes"]] == [note]
    assert mcp("fs.search", query="zebra")["total"] == 1


def test_remove_is_off_by_default_and_then_confirmed(world, mcp):
    world.note("/NB/A", "zebra")
    box = world.notebook("NB")
    world.notebook("Kept")
    assert "SIYUAN_ENABLE" in mcp.fails("notebook.remove", notebook=box)
    server = world.server(SIYUAN_ENABLE="notebook.remove")
    server.confirmed("notebook.remove", notebook=box)
    assert list(listed(world)) == ["Kept"]
    assert server("fs.search", query="zebra")["total"] == 0
    assert "plan=" not in server.fails("notebook.remove", notebook=box)


def test_set_conf_changes_only_what_it_names(world, mcp):
    box = world.notebook("NB")
    before = world.api("notebook/getNotebookConf", notebook=box)["conf"]
    changes = {
        "dailyNoteSavePath": '/Journal/{{now | date "2006/01/02"}}',
        "sortMode": 2,
        "refCreateSavePath": "/Refs/",
    }
    mcp("notebook.set_conf", notebook=box, conf=changes)
    assert world.api("notebook/getNotebookConf", notebook=box)["conf"] == {**before, **changes}
    conf = mcp("notebook.get_conf", notebook=box)["conf"]
    assert changes.items() <= conf.items() <= {**before, **changes}.items()
    assert mcp("notebook.set_conf", notebook=box, conf=conf)["unchanged"]
    mcp("notebook.set_conf", notebook=box, conf={**conf, "name": "New", "icon": "1f4d4"})
    assert listed(world)["New"]["icon"] == "1f4d4"


def test_child_docs_are_the_top_level_notes_in_order(world, mcp):
    for path in ("/NB/B", "/NB/A/Inner"):
        world.note(path)
    box = world.notebook("NB")
    files = world.api("filetree/listDocsByPath", notebook=box, path="/")["files"]
    rows = mcp("notebook.get_child_docs", notebook=box)["notes"]
    assert [tuple(row.values()) for row in rows] == [(f["name"], f["id"], f["path"], f["subFileCount"]) for f in files]
    assert len(rows) == 2


def test_twin_notebooks_are_told_apart_by_id(world, mcp):
    second, first = world.api("notebook/createNotebook", name="NB")["notebook"]["id"], world.notebook("NB")
    error = mcp.fails("notebook.rename", notebook="NB", name="One")
    assert first in error
    assert second in error
    mcp("notebook.rename", notebook=second, name="Two")
    assert {name: row["id"] for name, row in listed(world).items()} == {"NB": first, "Two": second}


def test_bad_input_is_refused_and_writes_nothing(world, mcp):
    note, box = world.note("/NB/A"), world.notebook("NB")
    world.notebook("Other")
    before = world.state()
    for action, arguments, hint in [
        ("create", {"name": " "}, "1 to 512 characters"),
        ("create", {"name": "a/b"}, "no '/'"),
        ("create", {"name": "NB"}, "already"),
        ("create", {"name": "New", "icon": "notebook"}, "emoji"),
        ("rename", {"notebook": box, "name": "Other"}, "already"),
        ("rename", {"notebook": note, "name": "New"}, "not a notebook"),
        ("set_open_state", {"notebook": "20200101000000-abcdefg", "opened": False}, "20200101000000-abcdefg"),
        ("set_open_state", {"notebook": box, "opened": "maybe"}, "boolean"),
        ("set_conf", {"notebook": box, "conf": {"sortMode": 2, "colour": "red"}}, "dailyNoteSavePath"),
        ("set_conf", {"notebook": box, "conf": {"sortMode": "name"}}, "sortMode"),
        ("get_conf", {"notebook": "Nope"}, "/NB"),
    ]:
        assert hint in mcp.fails(f"notebook.{action}", **arguments)
    assert world.state() == before
