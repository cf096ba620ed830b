"""From start to the tool list, in an empty virtual environment, beside an interpreter that does nothing."""

import os
import py_compile
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

from measure import peak_memory, race, table, verdict

from rig.process import SCRIPT, StdioProcess

ROUNDS = 21
TARGETS = {
    "script": ("`python siyuan_mcp.py`", 6.0),
    "module": ("`python -m siyuan_mcp`, from bytecode", 2.5),
    "bytecode": ("`siyuan-mcp`, from bytecode", 2.5),
}
GREETING = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}


def run(world):
    memory = {}

    def server(name, *arguments):
        def start(watch, _):
            with watch:
                process = StdioProcess(world.environment(), [python, *arguments])
                process.rpc("initialize", GREETING)
                tools = process.rpc("tools/list")["result"]["tools"]
            with process:
                memory[name] = peak_memory(process.process)
            assert tools[0]["name"] == "fs"

        return start

    def nothing(watch, _):
        with watch:
            subprocess.run([python, "-c", "pass"], check=True)

    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        python = Path(folder, "bin", "python")
        (packages,) = Path(folder).glob("lib/python*/site-packages")
        py_compile.compile(shutil.copy(SCRIPT, packages), doraise=True)
        installed = Path(folder, "bin", "siyuan-mcp")
        installed.write_text("import sys\nfrom siyuan_mcp import main\nsys.exit(main())\n")
        starts = {"script": [SCRIPT], "module": ["-m", "siyuan_mcp"], "bytecode": [installed]}
        os.chdir(folder)  # or -m would find the checkout's copy
        times = race(ROUNDS, nothing=nothing, **{name: server(name, *words) for name, words in starts.items()})
        os.chdir(SCRIPT.parent)

    rows = [("`python -c pass`", times["nothing"], *[None] * 5)]
    for name, (label, most) in TARGETS.items():
        ratio = times[name] / times["nothing"]
        rows.append((label, times[name], ratio, most, verdict(ratio, most), memory[name], verdict(memory[name], 30)))
    return [table("start | ms | ratio | target | result | peak MiB | target of 30 MiB", rows)]
