"""The document tool."""

import json
import re

import pytest

import siyuan_mcp
from rig.world import ID

UNKNOWN = "20200101000000-abcdefg"


def stored(world, id):
    """A note's notebook and storage path."""
    return world.api("filetree/getPathByID", id=id)


def full_path(world, id):
    return "/" + world.api("filetree/getFullHPathByID", id=id)


def add_database(world, mcp, path, bound):
    """A database at the end of a note, with one row that is bound to a block."""
    columns = [{"name": "Name", "type": "text"}]
    return mcp("av.create", path=path, name="T", columns=columns, rows=[{"$note": bound}])["avID"]


def test_create_makes_missing_parents_once_and_never_a_twin(world, mcp):
    box = world.notebook("NB")
    id = mcp("document.create", notebook=box, path="/A/B/C", markdown="# C\n\n- one\n\ntwo", icon="📔")["id"]
    mcp("document.create", notebook=box, path="/A/B/D", markdown="")
    assert (world.id("/NB/A/B/C"), world.texts(id), world.attrs(id)["icon"]) == (id, ["- one", "two"], "1f4d4")
    assert (world.titles("/NB"), sorted(world.titles("/NB/A/B"))) == (["A"], ["C", "D"])
    assert id in mcp.fails("document.create", notebook=box, path="/A/B/C", markdown="again")
    assert world.sql(f"SELECT DISTINCT hpath FROM blocks WHERE root_id='{id}'") == [{"hpath": "/A/B/C"}]


def test_titles_are_cleaned_as_the_kernel_cleans_them(world, mcp):
    box, title = world.notebook("NB"), 'R&D <"a"> {b} 中'
    forms = [f"/{title}/", f"{title}", f"/ {title}\u200b ", "/" + title.replace(" ", "\xa0")]
    results = [mcp("document.get_or_create", notebook=box, path=form, markdown=f"v{n}") for n, form in enumerate(forms)]
    assert [result["was_created"] for result in results] == [True, False, False, False]
    assert world.titles("/NB") == [title]
    assert world.texts(f"/NB/{title}") == ["v0"]
    assert mcp("document.get_or_create", path=f"/NB/{title}", markdown="new", updateIfExists=True)["was_updated"]
    assert world.texts(f"/NB/{title}") == ["new"]


def test_a_parent_is_the_same_by_id_title_and_storage_path(world, mcp):
    parent, box = world.note("/NB/Top/Parent"), world.notebook("NB")
    storage = stored(world, parent)["path"]
    for n, form in enumerate([parent, "/Top/Parent", storage, storage.removesuffix(".sy")]):
        made = mcp("document.create", notebook=box, path=f"{form}/C{n}", markdown="")["id"]
        empty = mcp("document.create_empty", notebook=box, path=form, title=f"E{n}")["id"]
        assert (made, empty) == (world.id(f"/NB/Top/Parent/C{n}"), world.id(f"/NB/Top/Parent/E{n}"))
    assert (world.titles("/NB"), world.titles("/NB/Top")) == (["Top"], ["Parent"])


def test_create_empty_takes_a_new_id_and_an_order(world, mcp):
    first, second, box = world.note("/NB/A"), world.note("/NB/B"), world.notebook("NB")
    new = siyuan_mcp.new_id()
    order = [f"/{id}.sy" for id in (first, new, second)]
    mcp("document.create_empty", notebook=box, path=order[1], title="New", markdown="text", sorts=order)
    assert (world.id("/NB/New"), world.texts(new), world.titles("/NB")) == (new, ["text"], ["A", "New", "B"])
    assert world.texts(mcp("document.create_empty", notebook=box, path="/", title="Top")["id"]) == [""]
    mcp.fails("document.create_empty", notebook=box, path=f"/{first}/{new}.sy", title="Same ID")
    assert world.titles("/NB/A") == []


def test_create_many_gives_a_status_each_and_lets_the_notes_link_to_each_other(world, mcp):
    world.note("/NB/Taken", "old")
    documents = [
        {"path": "/NB/P/Child", "markdown": "see [[/NB/P]]", "tags": ["a", "b/c"]},
        {"path": "/NB/Taken", "markdown": "new"},
        {"path": "/NB/P", "markdown": "parent"},
        {"path": "/Nope/X"},
        {"path": "/NB/Gap/Broken", "markdown": "[[/NB/Nowhere]]"},
        {"path": "/NB/P"},
    ]
    rows = mcp("document.create_many", documents=documents)["documents"]
    assert [row["status"] for row in rows] == ["ok", "error", "ok", "error", "error", "error"]
    child, parent = world.id("/NB/P/Child"), world.id("/NB/P")
    assert (rows[0]["block_id"], rows[2]["block_id"]) == (child, parent)
    assert (world.texts(child), world.attrs(child)["tags"]) == ([f"see (({parent} 'P'))"], "a,b/c")
    assert (world.texts(parent), world.texts("/NB/Taken")) == (["parent"], ["old"])
    assert world.sql("SELECT def_block_id AS id FROM refs") == [{"id": parent}]
    assert sorted(world.titles("/NB")) == ["P", "Taken"]


def test_50_notes_are_created_in_one_transaction_and_indexed_once(world, mcp):
    world.notebook("NB")
    mcp("document.create_many", documents=[{"path": f"/NB/N{n}", "markdown": f"a{n}\n\n- b{n}"} for n in range(50)])
    assert mcp.endpoints.count("transactions") == 1
    assert sorted(world.titles("/NB")) == sorted(f"N{n}" for n in range(50))
    rows = world.sql("SELECT hpath, content FROM blocks WHERE type='p' AND root_id != box LIMIT 999")
    expected = [(f"/N{n}", f"{letter}{n}") for n in range(50) for letter in "ab"]
    assert sorted((row["hpath"], row["content"]) for row in rows) == sorted(expected)


def test_sections_are_replaced_created_and_extended(world, mcp):
    id = world.note("/NB/A", "## One\n\nold\n\n### Sub\n\ndeep\n\n## Two\n\n- a")
    heading = world.blocks(id)[0]["id"]
    replaced = mcp("document.upsert_section", id=id, heading="one", markdown="new")
    assert (replaced["action"], replaced["heading_id"]) == ("replaced", heading)
    assert mcp("document.upsert_section", id=id, heading="Three", markdown="c", level=1)["action"] == "created"
    mcp("document.append_to_section", id=id, heading="Two", markdown="- b\n\nend")
    assert "Four" in mcp.fails("document.append_to_section", id=id, heading="Four", markdown="x")
    assert world.texts(id) == ["## One", "new", "## Two", "- a\n- b", "end", "# Three", "c"]


def test_set_tags_adds_and_removes_the_notes_own_tags(world, mcp):
    id = world.note("/NB/A", "#inline#", tags="old,kept")
    result = mcp("document.set_tags", path="/NB/A", add=["#new#", "工作/计划", "kept"], remove=["OLD", "inline"])
    assert result["tags"] == world.attrs(id)["tags"].split(",") == ["kept", "new", "工作/计划"]
    assert world.texts(id) == ["#inline#"]
    assert "#new#" in world.sql(f"SELECT tag FROM blocks WHERE id='{id}'")[0]["tag"]
    assert "not a tag" in mcp.fails("document.set_tags", path=id, add=["a*b"])
    mcp("document.set_tags", path=id, remove=result["tags"])
    assert "tags" not in world.attrs(id)


def test_split_makes_a_child_of_each_section(world, mcp):
    id = world.note("/NB/A", "intro\n\n## In/Out\n\na\n\n### Sub\n\nb\n\n## Twin\n\n## Twin\n\nc\n\n# Stays\n\nend")
    before = [block["id"] for block in world.blocks(id)]
    world.api("block/foldBlock", id=before[1])
    assert "Its levels: 1, 2, 3" in mcp.fails("document.split", path="/NB/A", level=4)
    children = mcp("document.split", path="/NB/A", level=2)["children"]
    assert children == world.titles("/NB/A") == ["In-Out", "Twin", "Twin (2)"]
    assert [block["id"] for title in children for block in world.blocks(f"/NB/A/{title}")] == before[1:8]
    assert world.texts(id) == ["intro", "# Stays", "end"]


def test_a_long_split_keeps_references_and_database_rows_and_can_be_undone(world, mcp):
    id = world.note("/NB/A", "\n\n".join(f"## {h}\n\n" + "\n\n".join(f"{h}{n}" for n in range(40)) for h in "XY"))
    bound = world.blocks(id)[5]["id"]
    world.note("/NB/Citing", f"(({bound} 'X4'))")
    database = add_database(world, mcp, "/NB/A", bound)
    blocks, before = [block["id"] for block in world.blocks(id)], world.state()
    undo = mcp("document.split", path="/NB/A", level=2)["undo"]
    assert [block["id"] for title in "XY" for block in world.blocks(f"/NB/A/{title}")] == blocks
    assert world.texts(id) == [""]
    assert world.table(database) == before[database]
    assert world.attrs(bound)["custom-avs"] == database
    assert world.api("av/getMirrorDatabaseBlocks", avID=database)["refDefs"][0]["refID"] == blocks[-1]
    assert world.sql("SELECT def_block_root_id AS id FROM refs") == [{"id": world.id("/NB/A/X")}]
    counts = world.sql("SELECT hpath, count(*) AS n FROM blocks WHERE hpath LIKE '/A/%' GROUP BY 1 ORDER BY 1")
    assert [row["n"] for row in counts] == [42, 43]
    mcp("history.undo", id=undo)
    assert world.state() == before
    assert all(world.api("block/checkBlocksExist", ids=blocks).values())


def test_rename_by_id_or_storage_path(world, mcp):
    child = world.note("/NB/A/Child")
    id = world.id("/NB/A")
    assert mcp("document.rename", id=id, title="R&D <新>")["path"] == full_path(world, id) == "/NB/R&D <新>"
    mcp("document.rename", **stored(world, child), title="child")
    assert full_path(world, child) == "/NB/R&D <新>/child"


def test_move_by_ids_or_storage_paths(world, mcp):
    a, b, target, child = (world.note(f"/NB/{name}") for name in ("A", "B", "Target", "A/Child"))
    other = world.notebook("Other")
    assert mcp("document.move", fromIDs=[a, b], toID=target)["paths"] == ["/NB/Target/A", "/NB/Target/B"]
    assert full_path(world, child) == "/NB/Target/A/Child"
    mcp("document.move", fromPaths=[stored(world, a)["path"]], toNotebook=other, toPath="/")
    mcp("document.move", fromPaths=[stored(world, b)["path"]], toNotebook=other, toPath=f"/{a}.sy")
    mcp("document.move", fromIDs=[target], toID=other, newTitle="Renamed")
    assert [full_path(world, id) for id in (child, b, target)] == ["/Other/A/Child", "/Other/A/B", "/Other/Renamed"]
    mcp("document.move", fromIDs=[a, child], toID=world.notebook("NB"))
    assert [full_path(world, id) for id in (child, b)] == ["/NB/Child", "/NB/A/B"]


def test_a_removed_note_is_absent_at_once_with_those_below_it(world, mcp):
    a, child, b, c, inner, d = (world.note(f"/NB/{name}", "text") for name in ("A", "A/In", "B", "C", "C/In", "D"))
    world.note("/NB/Kept")
    assert "not empty" in mcp.fails("document.remove", id=b, requireEmpty=True)
    assert mcp.confirmed("document.remove", id=a)["removed"] == 2
    assert not mcp("block.exists", id=child)["exists"]
    assert not mcp("document.exists", notebook="NB", path="/A")["exists"]
    assert mcp("document.search_docs", notebook="NB", query="In")["total"] == 1
    mcp.confirmed("document.remove", **stored(world, b))
    assert (
        mcp.confirmed("document.remove_batch", paths=[stored(world, id)["path"] for id in (c, inner, d)])["removed"]
        == 3
    )
    assert world.titles("/NB") == ["Kept"]
    assert not any(world.api("block/checkBlocksExist", ids=[a, child, b, c, inner, d]).values())


def test_a_duplicate_has_new_ids_no_children_and_the_same_database(world, mcp):
    id = world.note("/NB/A", '## H\n\n- [x] **a**{: style="color: red;"}\n\ntext\n{: custom-k="v"}', tags="t")
    world.note("/NB/A/Child")
    bound = world.blocks(id)[0]["id"]
    database = add_database(world, mcp, "/NB/A", bound)
    copy = mcp("document.duplicate", id=id)["id"]
    assert mcp("document.duplicate", id=id)["path"] == "/NB/A (copy 2)"
    assert (world.id("/NB/A (copy)"), world.titles("/NB/A (copy)"), world.attrs(copy)["tags"]) == (copy, [], "t")
    assert world.texts(copy) == world.texts(id)
    assert world.attrs(world.blocks(copy)[2]["id"])["custom-k"] == "v"
    assert "custom-avs" not in world.attrs(world.blocks(copy)[0]["id"])
    own_ids = (set(re.findall(rf' id="({ID})', world.kramdown(each))) for each in (id, copy))
    assert not set.intersection(*own_ids)
    assert [row["$note"] for row in world.table(database)] == [bound]


def test_a_section_becomes_a_note_with_the_id_of_its_heading(world, mcp):
    id = world.note("/NB/A", "## One\n\na\n\n## Two\n\nb\n\n## Three\n\nc\n\n## Four")
    one, text, two, _, three, *_ = (block["id"] for block in world.blocks(id))
    box = world.notebook("NB")
    assert "must be a heading" in mcp.fails("document.heading_to_doc", headingID=text, targetNotebook=box)
    mcp("document.heading_to_doc", headingID=one, targetNotebook=box, targetPath=f"/{id}.sy")
    mcp("document.heading_to_doc", headingID=two, targetNotebook=world.notebook("Other"))
    result = mcp("document.heading_to_doc", headingID=three, targetNotebook=box, previousPath=f"/{id}/{one}.sy")
    assert [full_path(world, each) for each in (one, two, three)] == ["/NB/A/One", "/Other/Two", result["path"]]
    assert (world.titles("/NB/A"), world.texts(id)) == (["One", "Three"], ["## Four"])
    assert world.blocks(one)[0]["id"] == text


def test_a_note_becomes_a_section_beside_a_block_or_at_the_end_of_a_note(world, mcp):
    target = world.note("/NB/Target", "middle")
    block = world.blocks(target)[0]["id"]
    a, b, c = (world.note(f"/NB/{name}", name.lower()) for name in "ABC")
    world.note("/NB/Parent/Child")
    assert "notes below it" in mcp.fails("document.doc_to_heading", srcID=world.id("/NB/Parent"), targetID=block)
    assert "another note" in mcp.fails("document.doc_to_heading", srcID=target, targetID=block)
    mcp.confirmed("document.doc_to_heading", srcID=a, targetID=block, after=True)
    mcp.confirmed("document.doc_to_heading", srcID=b, targetID=block)
    mcp.confirmed("document.doc_to_heading", srcID=c, targetID=target, after=False)
    blocks = world.blocks(target)
    assert [each["content"] for each in blocks] == ["B", "b", "middle", "A", "a", "C", "c"]
    assert [each["id"] for each in blocks if each["type"] == "h"] == [b, a, c]
    assert sorted(world.titles("/NB")) == ["Parent", "Target"]


def test_icon_and_cover_are_set_and_cleared(world, mcp):
    id = world.note("/NB/A")
    world.put_file("/data/assets/c.png", b"image")
    for given, icon in (("1f4d4", "1f4d4"), ("❤️", "2764-fe0f"), ("", None)):
        mcp("document.set_icon", id=id, icon=given)
        assert world.attrs(id).get("icon") == icon
    for source in ("assets/c.png", "/assets/c.png", "https://example.com/c.png?a=1&b=2"):
        mcp("document.set_cover", id=id, source=source)
        assert world.attrs(id)["title-img"] == f'background-image:url("{source.lstrip("/")}")'
    mcp("document.set_cover", id=id)
    assert "title-img" not in world.attrs(id)


def test_the_daily_note_is_the_one_that_siyuan_uses(world, mcp):
    box = world.notebook("NB")
    id = mcp("document.create_daily_note", notebook=box, app="any")["id"]
    assert id == world.api("filetree/createDailyNote", notebook=box)["id"] == mcp("document.create_daily_note")["id"]
    world.put_file("/data/templates/day.md", b"## Log of .action{.title}")
    world.api("notebook/setNotebookConf", notebook=box, conf={"dailyNoteTemplatePath": "/day.md"})
    leap = mcp("document.create_daily_note", notebook=box, date="2024-02-29")["id"]
    assert full_path(world, leap) == "/NB/daily note/2024/02/2024-02-29"
    assert (world.attrs(leap)["custom-dailynote-20240229"], world.texts(leap)) == ("20240229", ["## Log of 2024-02-29"])
    assert "Nothing was written" in mcp.fails("document.create_daily_note", notebook=box, date="2023-02-29")


def test_paths_and_ids_convert_both_ways(world, mcp):
    id, box = world.note("/NB/A/B", "text"), world.notebook("NB")
    where = stored(world, id)
    assert mcp("document.get_path", id=id) == mcp("document.get_path", id=world.blocks(id)[0]["id"]) == where
    assert (
        mcp("document.get_hpath", id=id)
        == mcp("document.get_hpath", **where)
        == {"hpath": "/A/B", "fullPath": "/NB/A/B"}
    )
    assert mcp("document.exists", notebook=box, path="/A/B") == {"exists": True, "block_id": id, "hpath": "/A/B"}
    twin = world.note("/NB/A/B")
    assert sorted(mcp("document.get_ids", path="/A/B", notebook=box)["ids"]) == sorted([id, twin])
    assert mcp("document.get_ids", path="/A/Missing", notebook=box)["ids"] == []


def test_listings_show_the_notes_but_not_the_notebooks_own(world, mcp):
    deep, box = world.note("/NB/Plan/Q1 plan/C/D"), world.notebook("NB")
    world.note("/Other/Plan")
    plan, quarter = world.id("/NB/Plan"), world.id("/NB/Plan/Q1 plan")
    child = {"name": "Q1 plan", "id": quarter, "path": stored(world, quarter)["path"], "children": 1}
    assert mcp("document.get_child_docs", id=plan)["notes"] == [child]
    assert mcp("document.get_child_docs", id=deep)["notes"] == []
    tree = mcp("document.list_tree", notebook=box, path="/", maxDepth=2)["tree"]
    assert tree == [{"name": "Plan", "id": plan, "children": [{"name": "Q1 plan", "id": quarter, "childCount": 1}]}]
    assert deep not in json.dumps(mcp("document.list_tree", notebook=box, path="/")["tree"])
    assert deep in json.dumps(mcp("document.list_tree", notebook=box, path=f"/{plan}.sy")["tree"])
    assert mcp("document.list_tree", **stored(world, deep))["tree"] == []

    def found(action, **arguments):
        return sorted(row["path"] for row in mcp(f"document.{action}", **arguments)["notes"])

    assert found("search_docs", notebook=box, query="PLAN") == ["/NB/Plan", "/NB/Plan/Q1 plan"]
    assert found("search_docs", notebook=box, query="plan q1") == ["/NB/Plan/Q1 plan"]
    assert found("search_docs", notebook=box, query="plan", path=child["path"]) == ["/NB/Plan/Q1 plan"]
    assert found("search_docs", notebook=box, query="%") == found("search_docs", notebook=box, query="NB") == []
    assert len(found("list")) == 5
    assert found("list", notebook="Other", titleContains="pla") == ["/Other/Plan"]


def test_a_note_reads_as_pages_blocks_an_outline_and_a_summary(world, mcp):
    text = f"# Top\n\n{'word ' * 1_700}end\n\n### Deep & **bold**\n\n- item\n\n## Last"
    id = world.note("/NB/A", text)
    blocks = [block["id"] for block in world.blocks(id)]
    first = mcp("document.get_doc", id=id, mode="markdown")
    assert len(first["text"]) == 8_000
    assert first["text"] + mcp("document.get_doc", id=id, **first["next"])["text"] == text
    assert mcp("document.get_doc", id=id, page=2, pageSize=2)["text"] == "To"
    html = mcp("document.get_doc", id=id, mode="html", size=102_400, pageSize=20_000)["text"]
    assert all(f'data-node-id="{block}"' in html for block in blocks)
    assert [row["id"] for row in mcp("document.get_child_blocks", id=id)["children"]] == blocks
    headings = [(row["id"], row["level"], row["content"]) for row in mcp("document.outline", id=id)["headings"]]
    assert headings == [(blocks[0], "h1", "Top"), (blocks[2], "h3", "Deep & bold"), (blocks[4], "h2", "Last")]
    summary = mcp("document.summary", id=id, firstNBlocks=1, previewChars=11)
    assert (summary["title"], summary["child_count"], summary["content_preview"]) == ("A", 5, text[:11])
    assert summary["first_blocks"] == [{"id": blocks[0], "type": "h", "content": "Top"}]


@pytest.mark.parametrize("target", ["block", "notebook"])
def test_only_the_id_of_a_note_renames_moves_or_removes_one(world, target):
    note, other = world.note("/NB/A", "text"), world.note("/NB/B")
    id = world.blocks(note)[0]["id"] if target == "block" else world.notebook("NB")
    server, before = world.server(SIYUAN_CONFIRM="off"), world.state()
    for action, arguments in [
        ("remove", {"id": id}),
        ("remove_batch", {"paths": [other, id]}),
        ("rename", {"id": id, "title": "New"}),
        ("move", {"fromIDs": [id], "toID": other}),
        ("duplicate", {"id": id}),
        ("doc_to_heading", {"srcID": id, "targetID": other}),
    ]:
        assert "not a note" in server.fails(f"document.{action}", **arguments)
    assert world.state() == before


def test_bad_input_is_refused_and_writes_nothing(world, mcp):
    child, other, box = world.note("/NB/A/Child"), world.note("/NB/B"), world.notebook("NB")
    id, before = world.id("/NB/A"), world.state()
    for action, arguments, hint in [
        ("create", {"notebook": box, "path": "/1/2/3/4/5/6/7/8"}, "7 levels"),
        ("create", {"notebook": box, "path": "/New/" + "x" * 513}, "512"),
        ("create", {"notebook": box, "path": "/"}, "not a note"),
        ("create", {"notebook": "Nope", "path": "/New"}, "/NB"),
        ("create", {"notebook": box, "path": f"/{UNKNOWN}.sy/New"}, UNKNOWN),
        ("create", {"notebook": box, "path": "/New", "icon": "book"}, "emoji"),
        ("create_empty", {"notebook": box, "path": "/", "title": "B"}, other),
        ("rename", {"id": id, "title": "a/b"}, "no '/'"),
        ("rename", {"id": id, "title": " "}, "1 to 512"),
        ("rename", {"id": id, "title": "B"}, other),
        ("rename", {"title": "New"}, "Missing argument: id"),
        ("move", {"fromIDs": [id], "toID": child}, "into itself"),
        ("move", {"fromIDs": [id, other], "toID": box, "newTitle": "New"}, "one note"),
        ("move", {"fromIDs": [other, UNKNOWN], "toID": id}, UNKNOWN),
        ("remove_batch", {"paths": [f"/{other}.sy", f"/{UNKNOWN}.sy"]}, UNKNOWN),
        ("set_cover", {"id": id, "source": "../conf/conf.json"}, "assets/"),
        ("set_cover", {"id": id, "source": 'https://example.com/");color:red'}, "quotes"),
        ("upsert_section", {"id": id, "heading": "H", "markdown": "x", "level": 7}, "1 to 6"),
        ("get_doc", {"id": id, "mode": "pdf"}, "markdown, html"),
    ]:
        assert hint in mcp.fails(f"document.{action}", **arguments)
    assert world.state() == before


def test_new_notes_may_link_to_each_others_headings(world, mcp):
    world.notebook("NB")
    documents = [{"path": f"/NB/{own}", "markdown": f"## H\n\n[[/NB/{other}#H]]"} for own, other in ("AB", "BA")]
    assert mcp("document.create_many", documents=documents)["created"] == 2
    for own, other in ("AB", "BA"):
        assert world.blocks(f"/NB/{other}")[0]["id"] in world.texts(f"/NB/{own}")[1]


def test_a_sign_in_a_heading_belongs_to_its_name(world, mcp):
    id = world.note("/NB/A", "## C\n\nold")
    for heading in ("C#", "#1 goal", "## C# "):
        mcp("document.upsert_section", id=id, heading=heading, markdown="new")
    assert [block["content"] for block in world.blocks(id)] == ["C", "old", "C#", "new", "#1 goal", "new"]


def test_a_daily_note_gets_its_templates_attributes_and_sections(world, mcp):
    source = world.note("/NB/Source", '## Log\n{: custom-part="log"}\n\n## End')
    world.api("attr/setBlockAttrs", id=source, attrs={"icon": "1f4d4", "custom-kind": "day"})
    mcp("file.save_template", id=source, name="Day")
    mcp("notebook.set_conf", notebook="NB", conf={"dailyNoteTemplatePath": "/Day.md"})
    day = mcp("fs.append", path="/NB/@2026-12-20#Log", markdown="entry")["id"]
    assert world.texts(day) == ["## Log", "entry", "## End"]
    assert world.attrs(world.blocks(day)[0]["id"])["custom-part"] == "log"
    assert (world.attrs(day)["icon"], world.attrs(day)["custom-kind"]) == ("1f4d4", "day")


def test_a_conversion_that_siyuan_would_botch_is_refused(world, mcp):
    world.note("/NB/A", "{{{col\nkeep\n\n## H\n\ntwo\n}}}\n\n## In/Out\n\n## " + "long " * 30)
    world.note("/NB/B", "text")
    before = world.state()
    assert "super block" in mcp.fails("document.heading_to_doc", headingID="/NB/A#H", target="/NB")
    assert "super block" in mcp.fails("document.doc_to_heading", srcID="/NB/B", targetID="/NB/A#H", after=True)
    assert "would cut" in mcp.fails("document.heading_to_doc", headingID=world.blocks("/NB/A")[-1]["id"], target="/NB")
    assert world.state() == before
    made = mcp("document.heading_to_doc", headingID="/NB/A#In/Out", target="/NB")
    assert world.id(made["path"]) == made["id"]
