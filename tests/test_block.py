"""The block tool."""

import re

import pytest

from rig.world import ID

UNKNOWN = "20200101000000-abcdefg"
COLUMNS = "{{{col\nleft\n\nright\n\n}}}"
DOM = '<div data-type="NodeParagraph" class="p"><div contenteditable="true">%s</div></div>'


@pytest.fixture
def ids(world):
    return lambda parent: [block["id"] for block in world.blocks(parent)]


@pytest.fixture
def note(world, ids):
    """Makes a note, and gives its ID followed by those of its blocks."""

    def make(markdown, path="/NB/A"):
        id = world.note(path, markdown)
        return [id, *ids(id)]

    return make


def kinds(world, id):
    return [block["type"] for block in world.blocks(id)]


def test_insert_keeps_every_block_in_order_and_returns_every_id(world, mcp, note, ids):
    doc, last = note("last")
    result = mcp("block.insert", dataType="markdown", data="### A\n\np\n\n#### B\n\nq", nextID=last)
    assert world.texts(doc) == ["### A", "p", "#### B", "q", "last"]
    assert [*result["ids"], last] == ids(doc)
    assert result["id"] == result["ids"][0]
    mcp("block.insert", dataType="markdown", data="x\n\ny", previousID=last)
    mcp("block.insert", dataType="markdown", data="top", parentID=doc)
    assert world.texts(doc) == ["top", "### A", "p", "#### B", "q", "last", "x", "y"]


def test_of_several_anchors_next_wins_over_previous_and_that_over_parent(world, mcp, note):
    doc, a, b = note("a\n\nb")
    other, elsewhere = note("elsewhere", "/NB/B")
    mcp("block.insert", dataType="markdown", data="1", nextID=a, previousID=elsewhere, parentID=other)
    mcp("block.insert", dataType="markdown", data="2", nextID="", previousID=b, parentID=other)
    assert (world.texts(doc), world.texts(other)) == (["1", "a", "b", "2"], ["elsewhere"])


def test_insert_beside_a_list_item_keeps_the_list_well_formed(world, mcp, note, ids):
    _, bullets, _, numbers = note("- a\n- d\n\ngap\n\n1. one\n2. three")
    a, d = ids(bullets)
    new = mcp("block.insert", dataType="markdown", data="- b\n- c", previousID=a)["ids"]
    assert ids(bullets) == [a, *new, d]
    mcp("block.insert", dataType="markdown", data="plain", nextID=a)
    appended = mcp("block.append", dataType="markdown", data="- e\n- f", parentID=bullets)["ids"]
    assert world.texts(bullets) == ["- plain", "- a", "- b", "- c", "- d", "- e", "- f"]
    assert set(kinds(world, bullets)) == {"i"}
    assert ids(bullets)[-2:] == appended
    mcp("block.insert", dataType="markdown", data="- two", previousID=ids(numbers)[0])
    assert world.texts(numbers) == ["1. one", "2. two", "3. three"]


def test_insert_into_a_super_block_and_a_task_keeps_all_blocks_in_order(world, mcp, note, ids):
    _, columns, tasks = note(f"{COLUMNS}\n\n- [x] task")
    (task,) = ids(tasks)
    mcp("block.insert", dataType="markdown", data="one\n\ntwo", parentID=columns)
    mcp("block.append", dataType="markdown", data="three\n\nfour", parentID=columns)
    assert world.texts(columns) == ["one", "two", "left", "right", "three", "four"]
    assert world.kramdown(columns).startswith("{{{col\n")
    mcp("block.insert", dataType="markdown", data="one\n\ntwo", parentID=task)
    mcp("block.append", dataType="markdown", data="three\n\nfour", parentID=task)
    assert world.texts(task) == ["one", "two", "task", "three", "four"]
    assert world.texts(tasks)[0].startswith("- [X] one")


def test_insert_after_a_folded_heading_lands_right_after_it(world, mcp, note):
    doc, heading, *_ = note("## A\n\nbody\n\n## B\n\nlast")
    world.api("block/foldBlock", id=heading)
    mcp("block.insert", dataType="markdown", data="one\n\ntwo", previousID=heading)
    mcp("block.append", dataType="markdown", data="end", parentID=heading)
    assert world.texts(doc) == ["## A", "one", "two", "body", "end", "## B", "last"]
    assert world.attrs(heading)["fold"] == "1"


def test_append_and_prepend_take_a_section_and_refuse_a_paragraph(world, mcp, note):
    doc, a, body, *_ = note("## A\n\nbody\n\n## B\n\nlast")
    for text in ("one", "two"):
        mcp("block.append", dataType="markdown", data=text, parentID=a)
    mcp("block.prepend", dataType="markdown", data="zero", parentID="/NB/A#A")
    mcp("block.prepend", dataType="markdown", data="top\n\nsecond", parentID=doc)
    for action in ("block.append", "block.prepend", "block.insert"):
        assert "cannot hold blocks" in mcp.fails(action, dataType="markdown", data="x", parentID=body)
    assert world.texts(doc) == ["top", "second", "## A", "zero", "body", "one", "two", "## B", "last"]


@pytest.mark.parametrize("action", ["append", "prepend"])
def test_an_empty_note_keeps_no_blank_paragraph(world, mcp, note, ids, action):
    doc, _ = note("")
    assert mcp(f"block.{action}", dataType="markdown", data="a\n\nb", parentID=doc)["ids"] == ids(doc)
    assert world.texts(doc) == ["a", "b"]


@pytest.mark.parametrize(("reader", "kind"), [("get_kramdown", "markdown"), ("dom", "dom")])
def test_what_was_read_can_be_inserted_again_under_new_ids(world, mcp, note, reader, kind):
    source, *_ = note('**bold** text\n{: custom-k="v"}\n\n- [x] a\n  - b\n\n```py\nx < 1\n```')
    target, _ = note("start", "/NB/B")
    text = mcp(f"block.{reader}", id=source)["text"]
    first = mcp("block.append", dataType=kind, data=text, parentID=target)["id"]
    assert world.texts(target) == ["start", *world.texts(source)]
    assert set(re.findall(ID, world.kramdown(source))).isdisjoint(re.findall(ID, world.kramdown(target)))
    assert world.attrs(first)["custom-k"] == "v"


@pytest.mark.parametrize(("reader", "kind"), [("get_kramdown", "markdown"), ("dom", "dom")])
def test_what_was_read_can_be_edited_and_written_back(world, mcp, note, reader, kind):
    doc, items, _ = note('- teh **a**{: style="color: red;"}\n  {: custom-k="v"}\n- [ ] b\n\nend')[:3]
    before = world.kramdown(doc)
    for id, old, new in ((items, "teh", "the"), (doc, "end", "stop")):
        mcp("block.update", dataType=kind, id=id, data=mcp(f"block.{reader}", id=id)["text"].replace(old, new))
        before = before.replace(old, new)
        assert world.kramdown(doc) == before


def test_handwritten_dom_and_attribute_lines_are_taken(world, mcp, note):
    doc, a = note("a")
    mcp("block.update", dataType="dom", id=a, data=DOM % '1 &lt; <span data-type="strong">2</span>')
    new = mcp("block.append", dataType="markdown", parentID=doc, data='b\n{: name="bee" custom-k="v"}\n{: type="doc"}')
    assert world.blocks(doc)[0]["content"] == "1 < 2"
    assert world.texts(doc)[0].endswith("**2**")
    assert world.texts(doc)[1:] == ["b"]
    assert world.attrs(new["id"]).items() >= {"name": "bee", "custom-k": "v"}.items()


def test_update_keeps_every_block_and_the_attributes(world, mcp, note, ids):
    doc, a, end = note("a\n\nend")
    attrs = {"name": "n", "alias": "al", "memo": 'say "hi"\n{x}', "bookmark": "b", "custom-k": "<v>"}
    world.api("attr/setBlockAttrs", id=a, attrs=attrs)
    result = mcp("block.update", dataType="markdown", id=a, data="## Title\n\n- x\n- y\n\ntext")
    assert world.texts(doc) == ["## Title", "- x\n- y", "text", "end"]
    assert ids(doc) == [a, *result["inserted_ids"], end]
    assert world.attrs(a).items() >= attrs.items()


@pytest.mark.parametrize("text", ["- x\n- y", "> quote", "```py\nx\n```", "$$\nx\n$$", "---", ""])
def test_a_block_keeps_its_id_when_it_changes_type_and_back(world, mcp, note, ids, text):
    doc, *blocks = note('x\n{: custom-k="v"}\n\nend')
    for data in (text, "x"):
        mcp("block.update", dataType="markdown", id=blocks[0], data=data)
        assert (world.texts(doc), ids(doc)) == ([data, "end"], blocks)
        assert world.attrs(blocks[0])["custom-k"] == "v"


def test_update_of_a_list_item_keeps_it_an_item(world, mcp, note, ids):
    _, items, _, tasks = note("- a\n- z\n\ngap\n\n- [x] done")
    a, z = ids(items)
    added = mcp("block.update", dataType="markdown", id=a, data="- b\n- c")["inserted_ids"]
    mcp("block.update", dataType="markdown", id=z, data="plain")
    assert (world.texts(items), ids(items)) == (["- b", "- c", "- plain"], [a, *added, z])
    mcp("block.update", dataType="markdown", id=ids(tasks)[0], data="still done")
    assert world.texts(tasks) == ["- [X] still done"]


def test_update_of_a_folded_heading_keeps_the_fold_and_the_section(world, mcp, note):
    doc, heading, *_ = note("## A\n\nbody\n\n## B")
    world.api("block/foldBlock", id=heading)
    mcp("block.update", dataType="markdown", id=heading, data="## New\n\nlead")
    assert world.texts(doc) == ["## New", "lead", "body", "## B"]
    assert world.attrs(heading)["fold"] == "1"


def test_update_of_a_container_or_a_note_keeps_children_and_their_database_rows(world, mcp, note, ids):
    doc, quote, end = note("> one\n>\n> two\n\nend")
    one, two = ids(quote)
    world.note("/NB/Table")
    columns = [{"name": "Name", "type": "text"}]
    database = mcp("av.create", path="/NB/Table", name="T", columns=columns, rows=[{"$note": two}])["avID"]
    mcp("block.update", dataType="markdown", id=quote, data="> one more\n>\n> two")
    mcp("block.update", dataType="markdown", id=doc, data="top\n\n> one more\n>\n> two\n\nend")
    assert world.texts(doc)[0] == "top"
    assert (ids(doc)[1:], ids(quote), world.texts(quote)) == ([quote, end], [one, two], ["one more", "two"])
    assert "document remove" in mcp.fails("block.delete", id=doc)
    assert [row["$note"] for row in world.table(database)] == [two]
    assert ids(doc)[1:] == [quote, end]


def test_batches_work_across_notes_and_write_all_or_nothing(world, mcp, note, ids):
    first, a = note('a\n{: custom-k="v"}')
    second, b = note("b", "/NB/B")
    anchors = [{"previousID": a}, {"previousID": a}, {"nextID": b}, {"nextID": b}, *[{"parentID": second}] * 2]
    blocks = [{"dataType": "markdown", "data": f"n{n}", **anchor} for n, anchor in enumerate(anchors)]
    new = mcp("block.batch_insert", blocks=blocks)["ids"]
    assert (ids(first), ids(second)) == ([a, *new[:2]], [*new[4:], *new[2:4], b])
    updates = [{"id": a, "dataType": "markdown", "data": "A\n\nA2"}, {"id": b, "dataType": "dom", "data": DOM % "B"}]
    assert UNKNOWN in mcp.fails("block.batch_update", blocks=[*updates, {"id": UNKNOWN, "data": "x"}])
    assert world.texts(first) == ["a", "n0", "n1"]
    assert mcp("block.batch_update", blocks=updates)["inserted_ids"] == [ids(first)[1]]
    assert (world.texts(first), world.texts(second)) == (["A", "A2", "n0", "n1"], ["n4", "n5", "n2", "n3", "B"])
    assert world.attrs(a)["custom-k"] == "v"


def test_a_deleted_block_is_absent_at_once(world, mcp, note, ids):
    doc, heading, body, items = note("## A\n\nbody\n\n- only")
    assert mcp("block.exists", id=heading)["exists"]
    mcp("block.delete", id=heading)
    assert not mcp("block.exists", id=heading)["exists"]
    assert not world.api("block/checkBlockExist", id=heading)
    assert heading in mcp.fails("block.delete", id=heading)
    mcp("block.delete", id=ids(items)[0])
    assert ids(doc) == [body]
    mcp("block.delete", id=body)
    assert world.texts(doc) == [""]


def test_deleting_a_folded_heading_leaves_its_section_in_sight(world, mcp, note):
    doc, heading, body, _ = note("## A\n\nbody\n\n## B")
    world.api("block/foldBlock", id=heading)
    mcp("block.delete", id=heading)
    assert world.texts(doc) == ["body", "## B"]
    shown = world.api("filetree/getDoc", id=doc)["content"]
    assert body in shown
    assert "fold=" not in shown


def test_move_within_a_note(world, mcp, note, ids):
    doc, a, b, quote, heading, body = note("a\n\nb\n\n> q\n\n## H\n\nbody")
    mcp("block.move", id=a, previousID=b)
    mcp("block.move", id=heading, parentID=doc)
    assert ids(doc) == [heading, b, a, quote, body]
    mcp("block.move", id=body, parentID=heading)
    mcp("block.move", id=b, parentID=quote)
    assert (ids(doc), world.texts(quote)) == ([heading, body, a, quote], ["b", "q"])
    for place in ({"previousID": quote}, {"previousID": b}, {"parentID": quote}, {"previousID": doc}, {}):
        assert "previousID" in mcp.fails("block.move", id=quote, **place)
    assert "cannot hold blocks" in mcp.fails("block.move", id=quote, parentID=a)
    assert "document move" in mcp.fails("block.move", id=doc, previousID=a)


def test_a_folded_heading_moves_with_its_section_and_a_block_lands_right_after_it(world, mcp, note, ids):
    doc, a, body, b, last = note("## A\n\nbody\n\n## B\n\nlast")
    world.api("block/foldBlock", id=a)
    mcp("block.move", id=a, previousID=last)
    assert ids(doc) == [b, last, a, body]
    mcp("block.move", id=last, previousID=a)
    assert ids(doc) == [b, a, last, body]
    other, start = note("start", "/NB/B")
    mcp("block.move", id=a, previousID=start)
    assert (ids(doc), ids(other)) == ([b], [start, a, last, body])
    assert world.attrs(a)["fold"] == "1"


def test_move_to_another_notebook_keeps_the_id_attributes_and_references(world, mcp, note, ids):
    source, block = note('only\n{: custom-k="v"}')
    target, start = note(f"(({block} 'only'))", "/Other/B")
    mcp("block.move", id=block, previousID=start)
    assert (world.texts(source), ids(target)) == ([""], [start, block])
    assert world.attrs(block)["custom-k"] == "v"
    assert world.api("block/getBlockInfo", id=block)["rootID"] == target
    assert world.sql(f"SELECT root_id FROM blocks WHERE id='{block}'") == [{"root_id": target}]
    assert world.sql("SELECT def_block_root_id AS note FROM refs") == [{"note": target}]


def test_move_in_and_out_of_lists_and_super_blocks(world, mcp, note, ids):
    doc, items, text, columns = note(f"- a\n- b\n\ntext\n\n{COLUMNS}")
    a, b = ids(items)
    mcp("block.move", id=a, previousID=b)
    mcp("block.move", id=text, previousID=b)
    assert (world.texts(items), kinds(world, items)) == (["- b", "- text", "- a"], ["i"] * 3)
    mcp("block.move", id=a, previousID=columns)
    assert kinds(world, doc) == ["l", "s", "l"]
    assert ids(ids(doc)[-1]) == [a]
    mcp("block.move", id=text, parentID=columns)
    assert world.texts(columns) == ["text", "left", "right"]
    assert world.texts(items)[0] == "- b"


def test_set_task_by_text_or_id_keeps_ids_and_attributes(world, mcp, note, ids):
    doc, tasks, _, plain = note("- [ ] Ship **it**\n  - [ ] Ship docs\n- [ ] Call\n- [ ] Call Bob\n\n## H\n\n- plain")
    ship = ids(tasks)[0]
    world.api("attr/setBlockAttrs", id=ship, attrs={"custom-k": "v"})
    before = world.kramdown(doc)
    assert "2 tasks" in mcp.fails("block.set_task", path="/NB/A", match=["ship"], done=True)
    assert "0 tasks" in mcp.fails("block.set_task", path="/NB/A", match=["Call", "nothing"], done=True)
    assert "0 tasks" in mcp.fails("block.set_task", path="/NB/A#H", match=["Call"], done=True)
    assert "not a task" in mcp.fails("block.set_task", ids=ids(plain), done=True)
    assert "ids, or path and match" in mcp.fails("block.set_task", path="/NB/A")
    assert mcp("block.set_task", path="/NB/A", match=["ship it", "Call"], done=True)["done"] == ["Ship it", "Call"]
    assert re.findall(r"\[(.)\]", world.texts(doc)[0]) == ["X", " ", "X", " "]
    assert mcp("block.set_task", ids=[ship], done=True)["unchanged"]
    mcp("block.set_task", ids=[ids(ship)[0], ids(tasks)[1]], done=False)
    assert world.kramdown(doc) == before


def test_attributes_are_set_read_and_removed(world, mcp, note):
    doc, a = note("a")
    value = 'x < y & "z"\n{中}'
    mcp("block.set_attrs", id=a, attrs={"Custom-K": value, "custom-n": 3, "memo": " padded ", "name": "n"})
    assert world.attrs(a).items() >= {"custom-k": value, "custom-n": "3", "memo": "padded", "name": "n"}.items()
    assert mcp("block.get_attrs", id=a)["attrs"] == world.attrs(a)
    mcp("block.set_attrs", id=a, attrs={"custom-k": "", "custom-n": None})
    assert set(world.attrs(a)) == {"id", "updated", "memo", "name"}
    for name in ("id", "title", "type", "custom_k", "1st", "custom-avs"):
        assert "Nothing was written" in mcp.fails("block.set_attrs", id=doc, attrs={"custom-ok": "1", name: "x"})
    assert "custom-ok" not in world.attrs(doc)
    assert mcp("block.get_attrs", id=doc)["attrs"] == world.attrs(doc)


def test_many_attributes_take_one_write_and_a_bad_item_stops_nothing(world, mcp, note):
    _, *blocks = note("\n\n".join(f"p{n}" for n in range(50)))
    items = [{"blockID": id, "attrs": {"custom-n": str(n)}} for n, id in enumerate([UNKNOWN, *blocks])]
    assert [row["status"] for row in mcp("block.set_attrs_many", items=items)["items"]] == ["error"] + ["ok"] * 50
    assert sum(endpoint.startswith(("attr/", "transactions")) for endpoint in mcp.endpoints) == 1
    stored = world.api("attr/batchGetBlockAttrs", ids=blocks)
    assert [int(stored[id]["custom-n"]) for id in blocks] == list(range(1, 51))


def test_fold_and_unfold(world, mcp, note, ids):
    doc, heading, body, _, items = note("## A\n\nbody\n\n## B\n\n- a\n  - b")
    for folded in (True, False):
        for id in (heading, ids(items)[0]):
            mcp("block.set_fold_state", id=id, folded=folded)
            assert ("fold" in world.attrs(id)) == folded
        assert (body in world.api("filetree/getDoc", id=doc)["content"]) != folded
    assert "not a block" in mcp.fails("block.set_fold_state", id=doc, folded=True)


def test_transfer_ref_repoints_some_references_or_all(world, mcp, note):
    _, old, new = note("old\n\nnew")
    doc, first, _ = note(f"(({old} 'old'))\n\n(({old} \"mine\"))", "/NB/B")
    mcp("block.transfer_ref", fromID=old, toID=new, refIDs=[first])
    assert world.texts(doc) == [f"(({new} 'new'))", f'(({old} "mine"))']
    mcp("block.transfer_ref", fromID=old, toID=new)
    assert world.texts(doc) == [f"(({new} 'new'))", f'(({new} "mine"))']
    assert world.sql("SELECT DISTINCT def_block_id AS id FROM refs") == [{"id": new}]


def test_the_daily_note_is_made_once_and_added_to(world, mcp):
    box = world.notebook("NB")
    mcp("block.append_daily_note", notebook=box, dataType="markdown", data="middle")
    mcp("block.prepend_daily_note", notebook=box, dataType="dom", data=DOM % "first")
    mcp("block.capture_task", notebook=box, text="- [ ] call")
    result = mcp("block.capture_task", text="write\nback")
    today = world.api("filetree/createDailyNote", notebook=box)["id"]
    assert (result["daily_note_id"], result["task"]) == (today, "write back")
    assert world.texts(today) == ["first", "middle", "- [ ] call\n- [ ] write back"]
    assert "no text" in mcp.fails("block.capture_task", text=" ")


def test_reads_of_a_block_agree_with_the_kernel(world, mcp, note, ids):
    doc, heading, text, items, _ = note("## H\n\nsome **bold** [link](https://example.com)\n\n- item\n\n## Next")
    (item,) = ids(items)
    (inner,) = ids(item)
    assert mcp("block.get_kramdown", id=item)["text"].count(inner) == 1
    assert mcp("block.dom", id=heading)["text"] == world.api("block/getBlockDOM", id=heading)["dom"]
    block = mcp("block.get", id=text)
    assert (block["content"], block["markdown"], block["root_id"]) == ("some bold link", world.texts(doc)[1], doc)
    info, raw = mcp("block.info", id=inner), world.api("block/getBlockInfo", id=inner)
    assert (info["rootID"], info["rootTitle"], info["notebook"]) == (doc, "A", raw["box"])
    assert info["storagePath"] == raw["path"]
    assert [row["id"] for row in mcp("block.breadcrumb", id=inner)["breadcrumb"]] == [doc, heading, item, inner]
    trail = mcp("block.breadcrumb", id=inner, excludeTypes=["NodeParagraph", "h"])["breadcrumb"]
    assert [row["name"] for row in trail] == ["/NB/A", "item"]
    counts = mcp("block.word_count", ids=[text, item])
    assert counts == world.api("block/getBlocksWordCount", ids=[text, item])["stat"]
    assert (counts["wordCount"], counts["linkCount"]) == (4, 1)
    assert mcp("block.word_count", ids=[doc])["wordCount"] == 6
    assert [row["id"] for row in mcp("block.get_children", id=heading)["children"]] == [text, items] == ids(heading)


def test_children_come_in_pages_of_50(mcp, note):
    doc, *blocks = note("\n\n".join(f"p{n}" for n in range(60)))
    first = mcp("block.get_children", id=doc)
    second = mcp("block.get_children", id=doc, **first["next"])
    assert (first["total"], len(first["children"]), second["next"]) == (60, 50, None)
    assert [row["id"] for row in first["children"] + second["children"]] == blocks
    assert mcp("block.get_children", id=doc, page=4, pageSize=2)["children"][0]["content"] == "p6"
    assert "page counts from 1" in mcp.fails("block.get_children", id=doc, page=0)


def test_doc_info_counts_child_notes_and_references(world, mcp, note):
    doc, block = note("text")
    child, citing = note(f"(({doc} 'A'))", "/NB/A/B")
    info = mcp("block.doc_info", id=block)
    raw = world.api("block/getDocInfo", id=doc)
    assert (info["name"], info["subFileCount"], info["refIDs"], info["ial"]) == ("A", 1, [citing], raw["ial"])
    notes = mcp("block.docs_info", ids=[doc, child], refCount=True, av=True)["notes"]
    assert [(row["id"], row["refCount"]) for row in notes] == [(doc, 1), (child, 0)]


def test_recent_blocks_are_the_newest_grouped_by_note(world, mcp):
    for name, days in (("A", (1, 4, 2)), ("B", (3,))):
        lines = (f'day {n}\n{{: id="2020010{n}000000-abcdefg" updated="2020010{n}000000"}}' for n in days)
        world.note(f"/NB/{name}", "\n\n".join(lines))
    assert [row["content"] for row in mcp("block.recent_updated", count=3)["blocks"]] == ["day 4", "day 2", "day 3"]
    assert mcp("block.recent_updated")["count"] == 4


def test_bad_input_is_refused_and_writes_nothing(world, mcp, note):
    doc, a = note("a")
    before = world.data_files()
    for action, arguments, hint in [
        ("insert", {"data": "x"}, "nextID or previousID"),
        ("insert", {"data": "x", "previousID": doc}, "parentID"),
        ("insert", {"data": "x", "nextID": UNKNOWN}, UNKNOWN),
        ("insert", {"data": " \n", "nextID": a}, "no text"),
        ("append", {"data": "x", "parentID": doc, "dataType": "html"}, "markdown, dom"),
        ("update", {"data": "x", "id": UNKNOWN}, UNKNOWN),
        ("update", {"id": a}, "Missing argument: data"),
        ("update", {"data": "plain text", "id": a, "dataType": "dom"}, "Send Markdown"),
        ("update", {"data": "<p>web page</p>", "id": a, "dataType": "dom"}, "Send Markdown"),
        ("batch_insert", {"blocks": [{"data": "x", "previousID": a}, {"data": "y"}]}, "nextID or previousID"),
        ("set_attrs", {"id": a, "attrs": ["x"]}, "object"),
        ("move", {"id": a, "previousID": UNKNOWN}, UNKNOWN),
        *((read, {"id": UNKNOWN}, UNKNOWN) for read in ("get_kramdown", "dom", "get_attrs", "get_children", "info")),
    ]:
        assert hint in mcp.fails(f"block.{action}", **arguments)
    assert world.data_files() == before


def test_a_section_addressed_by_its_heading_moves_whole(world, mcp, note, ids):
    doc, a, body, b, last = note("## A\n\nbody\n\n## B\n\nlast", "/NB/From")
    other, start = note("start", "/NB/To")
    mcp("block.move", id="/NB/From#A", previousID=start)
    assert (ids(doc), ids(other)) == ([b, last], [start, a, body])


def test_ticking_a_task_with_another_sign_gives_it_an_x(world, mcp):
    world.note("/NB/A", "- [/] doing")
    mcp("block.set_task", path="/NB/A", match=["doing"])
    assert world.texts("/NB/A") == ["- [X] doing"]
