"""Encrypted notebooks: they can be edited, and none of their text is left in the clear."""

from pathlib import Path

import pytest

from rig.kernel import LiveKernel
from rig.tape import Tape
from rig.world import World

pytestmark = pytest.mark.live("it searches the files of a kernel of its own, since encryption cannot be switched off")
PASSWORD = "correct horse 123"


@pytest.fixture
def own_world():
    kernel, tape = LiveKernel().start(), Tape("encrypted", None)
    tape.exchange = lambda path, body, send: send()
    yield World(tape, kernel)
    kernel.close()


def test_an_edit_lands_and_leaves_no_clear_text(own_world):
    world, mcp = own_world, own_world.server()
    world.api("notebook/enableEncryptedNotebooks", password=PASSWORD)
    world.api("notebook/createEncryptedNotebook", name="Enc", password=PASSWORD)
    world.await_indexing()
    mcp("fs.write", path="/Enc/X/Y", markdown="teh zebra")
    mcp.confirmed("fs.replace", path="/Enc/X/Y", old="teh", new="the")
    assert mcp("fs.read", path="/Enc/X/Y")["markdown"] == "the zebra"
    assert "ncrypted" in mcp.fails("av.create", path="/Enc/X", name="T", columns=[{"name": "A"}], rows=[{"A": "zebra"}])
    workspace = Path(world.kernel.workspace)
    files = [
        path for folder in ("data", "temp/siyuan-mcp") for path in (workspace / folder).rglob("*") if path.is_file()
    ]
    assert files
    assert [path for path in files if b"zebra" in path.read_bytes()] == []
