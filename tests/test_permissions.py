"""Access levels: the operator's ceiling, stored levels, and failing closed."""

import json

import pytest

import siyuan_mcp
from siyuan_mcp import LEVELS_FILE, SISYPHUS_LEVELS_FILE


def levels(server):
    return {row["path"]: row["level"] for row in server("notebook.get_permissions")["levels"]}


def person(answer):
    caller = siyuan_mcp.Caller("stdio")
    caller.ask = lambda question, plan: answer
    return caller


def test_the_longest_rule_wins_by_name_or_id(world):
    for path in ("/Work/HR/Open/Menu", "/Work/Plan", "/Diary/Public/Day", "/Diary/Secret"):
        world.note(path, "text")
    rules = f" *=rw, work/hr = R ,{world.id('/Work/HR/Open')}=rwd,{world.notebook('Diary')}=none,/Diary/Public/=r"
    mcp = world.server(SIYUAN_PERMISSIONS=rules)
    assert levels(mcp) == {"/Work": "rw", "/Work/HR": "r", "/Work/HR/Open": "rwd", "/Diary/Public": "r"}
    assert "needs level rw, and /Work/HR is at level r" in mcp.fails("fs.append", path="/Work/HR", markdown="x")
    assert "needs level rwd" in mcp.fails("fs.rm", path="/Work/Plan")
    mcp("fs.write", path="/Work/Plan", markdown="replaced", overwrite=True)
    mcp.confirmed("fs.rm", path="/Work/HR/Open/Menu")
    assert mcp("fs.read", path="/Diary/Public/Day")["markdown"] == "text"
    assert [row["path"] for row in mcp("fs.search", query="text")["matches"]] == ["/Diary/Public/Day"]
    assert "Secret" not in mcp.text("fs.tree") + mcp.fails("fs.read", path="/Diary/Secret")


def test_a_hidden_note_looks_like_a_missing_one_and_is_not_counted(world):
    hidden = world.note("/NB/Top/Hidden", "text")
    world.note("/NB/Top/Shown")
    mcp = world.server(SIYUAN_PERMISSIONS="NB/Top/Hidden=none")
    errors = [mcp.fails("fs.read", path=f"/NB/Top/{name}").partition("[")[0] for name in ("Hidden", "Hiddem")]
    assert errors[0] == errors[1]
    assert "Nothing has the ID" in mcp.fails("fs.read", path=hidden)
    assert mcp("fs.ls", path="/NB")["notes"][0]["children"] == 1
    assert mcp("system.overview")["notebooks"][0] == {"name": "NB", "level": "rwd", "notes": 2, "top": ["Top (1)"]}
    assert "Permission denied" in mcp.fails("fs.write", path="/NB/Top/Hidden", markdown="twin")
    mcp("fs.reorder", path="/NB/Top", orderedPaths=["/NB/Top/Shown"])
    assert world.titles("/NB/Top") == ["Hidden", "Shown"]


def test_nothing_hidden_can_be_drawn_into_a_visible_note(world, mcp):
    world.put_file("/data/assets/secret.png", b"png")
    hidden = world.note("/Diary/Day", "![](assets/secret.png)")
    av = mcp("av.create", path="/Diary/Day", name="T", columns=[{"name": "A"}])["avID"]
    world.note("/NB/A", f"teh (({hidden} 'Day'))")
    hiding = world.server(SIYUAN_PERMISSIONS="Diary=none")
    database = f'<div data-type="NodeAttributeView" data-av-id="{av}"></div>'
    for text in (f"(({hidden}))", f"(({hidden} 'x'))", database, "![](assets/secret.png)", "[a](assets/secret%2Epng)"):
        assert "off limits" in hiding.fails("fs.write", path="/NB/B", markdown=text)
    hiding("fs.replace", path="/NB/A", old="teh", new="the")
    assert world.texts("/NB/A") == [f"the (({hidden} 'Day'))"]
    for path in ("assets/secret.png", f"assets/../{world.notebook('Diary')}/{hidden}.sy", "assets/%2e%2e/x.png"):
        assert not hiding.reply("file.read_image", path=path).attachments


def test_the_ancestors_of_a_restricted_subtree_stay_put(world):
    world.note("/NB/Top/Kept")
    world.note("/NB/Free")
    mcp = world.server(SIYUAN_PERMISSIONS="NB/Top/Kept=r", SIYUAN_CONFIRM="off", SIYUAN_ENABLE="notebook.remove")
    before = world.state()
    for action, given in (
        ("fs.rm", {"path": "/NB/Top"}),
        ("fs.mv", {"from": "/NB/Top", "to": "/NB/Free"}),
        ("document.rename", {"id": "/NB/Top", "title": "x"}),
        ("document.duplicate", {"id": "/NB/Top"}),
        ("notebook.rename", {"notebook": "NB", "name": "x"}),
        ("notebook.remove", {"notebook": "NB"}),
    ):
        assert "access rules depend on" in mcp.fails(action, **given)
    assert world.state() == before


def test_a_note_cannot_be_moved_to_where_it_could_be_removed(world):
    world.note("/NB/A")
    world.notebook("Bin")
    assert "needs level rwd" in world.server(SIYUAN_PERMISSIONS="NB=rw").fails(
        "fs.mv", **{"from": "/NB/A", "to": "/Bin"}
    )


@pytest.mark.parametrize("level", ["none", "r"])
def test_a_workspace_wide_write_needs_all_that_it_touches(world, mcp, level):
    world.put_file("/data/assets/a.png", b"png")
    target = world.note("/NB/Target")
    text = f"#tag# ![](assets/a.png) (({target} 'Target'))"
    world.note("/NB/A", text)
    world.note("/Diary/B", text)
    limited, before = world.server(SIYUAN_PERMISSIONS=f"Diary={level}", SIYUAN_CONFIRM="off"), world.state()
    for action, given in (
        ("tag.rename", {"oldLabel": "tag", "newLabel": "x"}),
        ("tag.remove", {"label": "tag"}),
        ("file.rename_asset", {"oldPath": "assets/a.png", "newName": "b"}),
        ("file.set_image_alpha", {"path": "assets/a.png", "alpha": 0.5}),
        ("block.transfer_ref", {"fromID": target, "toID": "/NB/A"}),
    ):
        assert "Permission denied" in limited.fails(action, **given)
    assert world.state() == before


def test_the_agent_narrows_at_once_and_only_a_person_widens(world, mcp):
    world.note("/NB/A/Inner", "text")
    other = world.server(SIYUAN_CONFIRM="off")
    mcp("notebook.set_permission", notebook="/NB/A/Inner", permission="none")
    mcp("notebook.set_permission", notebook="NB", permission="r")
    assert "Permission denied" in other.fails("fs.append", path="/NB/A", markdown="x")
    widen = {"notebook": "NB", "permission": "rw"}
    plan = other("notebook.set_permission", **widen, dryRun=True)["plan"]
    for given in (
        widen,
        {"plan": plan},
        {"notebook": "/NB/A/Inner", "permission": "r"},
        {**widen, "notebook": "/NB/A"},
    ):
        assert "Only a person" in other.fails("notebook.set_permission", **given)
    assert "declined" in other.fails("notebook.set_permission", caller=person(False), **widen)
    assert levels(mcp) == {"/NB": "r"}
    other("notebook.set_permission", caller=person(True), **widen)
    assert levels(mcp) == {"/NB": "rw"}
    capped = world.server(SIYUAN_PERMISSIONS="NB=rw")
    assert "no higher than" in capped.fails(
        "notebook.set_permission", caller=person(True), notebook="NB", permission="rwd"
    )
    stored = {world.id("/NB/A/Inner"): "none", world.notebook("NB"): "rw"}
    assert json.loads(world.file(LEVELS_FILE)) == {"format": 1, "levels": stored}


def test_the_levels_of_sisyphus_hold_until_there_are_our_own(world, mcp):
    given = {
        world.notebook(name): level for name, level in (("A", "write"), ("B", "readonly"), ("C", "junk"), ("D", "rwd"))
    }
    world.notebook("Omitted")
    world.put_file(SISYPHUS_LEVELS_FILE, json.dumps(given).encode())
    assert levels(mcp) == {"/A": "rw", "/B": "r", "/D": "rwd", "/Omitted": "r"}
    mcp("notebook.set_permission", notebook="D", permission="r")
    assert levels(mcp) == {"/A": "rw", "/B": "r", "/D": "r", "/Omitted": "r"}


def test_a_rule_that_matches_nothing_refuses_every_call(world):
    world.note("/NB/A", "text")
    for rules in ("Dairy=none", "NB/Gone=r", "20200101000000-abcdefg=none"):
        mcp = world.server(SIYUAN_PERMISSIONS=f"*=rw,{rules}")
        for action, given in (("fs.read", {"path": "/NB/A"}), ("system.get_version", {})):
            assert "Rule 2 of SIYUAN_PERMISSIONS matches nothing" in mcp.fails(action, **given)


def test_levels_that_cannot_be_read_refuse_every_call(world, mcp):
    world.note("/NB/A", "text")
    bad_level = json.dumps({"format": 1, "levels": {world.notebook("NB"): "all"}}).encode()
    for content in (b"{", b"", b"[]", b"null", b'{"format":2,"levels":{}}', b'{"format":1,"levels":[]}', bad_level):
        world.put_file(LEVELS_FILE, content)
        assert LEVELS_FILE in mcp.fails("fs.read", path="/NB/A"), content


def test_reordering_a_folder_does_not_change_how_a_read_only_notebook_sorts(world):
    for name in "AB":
        world.note(f"/NB/Folder/{name}")
    order = {"path": "/NB/Folder", "orderedPaths": ["/NB/Folder/B", "/NB/Folder/A"]}
    agent = world.server(SIYUAN_PERMISSIONS="NB=r,NB/Folder=rw")
    assert "Permission denied" in agent.fails("fs.reorder", **order)
    world.api("notebook/setNotebookConf", notebook=world.notebook("NB"), conf={"sortMode": 6})
    agent("history.undo", id=agent("fs.reorder", **order)["undo"])
