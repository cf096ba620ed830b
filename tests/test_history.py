"""The journal, undo, and SiYuan's own saved versions."""

import json

import pytest

import siyuan_mcp


def update(world, id, text):
    world.api("block/updateBlock", id=id, data=text, dataType="markdown")


def test_list_and_diff_show_the_writes_newest_first(world, mcp):
    world.note("/NB/A", "teh text")
    first = mcp("fs.replace", path="/NB/A", old="teh", new="the")["undo"]
    second = mcp("fs.write", path="/NB/B", markdown="new")["undo"]
    other = world.server()
    rows = other("history.list")["writes"]
    assert [(row["id"], row["action"], row["notes"]) for row in rows] == [
        (second, "fs.write", "/NB/B"),
        (first, "fs.replace", "/NB/A"),
    ]
    assert [row["id"] for row in other("history.list", path="/NB/A")["writes"]] == [first]
    assert other("history.diff", id=first)["diff"] == "/NB/A:\n- teh text\n+ the text"
    assert "no such write" in other.fails("history.undo", id="../../conf/conf")


def test_last_walks_back_and_an_undo_can_be_undone(world, mcp):
    id = world.note("/NB/A", "one")
    for text in ("two", "three"):
        last = mcp("fs.append", path=id, markdown=text)["undo"]
    mcp("history.undo", id="last")
    redo = mcp("history.undo", id="last")["undo"]
    assert world.texts(id) == ["one"]
    assert "nothing to undo" in mcp.fails("history.undo", id=last)
    mcp("history.undo", id=redo)
    assert world.texts(id) == ["one", "two"]


def test_undo_leaves_later_edits_elsewhere_alone(world, mcp):
    id = world.note("/NB/A", "gone\n\n- teh item\n- other\n\nend")
    mcp("fs.write", path=id, markdown="- the item\n- other\n\nend\n\nadded", overwrite=True)
    other = world.blocks(world.blocks(world.blocks(id)[0]["id"])[1]["id"])[0]["id"]
    update(world, other, "theirs")
    world.api("block/appendBlock", parentID=id, data="later", dataType="markdown")
    mcp("history.undo", id="last")
    assert world.texts(id) == ["gone", "- teh item\n- theirs", "end", "later"]


LATER_EDITS = {
    "text": lambda world, quote, inner: update(world, inner, "theirs"),
    "a block inside": lambda world, quote, inner: world.api(
        "block/appendBlock", parentID=quote, data="x", dataType="markdown"
    ),
    "a block beside": lambda world, quote, inner: world.api(
        "block/insertBlock", previousID=quote, data="x", dataType="markdown"
    ),
    "an attribute": lambda world, quote, inner: world.api("attr/setBlockAttrs", id=inner, attrs={"memo": "theirs"}),
    "an icon": lambda world, quote, inner: world.api(
        "attr/setBlockAttrs", id=world.id("/NB/A"), attrs={"icon": "1f4d4"}
    ),
    "a title": lambda world, quote, inner: world.api("filetree/renameDocByID", id=world.id("/NB/A"), title="Theirs"),
    "a note below": lambda world, quote, inner: world.note("/NB/A/Theirs"),
    "a card": lambda world, quote, inner: world.server()("flashcard.add_card", blockIDs=[inner]),
    "a row": lambda world, quote, inner: world.server()(
        "av.create", path="/NB/T", name="T", columns={"name": "A"}, rows={"$note": inner}
    ),
}


@pytest.mark.parametrize("later", LATER_EDITS)
def test_undo_never_erases_a_later_edit(world, mcp, later):
    world.notebook("NB")
    made = mcp("fs.write", path="/NB/A", markdown="> mine")
    quote = world.blocks(made["id"])[0]["id"]
    LATER_EDITS[later](world, quote, world.blocks(quote)[0]["id"])
    before = world.state()
    assert "would erase later edits" in mcp.fails("history.undo", id=made["undo"])
    assert world.state() == before


def test_undo_names_the_block_that_was_edited_since(world, mcp):
    block = world.blocks(world.note("/NB/A", "teh"))[0]["id"]
    mcp("fs.replace", path="/NB/A", old="teh", new="the")
    update(world, block, "theirs")
    assert f'{block} ("theirs" in /NB/A)' in mcp.fails("history.undo", id="last")


def test_a_removed_subtree_returns_whole_and_can_go_again(world, mcp):
    world.note("/NB/First")
    inner = world.note("/NB/A/B/C", 'a\xa0b\n{: custom-k="v"}')
    world.note("/NB/Last", f"(({inner} 'C'))")
    mcp(
        "av.create",
        path="/NB/Last",
        name="T",
        columns=[{"name": "A"}, {"name": "B"}],
        rows=[{"$note": inner, "B": "b"}, {"A": "z"}],
    )
    before = world.state()
    mcp.confirmed("fs.rm", path="/NB/A")
    gone = world.state()
    redo = mcp("history.undo", id="last")["undo"]
    assert world.state() == before
    assert world.server()("search.get_backlinks", id=inner)["total"] == 1
    mcp("history.undo", id=redo)
    assert world.state() == gone


def test_undo_checks_the_levels_again(world, mcp):
    world.note("/NB/A", "one")
    appended, created = mcp("fs.append", path="/NB/A", markdown="two"), mcp("fs.write", path="/NB/B", markdown="b")
    assert "Permission denied" in world.server(SIYUAN_PERMISSIONS="NB=r").fails("history.undo", id=appended["undo"])
    assert "needs level rwd" in world.server(SIYUAN_PERMISSIONS="NB=rw").fails("history.undo", id=created["undo"])
    hiding = world.server(SIYUAN_PERMISSIONS="NB/A=none")
    assert [row["id"] for row in hiding("history.list")["writes"]] == [created["undo"]]
    world.api("filetree/moveDocsByID", fromIDs=[created["id"]], toID=world.id("/NB/A"))
    assert world.server(SIYUAN_PERMISSIONS="NB/A=none")("history.list")["writes"] == []


def test_the_journal_is_capped_by_age_and_size(world, mcp):
    world.note("/NB/A", "one")
    now = int(siyuan_mcp.clock() * 1000)
    old, recent, large = (
        f"{now - age:011x}000_{size}.json" for age, size in ((31 * 86_400_000, 1), (1_000, 1), (2_000, 300_000))
    )
    for name in (old, recent, large):
        world.put_file(f"/temp/siyuan-mcp/journal/{name}", b"{}")
    undo = mcp("fs.append", path="/NB/A", markdown="two")["undo"]
    assert sorted(path.rpartition("/")[2][:14] for path in world.files("/temp/siyuan-mcp/journal")) == [
        recent[:14],
        undo,
    ]


def test_an_entry_of_format_1_is_undone(world, mcp):
    """What a release stored must open in every later one."""
    note = world.note("/NB/A", "**new**")
    block = world.blocks(note)[0]["id"]
    was, now = ({"kind": "p", "spans": [[text, ["strong"], {}]]} for text in ("old", "new"))
    gone = {
        "content": {"kind": "c", "sub": "py", "text": "x"},
        "attrs": {"memo": "m"},
        "parent": note,
        "previous": block,
        "at": 1,
    }
    entry = {
        "format": 1,
        "id": "1a000000000abc",
        "time": "20270102000000",
        "action": "fs.write",
        "undoes": "",
        "preview": "",
    }
    entry["places"] = [[world.notebook("NB"), [note], ["NB", "A"]]]
    entry["stages"] = [[["content", note, block, was, now], ["block", note, "20270102000000-abcdefg", gone, None]]]
    world.put_file("/temp/siyuan-mcp/journal/1a000000000abc_0.json", json.dumps(entry).encode())
    mcp("history.undo", id="1a000000000abc")
    assert world.texts(note) == ["**old**", "```py\nx\n```"]
    assert world.attrs("20270102000000-abcdefg")["memo"] == "m"


def test_a_saved_version_is_restored_and_the_restore_can_be_undone(world, mcp):
    id = world.note("/NB/A", "one\n\ntwo")
    before = world.kramdown(id)
    world.api("history/createDocHistory", id=id)
    update(world, world.blocks(id)[0]["id"], "theirs")
    world.api("block/deleteBlock", id=world.blocks(id)[1]["id"])
    world.sql("SELECT 1")
    (version,) = mcp("history.versions", path="/NB/A")["versions"]
    mcp("history.restore", path="/NB/A", version=version)
    assert world.kramdown(id) == before
    mcp("history.undo", id="last")
    assert world.texts(id) == ["theirs"]
    assert "no such version" in mcp.fails("history.restore", path="/NB/A", version="../../conf")


@pytest.mark.parametrize("seconds", [0, 4])
def test_a_note_removed_in_the_app_is_restored_with_its_children(world, mcp, seconds):
    title = f"Gone {seconds}"
    inner = world.note(f"/NB/Top/{title}/Inner", "text")
    world.sql("SELECT 1")
    world.api("filetree/removeDocByID", id=world.id(f"/NB/Top/{title}"))
    world.wait(seconds)  # SiYuan's index of its history lags
    (version,) = mcp("history.versions", path=f"/NB/Top/{title}")["versions"]
    mcp("history.restore", path=f"/NB/Top/{title}", version=version)
    assert (world.id(f"/NB/Top/{title}/Inner"), world.texts(inner)) == (inner, ["text"])


def test_a_note_in_a_closed_notebook_counts_neither_as_visible_nor_as_removed(world):
    secret, _ = world.notebook("Diary"), world.notebook("NB")
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    written = mcp("fs.write", path="/NB/Pay", markdown="zebra")
    world.api("history/createDocHistory", id=written["id"])
    (version,) = mcp("history.versions", path="/NB/Pay")["versions"]
    world.api("filetree/moveDocsByID", fromIDs=[written["id"]], toID=secret)
    world.api("notebook/closeNotebook", notebook=secret)
    assert mcp("history.list")["writes"] == []
    assert "no such write" in mcp.fails("history.diff", id=written["undo"])
    assert "no such version" in mcp.fails("history.restore", path="/NB/Pay", version=version)


def test_backlinks_return_with_their_note(world, mcp):
    target = world.note("/NB/A", "text")
    world.note("/NB/B", f'(({target} "x"))')
    removal = mcp.confirmed("fs.rm", path=target)
    mcp("fs.append", path="/NB/B", markdown="more")
    world.sql("SELECT 1")
    mcp("history.undo", id=removal["undo"])
    assert mcp("search.get_backlinks", id=target)["total"] == 1


def test_references_return_whole_although_their_targets_return_later(world, mcp):
    target = world.note("/NB/A", "text")
    world.note("/NB/B", f"see (({target} \"x\")) and (({target} 'A'))\n\nrest")
    world.note("/NB/C", f"(({target} 'A'))")
    citing = world.blocks("/NB/B")[0]["id"]
    mcp("fs.append", path=target, markdown=f'(({citing} "back"))')
    before = world.state()
    undos = [mcp.confirmed("fs.rm", path=target)["undo"], mcp("block.delete", id=citing)["undo"]]
    for handle in reversed(undos):
        assert "warnings" not in mcp("history.undo", id=handle)
    assert world.state() == before
    assert mcp("search.get_backlinks", id=target)["total"] == 2


def test_a_restored_block_does_not_take_an_id_that_a_closed_notebook_holds(world, mcp):
    note, other = world.note("/NB/A", "intro\n\n- moving"), world.note("/Other/B", "text")
    moving = world.blocks(note)[1]["id"]
    world.api("history/createDocHistory", id=note)
    version = mcp("history.versions", path=note)["versions"][0]
    world.wait(1.1)  # versions are named by the second
    mcp("block.move", id=moving, parentID=other)
    world.api("notebook/closeNotebook", notebook=world.notebook("Other"))
    mcp("history.restore", path=note, version=version)
    assert world.texts(note) == ["intro", "- moving"] and world.blocks(note)[1]["id"] != moving


@pytest.mark.parametrize("note", ["### S\n\ntext", "{{{col\nfirst\n\n### S\n\ntext\n}}}"], ids=["plain", "columns"])
def test_undo_below_a_folded_heading_keeps_the_fold(world, mcp, note):
    id = world.note("/NB/A", note)
    heading, text = (
        world.sql(f"SELECT id FROM blocks WHERE root_id='{id}' AND content='{each}' AND type IN ('h', 'p')")[0]["id"]
        for each in ("S", "text")
    )
    mcp("block.set_fold_state", id=heading, folded=True)
    before = world.state()
    mcp("history.undo", id=mcp("block.update", id=text, data="## N\n\nnew")["undo"])
    assert world.state() == before
