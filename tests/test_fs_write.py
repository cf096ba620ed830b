"""fs write, append, replace, reorder, rm and mv: edits that damage nothing."""

import json
import re

import pytest

from rig.world import ID, handle

RED = '<span data-type="text" style="color: red;">'
RICH = (
    f'## Head\n{{: custom-k="h"}}\n\nplain {RED}red teh word</span>{{: style="color: red;"}} and **teh bold**\n'
    '{: memo="a &amp; b" name="p"}\n\n- {: custom-k="i"}one\n  - nested teh\n    {: custom-k="n"}\n\n'
    '| a | b |\n| --- | --- |\n| `x<y` teh | <span data-type="inline-memo" data-inline-memo-content="m">teh</span> |'
    "\n\n> [!TIP]\n> callout teh\n\n{{{col\nleft teh\n\nright\n}}}\n\n> quoted teh"
)


def ids(world, path):
    return [block["id"] for block in world.blocks(path)]


def test_create_makes_missing_parents_once_and_can_be_used_at_once(world, mcp):
    world.note("/NB/First")
    id = mcp("fs.write", path="/NB/A/B/C", markdown="one")["id"]
    mcp("fs.write", path="/NB/A/B/D/", markdown="")
    mcp("fs.append", path="/NB/A/B/C", markdown="two")
    assert (world.titles("/NB"), world.titles("/NB/A"), world.titles("/NB/A/B")) == (["First", "A"], ["B"], ["C", "D"])
    assert world.id("/NB/A/B/C") == id
    assert world.texts(id) == ["one", "two"]
    assert world.sql(f"SELECT hpath FROM blocks WHERE root_id='{id}' AND content='two'") == [{"hpath": "/A/B/C"}]
    assert "overwrite=true" in mcp.fails("fs.write", path="/NB/A/B/C", markdown="again")


def test_titles_keep_their_signs_and_limits_are_stated(world, mcp):
    world.notebook("NB")
    title = 'R&D <b> "{x}" 100%'
    mcp("fs.write", path=f"/NB/{title}", markdown="text")
    assert world.titles("/NB") == [title]
    assert "512 characters" in mcp.fails("fs.write", path="/NB/" + "x" * 513, markdown="")
    assert "7 levels" in mcp.fails("fs.write", path="/NB" + "/x" * 8, markdown="")
    assert world.titles("/NB") == [title]


def test_a_title_heading_is_dropped_and_references_get_their_anchors(world, mcp):
    target = world.note("/NB/Target", "## Goals\n\nthe text")
    heading, paragraph = ids(world, target)
    text = f"# Plan\n\n(({paragraph})) [[/NB/Target]] [[/nb/target#goals|there]] `[[/NB/Target]]`"
    mcp("fs.write", path="/NB/Plan", markdown=text)
    expected = f"(({paragraph} 'the text')) (({target} 'Target')) (({heading} \"there\")) `[[/NB/Target]]`"
    assert world.texts("/NB/Plan") == [expected]
    assert {row["def_block_id"] for row in world.sql("SELECT * FROM refs")} == {target, heading, paragraph}
    assert "leads nowhere" in mcp.fails("fs.append", path="/NB/Plan", markdown="[[/NB/Nope]]")
    assert "no backlink" in mcp.text("fs.append", path="/NB/Plan", markdown=f"[x](siyuan://blocks/{target})")


def test_a_title_heading_that_the_note_has_stays(world, mcp):
    world.note("/NB/Plan", "# Plan\n\nold")
    mcp("fs.write", path="/NB/Plan", markdown="# Plan\n\nnew", overwrite=True)
    assert world.texts("/NB/Plan") == ["# Plan", "new"]


def test_a_reference_that_siyuan_would_erase_is_never_lost(world, mcp):
    target = world.note("/Other/Target")
    world.note("/NB/A", f"teh (({target} 'Target'))")
    world.api("notebook/closeNotebook", notebook=world.notebook("Other"))
    world.await_indexing()
    assert "closed notebook" in mcp.fails("fs.replace", path="/NB/A", old="teh", new="the")
    assert "siyuan:// link" in mcp.text("fs.append", path="/NB/A", markdown=f"(({target}))")
    assert world.texts("/NB/A") == [f"teh (({target} 'Target'))", f"[{target}](siyuan://blocks/{target})"]


def test_overwriting_with_front_matter_gives_the_same_note_each_time(world, mcp):
    world.notebook("NB")
    text = "\ufeff---\ntitle: A\ntags: [x, y]\ndue date: 2027-03-01\n---\n# A\n\n## H\n\n- a\n  - b\n".replace(
        "\n", "\r\n"
    )
    id = mcp("fs.write", path="/NB/A", markdown=text)["id"]
    first = world.kramdown(id)
    for _ in range(2):
        assert mcp("fs.write", path="/NB/A", markdown=text, overwrite=True)["unchanged"]
    assert world.kramdown(id) == first
    assert world.texts(id) == ["## H", "- a\n\n  - b"]
    attrs = world.attrs(id)
    assert (attrs["tags"], attrs["custom-due-date"], "custom-title" in attrs) == ("x,y", "2027-03-01", False)


@pytest.mark.parametrize("how", ["replace", "overwrite"])
def test_an_edit_keeps_ids_attributes_and_styles_at_any_depth(world, mcp, how):
    id = world.note("/NB/A", RICH)
    before = world.kramdown(id)
    assert all(kept in before for kept in ("color: red", 'custom-k="n"', "inline-memo", 'memo="a &amp; b"'))
    if how == "replace":
        assert mcp("fs.replace", path=id, old="teh", new="the", replace_all=True)["replaced"] == 8
    else:
        mcp("fs.write", path=id, markdown=mcp("fs.read", path=id)["markdown"].replace("teh", "the"), overwrite=True)
    assert world.kramdown(id) == before.replace("teh", "the")
    assert mcp.endpoints.count("transactions") == 1


def test_replace_keeps_a_reference_its_backlink_and_a_tag(world, mcp):
    target = world.note("/NB/Plan")
    world.note("/NB/A", f"teh (({target} 'Plan')) #work#")
    before = ids(world, "/NB/A")
    mcp("fs.replace", path="/NB/A", edit={"old": "teh", "new": "the"})
    assert (ids(world, "/NB/A"), world.texts("/NB/A")) == (before, [f"the (({target} 'Plan')) #work#"])
    assert [row["block_id"] for row in world.sql("SELECT block_id FROM refs")] == before
    assert "only in complex blocks or IDs" in mcp.fails("fs.replace", path="/NB/A", old=target[:6], new="x")
    mcp("fs.replace", path="/NB/A", edit=[{"old": "#work#", "new": "work"}, {"old": "'Plan'", "new": "'it'"}])
    assert world.texts("/NB/A") == [f'the (({target} "it")) work']


def test_an_edited_block_stays_a_database_row_and_a_card(world, mcp):
    world.note("/NB/A", 'first\n\nteh row\n{: custom-k="v"}')
    block = ids(world, "/NB/A")[1]
    av = mcp("av.create", path="/NB/T", name="T", columns=[{"name": "A"}], rows=[{"$note": block}])["avID"]
    mcp("flashcard.add_card", blockIDs=[block])
    kept = {name: value for name, value in world.attrs(block).items() if name.startswith("custom-")}
    mcp("fs.write", path="/NB/A", markdown="first\n\n## the row", overwrite=True)
    mcp("fs.write", path="/NB/A", markdown="## the row\n\nfirst", overwrite=True)
    assert len(kept) == 3
    assert kept.items() <= world.attrs(block).items()
    assert ids(world, "/NB/A")[0] == world.table(av)[0]["$note"] == block


def test_overwrite_touches_only_what_changed(world, mcp):
    id = world.note("/NB/A", "one\n\ntwo\n\nthree words here\n\nfour")
    one, two, three, four = ids(world, id)
    nodes = json.loads(world.file(f"/data/{world.notebook('NB')}/{id}.sy"))["Children"]
    world.wait(1)
    mcp("fs.write", path=id, markdown="four\n\none\n\nnew\n\ntwo\n\nthree words there", overwrite=True)
    now = ids(world, id)
    assert [now[0], now[1], now[3], now[4]] == [four, one, two, three]
    after = json.loads(world.file(f"/data/{world.notebook('NB')}/{id}.sy"))["Children"]
    assert [after[1], after[3]] == nodes[:2]


def test_list_items_keep_their_ids_when_indented_ticked_or_renumbered(world, mcp):
    id = world.note("/NB/A", "1. a\n2. b\n3. c\n\n- [ ] task")
    before = set(re.findall(ID, world.kramdown(id)))
    mcp("fs.write", path=id, markdown="1. new\n1. a\n   1. b\n1. c\n\n- [x] task", overwrite=True)
    assert before <= set(re.findall(ID, world.kramdown(id)))
    assert world.texts(id) == ["1. new\n2. a\n\n   1. b\n3. c", "- [X] task"]


def test_empty_paragraphs_and_unseen_spaces_survive(world, mcp):
    id = world.note("/NB/A", "one\n\ntwo")
    world.api("block/insertBlock", previousID=ids(world, id)[0], data="", dataType="markdown")
    dom = '<div data-type="NodeParagraph"><div contenteditable="true">  indented teh  \nline </div></div>'
    world.api("block/appendBlock", parentID=id, data=dom, dataType="dom")
    before = world.kramdown(id)
    mcp("fs.replace", path=id, edit=[{"old": "teh", "new": "the"}, {"old": "one\n\ntwo", "new": "uno\n\ndos"}])
    assert world.kramdown(id) == before.replace("teh", "the").replace("one", "uno").replace("two", "dos")


def test_a_folded_heading_stays_folded_around_an_edit(world, mcp):
    id = world.note("/NB/A", "## A\n\nunder\n\n## B\n\n1. item\n\n   ### Inner\n\n   deep")
    inner = world.blocks(world.blocks(ids(world, id)[3])[0]["id"])[1]["id"]
    for heading in (ids(world, id)[0], inner):
        world.api("block/foldBlock", id=heading)
    text = "## A\n\nnew\n\nunder\n\n## B\n\n1. first\n2. item\n\n   ### Inner\n\n   deep"
    mcp("fs.write", path=id, markdown=text, overwrite=True)
    assert mcp("fs.read", path=id)["markdown"] == text
    assert world.attrs(ids(world, id)[0])["fold"] == world.attrs(inner)["fold"] == "1"


def test_many_mixed_operations_all_land(world, mcp):
    """From 32 operations on, the kernel takes short cuts that drop some."""
    id = world.note("/NB/A", "\n\n".join(f"old {n}" for n in range(80)))
    before = ids(world, id)
    texts = [text for n in range(40) for text in (f"old {n}", f"added {n}")] + [f"old {n}" for n in range(40, 79)]
    mcp("fs.write", path=id, markdown="\n\n".join([*texts, "old 79 changed"]), overwrite=True)
    assert world.texts(id) == [*texts, "old 79 changed"]
    mcp("fs.write", path=id, markdown="\n\n".join(f"old {n}" for n in range(78, -1, -1)), overwrite=True)
    assert ids(world, id) == before[78::-1]


def test_text_stays_text(world, mcp):
    world.notebook("NB")
    text = "**<img src=x> &amp;amp;** `a<b` <u>a\\*b\\*</u>\n\n| a\\|b | \\ |\n| --- | --- |"
    id = mcp("fs.write", path="/NB/A", markdown=text)["id"]
    assert "<img" not in world.api("block/getBlockDOM", id=id)["dom"]
    assert world.blocks(id)[0]["content"].strip() == "<img src=x> &amp; a<b a*b*"


def test_replace_writes_nothing_unless_every_edit_matches_once(world, mcp):
    id = world.note("/NB/A", "the **cat** and the catalog\n\n{{select * from blocks where content='dog'}}")
    before = world.kramdown(id)
    assert "matches 2 times" in mcp.fails("fs.replace", path=id, old="the", new="a")
    assert 'Nearest line: "the **cat** and' in mcp.fails("fs.replace", path=id, old="the cat and", new="a")
    assert "complex blocks" in mcp.fails("fs.replace", path=id, old="dog", new="a")
    error = mcp.fails("fs.replace", path=id, edit=[{"old": "catalog", "new": "x"}, {"old": "zebra", "new": "y"}])
    assert "Nothing was written" in error
    assert world.kramdown(id) == before
    assert mcp("fs.replace", path=id, old="cat", new="bird", wholeWord=True)["replaced"] == 1
    assert mcp("fs.replace", path=id, old="o", new="0", replace_all=True)["skippedComplexBlocks"] == 4


def test_recursive_replace_spares_code_math_urls_and_tags(world, mcp):
    text = "Acme `Acme` $Acme$ [Acme](http://Acme.x) http://x/Acme #Acme#\n\n```\nAcme\n```"
    world.note("/NB/Top/A", text)
    world.note("/NB/Top/A/Acme plan", "Acme Acmes", tags="Acme")
    world.note("/NB/Outside", "Acme")
    preview = mcp("fs.replace", path="/NB/Top", old="Acme", new="Zenith", recursive=True, wholeWord=True, dryRun=True)
    assert preview["spared"] == {"code": 2, "math": 1, "urls": 2, "tags": 2}
    assert (preview["notes"], preview["replaced"], preview["matchingTitles"]) == (2, 3, ["/NB/Top/A/Acme plan"])
    mcp("fs.replace", plan=preview["plan"])
    assert mcp("fs.read", path="/NB/Top/A")["markdown"] == text.replace("Acme", "Zenith", 1).replace("[Acme", "[Zenith")
    assert (world.texts("/NB/Top/A/Acme plan"), world.texts("/NB/Outside")) == (["Zenith Acmes"], ["Acme"])


def test_complex_blocks_survive_an_overwrite_and_losing_one_is_confirmed(world, mcp):
    rest = '{{select * from blocks where 0}}\n\n<div>html</div>\n\n<video controls src="assets/a.mp4"></video>'
    id = world.note("/NB/A", f"old\n\n{rest}")
    before = world.kramdown(id)
    mcp("fs.write", path=id, markdown=mcp("fs.read", path=id)["markdown"].replace("old", "new"), overwrite=True)
    assert "loss of complex blocks" in mcp.fails("fs.write", path=id, markdown="new", overwrite=True)
    assert world.kramdown(id) == before.replace("old", "new")
    mcp.confirmed("fs.write", path=id, markdown="new", overwrite=True)
    assert world.texts(id) == ["new"]


def test_sections_are_appended_to_replaced_and_created(world, mcp):
    id = world.note("/NB/A", "# Top\n\n## 会议 – été\n\n- a\n\n## B\n\nold\n\n### Sub\n\n# End")
    heading = ids(world, id)[3]
    mcp("fs.append", path="/NB/A#会议 – été", markdown="- b\n\none")
    mcp("fs.append", path="/NB/A#会议 – été", markdown="two")
    mcp("fs.write", path="/NB/A#B", markdown="## B\n\nnew", overwrite=True)
    mcp("fs.write", path="/NB/A#Top/C", markdown="c")
    mcp("fs.write", path="/NB/New#Intro", markdown="hello")
    expected = ["# Top", "## 会议 – été", "- a\n- b", "one", "two", "## B", "new", "## C", "c", "# End"]
    assert (world.texts(id), ids(world, id)[5], world.texts("/NB/New")) == (expected, heading, ["## Intro", "hello"])
    assert "fs write creates a section" in mcp.fails("fs.append", path="/NB/A#Nope", markdown="x")
    assert "No such note" in mcp.fails("fs.append", path="/NB/Nope", markdown="x")
    assert "cannot hold blocks" in mcp.fails("fs.append", path=ids(world, id)[3], markdown="x")


def test_daily_notes_follow_the_notebook_s_templates(world, mcp):
    conf = {"dailyNoteSavePath": '/Days/{{now | date "2006-01-02"}}', "dailyNoteTemplatePath": "/day.md"}
    world.api("notebook/setNotebookConf", notebook=world.notebook("NB"), conf=conf)
    world.put_file("/data/templates/day.md", b'## .action{now | date "Jan 2"} (.action{.title})\n\n{{select 1}}')
    assert "no daily note" in mcp.fails("fs.read", path="/NB/@2024-02-29")
    id = mcp("fs.append", path="/NB/@2024-02-29", markdown="leap")["id"]
    assert world.texts("/NB/Days/2024-02-29") == ["## Feb 29 (2024-02-29)", "{{select 1}}", "leap"]
    assert world.attrs(id)["custom-dailynote-20240229"] == "20240229"
    today = mcp("fs.append", path="/NB/@today", markdown="now")["id"]
    assert world.api("filetree/createDailyNote", notebook=world.notebook("NB"))["id"] == today
    assert "not a date" in mcp.fails("fs.append", path="/NB/@2023-02-29", markdown="x")


def test_a_stale_revision_is_a_conflict_and_a_fold_is_not(world, mcp):
    id = world.note("/NB/A", "## H\n\nmine")
    revision = mcp("fs.read", path=id)["revision"]
    world.api("block/foldBlock", id=ids(world, id)[0])
    revision = mcp("fs.append", path=id, markdown="more", revision=revision)["revision"]
    assert revision == mcp("fs.read", path=id)["revision"]
    world.api("block/appendBlock", parentID=id, data="theirs", dataType="markdown")
    for action, more in (("fs.write", {"overwrite": True}), ("fs.append", {})):
        assert "Conflict" in mcp.fails(action, path=id, markdown="x", revision=revision, **more)
    assert "Conflict" in mcp.fails("fs.replace", path=id, old="mine", new="x", revision=revision)
    assert world.texts(id) == ["## H", "mine", "more", "theirs"]


def test_mv_moves_renames_and_makes_parents(world, mcp):
    id = world.note("/NB/child/inner")
    world.note("/NB/parent")
    assert mcp("fs.mv", **{"from": "/NB/child", "to": "/NB/parent"})["path"] == "/NB/parent/child"
    assert (world.titles("/NB"), world.titles("/NB/parent")) == (["parent"], ["child"])
    world.notebook("Other")
    mcp("fs.mv", **{"from": "/NB/parent/child", "to": "/Other/New/renamed"})
    mcp("fs.mv", **{"from": "/Other/New/renamed", "to": "/Other/New/Renamed"})
    mcp("fs.mv", **{"from": "/Other/New/Renamed", "to": "/Other/Folder/"})
    assert world.id("/Other/Folder/Renamed/inner") == id
    assert "into itself" in mcp.fails("fs.mv", **{"from": "/Other/Folder", "to": id})


def test_rm_removes_at_once_and_never_reports_a_missing_note_as_removed(world, mcp):
    id = world.note("/NB/A/B", "zebra")
    assert "No such note" in mcp.fails("fs.rm", path="/NB/Missing")
    assert "not a note" in mcp.fails("fs.rm", path=ids(world, id)[0])
    assert mcp.confirmed("fs.rm", path="/NB/A")["removed"] == 2
    assert mcp("block.exists", id=id) == {"exists": False}
    assert world.server()("fs.search", query="zebra")["total"] == 0
    assert world.titles("/NB") == []


@pytest.mark.live("a race with the kernel's index")
def test_a_fresh_subtree_that_is_moved_or_removed_leaves_no_ghost_behind(world):
    world.note("/NB/Home")
    mcp = world.server(SIYUAN_CONFIRM="off")
    for n in range(30):
        mcp("fs.write", path=f"/NB/a{n}/b/c", markdown="x")
        mcp("fs.rm", path=f"/NB/a{n}") if n % 2 else mcp("fs.mv", **{"from": f"/NB/a{n}", "to": "/NB/Home"})
    world.wait(4)
    assert world.titles("/NB") == ["Home"]


def test_reorder_takes_each_note_once(world, mcp):
    for name in "ABC":
        world.note(f"/NB/{name}")
    world.api("attr/setBlockAttrs", id=world.note("/NB/Tucked away"), attrs={"custom-hidden": "true"})
    world.api("notebook/setNotebookConf", notebook=world.notebook("NB"), conf={"sortMode": 0})
    assert "Lacking: /NB/B. Extra: /NB/A" in mcp.fails(
        "fs.reorder", path="/NB", orderedPaths=["/NB/C", "/NB/A", "/NB/A"]
    )
    mcp("fs.reorder", path="/NB", orderedPaths='["/NB/C", "/NB/A", "/NB/B"]')
    assert world.titles("/NB") == ["C", "A", "B"]


@pytest.mark.live("600 notes")
def test_a_folder_of_600_notes_is_listed_and_reordered_whole(world, mcp):
    world.notebook("NB")
    paths = [f"/NB/F/N{n}" for n in range(600)]
    mcp("document.create_many", documents=[{"path": path} for path in paths])
    assert [row["path"] for page in (1, 2, 3) for row in mcp("fs.ls", path="/NB/F", page=page)["notes"]] == paths
    mcp("fs.reorder", path="/NB/F", orderedPaths=paths[::-1])
    assert world.titles("/NB/F") == [path[6:] for path in paths[::-1]]


@pytest.mark.live("20,000 blocks")
def test_a_window_of_a_huge_note_takes_a_few_requests(world, mcp):
    world.notebook("NB")
    mcp("fs.write", path="/NB/Huge", markdown="\n\n".join(f"Paragraph {n}" for n in range(20_000)))
    fresh = world.server()
    window = fresh("fs.read", path="/NB/Huge", blockStart=10_000, blockLimit=20)
    assert window["markdown"].split("\n\n") == [f"Paragraph {n}" for n in range(10_000, 10_020)]
    assert window["nextWindow"] == {"blockStart": 10_020}
    assert len(fresh.endpoints) < 10


@pytest.mark.live("a restart of the kernel")
def test_edits_and_their_undo_outlive_a_restart(world, mcp):
    texts = [f"Paragraph {n}" for n in range(200)]
    id = world.note("/NB/A", "\n\n".join(texts))
    undo = handle(mcp.text("fs.replace", path="/NB/A", old="Paragraph 77", new="Changed"), "undo")
    created = mcp("fs.write", path="/NB/New", markdown="new")["id"]
    world.kernel.restart()
    assert world.texts(id) == [*texts[:77], "Changed", *texts[78:]]
    assert world.texts(created) == ["new"]
    mcp("history.undo", id=undo)
    assert world.texts(id) == texts


def test_an_appended_row_joins_the_table(world, mcp):
    id = world.note("/NB/Risks", "| Risk | Level |\n| --- | --- |\n| Budget | High |")
    before = ids(world, id)
    mcp("fs.append", path="/NB/Risks", markdown="| **Staff** | Low |\n\nafter")
    assert ids(world, id)[:-1] == before
    table, after = mcp("fs.read", path=id)["markdown"].split("\n\n")
    assert (table.split("\n")[2:], after) == (["| Budget | High |", "| **Staff** | Low |"], "after")


def test_a_link_by_id_is_a_reference_and_one_by_bare_title_is_reported(world, mcp):
    target = world.note("/NB/Kickoff", "text")
    reply = mcp.text("fs.write", path="/NB/Plan", markdown=f"[[{target}|source]] and [[Kickoff]]")
    assert "[[Kickoff]] stays text" in reply
    assert f'data-id="{target}">source<' in world.kramdown(world.id("/NB/Plan"))
    assert "[[/NB/Nope]] leads nowhere" in mcp.fails("fs.append", path="/NB/Plan", markdown="[[/NB/Nope]]")


def test_code_keeps_its_blank_lines(world, mcp):
    world.notebook("NB")
    markdown = "```py\n\nfirst\n\n\nlast\n\n\n```"
    mcp("fs.write", path="/NB/Code", markdown=markdown)
    mcp("fs.replace", path="/NB/Code", old="first", new="1st")
    assert mcp("fs.read", path="/NB/Code")["markdown"] == markdown.replace("first", "1st")


@pytest.mark.parametrize("section", ["## Run `make`\n\nx", "## **Run** make\n\n### Run make\n\nx"], ids=range(2))
def test_a_section_is_written_back_unchanged_whatever_its_heading(world, mcp, section):
    heading = world.blocks(world.note("/NB/A", f"{section}\n\n## Next"))[0]["id"]
    assert mcp("fs.write", path=heading, markdown=mcp("fs.read", path=heading)["markdown"], overwrite=True)["unchanged"]


def test_an_appended_row_is_read_as_a_row(world, mcp):
    target = world.note("/NB/S", "text")
    id = world.note("/NB/A", "| a | b |\n| --- | --- |")
    for row in ("| x \\| y | 1 |", "| one<br>two | 2 |", "| [[/NB/S|see]] | 3 |"):
        mcp("fs.append", path=id, markdown=row)
    rows = mcp("fs.read", path=id)["markdown"].split("\n")[2:]
    assert rows == ["| x \\| y | 1 |", "| one<br>two | 2 |", f'| (({target} "see")) | 3 |']
    assert len(world.blocks(id)) == 1


def test_a_note_that_returns_to_a_notebook_keeps_what_it_gained_meanwhile(world, mcp):
    world.notebook("Other")
    notes = [world.note(path, "one") for path in ("/NB/N", "/NB/N/Child")]
    mcp("fs.mv", **{"from": "/NB/N", "to": "/Other/Renamed"})
    for id in notes:
        mcp("fs.append", path=id, markdown="precious")
    back = mcp("fs.mv", **{"from": "/Other/Renamed", "to": "/NB/N"})
    for id in notes:
        mcp("fs.replace", path=id, old="one", new="uno")
        assert world.texts(id) == ["uno", "precious"]
    mcp("history.undo", id=back["undo"])
    assert world.id("/Other/Renamed/Child") == notes[1]
    assert not world.sql("SELECT id FROM blocks WHERE root_id != box GROUP BY id HAVING count(*) > 1")
    assert [row["path"] for row in mcp("fs.search", query="uno")["matches"]] == [
        "/Other/Renamed",
        "/Other/Renamed/Child",
    ]


def test_a_superscript_makes_another_title_and_a_full_width_letter_does_not(world, mcp):
    world.note("/NB/x²", "square")
    mcp("fs.write", path="/NB/x2", markdown="two", overwrite=True)
    assert world.texts("/NB/x²") == ["square"]
    assert mcp("fs.read", path="/NB/ｘ２")["markdown"] == "two"


@pytest.mark.parametrize(
    ("action", "arguments"),
    [("document.rename", {"title": "B"}), ("fs.replace", {"old": "one", "new": "uno"}), ("block.set_fold_state", {})],
    ids=range(3),
)
def test_a_note_that_was_moved_away_and_back_in_the_app_loses_nothing(world, mcp, action, arguments):
    id, home, away = world.note("/NB/A", "## one"), world.notebook("NB"), world.notebook("Other")
    mcp("fs.append", path=id, markdown="two")
    world.api("filetree/moveDocsByID", fromIDs=[id], toID=away)
    world.api("block/appendBlock", parentID=id, dataType="markdown", data="three")
    world.api("filetree/moveDocsByID", fromIDs=[id], toID=home)
    mcp(action, **({"path": id, **arguments} if arguments else {"id": f"{id}#one", "folded": True}))
    assert world.texts(id)[1:] == ["two", "three"]
    assert mcp("fs.read", path=id)["markdown"].endswith("two\n\nthree")
