"""Promises that every action keeps. Each test walks ACTIONS, so that a new action cannot skip it."""

import json
import re

import pytest

from examples import EVERYTHING_ON, NEEDS_A_SERVICE, arguments, await_asset_text, furnish, ids_for
from siyuan_mcp import ACTIONS, DELETE

WRITES = [name for name, action in ACTIONS.items() if action.writes]
# These two would change what the later ones see.
ORDINARY = [name for name in ACTIONS if name not in ("notebook.set_permission", "notebook.set_open_state")]


@pytest.fixture
def local(tmp_path):
    (tmp_path / "upload.txt").write_text("content")
    return {"file": tmp_path / "upload.txt", "settings": {**EVERYTHING_ON, "SIYUAN_FILE_ROOTS": str(tmp_path)}}


def said(reply):
    assert "Internal error" not in reply.text
    return json.dumps([reply.text, reply.data, reply.attachments], ensure_ascii=False).lower()


def test_every_read_works_and_changes_nothing(world, local):
    at = furnish(world, "/NB", "plain")
    await_asset_text(world, at.text)
    mcp, before = world.server(**local["settings"]), world.data_files()
    for name, given in arguments(at).items():
        if name not in (*WRITES, *NEEDS_A_SERVICE):
            mcp(name, **given)
    assert world.data_files() == before


def test_a_dry_run_writes_nothing(world, local):
    at = furnish(world, "/NB", "plain")
    mcp, before = world.server(**local["settings"]), world.data_files()
    journal = world.files("/temp/siyuan-mcp")
    for name in WRITES:
        if name not in NEEDS_A_SERVICE:
            preview = mcp(name, **arguments(at, local["file"])[name], dryRun=True)
            assert preview["plan"], name
            assert preview["diff"] != "(no change)", name
    assert world.data_files() == before
    assert world.files("/temp/siyuan-mcp") == journal
    assert not {"transactions", "file/putFile", "asset/upload"}.intersection(mcp.endpoints)


@pytest.mark.parametrize("rules", ["NB=r", "*=r"])
def test_at_r_no_action_changes_anything(world, local, rules):
    at = furnish(world, "/NB", "plain")
    mcp, before = world.server(**local["settings"], SIYUAN_PERMISSIONS=rules), world.data_files()
    for name in WRITES:
        said(mcp.reply(name, **arguments(at, local["file"])[name]))
    assert world.data_files() == before


def test_at_rw_no_action_removes_anything(world, local):
    at = furnish(world, "/NB", "plain")
    mcp, before = world.server(**local["settings"], SIYUAN_PERMISSIONS="NB=rw"), world.data_files()
    for name, action in ACTIONS.items():
        if action.level == DELETE:
            assert "Permission denied" in mcp.fails(name, **arguments(at)[name]), name
    assert world.data_files() == before
    notes = {path.rpartition("/")[2] for path in before if path.endswith(".sy")}
    for name in (name for name in WRITES if name in ORDINARY):
        said(mcp.reply(name, **arguments(at, local["file"])[name]))
    assert notes <= {path.rpartition("/")[2] for path in world.files("/data")}
    assert {row["$id"] for row in world.table(at.av)} >= {at.row}


@pytest.mark.parametrize("name", [name for name in WRITES if ACTIONS[name].undo == "exact"])
def test_do_and_undo_leave_the_notes_as_they_were(world, name):
    at = furnish(world, "/NB", "plain")
    before = world.state()
    done = world.server(**EVERYTHING_ON)(name, **arguments(at)[name])
    assert world.state() != before
    world.server()("history.undo", id=done["undo"])  # from another server, as after a restart
    if name == "document.rename":
        world.wait(4)  # SiYuan updates the anchors of references in the background
    assert world.state() == before


def entangle(world, shown, hidden):
    """Everything by which a visible note can draw on a hidden one."""
    mcp = world.server(SIYUAN_CONFIRM="off")
    embed = f"{{{{SELECT * FROM blocks WHERE id='{hidden.paragraph}'}}}}"
    mcp("fs.append", path=shown.plan, markdown=f'{embed}\n\n> {embed}\n\n(({hidden.paragraph} "fixed anchor"))')
    for block in world.sql(f"SELECT id FROM blocks WHERE type='query_embed' AND root_id='{world.id(shown.plan)}'"):
        world.api("search/updateEmbedBlock", id=block["id"], content=f"The {hidden.word} text")  # as the app does
    mcp(
        "fs.append",
        path=hidden.log,
        markdown=f"{hidden.word} cites [[{shown.plan}]] and Plan {shown.word} #{shown.word}#",
    )
    mcp("av.add_rows", avID=hidden.av, blockIDs=[shown.plan, shown.paragraph])
    mcp("av.add_rows", avID=shown.av, blockIDs=[hidden.plan, hidden.paragraph])
    columns = [{"name": "Link", "type": "relation", "target": hidden.av}]
    columns.append({"name": "Roll", "type": "rollup", "relation": "Link", "rollup": "Title"})
    query = '.action{range queryBlocks "SELECT * FROM blocks"}.action{.Content}.action{end}'
    columns.append({"name": "Query", "type": "template", "template": query})
    columns.append({"name": "Echo", "type": "template", "template": ".action{.Link}"})
    mcp("av.configure", db=shown.av, columns=columns)
    mcp("av.update", db=shown.av, rowIDs=[shown.row], set={"Link": hidden.row})
    world.put_file("/data/templates/Meeting.md", query.encode())
    await_asset_text(world, shown.text, hidden.text)


@pytest.mark.parametrize("top", ["/Diary", "/NB/Private"], ids=["notebook", "subtree"])
def test_no_action_tells_of_a_hidden_note_or_changes_it(world, local, top):
    shown, hidden = furnish(world, "/NB", "plain"), furnish(world, top, "zebra")
    entangle(world, shown, hidden)
    mcp = world.server(**local["settings"], SIYUAN_PERMISSIONS=f"{top[1:]}=none")
    assert hidden.word in said(world.server().reply("av.query", db=shown.av))
    tables = ("blocks", "spans", "attributes", "assets", "refs")
    probes = [("search.query_sql", {"stmt": f"SELECT * FROM {table} LIMIT 1000"}) for table in tables]
    probes += [(name, {"path": "/"}) for name in ("fs.ls", "fs.tree", "document.list_tree")]
    probes += [
        ("fs.read", {"path": f"{top}/Plan zebr"}),
        ("av.query", {"db": "Papers"}),
        ("search.fulltext", {"query": "zebr"}),
        ("fs.search", {"query": "zebr"}),
    ]
    probes += [("file.render_sprig", {"template": '{{queryBlocks "SELECT * FROM blocks"}}'})]
    probes += [
        ("search.fulltext", {"query": "zebr", "method": method, "typeShortcodes": ["av", "query_embed", "b", "p"]})
        for method in (0, 1, 3)
    ]
    probes += [(name, {"id": shown.paragraph}) for name in ("block.dom", "block.get_kramdown", "block.get_attrs")]
    probes += [("file.export_md", {"id": "/NB/Tables"})]
    aimed = [(name, ids_for(world, hidden, given)) for name, given in arguments(hidden, local["file"]).items()]
    private = world.id(top) if top.count("/") > 1 else world.notebook(top[1:])
    before = {path: content for path, content in world.data_files().items() if private in path or hidden.av in path}
    for name, given in [*probes, *aimed, *arguments(shown, local["file"]).items()]:
        for more in ([{"dryRun": True}] if name in WRITES else [{}]) if name in ORDINARY else ():
            assert hidden.word not in said(mcp.reply(name, **given, **more)), (name, given)
    for name, given in aimed:
        assert name not in ORDINARY or hidden.word not in said(mcp.reply(name, **given)), name
    place_in_list = re.compile(rb'"sort": \d+')  # the kernel numbers all notebooks anew when one is created
    for path, content in before.items():
        assert place_in_list.sub(b"", world.file(path)) == place_in_list.sub(b"", content), path
    assert not mcp("search.fulltext", query="zebr").get("databases")
    assert mcp("fs.search", query="zebr")["total"] == mcp("search.fulltext", query="zebr")["total"] == 0
