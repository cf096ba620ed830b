"""batch.run: many actions with one preview, confirmation and undo."""

import pytest

from jobs import step
from rig.world import handle


def append(path, markdown):
    return step("fs.append", path=path, markdown=markdown)


def statuses(data):
    return [row["status"] for row in data["steps"]]


@pytest.fixture(autouse=True)
def note(world):
    return world.note("/NB/A", "one\n\n- [ ] Ship it")


def previewed(world, mcp, steps):
    """Preview a batch, which must write nothing, and carry out its plan. Returns the diff and the result."""
    files = world.data_files()
    planned = mcp("batch.run", steps=steps, dryRun=True)
    assert world.data_files() == files
    return planned["diff"], mcp("batch.run", plan=planned["plan"])


def test_steps_address_what_earlier_ones_create_or_move_under_one_preview_and_undo(world, mcp, note):
    world.note("/NB/A/Child", "inner")
    before = world.state()
    steps = [
        step("fs.write", path="/NB/New/Plan", markdown="## Goals\n\nfirst\n\n## Risks"),
        append("/NB/New/Plan#Goals", "second"),
        step("fs.mv", **{"from": "/NB/A", "to": "/NB/New/B"}),
        step("fs.replace", path="/NB/New/B/Child", old="inner", new="see [[/NB/New/Plan]]"),
        step("block.set_task", path="/NB/New/B", match=["Ship"], done=True),
        step("document.set_tags", path="/NB/New/B", add=["filed"]),
        step("fs.write", path="/NB/A", markdown="in its place"),
    ]
    diff, result = previewed(world, mcp, steps)
    assert all(text in diff for text in ("second", "/NB/New/B", "filed", "in its place"))
    assert statuses(result) == ["applied"] * 7
    assert world.texts("/NB/New/Plan") == ["## Goals", "first", "second", "## Risks"]
    assert world.texts("/NB/New/B/Child") == [f"see (({world.id('/NB/New/Plan')} 'Plan'))"]
    assert (world.id("/NB/New/B"), world.texts(note)[1], world.attrs(note)["tags"]) == (note, "- [X] Ship it", "filed")
    assert world.texts("/NB/A") == ["in its place"]
    assert len(mcp("history.list")["writes"]) == 1
    mcp("history.undo", id=result["undo"])
    assert world.state() == before


def test_a_database_and_cards_are_built_on_notes_of_the_same_batch(world, mcp):
    before = world.state()
    steps = [
        step("document.create_many", documents=[{"path": "/NB/Lit/P1"}]),
        step(
            "av.create", path="/NB/Lit", name="Papers", columns=[{"name": "Title"}, {"name": "Year", "type": "number"}]
        ),
        step("av.upsert", db="Papers", rows=[{"$note": "/NB/Lit/P1", "Year": 2024}]),
        step(
            "flashcard.create", path="/NB/Cards", cards=[{"front": "Q", "back": "A", "source": "/NB/Lit/P1"}], deck="D"
        ),
        step("av.update", db="/NB/Lit", where=[{"column": "Title", "op": "=", "value": "P1"}], set={"Year": 2025}),
    ]
    diff, result = previewed(world, mcp, steps)
    assert "+ row P1" in diff
    (row,) = world.table(handle(result["steps"][1]["result"], "avID"))
    assert (row["$note"], row["Title"], row["Year"]) == (world.id("/NB/Lit/P1"), "P1", 2025)
    assert [deck["size"] for deck in world.api("riff/getRiffDecks")] == [1]
    mcp("history.undo", id=result["undo"])
    assert world.state() == before


def test_a_step_uses_the_notebook_or_column_that_an_earlier_one_adds(world, mcp):
    db = mcp("av.create", path="/NB/A", name="Papers", columns=[{"name": "Title"}])["avID"]
    steps = [
        step("av.configure", db=db, columns=[{"name": "Year", "type": "number"}]),
        step("av.upsert", db=db, rows=[{"Title": "P1", "Year": "2024"}]),
        step("notebook.create", name="Fresh"),
        step("fs.write", path="/Fresh/Note", markdown="new here"),
    ]
    assert statuses(previewed(world, mcp, steps)[1]) == ["applied"] * 4
    assert world.table(db)[0]["Year"] == 2024
    assert world.sql("SELECT hpath FROM blocks WHERE content='new here'") == [{"hpath": "/Note"}]


def test_a_read_sees_the_steps_before_it_and_one_undo_still_covers_all(world, mcp):
    before = world.state()
    steps = [
        append("/NB/A", "zebra"),
        step("fs.search", query="zebra"),
        step("fs.replace", path="/NB/A", old="zebra", new="horse"),
        step("fs.read", path="/NB/A"),
    ]
    result = mcp("batch.run", steps=steps)
    assert "total=1" in result["steps"][1]["markdown"]
    assert result["steps"][3]["markdown"].endswith("horse")
    mcp("history.undo", id=result["undo"])
    assert world.state() == before


def test_risky_steps_share_one_confirmation_before_anything_is_written(world, mcp):
    world.note("/NB/B")
    world.note("/NB/C")
    before = world.state()
    steps = [
        append("/NB/A", "two"),
        step("fs.rm", path="/NB/B"),
        step("fs.ls", path="/NB"),
        step("fs.rm", path="/NB/C"),
    ]
    question = mcp.fails("batch.run", steps=steps)
    assert "/NB/B" in question
    assert "/NB/C" in question
    assert world.state() == before
    result = mcp("batch.run", plan=handle(question, "plan"))
    assert world.titles("/NB") == ["A"]
    mcp("history.undo", id=result["undo"])
    assert world.state() == before


def test_a_plan_fails_if_a_note_changed_after_its_preview(world, mcp, note):
    plan = mcp("batch.run", steps=[append("/NB/A", "ours")], dryRun=True)["plan"]
    world.api("block/appendBlock", parentID=note, dataType="markdown", data="theirs")
    assert "changed" in mcp.fails("batch.run", plan=plan)
    assert world.texts(note)[-1] == "theirs"


def test_all_arguments_are_checked_before_the_first_step(world, mcp):
    files, good = world.data_files(), append("/NB/A", "two")
    for bad, cause in (
        (step("fs.apend"), "append"),
        (step("fs.append", path="/NB/A"), "markdown"),
        (step("fs.append", path="/NB/A", markdown="x", dryRun=True), "dryRun"),
        (step("document.split", path="/NB/A", level="deep"), "level"),
        (step("batch.run", steps=[good]), "on its own"),
        (step("notebook.set_permission", notebook="NB", permission="rwd"), "on its own"),
    ):
        error = mcp.fails("batch.run", steps=[good, bad])
        assert all(text in error for text in ("Step 2", cause, "Nothing was written"))
    assert "1 to 100" in mcp.fails("batch.run", steps=[])
    assert "1 to 100" in mcp.fails("batch.run", steps=[good] * 101)
    assert world.data_files() == files


def test_100_steps_run_in_order(world, mcp, note):
    assert mcp("batch.run", steps=[append("/NB/A", f"line {n}") for n in range(100)])["applied"] == 100
    assert world.texts(note)[2:] == [f"line {n}" for n in range(100)]


def test_a_failure_stops_the_batch_and_lists_what_was_applied_failed_and_not_run(world, mcp, note):
    before = world.state()
    half = step("av.create", path="/NB/Half", name="H", columns=[{"name": "Title"}], rows=[{"Year": 1}])
    steps = [append("/NB/A", "two"), half, append("/NB/A", "three")]
    assert "Step 2" in mcp.fails("batch.run", steps=steps, dryRun=True)
    assert "Nothing was written" in mcp.fails("batch.run", steps=steps[1:])
    assert world.state() == before
    reply = mcp.reply("batch.run", steps=steps)
    assert (reply.failed, statuses(reply.data)) == (True, ["applied", "failed", "not run"])
    assert "Nothing was written" not in reply.text
    assert (world.texts(note)[2:], world.titles("/NB")) == (["two"], ["A"])
    mcp("history.undo", id=handle(reply.text, "undo"))
    assert world.state() == before


def test_a_step_that_the_kernel_drops_is_not_listed_as_applied(world, proxy):
    mcp, before = world.server(SIYUAN_URL=proxy.url), world.state()
    proxy.spoil("riff/createRiffDeck", "lie")
    cards = step("flashcard.create", path="/NB/A", cards=[{"front": "Q", "back": "A"}], deck="D")
    reply = mcp.reply(
        "batch.run", steps=[append("/NB/A", "two"), step("fs.read", path="/NB/A"), cards, append("/NB/A", "x")]
    )
    assert (reply.failed, statuses(reply.data)) == (True, ["applied", "applied", "failed", "not run"])
    mcp("history.undo", id=handle(reply.text, "undo"))
    assert world.state() == before


def test_each_step_passes_the_permission_checks_of_a_direct_call(world):
    world.note("/Diary/Day", "zebra")
    world.note("/Books/Novel", "text")
    before, mcp = world.state(), world.server(SIYUAN_PERMISSIONS="Diary=none,Books=r,*=rw", SIYUAN_CONFIRM="off")
    for refused in (
        step("fs.read", path="/Diary/Day"),
        append("/Diary/Day", "x"),
        append("/Books/Novel", "x"),
        step("fs.rm", path="/NB/A"),
        step("fs.mv", **{"from": "/NB/A", "to": "/Books/A"}),
    ):
        reply = mcp.reply("batch.run", steps=[step("fs.read", path="/Books/Novel"), refused])
        assert statuses(reply.data) == ["applied", "failed"]
        assert "zebra" not in reply.text
    assert world.state() == before


def test_a_step_cannot_reach_an_action_that_is_switched_off(world):
    before, mcp = world.state(), world.server(SIYUAN_DISABLE="fs.rm,tag", SIYUAN_CONFIRM="off")
    for off in (step("fs.rm", path="/NB/A"), step("tag.list"), step("notebook.remove", notebook="NB")):
        assert "switched off" in mcp.fails("batch.run", steps=[append("/NB/A", "two"), off])
    assert world.state() == before


def test_a_repeated_key_runs_the_batch_once(world, mcp, note):
    for _ in range(2):
        mcp("batch.run", steps=[append("/NB/A", "two")], idempotencyKey="k")
    assert world.texts(note)[2:] == ["two"]


def test_steps_across_the_workspace_reach_what_earlier_steps_wrote(world, mcp):
    world.note("/NB/Old", "#old#")
    steps = [
        {"do": "fs.write", "args": {"path": "/NB/Dir/New", "markdown": "alpha #old# #only#"}},
        {"do": "tag.rename", "args": {"oldLabel": "old", "newLabel": "new"}},
        {"do": "tag.rename", "args": {"oldLabel": "only", "newLabel": "one"}},
        {"do": "search.find_replace", "args": {"paths": ["/NB/Dir"], "k": "alpha", "r": "beta"}},
    ]
    assert "+ beta #new# #one#" in mcp("batch.run", steps=steps, dryRun=True)["diff"]
    mcp("batch.run", steps=steps)
    assert world.texts("/NB/Dir/New")[0].replace("\u200b", "").split() == ["beta", "#new#", "#one#"]


def test_an_asset_that_an_earlier_step_links_to_is_not_removed(world):
    world.put_file("/data/assets/a.txt", b"content")
    steps = [
        {"do": "fs.append", "args": {"path": "/NB/A", "markdown": "[a](assets/a.txt)"}},
        {"do": "file.delete_asset", "args": {"path": "assets/a.txt"}},
    ]
    assert "is in use" in world.server(SIYUAN_CONFIRM="off").fails("batch.run", steps=steps)
    assert world.file("/data/assets/a.txt") == b"content"


def test_a_renamed_notebook_has_its_new_name_in_later_steps(world, mcp, note):
    previewed(world, mcp, [step("notebook.rename", notebook="NB", name="Work"), append("/Work/A", "two")])
    assert world.texts(note)[-1] == "two"


def test_a_conversion_must_be_the_last_step(mcp):
    steps = [step("document.heading_to_doc", headingID="/NB/A#H", target="/NB"), append("/NB/H", "x")]
    assert "must be the last step" in mcp.fails("batch.run", steps=steps)
