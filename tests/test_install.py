"""Each way of installing, tried outside the checkout and with no network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import siyuan_mcp
from rig.process import SCRIPT, StdioProcess
from rig.wire import StubKernel, run


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def oldest_python():
    found = [sys.executable] * (sys.version_info[:2] == (3, 9)) + [shutil.which("python3.9")]
    for python in filter(None, [*found, *Path.home().glob(".pyenv/versions/3.9*/bin/python")]):
        if subprocess.run([python, "-V"], capture_output=True, check=False).returncode == 0:
            return python
    return pytest.skip("needs Python 3.9")


@pytest.fixture(scope="module", params=["copied file", "wheel", "git URL"])
def installed(request, tmp_path_factory):
    """The command that starts the server."""
    folder = tmp_path_factory.mktemp("install")
    if request.param == "copied file":
        return [oldest_python(), "-I", "-S", shutil.copy(SCRIPT, folder)]
    source = folder / "source"
    source.mkdir()
    for name in ("siyuan_mcp.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(SCRIPT.with_name(name), source)
    if request.param == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
        (package,) = folder.glob("*.whl")
        assert [name for name in zipfile.ZipFile(package).namelist() if ".dist-info/" not in name] == ["siyuan_mcp.py"]
    else:
        shutil.which("git") or pytest.skip("needs git")
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        outside_git = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        for step in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "Source"]):
            call("git", *step, cwd=source, env=outside_git)
        pip = [sys.executable, "-m", "pip", "wheel", "--no-index", "--no-build-isolation", "--no-cache-dir"]
        call(*pip, f"git+{source.as_uri()}", cwd=folder, env=outside_git)
        (package,) = folder.glob("*.whl")
    call(sys.executable, "-m", "venv", folder / "venv")
    scripts = folder / "venv" / Path(sysconfig.get_path("scripts")).name
    call(scripts / "python", "-m", "pip", "install", "--no-index", package, cwd=folder)
    shutil.rmtree(source)
    return [scripts / "siyuan-mcp"]


def test_it_serves_runs_commands_and_says_how_to_add_pdf_export(installed):
    with StubKernel().start() as stub:
        with StdioProcess(stub.environment(), installed) as server:
            assert len(server.rpc("tools/list")["result"]["tools"]) == len(siyuan_mcp.TOOLS)
            assert "3.7.0" in server("system.get_version")
        code, output, _ = run(stub.environment(), "doctor", command=installed)
        assert (code, "pip install" in output) == (0, True)
        assert run(stub.environment(), "fs", "nothing", command=installed)[0] == 2


@pytest.mark.live("the real process")
def test_it_edits_a_note(world, installed):
    world.note("/NB/A", "one **two**\n\n- three")
    ids = [block["id"] for block in world.blocks("/NB/A")]
    with StdioProcess(world.environment(), installed) as server:
        server("fs.replace", path="/NB/A", old="two", new="二")
        assert "one **二**" in server("fs.read", path="/NB/A")
    assert [(block["id"], block["markdown"]) for block in world.blocks("/NB/A")] == [
        (ids[0], "one **二**"),
        (ids[1], "- three"),
    ]


@pytest.mark.live("the real process")
@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_official_python_client_edits_and_removes_a_note(world, mode):
    pytest.importorskip("mcp")
    from interop.python_client import check

    world.note("/NB/Keep", "one")
    world.note("/NB/Drop")
    check(world.environment(), mode)
    assert (world.titles("/NB"), world.texts("/NB/Keep")) == (["Keep"], ["二"])
