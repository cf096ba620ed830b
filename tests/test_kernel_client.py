"""The kernel client: where the token goes, what is retried, and how each fault is told."""

import pytest

import siyuan_mcp
from rig.wire import TOKEN, StubKernel, envelope, run
from siyuan_mcp import Caller, Failure, Kernel, Service, Settings, Unanswered

VERSION = (200, envelope("3.7.0"))


def client(stub, **settings):
    return Kernel(Settings(stub.environment(**settings)))


def told(stub, **settings):
    """What a model reads when a call fails."""
    reply = Service(Settings(stub.environment(**settings))).call("system.get_version", {}, Caller("stdio"))
    assert reply.failed
    assert "secret" not in reply.text
    return reply.text


def test_a_path_prefix_and_a_trailing_slash_are_fine_and_the_connection_is_kept(stub):
    kernel = client(stub, SIYUAN_URL=f"{stub.url}/my/notes/")
    assert [kernel.read("system/version") for _ in range(2)] == ["3.7.0"] * 2
    assert stub.requests == [f"/my/notes/api/system/{name}" for name in ("bootProgress", "version", "version")]


def test_a_read_is_retried_with_growing_pauses_up_to_the_limit(stub, monkeypatch):
    pauses = []
    monkeypatch.setattr(siyuan_mcp, "pause", pauses.append)
    kernel = client(stub, SIYUAN_RETRY_MAX_ATTEMPTS="4", SIYUAN_RETRY_INITIAL_BACKOFF="0.75")
    stub.replies["system/version"] = [(502, b""), None, (503, b""), VERSION, (500, b"")]
    assert kernel.read("system/version") == "3.7.0"
    assert pauses == [0.75, 1.5, 2]
    with pytest.raises(Unanswered, match="HTTP 500"):
        kernel.read("system/version")
    assert stub.count("system/version") == 8


@pytest.mark.parametrize("fault", [(502, b""), None], ids=["bad gateway", "hang-up"])
def test_a_write_is_sent_once(stub, fault):
    stub.replies.update({"transactions": [fault], "file/putFile": [fault]})
    with pytest.raises(Unanswered):
        client(stub).transact([{"action": "delete"}])
    with pytest.raises(Unanswered):
        client(stub).put_file("/temp/a", b"a")
    assert (stub.count("transactions"), stub.count("file/putFile")) == (1, 1)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, envelope(None)), "gave no data for system/version"),
        ((200, envelope(None, -1, "内核忙")), "refused system/version: 内核忙"),
        ((200, b"<html>Sign in</html>"), "not SiYuan's JSON. Check SIYUAN_URL"),
        ((200, b"[]"), "not SiYuan's JSON"),
        ((404, b""), "must name SiYuan 3.7 or newer"),
    ],
)
def test_an_answer_that_will_not_improve_is_told_and_not_retried(stub, reply, message):
    stub.replies["system/version"] = [reply]
    text = told(stub)
    assert message in text
    assert "[retryable]" not in text
    assert stub.count("system/version") == 1


@pytest.mark.parametrize("status", [200, 202])
def test_another_web_server_at_the_url_is_blamed_and_not_the_workspace(stub, status):
    stub.replies = {name: [(status, b"<html>Sign in</html>")] for name in stub.replies}
    assert "SIYUAN_URL" in told(stub)


def test_a_closed_siyuan_is_told_with_its_address_and_the_fix():
    with StubKernel() as stub:
        text = told(stub)
    assert f"Cannot reach SiYuan at {stub.url}" in text
    assert "Start it, or set SIYUAN_URL. [retryable]" in text


def test_a_wrong_token_is_told_and_not_retried(stub):
    assert "refused the token. Set SIYUAN_TOKEN" in told(stub, SIYUAN_TOKEN="secret-but-wrong")
    assert stub.count("file/getFile") == 1


def test_a_kernel_that_is_still_starting_is_asked_nothing_else(stub):
    stub.replies["system/bootProgress"] = [(200, envelope({"progress": 40}))]
    assert "still starting (40%). Try again in a moment. [retryable]" in told(stub)
    assert set(stub.requests) == {"/api/system/bootProgress"}


def test_a_call_that_times_out_is_not_piled_on_the_kernel(stub):
    stub.held = "system/version"
    assert "did not answer within 1 s" in told(stub, SIYUAN_TIMEOUT="1")
    assert stub.count("system/version") == 1


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(stub, status):
    with StubKernel().start() as other:
        stub.replies["system/version"] = [(status, b"", ("Location", f"{other.url}/api/system/version"))]
        assert "Redirects are not followed" in told(stub)
        assert other.requests == []


def test_a_proxy_in_the_environment_is_not_used(stub):
    with StubKernel().start() as other:
        proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "https_proxy", "all_proxy"), other.url)
        code, output, _ = run(stub.environment(**proxies, no_proxy="", NO_PROXY=""), "system", "get_version")
        assert (code, "3.7.0" in output, other.requests) == (0, True, [])


def test_an_https_url_never_falls_back_to_plain_text(stub):
    told(stub, SIYUAN_URL=stub.url.replace("http", "https"), SIYUAN_TIMEOUT="1")
    assert stub.requests == []


def test_an_answer_past_the_size_limit_is_refused(stub, monkeypatch):
    monkeypatch.setattr(siyuan_mcp, "MAX_KERNEL_REPLY_BYTES", 100)
    stub.replies["system/version"] = [(200, envelope("x" * 100)), VERSION]
    kernel = client(stub)
    with pytest.raises(Failure, match="Ask for less"):
        kernel.read("system/version")
    assert kernel.read("system/version") == "3.7.0"


def test_the_index_is_flushed_only_for_a_search_that_follows_a_write(world, mcp):
    world.note("/NB/A", "one")
    mcp("fs.append", path="/NB/A", markdown="zebra")
    for flushes in (1, 0):
        mcp.endpoints.clear()
        assert mcp("fs.search", query="zebra")["total"] == 1
        assert mcp.endpoints.count("sqlite/flushTransaction") == flushes


def test_a_closed_notebook_is_told_with_the_fix(world, mcp):
    world.note("/NB/A")
    world.api("notebook/closeNotebook", notebook=world.notebook("NB"))
    text = mcp.fails("fs.read", path="/NB/A")
    assert "closed" in text
    assert "notebook open" in text or "set_open_state" in text


def test_the_real_kernel_refuses_a_wrong_token(world):
    assert "refused the token" in world.server(SIYUAN_TOKEN=TOKEN).fails("fs.ls", path="/")


@pytest.mark.live("restarts the kernel")
def test_a_server_outlives_its_kernel_and_names_read_only_mode(world, mcp):
    world.note("/NB/A", "kept")
    assert "kept" in mcp.text("fs.read", path="/NB/A")
    try:
        world.kernel.stop()
        assert "Cannot reach SiYuan" in mcp.fails("fs.read", path="/NB/A")
        world.kernel.restart("--readonly=true")
        refusal = mcp.fails("fs.append", path="/NB/A", markdown="lost")
        assert "read-only mode" in refusal
        assert "Nothing was written" in refusal
        assert "kept" in mcp.text("fs.read", path="/NB/A")
    finally:
        world.kernel.restart()
    mcp("fs.append", path="/NB/A", markdown="added")
    assert world.texts("/NB/A") == ["kept", "added"]
