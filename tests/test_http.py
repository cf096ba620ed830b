"""The real process on HTTP: who may call, framing, limits, shutdown and load."""

import base64
import contextlib
import json
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import siyuan_mcp
from rig.wire import (
    GET_VERSION,
    KEY,
    LEGACY,
    MODERN,
    TOKEN,
    HttpProcess,
    StubKernel,
    greeting,
    modern,
    request,
    run,
    text_of,
    tool_call,
    until,
)

PING = json.dumps(request("ping")).encode()
PONG = (200, {"jsonrpc": "2.0", "id": 1, "result": {}})
HEAD = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n".encode()
PLAIN = HEAD + b"Content-Length: %d\r\n\r\n%b" % (len(PING), PING)
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n"
CHUNKS = b"A;x=y\r\n%b\r\n%x\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (PING[:10], len(PING) - 10, PING[10:])


@pytest.fixture(scope="module")
def server():
    lists = {"MCP_ALLOWED_HOSTS": "Notes.example:8443", "MCP_ALLOWED_ORIGINS": "https://app.example/"}
    with StubKernel().start() as stub, HttpProcess(stub.environment(**lists, GIT_COMMIT="abc123")) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=20)


def statuses(server, data):
    """The status of each reply to some bytes, after which the client sends no more."""
    with connect(server) as sock, sock.makefile("rb") as stream:
        sock.sendall(data)
        with contextlib.suppress(OSError):  # the server may have closed already
            sock.shutdown(socket.SHUT_WR)
        return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d{3}) ", stream.read())]


def mirrored(method, name=None, version=MODERN):
    return {"MCP-Protocol-Version": version, "Mcp-Method": method, "Mcp-Name": name}


def test_it_does_not_start_without_a_key_or_on_a_port_that_is_taken():
    with StubKernel().start() as stub:
        for settings, advice in (({}, "needs MCP_API_KEY"), ({"MCP_API_KEY": KEY}, "Cannot listen")):
            code, _, errors = run(stub.environment(**settings, TRANSPORT="http", PORT=str(stub.server_address[1])))
            assert (code, advice in errors) == (2, True)


@pytest.mark.parametrize("sent", [None, "Bearer", f"Bearer {KEY}x", f"Bearer {TOKEN}", f"Token {KEY}", "Bearer é"])
def test_every_request_needs_the_key(server, sent):
    for method, path in (("POST", f"/mcp?key={KEY}"), ("GET", "/health?diag=1"), ("POST", "/health/?diag=1")):
        status, headers, _ = server.exchange(method, path, PING, {"Authorization": sent})
        assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")


def test_origins_and_hosts_pass_only_if_local_or_listed(server):
    def status(name, value):
        return server.post(request("ping"), {name: value})[0]

    assert {status("Origin", each) for each in ("http://localhost:3000", "http://[::1]", "https://APP.example")} == {
        200
    }
    strangers = ["null", "http://app.example", "https://app.example:1", "http://localhost.example", "file://localhost"]
    assert {status("Origin", each) for each in strangers} == {403}
    assert {status("Host", each) for each in ("localhost", "[::1]:1", "notes.example", "NOTES.example:443")} == {200}
    assert {status("Host", each) for each in ("other.example", "0.0.0.0", "127.0.0.1.example:80")} == {403}
    for method, path in (("GET", "/health"), ("OPTIONS", "/mcp"), ("DELETE", "/mcp")):
        assert server.exchange(method, path, headers={"Origin": "https://other.example"})[0] == 403


def test_a_listed_page_passes_its_preflight_without_the_key(server):
    status, headers, _ = server.exchange(
        "OPTIONS", "/mcp", None, {"Origin": "https://app.example", "Authorization": ""}
    )
    assert (status, headers["Access-Control-Allow-Origin"]) == (204, "https://app.example")
    assert "Authorization" in headers["Access-Control-Allow-Headers"]


def test_there_is_one_endpoint_and_no_stream_or_session(server):
    assert [server.exchange(method, "/mcp")[0] for method in ("GET", "DELETE")] == [405, 405]
    for path in ("/sse", "/.well-known/oauth-protected-resource"):
        assert server.exchange("GET", path, headers={"Authorization": None})[0] == 404
    status, headers, _ = server.exchange("POST", "/mcp/", PING, {"Mcp-Session-Id": "from-before-a-restart"})
    assert (status, headers["Content-Type"], headers["Mcp-Session-Id"]) == (200, "application/json", None)


def test_health_is_open_its_diagnosis_is_not_and_neither_holds_a_secret(server):
    failure = text_of(server.post(request("tools/call", tool_call("fs.read", path="/Private")))[1])
    server.exchange("GET", f"/{KEY}")
    health = server.exchange("GET", "/health", headers={"Authorization": None, "Host": "probe.example"})[2]
    expected = {"status": "healthy", "upstream_reachable": True, "version": siyuan_mcp.__version__}
    assert json.loads(health) == {**expected, "git_commit": "abc123"}
    diagnosis = server.exchange("GET", "/health?diag=1")[2].decode()
    last = json.loads(diagnosis)["diag"][-1]
    assert (last["caller"], last["error"], last["request_id"] in failure) == ("http", "Missing", True)
    assert not re.search(f"{KEY}|{TOKEN}|Private", diagnosis + server.log())


def test_health_shows_a_wrong_token_and_probes_once_an_interval():
    with StubKernel().start() as stub, HttpProcess(stub.environment(SIYUAN_TOKEN="wrong")) as server:
        assert [json.loads(server.exchange("GET", "/health")[2])["status"] for _ in range(3)] == ["degraded"] * 3
        assert stub.count("file/readDir") == 1


@pytest.mark.parametrize("version", [None, *LEGACY])
def test_legacy_requests(server, version):
    headers, notice = {"MCP-Protocol-Version": version}, {"jsonrpc": "2.0", "method": "notifications/initialized"}
    assert server.post(request("initialize", greeting(version)))[1]["result"]["protocolVersion"] in LEGACY
    assert server.post(notice, headers) == (202, None)
    assert "3.7.0" in text_of(server.post(request("tools/call", GET_VERSION), headers)[1])
    assert server.post(request("no/such"), headers)[0] == 200
    batches = [server.post(batch, headers)[0] for batch in ([request("ping"), notice], [notice], [])]
    assert batches == ([200, 202, 400] if version in (None, "2025-03-26") else [400] * 3)


@pytest.mark.parametrize(
    ("method", "params", "headers", "status", "code"),
    [
        ("tools/call", modern(GET_VERSION), mirrored("tools/call", "system \t"), 200, None),
        ("tools/call", modern(GET_VERSION), mirrored("tools/call", "fs"), 400, -32020),
        ("tools/call", modern(GET_VERSION), mirrored("tools/call"), 400, -32020),
        ("tools/call", modern(GET_VERSION), mirrored("tools/call", "=?base64?ééé=?="), 400, -32020),
        ("tools/list", modern(), mirrored("Tools/List"), 400, -32020),
        ("tools/list", modern(), mirrored("tools/list", version=None), 400, -32020),
        ("tools/list", modern(), mirrored("tools/list", version=LEGACY[3]), 400, -32020),
        ("tools/list", modern(version="2031"), mirrored("tools/list", version="2031"), 400, -32022),
        ("tools/list", {}, mirrored("tools/list"), 400, -32602),
        ("ping", modern(), mirrored("ping"), 404, -32601),
    ],
)
def test_modern_headers_must_mirror_the_body(server, method, params, headers, status, code):
    found, reply = server.post(request(method, params), headers)
    assert (found, reply["id"], reply.get("error", {}).get("code")) == (status, 1, code)


def test_a_name_in_another_script_is_mirrored_in_base64(server):
    uri = "siyuan://note/日记"
    headers = mirrored("resources/read", f"=?base64?{base64.b64encode(uri.encode()).decode()}?=")
    assert server.post(request("resources/read", modern({"uri": uri})), headers)[1]["error"]["data"] == {"uri": uri}


def test_the_legacy_switch_refuses_a_probe_and_forgives_a_mixed_request():
    with StubKernel() as stub, HttpProcess(stub.environment(MCP_PROTOCOL="legacy")) as server:
        status, reply = server.post(request("server/discover", modern()), mirrored("server/discover"))
        assert (status, reply["error"]["code"]) == (400, -32601)
        status, reply = server.post(request("tools/list", modern()), mirrored("tools/list", version=LEGACY[3]))
        assert (status, list(reply["result"])) == (200, ["tools"])


def test_chunked_and_plain_bodies_share_a_connection(server):
    assert statuses(server, CHUNKED + CHUNKS + PLAIN + CHUNKED + CHUNKS) == [200] * 3


def test_a_client_that_waits_for_leave_to_send_gets_it(server):
    with connect(server) as sock:
        sock.sendall(HEAD + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(PING))
        assert sock.recv(999).startswith(b"HTTP/1.1 100 ")
        sock.sendall(PING)
        assert sock.recv(999).startswith(b"HTTP/1.1 200 ")


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: -1\r\n\r\n",
        b"Content-Length: 9999\r\n\r\n",
        b"Content-Length: 1\r\n" + PLAIN.removeprefix(HEAD),
        b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS,
        b"Transfer-Encoding: gzip\r\n\r\n" + CHUNKS,
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n1\r\nlonger\r\n0\r\n\r\n",
    ],
    ids=["negative", "cut short", "two lengths", "length and chunks", "gzip", "bad size", "long chunk"],
)
def test_wrong_framing_is_refused_and_ends_the_connection(server, rest):
    assert statuses(server, HEAD + rest + PLAIN) == [400]


def test_an_oversized_request_is_refused_before_its_body_is_sent(server):
    size = siyuan_mcp.MAX_MESSAGE_BYTES + 1
    for start in (HEAD + b"Content-Length: %d\r\n\r\n" % size, CHUNKED + b"%x\r\n" % size):
        with connect(server) as sock:
            sock.sendall(start)
            assert sock.recv(999).startswith(b"HTTP/1.1 413 ")
    assert statuses(server, HEAD + b"X: y\r\n" * 101 + b"\r\n") == [431]


@pytest.mark.parametrize(("megabytes", "key", "status"), [(33, KEY, 413), (8, "wrong", 401)])
def test_a_client_that_sends_a_whole_large_body_first_still_learns_why_it_is_refused(server, megabytes, key, status):
    assert server.exchange("POST", "/mcp", bytes(megabytes << 20), {"Authorization": f"Bearer {key}"})[0] == status


@st.composite
def mangled(draw):
    """A sound first line, then a request with some stretches replaced."""
    line, _, rest = draw(st.sampled_from([PLAIN, CHUNKED + CHUNKS])).partition(b"\n")
    pieces = st.sampled_from(
        [b"\r\n", b"\n ", b":", b"-1", b"f" * 30, b"\r\nOrigin: \xff", b"\r\nExpect: 100-continue"]
    )
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(rest)))
        rest = rest[:at] + draw(pieces | st.binary(max_size=9)) + rest[at + draw(st.integers(0, 30)) :]
    return line + b"\n" + rest


@given(mangled())
def test_a_mangled_request_is_always_answered(server, data):
    assert {*statuses(server, data)[:1]} & {100, 200, 202, 400, 401, 403, 413}


@given(st.binary(max_size=200))
def test_any_bytes_end_their_own_connection_and_nothing_else(server, data):
    assert 200 not in statuses(server, data)
    assert server.post(request("ping")) == PONG
    assert not re.search(r"Traceback|ended by (?!Connection|BrokenPipe)", server.log())


def test_slow_clients_and_slow_calls_hold_up_no_one():
    with StubKernel().start() as stub, HttpProcess(stub.environment()) as server, contextlib.ExitStack() as stack:
        for stop in (0, 9, len(HEAD), -5) * 8:
            stack.enter_context(connect(server)).sendall(PLAIN[:stop])
        stub.held = "system/version"
        slow = stack.enter_context(ThreadPoolExecutor()).submit(server.post, request("tools/call", GET_VERSION))
        until(lambda: stub.count("system/version"))
        assert "total" in text_of(server.post(request("tools/call", tool_call("fs.ls", path="/")))[1])
        assert not slow.done()
        stub.released.set()
        assert "3.7.0" in text_of(slow.result()[1])


def test_connections_are_capped_and_idle_or_dripping_ones_are_dropped(monkeypatch):
    def answered():
        with contextlib.suppress(OSError):
            return statuses(server, PLAIN) == [200]

    monkeypatch.setattr(siyuan_mcp, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(siyuan_mcp, "IDLE_SECONDS", 0.5)
    with StubKernel() as stub:
        service = siyuan_mcp.Service(siyuan_mcp.Settings(stub.environment(MCP_API_KEY=KEY)))
        with siyuan_mcp.http_server(siyuan_mcp.HttpApp(siyuan_mcp.Protocol(service)), 0) as server:
            server.port = server.server_address[1]
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                with connect(server):
                    assert not answered()
                    until(answered)
                for start in (HEAD + b"Content-Length: 999\r\n\r\n", b"POST /mcp HTTP/1.1\r\nX: "):
                    until(answered)
                    siyuan_mcp.pause(0.1)  # the slot is freed after the reply
                    with connect(server) as sock, pytest.raises(OSError):
                        for piece in (start, *[b"x"] * 100):
                            sock.sendall(piece)
                            siyuan_mcp.pause(0.05)
            finally:
                server.shutdown()


@pytest.mark.live("the real process")
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_sigterm_finishes_and_answers_a_write_in_flight(world, proxy):
    world.note("/NB/A", "one")
    proxy.spoil("transactions", "delay")
    with HttpProcess(world.environment(SIYUAN_URL=proxy.url)) as server, ThreadPoolExecutor() as pool, connect(server):
        write = pool.submit(server.post, request("tools/call", tool_call("fs.append", path="/NB/A", markdown="two")))
        until(lambda: proxy.delayed)
        server.process.send_signal(signal.SIGTERM)
        assert "undo=" in text_of(write.result()[1])
        assert server.process.wait(60) == 0
    assert world.texts("/NB/A") == ["one", "two"]


@pytest.mark.live("load")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sixteen_clients_lose_no_write_get_no_wrong_reply_and_memory_stays_flat(world, record_property):
    clients, rounds = range(16), 9
    world.note("/NB/Shared", "start")
    for client in clients:
        world.note(f"/NB/Own{client}", f"own{client}x0")

    def call(id, action, **arguments):
        params, is_modern = tool_call(action, **arguments), id[0] % 2
        message = request("tools/call", modern(params) if is_modern else params, str(id))
        status, reply = server.post(message, mirrored("tools/call", params["name"]) if is_modern else {})
        assert (status, reply["id"], "isError" in reply["result"]) == (200, str(id), "Absent" in str(params)), reply
        return text_of(reply)

    def work(client, round):
        id, own, word = (client, round), f"/NB/Own{client}", f"own{client}x{round + 1}"
        call(id, "fs.append", path="/NB/Shared", markdown=f"line {client} {round}")
        call(id, "fs.replace", path=own, old=f"own{client}x{round}", new=word)
        assert word in call(id, "fs.read", path=own)
        assert own in call(id, "fs.search", query=word)
        assert f"line {client} {round}" in call(id, "fs.read", path="/NB/Shared")
        assert f"Own{client}" in call(id, "fs.ls", path="/NB")
        call(id, "fs.read", path="/NB/Absent")

    memory = []
    with HttpProcess(world.environment()) as server, ThreadPoolExecutor(len(clients)) as pool:
        for round in range(rounds):
            list(pool.map(work, clients, [round] * len(clients)))
            memory.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]))
        assert world.kernel.token not in server.log()
    record_property("resident KiB after each round", memory)
    written = [f"line {client} {round}" for client in clients for round in range(rounds)]
    assert sorted(world.texts("/NB/Shared")) == sorted(["start", *written])
    assert [world.texts(f"/NB/Own{client}") for client in clients] == [[f"own{client}x{rounds}"] for client in clients]
    assert memory[-1] - memory[2] < 10 * 1024, memory
