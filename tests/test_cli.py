"""The command line."""

import io
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import siyuan_mcp
from rig.process import SCRIPT, StdioProcess, clean_environment
from rig.wire import KEY, TOKEN, StubKernel, envelope, run, until
from rig.world import handle


@pytest.fixture
def command(capsys):
    """Run a command in this process, for its exit code, output and errors."""

    def command(service, line):
        tool, *words = shlex.split(line)
        return siyuan_mcp.run_command(service, tool, words), *capsys.readouterr()

    return command


def parsed(name, *words):
    """The arguments that an action gets from a command's flags."""
    action = siyuan_mcp.ACTIONS[name]
    return action.bind(siyuan_mcp.command_arguments(action, [str(word) for word in words]))


def test_every_action_has_help_whose_flags_make_its_example(stub, command):
    service = siyuan_mcp.Service(siyuan_mcp.Settings(stub.environment()))
    service.settings.enabled = list(siyuan_mcp.ACTIONS)
    for name, action in siyuan_mcp.ACTIONS.items():
        assert f"\n{action.verb}(" in command(service, f"{action.tool} --help")[1]
        code, text, _ = command(service, f"{action.tool} {action.verb.replace('_', '-')} --help")
        flags = {siyuan_mcp.name_key(flag): flag for flag in re.findall(r"(?m)^  (--[a-z0-9-]+): ", text)}
        assert (code, set(flags)) == (0, {siyuan_mcp.name_key(param.name) for param in action.params}), name
        assert "idempotencyKey" not in text
        words = []
        for key, value in action.sample().items():
            flag = flags.get(siyuan_mcp.name_key(key), f"--{key}")
            words += [flag, value] if isinstance(value, str) else [f"{flag}-json", json.dumps(value)]
        assert parsed(name, *words) == action.bind(action.sample()), name
    assert stub.requests == []


def test_flags_take_values_as_a_shell_gives_them(tmp_path):
    assert parsed("fs.write", "--path=/A/b=c", "--overwrite", "--markdown", "- [ ] --json") == {
        "path": "/A/b=c",
        "overwrite": True,
        "markdown": "- [ ] --json",
    }
    assert parsed("fs.read", "--images", "False", "--blockLimit", "5") == {"images": False, "block_limit": 5}
    assert parsed("fs.replace", "--path", "/A", "--old", "1", "--new", "")["new"] == ""
    (tmp_path / "list").write_text('["/A/4"]')
    paths = ["--paths", "/A/1,2", "--paths-json", '["/A/3"]', "--paths-file", tmp_path / "list"]
    assert parsed("fs.read", *paths) == {"paths": ["/A/1,2", "/A/3", "/A/4"]}


@pytest.mark.parametrize("content", ["甲\n\n乙\n", "\ufeff甲\r\n\r\n乙\r\n", "甲\r\r乙\r"])
def test_a_text_file_is_read_as_people_save_it(tmp_path, content):
    (tmp_path / "a.md").write_bytes(content.encode())
    assert parsed("fs.append", "--path", "/A/B", "--markdown-file", tmp_path / "a.md")["markdown"] == "甲\n\n乙\n"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("fz ls", "There is no command 'fz'. Nearest: fs"),
        ("fs raed", "Nearest: read"),
        ("fs ls /NB", "Expected --name value at '/NB'"),
        ("fs rm", "Missing argument: path"),
        ("fs rm --path /A --path /B", "given twice"),
        ("fs rm --path /A --dry-rnu=true", "Unknown argument"),
        ("fs rm --path /A --plan abc", "Use --dry-run, then --yes"),
        ("fs rm --path /A --idempotency-key abc", "the command line has none"),
        ("fs read --paths-json [", "--paths-json is not JSON"),
        ("fs append --path /A --markdown-file absent.md", "Cannot read absent.md"),
        ("fs append --path /A --markdown-file gbk.md", "Cannot read gbk.md as UTF-8"),
        ("fs append --path /A --markdown-file huge.md", "huge.md is over 32 MiB"),
        ("config emacs", "Name a client: claude-code"),
    ],
)
def test_bad_usage_exits_with_2_and_calls_nothing(stub, tmp_path, line, advice):
    (tmp_path / "gbk.md").write_bytes("日记".encode("gbk"))
    with open(tmp_path / "huge.md", "wb") as file:
        file.truncate(siyuan_mcp.MAX_MESSAGE_BYTES + 1)
    code, output, errors = run(stub.environment(), *line.split(), cwd=tmp_path)
    assert (code, output, stub.requests) == (2, "", [])
    assert advice in errors


def test_help_and_version(stub):
    assert run(stub.environment(), "--version") == (0, f"{siyuan_mcp.__version__}\n", "")
    assert "Exit codes" in run(stub.environment(), "--help")[1]
    assert "--block-limit" in run(stub.environment(), "fs", "read", "--path", "/A", "--help")[1]


def test_a_failure_exits_with_1_on_stderr_or_as_json_and_in_utf_8_on_any_console(stub):
    settings = stub.environment(PYTHONIOENCODING="cp1252")
    stub.replies["system/version"] = [(200, envelope(None, -1, "日记🐈"))]
    code, output, errors = run(settings, "system", "get_version")
    assert (code, output, "日记🐈" in errors, errors.count("\n")) == (1, "", True, 1)
    code, output, errors = run(settings, "system", "get_version", "--json")
    assert (code, "日记🐈" in json.loads(output)["error"], errors) == (1, True, "")


def test_an_edit_its_preview_and_its_undo(world, command):
    world.note("/NB/A", "one")
    line = "fs replace --path /NB/A --old one --new 二"
    code, preview, _ = command(world.server().service, f"{line} --dry-run")
    assert (code, "二" in preview, "plan" in preview, world.texts("/NB/A")) == (0, True, False, ["one"])
    undo = json.loads(command(world.server().service, f"{line} --json")[1])["undo"]
    assert world.texts("/NB/A") == ["二"]
    assert command(world.server().service, f"history undo --id {undo}")[0] == 0
    assert world.texts("/NB/A") == ["one"]


def test_a_removal_needs_a_yes_at_the_prompt_or_as_a_flag(world, mcp, command, monkeypatch):
    def remove(flags, typed, terminal):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        sys.stdin.isatty = lambda: terminal
        code, _, errors = command(mcp.service, f"fs rm {flags}")
        assert "plan=" not in errors
        return code, "[y/N]" in errors, "--yes" in errors

    world.note("/NB/A")
    world.note("/NB/B")
    assert remove("--path /NB/A", "y\n", terminal=False) == (3, False, True)
    assert remove("--path /NB/A", "\n", terminal=True) == (3, True, False)
    assert remove("--path /NB/A --yes --dry-run", "", terminal=False)[0] == 0
    assert sorted(world.titles("/NB")) == ["A", "B"]
    assert remove("--path /NB/A", "Yes\n", terminal=True) == (0, True, False)
    assert remove("--yes --path /NB/B", "", terminal=False) == (0, False, False)
    assert world.titles("/NB") == []


def test_long_work_shows_progress_on_a_terminal_only(world, mcp, command, monkeypatch):
    world.note("/NB/A")
    line = (
        f"batch run --steps-json '{json.dumps([{'do': 'fs.append', 'args': {'path': '/NB/A', 'markdown': 'x'}}] * 21)}'"
    )
    assert command(mcp.service, f"{line} --dry-run")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "20/21" in command(mcp.service, line)[2]


def test_doctor_passes_a_sound_set_up_and_finds_a_rule_that_matches_nothing(world, capsys):
    world.notebook("Diary")
    assert siyuan_mcp.doctor(world.server(SIYUAN_PERMISSIONS="Diary=r").service) == 0
    assert re.fullmatch(r"ok +SiYuan.*\nok +Token.*\nok +Permissions: Diary=r\n.*PDF.*\n", capsys.readouterr().out)
    assert siyuan_mcp.doctor(world.server(SIYUAN_PERMISSIONS="Dairy=none").service) == 1
    assert "FAIL  Permissions: Rule 1 of SIYUAN_PERMISSIONS" in capsys.readouterr().out


def test_doctor_names_the_fix_for_each_fault():
    def diagnosis(**settings):
        code, output, errors = run(stub.environment(**settings), "doctor")
        assert (code, errors, "secret" in output) == (1, "", False)
        return output.splitlines()[-1]

    with StubKernel() as stub:
        assert "Start it, or set SIYUAN_URL" in diagnosis()
        stub.start()
        assert "Set SIYUAN_TOKEN" in diagnosis(SIYUAN_TOKEN="secret-but-wrong")
        stub.replies["system/getConf"] = [(200, envelope({"conf": {"readonly": True}}))]
        assert "without --readonly" in diagnosis()
        stub.replies["system/version"] = [(200, envelope("3.6.10"))]
        assert "Upgrade to 3.7" in diagnosis()


@pytest.mark.parametrize("client", siyuan_mcp.CLIENTS)
def test_config_prints_settings_that_work_and_no_secret(stub, client):
    code, text, _ = run(stub.environment(MCP_API_KEY=KEY), "--port", "8123", "config", client)
    assert (code, TOKEN in text, KEY in text) == (0, False, False)
    if client == "claude-code":
        words = shlex.split(text)
        environment = dict(word.split("=") for word in words if word.startswith("SIYUAN_"))
        entry = {"command": words[-2], "args": words[-1:], "env": environment}
    else:
        load = pytest.importorskip("tomllib").loads if client == "codex" else json.loads
        entry = load(text)[{"vscode": "servers", "codex": "mcp_servers"}.get(client, "mcpServers")]["siyuan"]
    if client in ("http", "mcp-remote"):
        assert "http://127.0.0.1:8123/mcp" in (entry.get("url"), *entry.get("args", ()))
        assert "Bearer YOUR_MCP_API_KEY" in text
    else:
        assert entry["env"]["SIYUAN_URL"] == stub.url
        with StdioProcess({**entry["env"], "SIYUAN_TOKEN": TOKEN}, [entry["command"], *entry["args"]]) as server:
            assert "3.7.0" in server("system.get_version")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
def test_a_reader_that_leaves_early_causes_no_traceback(stub):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run(stub.environment(), "fs", "--help", stdout=pipe)[::2] == (0, "")


@pytest.mark.live("the real process")
def test_each_command_sees_what_the_last_one_wrote_or_removed(world):
    def cli(line, stdin=""):
        code, output, errors = run(world.environment(PYTHONIOENCODING="gbk"), *line.split(), stdin=stdin.encode())
        assert (code, errors) == (0, "")
        return output

    def found():
        searches = ("fs search --query zebra --json", "search fulltext --query zebra --json")
        return [json.loads(cli(line))["total"] for line in searches]

    world.notebook("NB")
    cli("fs write --path /NB/日记 --markdown-file -", "\ufeff甲 zebra\r\n\r\n乙\r\n")
    assert found() == [1, 1]
    assert world.texts("/NB/日记") == ["甲 zebra", "乙"]
    cli("fs replace --path /NB/日记 --edit-json -", '[{"old": "乙", "new": "zebra too"}]')
    assert found() == [2, 2]
    undo = handle(cli("fs rm --path /NB/日记 --yes"), "undo")
    assert found() == [0, 0]
    cli(f"history undo --id {undo}")
    assert found() == [2, 2]


@pytest.mark.live("the real process")
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_an_interrupted_write_says_that_it_may_have_landed(world, proxy):
    world.note("/NB/A", "one")
    proxy.spoil("transactions", "delay")
    command = [sys.executable, SCRIPT, "fs", "append", "--path", "/NB/A", "--markdown", "two"]
    environment = clean_environment(world.environment(SIYUAN_URL=proxy.url))
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: proxy.delayed)
        process.terminate()
        errors = process.stderr.read()
    proxy.heal()
    assert (process.returncode, world.texts("/NB/A")) == (130, ["one", "two"])
    assert "may have been written" in errors
