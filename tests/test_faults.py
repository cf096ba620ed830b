"""Writes while calls to the kernel are dropped, failed, delayed or falsely answered."""

import re

import pytest

from rig.process import StdioProcess
from rig.world import handle

APPEND = {"path": "/NB/A", "markdown": "two"}
QUICK = {"SIYUAN_RETRY_INITIAL_BACKOFF": "0.01", "SIYUAN_CONFIRM": "off"}
WRITES = {
    "edit": ("fs.write", {"path": "/NB/A", "markdown": '- one\n\nadded\n{: memo="m"}', "overwrite": True}),
    "create": ("fs.write", {"path": "/NB/New/Inner", "markdown": "one\n\ntwo"}),
    "move": ("fs.mv", {"from": "/NB/A", "to": "/NB/T/Renamed"}),
    "remove": ("fs.rm", {"path": "/NB/A"}),
    "rows": ("av.upsert", {"db": "T", "rows": [{"A": "first", "B": "changed"}, {"$note": "/NB/A", "B": "new"}]}),
}


def test_a_lost_reply_is_looked_up_and_not_sent_again(world, proxy):
    world.note("/NB/A", "one")
    proxy.spoil("transactions", "fail_after")
    mcp = world.server(SIYUAN_URL=proxy.url)
    assert mcp("fs.append", **APPEND)["undo"]
    assert world.texts("/NB/A") == ["one", "two"]
    assert mcp.endpoints.count("transactions") == 1


def test_a_write_that_never_arrived_says_so_and_may_be_retried(world, proxy):
    world.note("/NB/A", "one")
    proxy.spoil("transactions", "drop")
    mcp = world.server(SIYUAN_URL=proxy.url)
    assert "not applied. Nothing was written. [retryable]" in mcp.fails("fs.append", **APPEND, idempotencyKey="k")
    assert mcp("history.list")["writes"] == []
    mcp("fs.append", **APPEND, idempotencyKey="k")
    assert world.texts("/NB/A") == ["one", "two"]


@pytest.mark.parametrize(
    ("endpoint", "action"), [("transactions", "fs.append"), ("filetree/removeDocs", "fs.rm")], ids=["edit", "removal"]
)
def test_a_false_success_is_caught(world, proxy, endpoint, action):
    world.note("/NB/A", "one")
    proxy.spoil(endpoint, "lie")
    given = APPEND if action == "fs.append" else {"path": "/NB/A"}
    assert "not applied" in world.server(SIYUAN_URL=proxy.url, **QUICK).fails(action, **given)
    assert world.texts("/NB/A") == ["one"]


def test_a_time_out_is_unknown_is_remembered_and_can_be_undone(world, proxy):
    world.note("/NB/A", "one")
    proxy.spoil("transactions", "delay")
    mcp = world.server(SIYUAN_URL=proxy.url, SIYUAN_TIMEOUT="0.5")
    error = mcp.fails("fs.append", **APPEND, idempotencyKey="k")
    proxy.heal()
    assert "Outcome: unknown" in error
    assert "[retryable]" not in error
    assert "Outcome: unknown" in mcp.fails("fs.append", **APPEND, idempotencyKey="k")
    assert world.texts("/NB/A") == ["one", "two"]
    world.server()("history.undo", id=handle(error, "undo"))
    assert world.texts("/NB/A") == ["one"]


@pytest.fixture(params=WRITES)
def write(request, world, proxy):
    """A write, the state before it, and the number of kernel calls that it makes."""
    world.note("/NB/A", "one\n\ngone")
    mcp = world.server(SIYUAN_URL=proxy.url, **QUICK)
    mcp("av.create", path="/NB/T", name="T", columns=[{"name": "A"}, {"name": "B"}], rows=[{"A": "first"}])
    action, given = WRITES[request.param]
    before, start = world.state(), len(proxy.calls)
    undo = mcp(action, **given)["undo"]
    calls = len(proxy.calls) - start
    shape = without_ids(world.state())
    mcp("history.undo", id=undo)
    return action, given, before, shape, calls + 4  # a new server makes a few more


def without_ids(state):
    return sorted(re.sub(r"\d{14}-[a-z0-9]{7}", "", f"{key} {value}") for key, value in state.items())


def take_back(world, before):
    """Whatever landed can be undone."""
    if world.state() != before:
        world.server()("history.undo", id="last")
    assert world.state() == before
    for path in world.files("/temp/siyuan-mcp/journal"):
        world.api("file/removeFile", path=path)


@pytest.mark.live("thousands of calls")
@pytest.mark.parametrize("fault", ["drop", "lose_reply", "fail", "lie", "delay"])
def test_each_kernel_call_of_a_write_is_spoilt_in_turn(world, proxy, write, fault):
    action, given, before, shape, calls = write
    proxy.delay = 1.2
    for turn in range(calls):
        mcp, first = world.server(SIYUAN_URL=proxy.url, SIYUAN_TIMEOUT="1", **QUICK), len(proxy.calls)
        proxy.choose = lambda number, endpoint, body, spoilt=first + turn: fault if number == spoilt else None
        reply = mcp.reply(action, **given)
        proxy.heal()
        where = (turn, proxy.calls[first:][turn : turn + 1], reply.text)
        assert "Internal error" not in reply.text, where
        if not reply.failed:
            assert without_ids(world.state()) == shape, where
        elif "Nothing was written" in reply.text:
            assert world.state() == before, where
        else:
            assert "undo=" in reply.text, where
        take_back(world, before)


@pytest.mark.live("the real process")
def test_the_server_is_killed_at_each_kernel_call_of_a_write(world, proxy, write):
    action, given, before, _, calls = write
    tool, verb = action.split(".")
    request = {"name": tool, "arguments": {"action": verb, **given}}
    for turn in range(calls):
        with StdioProcess(world.environment(SIYUAN_URL=proxy.url, **QUICK)) as server:
            last = len(proxy.calls) + turn

            def kill(number, endpoint, body, server=server, last=last):
                if number == last:
                    server.process.kill()

            proxy.choose = kill
            server.send({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": request})
            server.process.stdout.readline()
        proxy.heal()
        world.wait(0.3)  # the call that was under way still reaches the kernel
        take_back(world, before)
