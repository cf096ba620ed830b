"""Input past a limit is refused by the real process, under a cap on its memory and processor time."""

import sys

import pytest

import siyuan_mcp
from rig.process import SCRIPT, StdioProcess
from siyuan_mcp import MAX_BLOCKS, MAX_BULK_ITEMS, MAX_LIST_ITEMS, MAX_STEPS

pytestmark = pytest.mark.live("the real process together with a kernel")
MEMORY, SECONDS = 768 * siyuan_mcp.MIB, 6  # of address space, thread stacks included; of processor time
CAPPED = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY}, {MEMORY}))
resource.setrlimit(resource.RLIMIT_CPU, ({SECONDS}, {SECONDS}))
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


def write(markdown):
    return "fs.write", {"path": "/NB/New", "markdown": markdown}


def past_a_limit():
    """What the refusal says, to the action and its arguments."""
    yield "50000 blocks", write("a\n\n" * 4 * MAX_BLOCKS)
    yield "50000 blocks", write("- a\n" * 9 * MAX_BLOCKS)
    yield "500000 lines", write("\n" * 10_000_000 + "a\n" * 600_000)
    yield "1000000 cells", write("|a" * 2_000 + "|\n|-|\n" + "|b|\n" * 2_000)
    yield "deeper than 128", write("> " * 1_000_000)
    yield "deeper than 128", write("{{{\n" * 400_000)
    yield "deeper than 128", write("- " * 1_000_000 + "a")
    yield "deeper than 128", write("".join(f'<span style="top:{n}">a' for n in range(9_000)) + "</span>" * 9_000)
    yield "deeper than 256", ("block.append", {"parentID": "/NB/A", "dataType": "dom", "data": "<div>" * 1_000_000})
    yield "past 32 MiB", ("fs.replace", {"path": "/NB/A", "old": "a", "new": "b" * 4_000_000, "replace_all": True})
    yield "8000 characters", ("fs.read", {"path": "/NB" + "/a#" * 1_000_000})
    yield "512 characters", ("fs.write", {"path": "/NB/" + "t" * 513, "markdown": ""})
    yield "7 levels", ("fs.write", {"path": "/NB" + "/d" * 3_000, "markdown": ""})
    yield "20000 items", ("fs.read", {"paths": ["/NB/A"] * 10 * MAX_LIST_ITEMS})
    yield "1000 items", ("document.create_many", {"documents": [{"path": "/NB/B"}] * (MAX_BULK_ITEMS + 1)})
    yield "100 steps", ("batch.run", {"steps": [{"do": "fs.ls"}] * 100 * MAX_STEPS})
    yield "32 words", ("search.fulltext", {"query": "word " * 1_000_000})
    yield "100000 characters", ("search.query_sql", {"stmt": "SELECT 1" + "+1" * 1_000_000})
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n) SELECT max(i) FROM n"
    yield "interrupted", ("search.query_sql", {"stmt": endless})
    yield "over 5 s", ("search.find_replace", {"ids": ["/NB/A"], "k": "(a+)+$", "r": "", "method": 3})


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize(("refusal", "call"), [pytest.param(*case, id=case[0]) for case in past_a_limit()])
def test_input_past_a_limit_is_refused_and_the_server_goes_on(world, refusal, call):
    world.note("/NB/A", "a" * 50 + "!")
    before = world.data_files()
    with StdioProcess(world.environment(), (sys.executable, "-c", CAPPED)) as process:
        result = process.result(call[0], **call[1])
        assert result["isError"] and refusal in result["content"][0]["text"]
        assert "aaa!" in process("fs.read", path="/NB/A")
    assert world.data_files() == before
