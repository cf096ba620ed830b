"""JSON-RPC in five revisions: openings, errors, resources, prompts, confirmations and the log."""

import json
import re
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

import siyuan_mcp
from rig.wire import (
    GET_VERSION,
    LEGACY,
    META,
    MODERN,
    TOKEN,
    YES,
    StubKernel,
    greeting,
    modern,
    request,
    text_of,
    tool_call,
)

LISTS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
NOTICE = {"jsonrpc": "2.0", "method": "notifications/initialized"}
REMOVE = tool_call("fs.rm", path="/NB/A")
NOES = [{"action": "decline"}, {"action": "cancel"}, {"action": "accept"}, {**YES, "content": {"ok": "true"}}]


@pytest.fixture(scope="module")
def stub():
    with StubKernel().start() as stub:
        yield stub


class Client:
    def __init__(self, stub, **settings):
        self.service = siyuan_mcp.Service(siyuan_mcp.Settings(stub.environment(**settings)))
        self.protocol, self.session = siyuan_mcp.Protocol(self.service), siyuan_mcp.Session("stdio")

    def send(self, message):
        return json.loads(siyuan_mcp.encode_message(self.protocol.handle(message, self.session)[0]))

    def result(self, method, params=None):
        return self.send(request(method, params))["result"]

    def error(self, method, params=None):
        return self.send(request(method, params))["error"]


@pytest.fixture
def client(stub):
    return Client(stub)


@pytest.mark.parametrize(("asked", "agreed"), [*zip(LEGACY, LEGACY), (MODERN, LEGACY[-1]), ("1999", LEGACY[-1])])
def test_initialize_agrees_on_a_revision_and_the_session_works(client, asked, agreed):
    result = client.result("initialize", greeting(asked))
    assert (result["protocolVersion"], result["serverInfo"]["version"]) == (agreed, siyuan_mcp.__version__)
    assert result["capabilities"] == {"tools": {}, "resources": {}, "prompts": {}, "completions": {}}
    assert "Start with fs" in result["instructions"]
    assert client.send(NOTICE) is None
    assert client.result("ping") == {}
    assert set(client.result("tools/call", GET_VERSION)) == {"content"}


def test_a_modern_client_needs_no_opening_and_a_probe_fixes_no_era(client):
    found = client.result("server/discover", modern())
    assert sorted(found["supportedVersions"]) == [*LEGACY, MODERN]
    assert found["instructions"] == client.result("initialize", greeting(LEGACY[0]))["instructions"]
    for method in ("server/discover", *LISTS, "resources/read"):
        result = client.result(method, modern({"uri": "siyuan://help"}))
        assert (result["resultType"], result["cacheScope"], type(result["ttlMs"])) == ("complete", "private", int)
        assert result["_meta"][f"{META}serverInfo"]["name"] == "siyuan"
    failed = client.result("tools/call", modern(tool_call("fs.read", path=[])))
    assert (failed["resultType"], failed["isError"]) == ("complete", True)
    assert "resultType" not in client.result("tools/list", {"_meta": {"progressToken": 1}})


def test_an_unknown_modern_revision_is_told_what_is_served(client):
    error = client.error("tools/list", modern(version="2031-01-01"))
    assert error["code"] == -32022
    assert error["data"] == {"requested": "2031-01-01", "supported": [MODERN, *reversed(LEGACY)]}


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("logging/setLevel", {}, -32601),
        ("ping", modern(), -32601),
        ("initialize", modern(), -32601),
        ("server/discover", None, -32602),
        ("tools/list", {"_meta": {f"{META}protocolVersion": MODERN}}, -32602),
        ("tools/list", {"cursor": ""}, -32602),
        ("tools/list", [1], -32602),
        ("tools/call", None, -32602),
        ("tools/call", {"name": "nothing"}, -32602),
        ("tools/call", {"name": "fs", "arguments": [1]}, -32602),
        ("prompts/get", {"name": "nothing"}, -32602),
        ("resources/read", {"uri": 1}, -32602),
    ],
)
def test_a_bad_request_gets_its_code(client, method, params, code):
    assert client.error(method, params)["code"] == code


@pytest.mark.parametrize("id", [0, -1, 2**70, "", "0", "号"])
def test_an_id_comes_back_as_it_went(client, id):
    assert client.send(request("ping", id=id)) == {"jsonrpc": "2.0", "id": id, "result": {}}


@pytest.mark.parametrize("message", [None, "ping", {}, [], *(request("ping", id=id) for id in (None, True, 1.5, []))])
def test_what_is_no_request_gets_an_error_without_an_id(client, message):
    reply = client.send(message)
    assert (set(reply), reply["error"]["code"]) == ({"jsonrpc", "error"}, -32600)


def test_notifications_and_stray_answers_get_no_reply_and_run_nothing(client):
    assert client.send({"jsonrpc": "2.0", "method": "tools/call", "params": GET_VERSION}) is None
    assert client.send({"jsonrpc": "2.0", "method": "no/such"}) is None
    assert client.send({"jsonrpc": "2.0", "id": 9, "result": {}}) is None
    assert not client.service.recent


def test_batches_are_taken_in_the_one_revision_that_has_them(client):
    batch = [request("ping", id=0), NOTICE, 7, request("initialize", greeting(LEGACY[3]), 2), [request("ping")]]
    client.result("initialize", greeting("2025-03-26"))
    assert [reply.get("error", {}).get("code") for reply in client.send(batch)] == [None, -32600, -32600, -32600]
    assert client.send([NOTICE]) is None
    assert client.send([])["error"]["code"] == -32600
    client.result("initialize", greeting("2025-06-18"))
    assert client.send(batch)["error"]["code"] == -32600


def test_the_legacy_switch_makes_a_probing_client_fall_back(stub):
    client = Client(stub, MCP_PROTOCOL="legacy")
    assert client.error("server/discover", modern())["code"] == -32601
    assert client.result("initialize", greeting(LEGACY[3]))["protocolVersion"] == LEGACY[3]


@pytest.mark.parametrize("tools", ["grouped", "flat"])
def test_lists_hold_no_null_and_every_array_has_typed_items(stub, tools):
    def check(node):
        assert node is not None
        if isinstance(node, dict) and node.get("type") == "array":
            assert node["items"]["type"]
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            check(child)

    client = Client(stub, SIYUAN_TOOLS=tools)
    for method in LISTS:
        (entries,) = client.result(method).values()
        check([{**entry, "outputSchema": {}} for entry in entries])


def test_a_mistake_that_the_model_can_fix_is_a_tool_error(client):
    for arguments, advice in [
        ({}, "action is missing"),
        ({"action": "raed"}, "Nearest: read"),
        ({"action": "ls", "path": {"a": 1}}, "path must be of type string"),
        ({"action": "write", "path": "/A/B", "markdown": "", "dryRnu": True}, "Nearest: dryRun"),
        ({"action": "ls", "path": "\ud800"}, "surrogate"),
        ({"action": "read", "paths": ["/A"] * 20_001}, "20000 items at most"),
    ]:
        result = client.result("tools/call", {"name": "fs", "arguments": arguments})
        assert result["isError"]
        assert advice in result["content"][0]["text"]


def test_a_fault_outside_the_pipeline_is_answered(client):
    client.protocol.methods["prompts/list"] = lambda params, caller: 1 / 0
    assert client.error("prompts/list")["code"] == -32603


def test_each_call_logs_one_json_line_that_an_error_points_to(client, capsys):
    client.result("tools/call", modern(GET_VERSION))
    failure = text_of(client.send(request("tools/call", tool_call("fs.read", path="/Private words"))))
    log = capsys.readouterr().err
    good, bad = map(json.loads, log.splitlines())
    expected = {"level": "INFO", "tool_name": "system.get_version", "caller": "stdio", "outcome": "success"}
    assert good.items() >= {**expected, "kernel_status": 200, "args_size_bytes": 2, "protocol": MODERN}.items()
    assert set(good) >= {"ts", "latency_ms", "message"}
    assert (bad["outcome"], uuid.UUID(bad["request_id"]).version) == ("error", 4)
    assert failure.endswith(f"[request_id={bad['request_id']}]")
    assert "Private" not in log
    assert TOKEN not in log


def test_every_listed_resource_reads(client):
    texts = {}
    for resource in client.result("resources/list")["resources"]:
        (content,) = client.result("resources/read", {"uri": resource["uri"]})["contents"]
        assert (content["uri"], content["mimeType"]) == (resource["uri"], resource["mimeType"])
        texts[resource["name"]] = content["text"]
    assert "root_id" in texts["schema"]
    assert json.loads(texts["status"])["upstream_reachable"] is True
    assert TOKEN not in str(texts)


def test_every_action_has_its_help_as_a_resource(client):
    for action in filter(client.service.enabled, siyuan_mcp.ACTIONS.values()):
        (content,) = client.result("resources/read", {"uri": f"siyuan://help/action/{action.tool}/{action.verb}"})[
            "contents"
        ]
        assert content["text"].startswith(f"{action.tool} {action.verb}(")


@pytest.mark.parametrize("uri", ["siyuan://", "siyuan://help/action/fs/no", "siyuan://note/../../conf", "note/A"])
def test_a_missing_resource_has_the_code_of_its_era(client, uri):
    errors = [client.error("resources/read", params) for params in ({"uri": uri}, modern({"uri": uri}))]
    assert [(error["code"], error["data"]) for error in errors] == [(-32002, {"uri": uri}), (-32602, {"uri": uri})]


def test_notes_are_resources_and_complete_by_path_unless_hidden(world):
    world.note("/Work/日记 1/Inner", "你好")
    world.note("/Work/Empty")
    world.note("/Worries/A", "zebra")
    mcp = world.server(SIYUAN_PERMISSIONS="Worries=none")

    def read(uri):
        return mcp.rpc("resources/read", {"uri": f"siyuan://{uri}"})

    def complete(name, value):
        params = {"ref": {"type": "ref/prompt", "name": "daily_review"}, "argument": {"name": name, "value": value}}
        return mcp.rpc("completion/complete", params)["result"]["completion"]["values"]

    assert "你好" in read("note/Work/%E6%97%A5%E8%AE%B0%201/Inner")["result"]["contents"][0]["text"]
    assert "result" in read("note/Work/Empty")
    assert read("note/Worries/A")["error"]["code"] == -32002
    assert [each["name"] for each in json.loads(read("notebooks")["result"]["contents"][0]["text"])] == ["Work"]
    assert complete("notebook", "wo") == ["Work"]
    assert complete("path", "Work/日") == ["Work/日记 1"]
    assert complete("path", "Worries/") == complete("days", "") == []


def test_help_completes_the_actions_of_the_chosen_tool(client):
    params = {"argument": {"name": "action", "value": "re"}, "context": {"arguments": {"tool": "fs"}}}
    completion = client.result("completion/complete", params)["completion"]
    assert completion == {"values": ["read", "replace", "reorder"], "total": 3, "hasMore": False}


@pytest.mark.parametrize(("name", "number"), [("daily_review", "days"), ("process_inbox", "limit")])
def test_a_prompt_takes_its_arguments_and_names_tools_that_are_listed(stub, client, name, number):
    def text(client, **arguments):
        (message,) = client.result("prompts/get", {"name": name, "arguments": arguments})["messages"]
        return message["content"]["text"]

    listed = {each["name"]: each["arguments"] for each in client.result("prompts/list")["prompts"]}
    assert [each["name"] for each in listed[name]] == ["notebook", number]
    assert re.search(r" 7 .*notebook \{Inbox\}", text(client, notebook="{Inbox}", **{number: "7"}))
    assert "all notebooks" in text(client)
    flat = Client(stub, SIYUAN_TOOLS="flat")
    assert set() < set(re.findall(r"siyuan_\w+", text(flat))) <= {tool["name"] for tool in flat.protocol.tools}


def test_progress_rises_and_comes_only_when_asked_for(world, mcp):
    world.note("/NB/A", "one")
    notes = []
    mcp.session.notify = notes.append
    call = tool_call("batch.run", steps=[{"do": "fs.append", "args": {"path": "/NB/A", "markdown": "x"}}] * 3)
    mcp.rpc("tools/call", call)
    assert notes == []
    mcp.rpc("tools/call", {**call, "_meta": {"progressToken": 0}})
    assert {(note["method"], note["params"]["progressToken"]) for note in notes} == {("notifications/progress", 0)}
    numbers = [note["params"]["progress"] for note in notes]
    assert numbers == sorted(set(numbers))


def test_a_legacy_client_is_asked_and_only_a_plain_yes_removes(world, mcp):
    world.note("/NB/A")
    questions, answers = [], [*NOES, {}, YES]
    mcp.session.request = lambda *question: questions.append(question) or answers.pop(0)
    mcp.rpc("initialize", greeting("2025-06-18", elicitation={}))
    while len(answers) > 1:
        assert "SIYUAN_CONFIRM" in text_of(mcp.rpc("tools/call", REMOVE))
    assert world.titles("/NB") == ["A"]
    assert "undo=" in text_of(mcp.rpc("tools/call", REMOVE))
    assert world.titles("/NB") == []
    assert all(method == "elicitation/create" and "/NB/A" in form["message"] for method, form in questions)


def test_a_client_that_cannot_show_a_form_gets_a_plan(world, mcp):
    world.note("/NB/A")
    mcp.session.request = lambda *_: YES
    for opening in (greeting("2025-03-26", elicitation={}), greeting("2025-11-25", elicitation={"url": {}})):
        mcp.rpc("initialize", opening)
        assert "plan=" in text_of(mcp.rpc("tools/call", REMOVE))
    assert "plan=" in text_of(mcp.rpc("tools/call", modern(REMOVE)))
    assert world.titles("/NB") == ["A"]


def test_a_modern_client_confirms_once_and_only_what_it_was_asked(world, mcp):
    world.note("/NB/A")
    world.note("/NB/B")

    def call(params=REMOVE, **more):
        return mcp.rpc("tools/call", modern({**params, **more}, elicitation={"form": {}}))

    def ask():
        interim = call()["result"]
        assert (interim["resultType"], "ttlMs" in interim) == ("input_required", False)
        assert "/NB/A" in interim["inputRequests"]["confirm"]["params"]["message"]
        return interim["requestState"]

    yes = {"inputResponses": {"confirm": YES}}
    assert call(**yes)["result"]["resultType"] == "input_required"
    assert call(requestState=ask())["result"]["resultType"] == "input_required"
    assert call(**yes, requestState="0" * 32)["error"]["code"] == -32602
    assert call(tool_call("fs.rm", path="/NB/B"), **yes, requestState=ask())["result"]["isError"]
    for answer in NOES:
        state = ask()
        assert "SIYUAN_CONFIRM" in text_of(call(inputResponses={"confirm": answer}, requestState=state))
        assert call(**yes, requestState=state)["error"]["code"] == -32602
    assert sorted(world.titles("/NB")) == ["A", "B"]
    state = ask()
    assert "undo=" in text_of(call(**yes, requestState=state))
    assert call(**yes, requestState=state)["error"]["code"] == -32602
    assert world.titles("/NB") == ["B"]


WORDS = st.sampled_from(
    ["", " ", "/", "/NB", "/NB/A", "/NB/A#H", "/NB/*", "20270101000000-abcdefg", "[", "\0", "\ud800"]
)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=9)
)
JUNK = st.recursive(
    SCALARS | WORDS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3), max_leaves=5
)


def objects(**fields):
    """Objects with any of these fields, each of them fitting or junk."""
    return st.fixed_dictionaries({}, optional={name: st.one_of(each, each, JUNK) for name, each in fields.items()})


METHODS = [
    *LISTS,
    "initialize",
    "server/discover",
    "tools/call",
    "resources/read",
    "prompts/get",
    "completion/complete",
]
PARAMS = objects(
    name=st.sampled_from(["fs", "batch", "daily_review"]),
    arguments=objects(action=st.sampled_from(["help", "ls"]), topic=WORDS, notebook=WORDS),
    uri=st.builds("siyuan://{}{}".format, st.sampled_from(["note", "help", "status"]), WORDS),
    argument=objects(name=st.sampled_from(["path", "notebook", "action"]), value=WORDS),
    context=objects(arguments=objects(tool=WORDS)),
    protocolVersion=st.sampled_from(LEGACY),
    capabilities=objects(elicitation=JUNK),
    inputResponses=objects(confirm=st.just(YES)),
    requestState=WORDS,
    _meta=st.just(modern(elicitation={})["_meta"]) | objects(progressToken=WORDS),
)


@given(st.sampled_from(METHODS), PARAMS | JUNK)
def test_any_request_gets_one_well_formed_reply(stub, method, params):
    reply = Client(stub, SIYUAN_LOG_LEVEL="error").send(request(method, params, id="a"))
    assert (reply.pop("jsonrpc"), reply.pop("id")) == ("2.0", "a")
    assert set(reply) in ({"result"}, {"error"})
    assert "Internal error" not in str(reply)


@given(st.lists(objects(jsonrpc=st.just("2.0"), id=st.integers(), method=st.just("ping"), result=JUNK) | JUNK))
def test_any_batch_is_answered_for_each_request_in_it(stub, batch):
    client = Client(stub)
    client.result("initialize", greeting("2025-03-26"))
    replies = client.send([*batch, request("ping", id="last")])
    requests = [each for each in batch if isinstance(each, dict) and "method" in each and type(each.get("id")) is int]
    assert {each["id"] for each in requests} | {"last"} <= {reply.get("id") for reply in replies}


def values(kind):
    """Values that pass for a parameter's type, so that junk reaches the handlers too."""
    fields = siyuan_mcp.record_params(kind)
    if fields is not None:
        return arguments_for(fields)
    if siyuan_mcp.item_type(kind):
        return st.lists(values(siyuan_mcp.item_type(kind)), max_size=2)
    if siyuan_mcp.choices_of(kind):
        return st.sampled_from(siyuan_mcp.choices_of(kind))
    numbers = st.sampled_from([0, 1, 2, 7, 2**31, 2**53 - 1])
    kinds = {
        "int": numbers,
        "float": numbers,
        "bool": st.booleans(),
        "Json": JUNK,
        "Data": st.dictionaries(WORDS, JUNK),
    }
    places = st.sampled_from(["/NB", "/NB/A", "/NB/A", "/NB/A#H", "/NB/New", "/"])
    fitting = {"Notebook": st.just("NB"), "Note": st.just("/NB/A"), "Database": st.just("Table")}
    return {**kinds, **fitting}.get(kind, places if kind in siyuan_mcp.ADDRESS_TYPES else WORDS | st.text(max_size=9))


def arguments_for(params):
    required = {each.public: values(each.type) for each in params if each.default is siyuan_mcp.REQUIRED}
    optional = {each.public: values(each.type) for each in params if each.public not in required}
    return st.fixed_dictionaries(required, optional=optional)


def calls(action):
    junk = st.dictionaries(st.sampled_from([each.public for each in action.accepted] or ["x"]), JUNK, max_size=1)
    return st.builds(
        lambda given, spoilt: tool_call(action.name, **{**given, **spoilt}),
        arguments_for(action.params),
        st.one_of(st.just({}), st.just({}), junk),
    )


@given(st.sampled_from(list(siyuan_mcp.FLAT_TOOLS)), st.data())
def test_junk_arguments_to_a_flat_tool_are_never_an_internal_error(stub, name, data):
    params = [param for param, _ in siyuan_mcp.flat_params(siyuan_mcp.FLAT_TOOLS[name])]
    arguments = data.draw(objects(**{each.name: values(each.type) for each in params}))
    client = Client(stub, SIYUAN_TOOLS="flat", SIYUAN_LOG_LEVEL="error")
    if not name.endswith("pdf"):
        assert "Internal error" not in text_of(
            client.send(request("tools/call", {"name": name, "arguments": arguments}))
        )


@pytest.mark.live("makes thousands of requests")
@pytest.mark.parametrize("tool", siyuan_mcp.TOOLS)
def test_junk_arguments_are_never_an_internal_error(world, mcp, tool, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # exports land there
    world.note("/NB/A", "## H\n\n- [ ] one #tag#\n\ntwo")
    mcp("av.create", path="/NB/A", name="Table", columns=[{"name": "Title"}, {"name": "N", "type": "number"}])
    actions = [each for each in siyuan_mcp.ACTIONS.values() if each.tool == tool and mcp.service.enabled(each)]

    @given(st.one_of([calls(action) for action in actions]))
    def check(call):
        writes = siyuan_mcp.ACTIONS[f"{tool}.{call['arguments']['action']}"].writes
        call["arguments"].update({"dryRun": True} if writes else {})
        assert "Internal error" not in text_of(mcp.rpc("tools/call", call)), mcp.service.recent[-1]["error"]

    check()
