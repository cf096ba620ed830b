"""Settings, from the environment, an env file and flags."""

import os

import pytest

import siyuan_mcp
from rig.wire import StubKernel, run
from siyuan_mcp import Failure, Settings


@pytest.fixture
def configured(monkeypatch, tmp_path):
    def configured(content, *flags, **environment):
        (tmp_path / "settings.env").write_bytes(content if isinstance(content, bytes) else content.encode())
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            return siyuan_mcp.configured(["--env-file", str(tmp_path / "settings.env"), *flags])

    return configured


def test_defaults_are_local_and_cautious():
    settings = Settings({})
    assert (settings.url, settings.host, settings.transport) == ("http://127.0.0.1:6806", "127.0.0.1", "stdio")
    assert (settings.confirm, settings.file_roots, settings.api_key, settings.flat) == ("risky", [], "", False)
    assert (settings.retry_attempts, settings.retry_backoff, settings.retry_max_backoff) == (3, 0.25, 2)
    assert (settings.idempotency_seconds, settings.probe_seconds, settings.diag_size) == (300, 30, 50)


def test_the_url_has_two_names_and_an_empty_value_is_no_value():
    assert Settings({"SIYUAN_URL": " ", "SIYUAN_API_URL": "https://b.example/x/"}).url == "https://b.example/x"
    assert Settings({"SIYUAN_URL": "http://[::1]:7/", "SIYUAN_API_URL": "http://b.example"}).url == "http://[::1]:7"


def test_values_may_have_any_case_and_stray_spaces():
    rules = " 日记 = None ,\n/Work/HR/=r,a=b=rw, *=RWD,"
    settings = Settings({"SIYUAN_TOKEN": " abc\r\n", "SIYUAN_CONFIRM": "OFF ", "SIYUAN_PERMISSIONS": rules})
    assert (settings.token, settings.confirm) == ("abc", "off")
    assert settings.rules == [("日记", 0), ("Work/HR", 1), ("a=b", 2), ("*", 3)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SIYUAN_URL", "localhost:6806"),
        ("SIYUAN_URL", "file:///notes"),
        ("SIYUAN_URL", "http://me:hunter2@notes.example"),
        ("SIYUAN_URL", "http://notes.example/?token=hunter2"),
        ("SIYUAN_URL", "http://notes.example:68060"),
        ("SIYUAN_URL", "http://notes..example"),
        ("SIYUAN_TOKEN", "hunter2\nX-Other: 1"),
        ("MCP_API_KEY", "hunter2”"),
        ("SIYUAN_TIMEOUT", "soon"),
        ("SIYUAN_TIMEOUT", "-1"),
        ("SIYUAN_TIMEOUT", "0"),
        ("SIYUAN_SQL_TIMEOUT", "nan"),
        ("SIYUAN_CONFIRM", "false"),
        ("TRANSPORT", "sse"),
        ("SIYUAN_PERMISSIONS", "Diary"),
        ("SIYUAN_PERMISSIONS", "Diary=hidden"),
        ("SIYUAN_PERMISSIONS", "Diary=none;*=rw"),
        ("SIYUAN_PERMISSIONS", "Diary=none，*=rw"),
    ],
)
def test_a_bad_value_is_refused_by_name_and_no_secret_is_quoted(name, value):
    with pytest.raises(Failure, match=name) as failure:
        Settings({name: value})
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("line", "token"),
    [
        ("SIYUAN_TOKEN=abc", "abc"),
        ("\ufeffSIYUAN_TOKEN=abc\r\n", "abc"),
        ("# note\r\n\r\n\texport SIYUAN_TOKEN\t=  abc  \r\n", "abc"),
        ('SIYUAN_TOKEN="a #b" # mine', "a #b"),
        ("SIYUAN_TOKEN='a\"b'", 'a"b'),
        ("SIYUAN_TOKEN=a#b=c # mine", "a#b=c"),
        ("SIYUAN_TOKEN=", ""),
        ("SIYUAN_TOKEN= # fill this in", ""),
    ],
)
def test_an_env_file_is_read_as_people_save_it(configured, line, token):
    assert configured(line).token == token


def test_a_bad_env_file_is_refused_without_quoting_it(configured):
    with pytest.raises(Failure, match=r"line 2: expected NAME=value\.$"):
        configured("PORT=1\nSIYUAN_TOKEN hunter2")
    with pytest.raises(Failure, match="UTF-8"):
        configured("SIYUAN_PERMISSIONS=日记=none".encode("utf-16"))


def test_flags_win_over_the_environment_which_wins_over_the_file(configured):
    file = "HOST=file\nPORT=1\nSIYUAN_TOKEN=file"
    settings = configured(file, "--port=3", "--transport", "http", HOST="environment", PORT="2")
    assert (settings.token, settings.host, settings.number("PORT", 0)) == ("file", "environment", 3)
    assert settings.transport == "http"


def test_a_misspelt_switch_is_refused_so_that_nothing_stays_on_by_mistake(configured):
    with pytest.raises(Failure, match=r"fs\.rmm.*Nearest: fs\.rm"):
        configured("SIYUAN_DISABLE=tag, fs.rmm")


def test_an_env_file_is_read_only_when_named_and_a_bad_one_stops_the_start(tmp_path):
    (tmp_path / ".env").write_text("SIYUAN_CONFIRM=never")
    with StubKernel() as stub:
        assert run(stub.environment(), cwd=tmp_path) == (0, "", "")
        code, output, errors = run(stub.environment(), "--env-file", ".env", cwd=tmp_path)
    assert (code, output) == (2, "")
    assert errors == "siyuan-mcp: SIYUAN_CONFIRM must be one of risky, all, off, not 'never'.\n"
