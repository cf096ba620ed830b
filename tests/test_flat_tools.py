"""The 40 flat tools: their arguments, their effects, and the shapes of their results."""

import base64
import hashlib
import io
import json

import jsonschema
import pytest

import siyuan_mcp

UNKNOWN = "20200101000000-abcdefg"
WROTE = "ok id warnings"
NOTE = "id title box hpath updated"
FAULT = "id title box hpath path reason"
# The fields of each result, or of each of its rows. None stands for a string, or for fields that the call chooses.
FIELDS = {
    "list_notebooks": "id name icon sort closed",
    "sql_query": None,
    "get_document": None,
    "search": "id content root_id box hpath",
    "get_block": "id type content parent_id root_id box hpath updated markdown",
    "get_block_attrs": None,
    "create_notebook": f"{WROTE} notebook",
    "rename_notebook": WROTE,
    "remove_notebook": WROTE,
    "create_document": None,
    "get_or_create_doc": "block_id was_created was_updated hpath warnings",
    "update_block": f"{WROTE} inserted_ids",
    "insert_block": WROTE,
    "append_block": WROTE,
    "upsert_section": "ok action heading_id warnings",
    "append_to_section": "ok heading_id anchor_id warnings",
    "delete_block": "ok already_absent warnings",
    "delete_doc": "ok deleted_id already_absent result warnings",
    "set_block_attrs": WROTE,
    "rename_doc": WROTE,
    "move_doc": WROTE,
    "move_block": WROTE,
    "daily_note": None,
    "bulk_create_documents": "path block_id status error",
    "bulk_set_attrs": "block_id status error",
    "get_recent_docs": NOTE,
    "list_documents": f"{NOTE} name",
    "find_tasks": "id content box hpath root_id updated doc_title",
    "get_backlinks": "id content type hpath box doc_title",
    "get_tags": "tag count",
    "search_by_tag": "id content type box hpath updated",
    "get_block_children": "id content type children",
    "search_with_context": "id content type hpath box root_id context",
    "capture_task": "ok daily_note_id notebook task",
    "get_document_outline": "id content level sort",
    "doc_exists": "exists block_id hpath",
    "get_doc_summary": "id title hpath box child_count content_preview first_blocks",
    "list_conflicts": FAULT,
    "list_orphans": FAULT,
    "export_pdf": None,
}


class Client:
    """Calls a flat tool as a strict client would, holding both sides to the listed schemas."""

    def __init__(self, world):
        self.server = world.server(SIYUAN_TOOLS="flat")
        self.tools = {tool["name"]: tool for tool in self.server.rpc("tools/list")["result"]["tools"]}

    def __call__(self, name, /, **arguments):
        tool = self.tools[f"siyuan_{name}"]
        jsonschema.validate(arguments, {**tool["inputSchema"], "additionalProperties": False})
        result = self.server.tool(tool["name"], **arguments)
        text, structured = result["content"][0]["text"], result.get("structuredContent")
        assert not result.get("isError"), text
        jsonschema.validate(structured, tool["outputSchema"])
        value = structured["result"] if set(structured) == {"result"} else structured
        assert value == (text if isinstance(value, str) else json.loads(text))
        for row in (value if isinstance(value, list) else [value]) if FIELDS[name] else ():
            assert set(row) - {"undo"} == set(FIELDS[name].split())
        return value

    def fails(self, name, /, **arguments):
        result = self.server.tool(name, **arguments)
        assert result["isError"]
        assert "Internal error" not in result["content"][0]["text"]
        return result["content"][0]["text"]


@pytest.fixture
def flat(world):
    return Client(world)


def column(rows, name):
    return [row[name] for row in rows]


def test_each_tool_is_listed_with_a_title_annotations_and_tags(flat):
    assert set(flat.tools) == {f"siyuan_{name}" for name in FIELDS}
    assert len(flat.tools) == 40
    for tool in flat.tools.values():
        hints, tags = tool["annotations"], set(tool["_meta"]["tags"])
        assert tool["title"]
        assert set(hints) >= {"readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"}
        assert tags <= {"read", "write", "smart", "destructive", "export"}
        assert (
            hints["readOnlyHint"]
            == ("write" not in tags)
            == ("idempotency_key" not in tool["inputSchema"]["properties"])
        )
    destructive = {name for name, tool in flat.tools.items() if tool["annotations"]["destructiveHint"]}
    assert destructive == {"siyuan_remove_notebook", "siyuan_delete_block", "siyuan_delete_doc"}


def test_notebooks(world, flat):
    created = flat("create_notebook", name="Projects")
    box = created["id"]
    assert (created["ok"], created["notebook"]["id"], created["warnings"]) == (True, box, [])
    assert flat("rename_notebook", notebook=box, name="Work")["id"] == box
    (raw,) = world.api("notebook/lsNotebooks")["notebooks"]
    (row,) = flat("list_notebooks")
    assert row.items() <= {**raw, "id": box, "name": "Work"}.items()
    assert raw["name"] == "Work"
    plan = flat.fails("remove_notebook", notebook=box).partition("plan=")[2].split()[0]
    assert flat("remove_notebook", notebook=box, plan=plan)["id"] == box
    assert world.api("notebook/lsNotebooks")["notebooks"] == []


def test_notes_are_created_once(world, flat):
    box = world.notebook("NB")
    assert flat("doc_exists", notebook=box, path="/P/A") == {"exists": False, "block_id": None, "hpath": "/P/A"}
    arguments = {"notebook": box, "path": "/P/A", "markdown": "one", "idempotency_key": "k"}
    id = flat("create_document", **arguments)
    assert id == flat("create_document", **arguments) == world.id("/NB/P/A")
    assert flat("doc_exists", notebook=box, path="/P/A") == {"exists": True, "block_id": id, "hpath": "/P/A"}
    for update, text in ((False, "one"), (True, "two")):
        result = flat("get_or_create_doc", notebook=box, path="/P/A", markdown="two", update_if_exists=update)
        assert (result["block_id"], result["was_created"], result["was_updated"]) == (id, False, update)
        assert world.texts(id) == [text]
    new = flat("get_or_create_doc", notebook=box, path="/B")
    assert (new["block_id"], new["was_created"], new["hpath"]) == (world.id("/NB/B"), True, "/B")


def test_notes_are_renamed_moved_and_deleted(world, flat):
    a, b, empty = world.note("/NB/A", "text"), world.note("/NB/B"), world.note("/NB/Empty")
    assert flat("rename_doc", id=a, title="First")["id"] == a == world.id("/NB/First")
    assert flat("move_doc", from_ids=[a], to_id=b, new_title="Inner")["id"] == a == world.id("/NB/B/Inner")
    for id in (a, b):
        assert "not empty" in flat.fails("delete_doc", id=id, require_empty=True)
    assert "not a note" in flat.fails("delete_doc", id=world.blocks(a)[0]["id"])
    flat("delete_doc", id=empty, require_empty=True)
    first, again = flat("delete_doc", id=b), flat("delete_doc", id=b)
    assert (first["deleted_id"], first["already_absent"]) == (b, False)
    assert (again["ok"], again["deleted_id"], again["already_absent"]) == (True, b, True)
    assert world.titles("/NB") == []


def test_blocks_are_inserted_updated_moved_and_deleted(world, flat):
    doc = world.note("/NB/A", "b")
    b = world.blocks(doc)[0]["id"]
    c = flat("insert_block", data="c", anchor_id=b)["id"]
    flat("insert_block", data="a", position="before", anchor_id=b, data_type="markdown")
    flat("insert_block", data="top", position="child", anchor_id=doc)
    flat("insert_block", data="d", previous_id=c, next_id="", parent_id="", anchor_id="")
    dom = world.api("block/getBlockDOM", id=b)["dom"]
    last = flat("append_block", parent_id=doc, data=dom, data_type="dom")["id"]
    assert world.texts(doc) == ["top", "a", "b", "c", "d", "b"]
    updated = flat("update_block", id=last, data="e\n\nf[^1]")
    assert column(world.blocks(doc), "id")[-2:] == [updated["id"], *updated["inserted_ids"]]
    assert "no backlink" in updated["warnings"][0]
    flat("move_block", id=last, parent_id=doc)
    flat("move_block", id=b, previous_id=c, parent_id="")
    assert [flat("delete_block", id=c)["already_absent"] for _ in range(2)] == [False, True]
    assert "delete_doc" in flat.fails("delete_block", id=doc)
    assert column(world.blocks(doc), "content") == ["e", "top", "a", "b", "d", "f[^1]"]


def test_sections(world, flat):
    doc = world.note("/NB/A", "## One\n\nold\n\n## Two\n\nb\n\n# Twin\n\n# Twin")
    one, _, two, last, *_ = column(world.blocks(doc), "id")
    replaced = flat("upsert_section", doc_id=doc, section_heading="One", markdown="new")
    assert (replaced["action"], replaced["heading_id"]) == ("replaced", one)
    appended = flat("append_to_section", doc_id=doc, section_heading="Two", markdown="c")
    assert (appended["heading_id"], appended["anchor_id"]) == (two, last)
    created = flat("upsert_section", doc_id=doc, section_heading="Q1/Q2", markdown="d", heading_level=3)
    assert (created["action"], created["heading_id"]) == ("created", world.blocks(doc)[-2]["id"])
    assert "Twin" in flat.fails("upsert_section", doc_id=doc, section_heading="Twin", markdown="x")
    assert "Missing" in flat.fails("append_to_section", doc_id=doc, section_heading="Missing", markdown="x")
    assert world.texts(doc) == ["## One", "new", "## Two", "b", "c", "# Twin", "# Twin", "### Q1/Q2", "d"]


def test_attributes_and_bulk_tools(world, flat):
    box = world.notebook("NB")
    documents = [{"notebook": book, "path": path, "markdown": "text"} for book, path in ((box, "/A"), (UNKNOWN, "/B"))]
    made, refused = flat("bulk_create_documents", documents=documents)
    id = world.id("/NB/A")
    assert made == {"path": "/A", "block_id": id, "status": "ok", "error": None}
    assert (refused["block_id"], refused["status"], UNKNOWN in refused["error"]) == (None, "error", True)
    assert world.texts(id) == ["text"]
    rows = flat("bulk_set_attrs", items=[{"block_id": each, "attrs": {"custom-a": "1"}} for each in (UNKNOWN, id)])
    assert (column(rows, "block_id"), column(rows, "status")) == ([UNKNOWN, id], ["error", "ok"])
    assert flat("set_block_attrs", id=id, attrs={"custom-b": "2"})["id"] == id
    assert flat("get_block_attrs", id=id) == world.attrs(id)
    assert world.attrs(id).items() >= {"custom-a": "1", "custom-b": "2"}.items()


def test_the_daily_note_and_its_tasks(world, flat):
    world.api("notebook/closeNotebook", notebook=world.notebook("Closed"))
    box = world.notebook("NB")
    today = flat("daily_note")
    assert today == flat("daily_note", notebook="") == world.api("filetree/createDailyNote", notebook=box)["id"]
    captured = flat("capture_task", text="Call back", notebook=box)
    assert (captured["daily_note_id"], captured["notebook"], captured["task"]) == (today, box, "Call back")
    assert world.texts(today) == ["- [ ] Call back"]
    world.note("/NB/Plan", f'- [x] Shipped\n- {{: id="{UNKNOWN}" updated="20200101000000"}}[ ] Stale')
    (task,) = flat("find_tasks")
    assert (task["content"], task["root_id"], task["doc_title"]) == ("Call back", today, world.attrs(today)["title"])
    assert column(flat("find_tasks", notebook=box, checked=True), "content") == ["Shipped"]
    assert column(flat("find_tasks", days=36_500, limit=5), "content") == ["Call back", "Stale"]


def test_a_note_and_its_blocks_are_read(world, flat):
    text = "# Top\n\nsome **bold**\n\n## Sub\n\n- a\n  - b"
    doc, box = world.note("/NB/P/A", text), world.notebook("NB")
    top, paragraph, sub, items = column(world.blocks(doc), "id")
    assert flat("get_document", id=doc) == text
    assert flat("get_document", id=doc, max_length=5) == "# Top"
    assert "Cut" in flat.server.tool("get_document", id=doc, max_length=5)["content"][1]["text"]
    fields = FIELDS["get_block"].replace(" ", ",")
    for id in (paragraph, top, sub, doc):
        assert flat("get_block", id=id) == world.sql(f"SELECT {fields} FROM blocks WHERE id='{id}'")[0]
    assert flat("get_document_outline", id=doc) == [
        {"id": top, "content": "Top", "level": "h1", "sort": 0},
        {"id": sub, "content": "Sub", "level": "h2", "sort": 1},
    ]
    assert len(flat("get_document_outline", id=doc, limit=1)) == 1
    tree = flat("get_block_children", id=doc)
    assert (tree["content"], tree["type"], column(tree["children"], "id")) == ("A", "d", [top, paragraph, sub, items])
    assert column(tree["children"][-1]["children"], "id") == column(world.blocks(items), "id")
    assert flat("get_block_children", id=doc, depth=1)["children"][-1]["children"] == []
    summary = flat("get_doc_summary", id=doc, first_n_blocks=2, preview_chars=5)
    assert column(summary.pop("first_blocks"), "id") == [top, paragraph]
    assert summary == {
        "id": doc,
        "title": "A",
        "hpath": "/P/A",
        "box": box,
        "child_count": 4,
        "content_preview": "# Top",
    }


def test_text_tags_and_backlinks_are_found(world, flat):
    doc, box = world.note("/NB/A", "one\n\ntwo\n\na zebra & #work#\n\nfour\n\nfive #work# #home#"), world.notebook("NB")
    one, two, zebra, four, five = column(world.blocks(doc), "id")
    citing = world.blocks(world.note("/NB/B", f"see (({two} 'that'))"))[0]["id"]
    (hit,) = flat("search", query="zebra")
    assert hit.pop("content").startswith("a zebra & ")
    assert hit == {"id": zebra, "root_id": doc, "box": box, "hpath": "/A"}
    assert len(flat("search", query="work", limit=1)) == 1
    assert flat("search", query="absent") == []
    (hit,) = flat("search_with_context", query="zebra", context_blocks=1)
    assert (hit["type"], [id for id in column(hit["context"], "id") if id != zebra]) == ("p", [two, four])
    assert one in column(flat("search_with_context", query="zebra")[0]["context"], "id")
    assert flat("get_tags") == [{"tag": "work", "count": 2}, {"tag": "home", "count": 1}]
    assert set(column(flat("search_by_tag", tag="work"), "id")) == {zebra, five}
    link = {"id": citing, "content": "see that", "type": "p", "hpath": "/B", "box": box, "doc_title": "B"}
    assert flat("get_backlinks", id=two) == [link]


def test_sql_gives_200_rows_unless_it_has_a_limit(world, flat):
    world.note("/NB/A", "\n\n".join(f"p{n}" for n in range(210)))
    query = "SELECT id, content FROM blocks WHERE type='p' AND content != '' ORDER BY content"
    rows = world.sql(f"{query} LIMIT 999")
    assert flat("sql_query", stmt=f"{query} LIMIT 999") == rows
    assert flat("sql_query", stmt=query) == rows[:200]
    assert "Cut" in flat.server.tool("sql_query", stmt=query)["content"][1]["text"]
    assert "SELECT" in flat.fails("sql_query", stmt="DELETE FROM blocks")


def test_notes_are_listed_newest_first(world, flat):
    old = world.note("/NB/Old plan")
    world.wait(1)
    new = world.note("/Other/New")
    assert column(flat("get_recent_docs"), "id") == [new, old]
    assert column(flat("get_recent_docs", limit=1), "id") == [new]
    assert column(flat("get_recent_docs", notebook=world.notebook("NB")), "hpath") == ["/Old plan"]
    assert column(flat("list_documents", title_contains="", notebook=""), "id") == [new, old]
    assert column(flat("list_documents", title_contains="PLAN", limit=5), "title") == ["Old plan"]


def test_conflicts_and_orphans(world, flat):
    child, box = world.note("/NB/Parent/Child"), world.notebook("NB")
    parent = world.id("/NB/Parent")
    assert flat("list_conflicts") == flat("list_orphans") == []
    conflict = world.note("/NB/Plan (Conflicted 2024-01-02 03:04:05)")
    (row,) = flat("list_conflicts", notebook=box, limit=5)
    assert (row["id"], row["path"], row["reason"]) == (conflict, f"/{conflict}.sy", "sync_conflict")
    world.api("filetree/removeIndexes", paths=[f"/{box}/{parent}.sy"])
    world.sql("SELECT 1")
    (row,) = flat("list_orphans", notebook=box)
    assert (row["id"], row["path"], row["reason"]) == (child, f"/{parent}/{child}.sy", "orphan")


def test_a_pdf_is_embedded_with_its_size_and_hash(world, flat):
    try:
        siyuan_mcp.pdf_libraries()
    except siyuan_mcp.Failure as failure:
        pytest.skip(str(failure))
    pypdf = pytest.importorskip("pypdf")
    id = world.note("/NB/A", "zebra")
    line, embedded = flat.server.tool("export_pdf", id=id, orientation="landscape", page_size="A5", image_quality=50)[
        "content"
    ]
    pdf = base64.b64decode(embedded["resource"]["blob"])
    assert embedded["resource"]["mimeType"] == "application/pdf"
    assert json.loads(line["text"]).items() >= {"size": len(pdf), "sha256": hashlib.sha256(pdf).hexdigest()}.items()
    (page,) = pypdf.PdfReader(io.BytesIO(pdf)).pages
    assert (round(page.mediabox.width), round(page.mediabox.height)) == (595, 420)
    assert "zebra" in page.extract_text()


def test_a_dry_run_writes_nothing_and_its_plan_is_carried_out(world, flat):
    box = world.notebook("NB")
    preview = flat.server.tool("create_document", notebook=box, path="/A", markdown="text", dry_run=True)
    jsonschema.validate(preview["structuredContent"], flat.tools["siyuan_create_document"]["outputSchema"])
    assert world.titles("/NB") == []
    result = flat.server.tool("create_document", plan=preview["structuredContent"]["plan"])
    assert result["structuredContent"] == {"result": world.id("/NB/A")}


def test_bad_input_is_a_tool_error(world, flat):
    doc = world.note("/NB/A", "text")
    for name, arguments, hint in [
        ("get_block", {}, "Missing argument: id"),
        ("get_document", {"id": UNKNOWN}, UNKNOWN),
        ("search", {"query": "x", "limit": "many"}, "limit"),
        ("search", {"query": "x", "limt": 1}, "limit"),
        ("insert_block", {"data": "x", "anchor_id": doc, "position": "inside"}, "after, before, child"),
        ("append_block", {"parent_id": doc, "data": "x", "dryrn": True}, "Unknown argument"),
        ("delete_block", {"id": ""}, "Nothing was written"),
        ("delete_doc", {"id": "/Nope/A"}, "/NB"),
    ]:
        assert hint in flat.fails(name, **arguments)
    assert world.texts(doc) == ["text"]
    assert flat.server.rpc("tools/call", {"name": "fs", "arguments": {}})["error"]["code"] == -32602
