"""fs ls, tree, read and search, and the addresses that they take."""

import base64

import pytest

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def paragraphs(count):
    return "\n\n".join(f"Paragraph {number} of the note." for number in range(count))


def test_ls_lists_notebooks_and_notes_in_the_order_of_the_app(world, mcp):
    for path in ("/NB/B", "/NB/A/Inner", "/Other/C"):
        world.note(path)
    assert {row["path"]: row["children"] for row in mcp("fs.ls", path="/")["notes"]} == {"/NB": 2, "/Other": 1}
    assert [row["name"] for row in mcp("fs.ls", path="/NB")["notes"]] == world.titles("/NB")
    assert mcp("fs.ls", path="/NB/A")["notes"] == [{"name": "Inner", "path": "/NB/A/Inner", "children": 0}]
    assert mcp("fs.ls", path="/NB/B")["total"] == 0


def test_tree_works_from_the_root_and_from_a_notebook(world, mcp):
    world.note("/NB/A/B/C/D")
    assert mcp.text("fs.tree", path="/NB").splitlines()[-3:] == ["A", "  B", "    C | 1"]
    assert mcp.text("fs.tree", path="/", maxDepth=9).splitlines()[-5:] == ["NB", "  A", "    B", "      C", "        D"]


def test_tree_of_100_notes_is_one_short_line_each_for_a_fixed_number_of_calls(world, mcp):
    world.note("/NB/Meetings/First")
    world.sql("SELECT 1")
    mcp("fs.tree", path="/NB/Meetings")
    few = len(mcp.endpoints)
    world.server()("document.create_many", documents=[{"path": f"/NB/Meetings/M{n}"} for n in range(99)])
    world.sql("SELECT 1")
    fresh = world.server()
    lines = fresh.text("fs.tree", path="/NB/Meetings").splitlines()
    assert lines[-100:] == world.titles("/NB/Meetings")
    assert len(fresh.endpoints) <= few + 1


def test_tree_and_search_see_at_once_what_another_client_wrote(world, mcp):
    world.note("/NB/Old")
    mcp("fs.tree", path="/NB")
    world.note("/NB/New", "zebra")
    assert mcp("fs.search", query="zebra")["total"] == 1
    assert "New" in mcp.text("fs.tree", path="/NB")


def test_the_index_is_flushed_only_after_a_write(world, mcp):
    world.note("/NB/A", "text")
    world.wait(4)
    world.sql("SELECT 1")
    mcp("fs.search", query="text")
    assert "sqlite/flushTransaction" not in mcp.endpoints
    mcp("fs.append", path="/NB/A", markdown="more text")
    assert "sqlite/flushTransaction" not in mcp.endpoints
    assert mcp("fs.search", query="text")["total"] == 2


def test_read_shows_clean_markdown(world, mcp):
    target = world.note("/NB/Plan")
    text = (
        f"## Title\n\nSee (({target} 'Plan')) and #work# in `code`.\n\n- one\n  - two\n\n> quoted\n\n"
        '```md\n{: id="20200101000000-abcdefg"}\n```\n\n$$\nx_1\n$$\n\n| a | b |\n| --- | --: |\n| 1 | 2 |'
    )
    world.note("/NB/A", text)
    assert mcp("fs.read", path="/NB/A")["markdown"] == text
    assert world.blocks("/NB/A")[0]["id"] not in mcp.text("fs.read", path="/NB/A")


def test_read_gives_block_ids_on_request_and_points_out_complex_blocks(world, mcp):
    world.note("/NB/A", "text\n\n{{select * from blocks where 0}}")
    note = mcp("fs.read", path="/NB/A", includeBlockIds=True)
    assert [row["id"] for row in note["blockRefs"]] == [block["id"] for block in world.blocks("/NB/A")]
    assert note["complexBlocks"] == {"query_embed": 1}


def test_windows_join_up_to_the_whole_note_and_never_split_a_block(world, mcp):
    text = "\n\n".join(f"## Part {n}\n\n- {'word ' * 80}end\n- b\n\n```\nx\n\ny\n```" for n in range(90))
    world.note("/NB/Long", text)
    windows, following = [], {}
    while following is not None:
        reply = mcp.succeeds("fs.read", path="/NB/Long", **following)
        assert len(reply.text) <= 20_000
        assert reply.data["totalBlocks"] == 270
        assert reply.data["outline"].startswith("Part")
        windows.append(reply.data["markdown"])
        following = reply.data["nextWindow"]
    assert len(windows) == 3
    assert "\n\n".join(windows) == text


def test_block_limit_and_token_budget_set_the_window(world, mcp):
    world.note("/NB/A", paragraphs(30))
    window = mcp("fs.read", path="/NB/A", blockStart=10, blockLimit=2)
    assert window["markdown"] == "Paragraph 10 of the note.\n\nParagraph 11 of the note."
    assert window["nextWindow"] == {"blockStart": 12}
    assert mcp("fs.read", path="/NB/A", tokenBudget=1)["nextWindow"] == {"blockStart": 1}
    assert "30 blocks" in mcp.fails("fs.read", path="/NB/A", blockStart=30)
    assert "Unknown argument page" in mcp.fails("fs.read", path="/NB/A", page=2)


def test_one_block_over_the_budget_is_cut_with_a_cursor_and_one_over_the_limit_is_an_error(world, mcp):
    world.note("/NB/Big", "```\n" + "0123456789\n" * 3_000 + "```")
    first = mcp.text("fs.read", path="/NB/Big")
    rest = mcp.text("fs.read", path="/NB/Big", cursor=first.rpartition("cursor=")[2].split()[0])
    assert (first + rest).count("0123456789") == 3_000
    world.note("/NB/Huge", "```\n" + "0123456789\n" * 25_000 + "```")
    assert "256 KiB" in mcp.fails("fs.read", path="/NB/Huge")


@pytest.mark.parametrize(
    ("action", "arguments"),
    [("fs.read", {}), ("fs.search", {"query": "note"}), ("fs.replace", {"old": "Paragraph 1 ", "new": "First "})],
    ids=["read", "search", "replace"],
)
def test_the_number_of_kernel_calls_does_not_grow_with_the_note(world, action, arguments):
    counts = []
    for size in (3, 400):
        world.note(f"/NB/N{size}", paragraphs(size))
        server = world.server()
        server(action, path=f"/NB/N{size}", **arguments)
        counts.append(sum(endpoint != "sqlite/flushTransaction" for endpoint in server.endpoints))
    assert counts[0] == counts[1] < 18


def test_read_of_many_notes_shares_one_budget(world, mcp):
    for name in "ABC":
        world.note(f"/NB/Inbox/{name}", f"## {name}\n\n" + "\n\n".join(["word " * 99 + "end"] * 30))
    result = mcp("fs.read", path="/NB/Inbox/*")
    assert [note["path"] for note in result["notes"]] == ["/NB/Inbox/A", "/NB/Inbox/B"]
    assert result["notes"][1]["nextWindow"]
    assert result["next"] == {"paths": ["/NB/Inbox/C"]}
    assert mcp("fs.read", paths=["/NB/Inbox/A#A", "/NB/Inbox/C"], blockLimit=1)["notes"][1]["markdown"] == "## C"


def test_outline_counts_blocks_and_backlinks(world, mcp):
    world.note("/NB/A", "# Top\n\np\n\n## Sub\n\nq\n\nr")
    world.note("/NB/B", f"(({world.blocks('/NB/A')[3]['id']} 'q'))")
    rows = mcp("fs.read", path="/NB/A", view="outline")["outline"]
    assert [(row["content"], row["blocks"], row["backlinks"]) for row in rows] == [("Top", 4, 1), ("Sub", 2, 1)]


def test_images_come_as_image_content(world, mcp):
    world.put_file("/data/assets/q.png", PNG)
    world.note("/NB/A", "![](assets/q.png)\n\n![](assets/gone.png)")
    reply = mcp.succeeds("fs.read", path="/NB/A", images=True)
    assert reply.attachments == [{"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()}]
    assert "assets/gone.png is not shown" in reply.text


def test_search_is_by_line(world, mcp):
    world.note("/NB/A", "The **Budget** is 5%\nother line\n\n- [ ] budget task\n\n```\na_b\nbudget = c\\n1\n```")
    world.note("/NB/A/Sub", "BUDGET of École")
    world.note("/Other/B", "budget")

    def lines(query, **more):
        return sorted(row["line"] for row in mcp("fs.search", query=query, **{"path": "/NB", **more})["matches"])

    assert lines("budget") == ["BUDGET of École", "The **Budget** is 5%", "budget = c\\n1", "budget task"]
    assert lines("Budget", caseSensitive=True) == lines("5%") == ["The **Budget** is 5%"]
    assert lines("The Budget") == ["The Budget is 5%"]
    assert lines("éCOLE") == lines("budget", path="/NB/A/Sub") == ["BUDGET of École"]
    assert lines("- [ ]") == ["- [ ] budget task"]
    assert lines("_") == ["a_b"]
    assert lines("' OR 1=1 --") == []
    assert lines(r"^budget.*\\n\d$", regex=True) == ["budget = c\\n1"]
    assert mcp("fs.search", query="budget", path="/", pageSize=2)["next"] == {"page": 2}
    assert len(mcp("fs.search", query="budget", pageSize=2, page=3)["matches"]) == 1


def test_a_bad_or_explosive_regular_expression_does_no_harm(world, mcp):
    world.note("/NB/A", "a" * 5_000 + "!")
    assert "RE2" in mcp.fails("fs.search", query="(unclosed", regex=True)
    assert mcp("fs.search", query="^(a+)+$", regex=True)["total"] == 0


def test_every_form_of_address_names_the_same_note(world, mcp):
    id = world.note("/NB/Café notes/Plan", "text")
    parent, box = world.id("/NB/Café notes"), world.notebook("NB")
    forms = [
        id,
        f"siyuan://blocks/{id}?focus=1",
        f"/{box}/{parent}/Plan",
        f"/{parent}/{id}.sy",
        f"/NB/{parent}/{id}.sy",
    ]
    forms += ["NB/Café notes/Plan/", "/nb/CAFÉ NOTES/plan", "/NB/Cafe\u0301\xa0notes/Plan", " /NB/Café notes/ Plan\n"]
    assert {mcp("fs.read", path=form)["path"] for form in forms} == {"/NB/Café notes/Plan"}


def test_an_exact_title_wins_and_twins_are_listed(world, mcp):
    world.note("/NB/plan", "lower")
    first, second = world.note("/NB/Plan", "one"), world.note("/NB/Plan", "two")
    assert mcp("fs.read", path="/NB/plan")["markdown"] == "lower"
    for error in (mcp.fails("fs.read", path="/NB/Plan"), mcp.fails("fs.write", path="/NB/Plan/x", markdown="x")):
        assert first in error
        assert second in error
    assert mcp("fs.write", path=f"/NB/{second}/x", markdown="x")["path"] == "/NB/Plan/x"


def test_no_match_names_the_nearest(world, mcp):
    world.note("/NB/Meetings", "## Agenda")
    assert "Nearest: Meetings" in mcp.fails("fs.read", path="/NB/Meting")
    assert "Nearest: Agenda" in mcp.fails("fs.read", path="/NB/Meetings#Agnda")
    assert "Notebooks: /NB" in mcp.fails("fs.read", path="/Nope/Meetings")
    assert "Nothing has the ID" in mcp.fails("fs.read", path="20200101000000-abcdefg")
    assert "fs ls" in mcp.fails("fs.read", path="/NB")


def test_sections_match_at_any_depth_whatever_the_case_and_spacing(world, mcp):
    world.note("/NB/A", "# Top\n\n## 会议 – été\n\none\n\n### Deep\n\ntwo\n\n## In/Out\n\n> ## Quoted\n>\n> three")
    assert mcp("fs.read", path="/NB/A#会议–ÉTÉ")["markdown"] == "## 会议 – été\n\none\n\n### Deep\n\ntwo"
    assert mcp("fs.read", path="/NB/A#Top/deep")["path"] == "/NB/A#Top/会议 – été/Deep"
    assert mcp("fs.read", path="/NB/A## In/Out")["markdown"].startswith("## In/Out")
    assert mcp("fs.read", path="/NB/A#quoted")["markdown"] == "## Quoted\n\nthree"


def test_twin_headings_give_candidates(world, mcp):
    world.note("/NB/A", "# One\n\n## Notes\n\n# Two\n\n## Notes\n\nsecond")
    error = mcp.fails("fs.append", path="/NB/A#Notes", markdown="x")
    assert "#One/Notes" in error
    assert "#Two/Notes" in error
    assert mcp("fs.read", path="/NB/A#Two/Notes")["markdown"].endswith("second")


def test_a_title_that_holds_a_hash_wins(world, mcp):
    world.note("/NB/C", "## sharp\n\nsection")
    world.note("/NB/C#sharp", "title")
    assert mcp("fs.read", path="/NB/C#sharp")["markdown"] == "title"
    for title in ("C# notes", "Issue #12"):
        mcp("fs.write", path=f"/NB/{title}", markdown="new")
        assert world.texts(f"/NB/{title}") == ["new"]


def test_a_closed_notebook_has_its_own_error(world, mcp):
    world.note("/NB/A", "text")
    mcp("fs.read", path="/NB/A")
    world.api("notebook/closeNotebook", notebook=world.notebook("NB"))
    assert "closed. Open it with notebook set_open_state" in mcp.fails("fs.read", path="/NB/A")


def test_a_read_is_never_stale(world, mcp):
    id = world.note("/NB/A/B", "old")
    before = mcp("fs.read", path="/NB/A/B")
    world.api("block/updateBlock", id=world.blocks(id)[0]["id"], data="new", dataType="markdown")
    world.api("filetree/moveDocsByID", fromIDs=[id], toID=world.notebook("NB"))
    after = mcp("fs.read", path=id)
    assert (after["path"], after["markdown"]) == ("/NB/B", "new")
    assert after["revision"] != before["revision"]


def test_a_skipped_day_does_not_fail_the_reading_of_others(world, mcp):
    world.notebook("NB")
    mcp("fs.append", path="/NB/@2026-12-28", markdown="monday")
    reply = mcp.text("fs.read", paths=["/NB/@2026-12-28", "/NB/@2026-12-29"])
    assert "monday" in reply
    assert "do not exist: /NB/daily note/2026/12/2026-12-29" in reply
    assert "There is no daily note" in mcp.fails("fs.read", path="/NB/@2026-12-29")


def test_search_finds_and_shows_lines_as_read_does(world, mcp):
    world.note("/NB/A", "1. first\n2. second\n\n> quoted\n\n- [ ] (third)\n\n```html\n<p>&lt;tag&gt; &amp;</p>\n```")

    def lines(query, **more):
        return sorted(row["line"] for row in mcp("fs.search", query=query, **more)["matches"])

    assert lines("2. second") == ["2. second"] and lines("> quoted") == ["> quoted"] and lines("(third") == ["(third)"]
    assert lines(r"^\d+\. ", regex=True) == ["1. first", "2. second"]
    world.note("/NB/B", "> one\n> more\n\n| h | k |\n|---|---|\n| c1 | c2 |\n| c3 | c4 |")
    assert len(lines("| c1 | c2 |")) == len(lines("> more")) == 1 and not lines("c2 c3")
    world.note("/NB/C", '**z** `x &lt; y` <span data-type="text" style="color: red;">red</span>')
    assert lines("**z**") == lines("x &lt; y") == ["**z** `x &lt; y` red"]
    assert lines("tag") == ["<p>&lt;tag&gt; &amp;</p>"]
