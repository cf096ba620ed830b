"""What every call passes through: binding, previews and plans, confirmation, idempotency, switches."""

import threading

import pytest

import siyuan_mcp
from rig.world import handle

APPEND = {"path": "/NB/A", "markdown": "two"}


def test_arguments_match_whatever_their_case_and_come_as_strings_too(world, mcp):
    world.note("/NB/A", "one\n\n1 and 1")
    assert (
        mcp("fs.read", PATH="/NB/A", block_start="1", **{"block-limit": 1.0}, view=None, toolCallId="x")["markdown"]
        == "1 and 1"
    )
    mcp("fs.replace", path="/NB/A", edit='{"old": 1, "new": "2", "replaceAll": "True"}', dry_run="false")
    assert world.texts("/NB/A") == ["one", "2 and 2"]


def test_a_wrong_argument_is_named_and_nothing_is_written(world, mcp):
    world.note("/NB/A", "one")
    assert "Nearest: dryRun" in mcp.fails("fs.append", **APPEND, dryRunn=True)
    assert "dryRun must be of type boolean" in mcp.fails("fs.append", **APPEND, dryRun="maybe")
    assert "Missing argument: markdown. Usage: fs append(" in mcp.fails("fs.append", path="/NB/A")
    assert "markdown must be of type string" in mcp.fails("fs.append", path="/NB/A", markdown=["a"])
    assert "edit[0].new" in mcp.fails("fs.replace", path="/NB/A", edit=[{"old": "one"}])
    assert "surrogate" in mcp.fails("fs.append", path="/NB/A", markdown="\ud83d")
    assert "Nearest: append" in mcp.fails("fs.apend", **APPEND)
    assert world.texts("/NB/A") == ["one"]


def test_a_plan_is_carried_out_once_with_the_ids_that_it_showed(world, mcp):
    world.notebook("NB")
    preview = mcp("fs.write", path="/NB/A", markdown="one", dryRun=True)
    assert preview["diff"] == "/NB/A:\ncreate\n+ one"
    assert "for other arguments" in mcp.fails("fs.write", path="/NB/A", markdown="other", plan=preview["plan"])
    assert "for other arguments" in mcp.fails("fs.append", plan=preview["plan"])
    mcp("fs.write", path="/NB/A", markdown="one", plan=preview["plan"])
    assert world.id("/NB/A") == preview["id"]
    assert "used, expired" in mcp.fails("fs.write", plan=preview["plan"])


@pytest.mark.parametrize(
    ("action", "given"), [("fs.append", APPEND), ("fs.rm", {"path": "/NB/A"})], ids=["edit", "removal"]
)
def test_a_plan_fails_if_what_it_touches_has_changed(world, mcp, action, given):
    id = world.note("/NB/A", "one")
    plan = mcp(action, **given, dryRun=True)["plan"]
    world.api("block/prependBlock", parentID=id, data="theirs", dataType="markdown")
    assert "has changed since its preview" in mcp.fails(action, plan=plan)
    assert world.texts(id) == ["theirs", "one"]


def test_entries_lapse_and_are_bounded(monkeypatch):
    table = siyuan_mcp.Expiring(siyuan_mcp.Service.PLAN_SECONDS, 2)
    assert [table.get(key, key) for key in "abc"] == ["a", "b", "c"]
    assert [table.get(key) for key in "abc"] == [None, "b", "c"]
    later = siyuan_mcp.time.monotonic() + 15 * 60 + 1
    monkeypatch.setattr(siyuan_mcp.time, "monotonic", lambda: later)
    assert table.get("c") is None


@pytest.mark.parametrize(("setting", "confirmed"), [("off", []), ("risky", ["fs.rm"]), ("all", ["fs.mv", "fs.rm"])])
def test_the_setting_chooses_what_is_confirmed(world, setting, confirmed):
    world.note("/NB/A", "one")
    mcp = world.server(SIYUAN_CONFIRM=setting)
    for action, given in (
        ("fs.append", APPEND),
        ("fs.mv", {"from": "/NB/A", "to": "/NB/B"}),
        ("fs.rm", {"path": "/NB/B"}),
    ):
        (mcp.confirmed if action in confirmed else mcp)(action, **given)
    assert world.titles("/NB") == []


def test_a_person_is_asked_outside_the_lock_and_a_plan_does_not_bypass_them(world, mcp):
    id = world.note("/NB/A", "one")
    caller = siyuan_mcp.Caller("stdio")
    caller.ask = lambda question, plan: False
    plan = mcp("fs.rm", path=id, dryRun=True)["plan"]
    assert "SIYUAN_CONFIRM" in mcp.fails("fs.rm", caller=caller, plan=plan)
    caller.ask = lambda question, plan: "/NB/A:\nremove" in question and bool(mcp("fs.append", **APPEND))
    assert "has changed since" in mcp.fails("fs.rm", caller=caller, path=id)
    assert world.texts(id) == ["one", "two"]


def test_an_idempotency_key_replays_a_success_but_not_a_failure(world, mcp):
    world.notebook("NB")
    mcp.fails("fs.append", **APPEND, idempotencyKey="k")
    world.note("/NB/A", "one")
    first = mcp("fs.append", **APPEND, idempotencyKey="k")
    assert mcp("fs.append", markdown="two", path="/NB/A", idempotency_key="k") == first
    assert "other arguments" in mcp.fails("fs.append", path="/NB/A", markdown="three", idempotencyKey="k")
    assert world.texts("/NB/A") == ["one", "two"]


@pytest.mark.live("threads")
def test_a_duplicate_in_flight_waits_for_the_first(world, mcp):
    world.note("/NB/A", "one")
    texts = []
    threads = [
        threading.Thread(target=lambda: texts.append(mcp.text("fs.append", **APPEND, idempotencyKey="k")))
        for _ in range(6)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(texts) == 6
    assert len({handle(text, "undo") for text in texts}) == 1
    assert world.texts("/NB/A") == ["one", "two"]


def listed(**settings):
    tools = siyuan_mcp.Protocol(siyuan_mcp.Service(siyuan_mcp.Settings(settings))).tools
    return {tool["name"]: tool["inputSchema"]["properties"].get("action", {}).get("enum") for tool in tools}, tools


def test_switches_take_actions_and_tools_off_the_list():
    default = listed()[0]
    assert "remove" not in default["notebook"]
    assert "remove_unused_assets" not in default["file"]
    assert "workspace_info" not in default["system"]
    chosen = listed(SIYUAN_DISABLE="mascot, fs.rm,av", SIYUAN_ENABLE="notebook.remove,av.query")[0]
    assert ("mascot" in chosen, "rm" in chosen["fs"], "remove" in chosen["notebook"]) == (False, False, True)
    assert chosen["av"] == ["query", "help"]
    assert "siyuan_delete_doc" not in listed(SIYUAN_TOOLS="flat", SIYUAN_DISABLE="document.remove")[0]


@pytest.mark.parametrize("style", ["grouped", "flat"])
def test_read_only_rules_list_only_reads(style):
    names, tools = listed(SIYUAN_PERMISSIONS="*=r", SIYUAN_TOOLS=style)
    assert all(tool["annotations"]["readOnlyHint"] for tool in tools)
    assert names.get("fs", ["ls", "tree", "read", "search", "help"]) == ["ls", "tree", "read", "search", "help"]


def test_a_disabled_action_cannot_be_called(world):
    world.note("/NB/A", "one")
    assert "switched off" in world.server(SIYUAN_DISABLE="fs.append").fails("fs.append", **APPEND)
    assert world.texts("/NB/A") == ["one"]
