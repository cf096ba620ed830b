"""The tag tool, and the searches by tag."""

from rig.world import handle


def stored_tags(world):
    rows = world.sql("SELECT content FROM spans WHERE type LIKE '%tag%' AND block_id IN (SELECT id FROM blocks)")
    return sorted(row["content"] for row in rows)


def counts(result):
    return [(row["tag"], row["count"]) for row in result["tags"]]


def test_list_gives_plain_labels_and_leaves_the_apps_sort_order_alone(world, mcp):
    world.note("/NB/A", "#work# and #R&D#\n\n#work# #项目/会议#\n\n`#code#`")
    world.note("/NB/B", tags="work")
    before = world.api("system/getConf")["conf"]["tag"]
    assert counts(mcp("tag.list")) == [("R&D", 1), ("work", 3), ("项目/会议", 1)]
    assert counts(mcp("tag.list", sort=8, ignoreMaxListHint=True, app="any"))[0] == ("work", 3)
    assert counts(mcp("tag.list", sort=1))[0] == ("项目/会议", 1)
    assert world.api("system/getConf")["conf"]["tag"] == before


def test_list_goes_past_the_kernels_own_limit(world, mcp):
    world.note("/NB/Many", " ".join(f"#t{number}#" for number in range(600)))
    assert len(mcp("tag.list")["tags"]) == 600


def test_tags_are_found_by_keyword_and_blocks_by_tag(world, mcp):
    note = world.note("/NB/A", "top #work#\n\nbelow #work/会议#\n\nalike #workshop#\n\n#R&D#")
    tagged = world.note("/NB/B", tags="work")
    top, below, *_ = (block["id"] for block in world.blocks(note))
    assert counts(mcp("search.search_tag", k="会议")) == [("work/会议", 1)]
    assert counts(mcp("search.search_tag", k="r&d")) == [("R&D", 1)]
    assert {row["id"] for row in mcp("search.by_tag", tag="#work#")["blocks"]} == {top, below, tagged}
    assert mcp("search.by_tag", tag="wor")["total"] == 0


def test_rename_reaches_tags_below_note_tags_and_tables_and_can_be_undone(world, mcp):
    note = world.note("/NB/A", "- **bold** #work#\n\n| h |\n|---|\n| #work/plan# |\n\n#workshop# work `#work#`")
    other = world.note("/Other/B", tags="work,home")
    before, ids = world.state(), [block["id"] for block in world.blocks(note)]
    text = mcp.text("tag.rename", oldLabel="work", newLabel="工作/旧")
    assert stored_tags(world) == ["home", "workshop", "工作/旧", "工作/旧", "工作/旧/plan"]
    assert world.attrs(other)["tags"] == "工作/旧,home"
    assert [block["id"] for block in world.blocks(note)] == ids
    assert "**bold**" in world.texts(note)[0] and "`#work#`" in world.texts(note)[2].replace("\u200b", "")
    mcp("history.undo", id=handle(text, "undo"))
    assert world.state() == before


def test_rename_takes_a_label_with_an_ampersand_and_merges_note_tags(world, mcp):
    note = world.note("/NB/A", "see #R&D#", tags="R&D,Q&A")
    mcp("tag.rename", oldLabel="R&D", newLabel="Q&A")
    assert stored_tags(world) == ["Q&A", "Q&A"]
    assert world.attrs(note)["tags"] == "Q&A"


def test_remove_is_confirmed_spares_tags_below_and_can_be_undone(world, mcp):
    note = world.note("/NB/A", "keep #work# this\n\n#work#\n\n#work/plan#", tags="work")
    before = world.state()
    plan = handle(mcp.fails("tag.remove", label="work"), "plan")
    assert world.state() == before
    undo = mcp("tag.remove", plan=plan)["undo"]
    assert stored_tags(world) == ["work/plan"]
    assert world.texts(note)[0].replace("\u200b", "").split() == ["keep", "this"]
    assert "tags" not in world.attrs(note)
    mcp("history.undo", id=undo)
    assert world.state() == before


def test_a_missing_or_malformed_tag_is_an_error(world, mcp):
    world.note("/NB/A", "#project#")
    assert "project" in mcp.fails("tag.rename", oldLabel="projet", newLabel="x")
    assert "No note has that tag" in mcp.fails("tag.remove", label="absent")
    for label in ("", "a,b", "##", "<b>", "**"):
        assert "Nothing was written" in mcp.fails("tag.rename", oldLabel="project", newLabel=label)
    assert stored_tags(world) == ["project"]


def test_a_tag_changes_only_if_every_note_that_has_it_may_be_written(world):
    world.note("/NB/A", "#shared# #own#")
    world.note("/Archive/B", "#shared#")
    for level in ("r", "none"):
        mcp = world.server(SIYUAN_PERMISSIONS=f"Archive={level}")
        assert "Permission denied" in mcp.fails("tag.rename", oldLabel="shared", newLabel="x")
    mcp("tag.rename", oldLabel="own", newLabel="mine")
    assert stored_tags(world) == ["mine", "shared", "shared"]
    assert counts(mcp("tag.list")) == [("mine", 1), ("shared", 1)]


def test_the_note_tags_of_a_removed_notebook_are_not_listed(world, mcp):
    for path, tag in (("/NB/A", "kept"), ("/Old/A", "gone")):
        world.note(path, "text")
        mcp("document.set_tags", path=path, add=[tag])
    assert counts(mcp("tag.list")) == [("gone", 1), ("kept", 1)]
    world.api("notebook/removeNotebook", notebook=world.notebook("Old"))
    world.await_indexing()
    assert counts(mcp("tag.list")) == [("kept", 1)]


def test_a_tag_keeps_a_sign_at_its_end(world, mcp):
    id = world.note("/NB/A", "#wow!#")
    mcp("document.set_tags", path=id, add=["C#", "#F##", "#plain#"])
    assert world.attrs(id)["tags"] == "C#,F#,plain"
    assert mcp("search.by_tag", tag="C#")["total"] == mcp("search.by_tag", tag="#wow!#")["total"] == 1
    mcp("tag.rename", oldLabel="wow!", newLabel="C#")
    assert {row["tag"]: row["count"] for row in mcp("tag.list")["tags"]} == {"C#": 2, "F#": 1, "plain": 1}
