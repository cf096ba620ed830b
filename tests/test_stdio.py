"""The real process on stdio."""

import io
import json
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import siyuan_mcp
from rig.process import SCRIPT, StdioProcess
from rig.wire import (
    GET_VERSION,
    TOKEN,
    YES,
    StubKernel,
    envelope,
    greeting,
    modern,
    request,
    run,
    text_of,
    tool_call,
    until,
)


def lines(*messages):
    return b"".join((each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n" for each in messages)


def replies_to(settings, *messages):
    code, output, errors = run(settings, stdin=lines(*messages))
    assert code == 0, errors
    return [json.loads(line) for line in output.splitlines()], errors


def cancellation(id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}


def test_tools_are_listed_while_siyuan_is_closed_and_work_once_it_opens():
    with StubKernel() as stub, StdioProcess(stub.environment()) as server:
        assert server.rpc("tools/list")["result"]["tools"][0]["name"] == "fs"
        assert "Cannot reach SiYuan" in text_of(server.rpc("tools/call", GET_VERSION))
        stub.start()
        assert "3.7.0" in server("system.get_version")


def test_start_up_calls_nothing_and_imports_nothing_heavy(stub):
    messages = lines(request("initialize", greeting("2025-11-25")), request("tools/list", modern()))
    _, output, errors = run(stub.environment(), stdin=messages, command=[sys.executable, "-SX", "importtime", SCRIPT])
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in errors.splitlines()}
    heavy = "argparse dataclasses datetime difflib email hashlib http inspect logging socket sqlite3 ssl urllib"
    assert "json" in imported
    assert imported & set(heavy.split()) == set()
    assert (output.count('"result"'), stub.requests) == (2, [])


def test_stdout_holds_only_replies_and_stderr_only_log_lines_without_the_token(stub):
    calls = [request("tools/call", GET_VERSION, 1), request("tools/call", tool_call("fs.read", path="/No"), 2)]
    replies, log = replies_to(stub.environment(SIYUAN_LOG_LEVEL="DEBUG"), *calls)
    assert {reply["id"]: "isError" in reply["result"] for reply in replies} == {1: False, 2: True}
    assert sorted(json.loads(line)["outcome"] for line in log.splitlines()) == ["error", "success"]
    assert TOKEN not in f"{log}{replies}"
    assert "SIYUAN_TOKEN is empty" in replies_to(stub.environment(SIYUAN_TOKEN=""))[1]


def test_bad_lines_get_errors_and_the_server_goes_on(stub):
    unparsable = [b"{", b'"\xff"', b"NaN", b'{"id":1e999}', b"[" * 100_000]
    huge = b" " * siyuan_mcp.MAX_MESSAGE_BYTES + json.dumps(request("ping")).encode()
    as_windows_writes = b"\xef\xbb\xbf" + json.dumps(request("ping", id="last")).encode() + b"\r"
    *errors, last = replies_to(stub.environment(), *unparsable, b"", b"\r", huge, b"7", as_windows_writes)[0]
    assert [reply["error"]["code"] for reply in errors] == [-32700] * len(unparsable) + [-32600] * 2
    assert "32 MiB at most" in errors[-2]["error"]["message"]
    assert last == {"jsonrpc": "2.0", "id": "last", "result": {}}


def test_values_nested_as_deeply_as_json_allows_are_answered(stub):
    calls = [
        request("tools/call", {"name": "fs", "arguments": {"action": "DEEP"}}),
        request("tools/call", tool_call("fs.ls", path="DEEP")),
        request("prompts/get", {"name": "daily_review", "arguments": {"days": "DEEP"}}),
    ]
    nests = ["[" * depth + "]" * depth for depth in range(970, 1_000)]
    messages = [json.dumps(call).replace('"DEEP"', nest).encode() for call in calls for nest in nests]
    assert len(replies_to(stub.environment(), *messages)[0]) == len(messages)


@pytest.mark.parametrize("encoding", ["gbk", "cp1252"])
def test_the_pipes_carry_utf_8_whatever_the_code_page(stub, encoding):
    stub.replies["system/version"] = [(200, envelope(None, -1, "日记🐈"))]
    message = json.dumps(request("tools/call", GET_VERSION, "号🐈"), ensure_ascii=False).encode()
    (reply,), _ = replies_to(stub.environment(PYTHONIOENCODING=encoding), message)
    assert reply["id"] == "号🐈"
    assert "日记🐈" in text_of(reply)


def test_a_batch_gets_one_line(stub):
    batch = [request("tools/call", GET_VERSION, 1), cancellation(9), request("ping", id=2)]
    (_, replies), _ = replies_to(stub.environment(), request("initialize", greeting("2025-03-26")), batch)
    assert [reply["id"] for reply in replies] == [1, 2]


def test_pings_pass_a_slow_call_and_a_cancelled_one_is_not_answered(stub):
    stub.held = "system/version"
    with StdioProcess(stub.environment()) as server:
        for message in (request("tools/call", GET_VERSION, "a"), request("tools/call", GET_VERSION, "b")):
            server.send(message)
        until(lambda: stub.count("system/version") == 2)
        server.send(cancellation("a"))
        server.send(cancellation("unknown"))
        assert server.rpc("ping")["result"] == {}
        assert "total" in server("fs.ls", path="/")
        server.process.stdin.close()
        stub.released.set()
        assert [json.loads(line)["id"] for line in server.process.stdout] == ["b"]


def test_calls_past_the_limit_are_turned_away_and_none_is_lost(stub):
    stub.held, limit = "system/version", siyuan_mcp.MAX_CALLS_IN_FLIGHT
    with StdioProcess(stub.environment()) as server:
        for id in range(limit + 1):
            server.send(request("tools/call", GET_VERSION, id))
        refusal = server.receive()
        assert (refusal["id"], "[retryable]" in refusal["error"]["message"]) == (limit, True)
        stub.released.set()
        assert sorted(server.receive()["id"] for _ in range(limit)) == list(range(limit))


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_sigterm_ends_an_idle_server_quietly(stub):
    with StdioProcess(stub.environment()) as server:
        server.rpc("ping")
        server.process.send_signal(signal.SIGTERM)
        assert (server.process.wait(60), server.log()) == (0, "")


SOUND = json.dumps(request("tools/list", {"_meta": {"progressToken": 1}})).encode()
SPLICED = st.builds(
    lambda at, junk, cut: SOUND[:at] + junk + SOUND[at + cut :], st.integers(0, 90), st.binary(), st.integers(0, 9)
)


@given(st.lists(SPLICED | st.binary(), max_size=4))
def test_any_bytes_leave_the_server_answering(junk):
    with StubKernel() as stub:
        protocol, sink = siyuan_mcp.Protocol(siyuan_mcp.Service(siyuan_mcp.Settings(stub.environment()))), io.BytesIO()
        siyuan_mcp.StdioServer(protocol, io.BytesIO(lines(*junk, request("ping", id="last"))), sink).serve()
    replies = [json.loads(line) for line in sink.getvalue().splitlines()]
    assert {"jsonrpc": "2.0", "id": "last", "result": {}} in replies
    assert all(("result" in reply) != ("error" in reply) for reply in replies)


@pytest.mark.live("the real process")
def test_a_question_blocks_no_other_call_and_only_a_yes_to_a_live_call_removes(world):
    for name in "ABC":
        world.note(f"/NB/{name}")

    def ask(name):
        server.send(request("tools/call", tool_call("fs.rm", path=f"/NB/{name}"), name))
        question = server.receive()
        assert question["method"] == "elicitation/create"
        return {"jsonrpc": "2.0", "id": question["id"]}

    with StdioProcess(world.environment()) as server:
        server.rpc("initialize", greeting("2025-11-25", elicitation={}))
        answer = ask("A")
        server("fs.append", path="/NB/B", markdown="meanwhile")
        server.send({**answer, "result": YES})
        assert "undo=" in text_of(server.receive())
        server.send({**ask("B"), "error": {"code": -32601, "message": "No forms here."}})
        assert "SIYUAN_CONFIRM" in text_of(server.receive())
        answer = ask("B")
        server.send(cancellation("B"))
        server.send({**answer, "result": YES})
        ask("C")  # the input ends with this one unanswered
    assert sorted(world.titles("/NB")) == ["B", "C"]
    assert world.texts("/NB/B") == ["meanwhile"]
