"""What the parts share: a kernel, clients to compare with, stopwatches and tables."""

import contextlib
import http.client
import json
import py_compile
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from rig.kernel import LiveKernel
from rig.process import SCRIPT
from rig.world import World


@contextlib.contextmanager
def fresh_world():
    """An empty workspace on a kernel of its own. Nothing is recorded."""
    tape = SimpleNamespace(exchange=lambda path, body, send: send(), pause=time.sleep, note_action=lambda *_: None)
    kernel = LiveKernel().start()
    try:
        yield World(tape, kernel)
    finally:
        kernel.close()


def progress(message):
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def settle(world):
    """Finish the kernel's indexing, so that no timed call pays for an earlier one."""
    world.sql("SELECT 1")


class JsonClient:
    """POSTs on one kept connection."""

    def __init__(self, port, authorization):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        self.headers = {"Authorization": authorization, "Content-Type": "application/json"}

    def post(self, path, body):
        self.connection.request("POST", path, json.dumps(body).encode(), self.headers)
        self.response = self.connection.getresponse()
        return json.loads(self.response.read())


class BareKernel(JsonClient):
    def __call__(self, endpoint, /, **arguments):
        reply = self.post(f"/api/{endpoint}", arguments)
        assert reply["code"] == 0, reply
        return reply["data"]


class HttpMcp(JsonClient):
    """An MCP client, for this server's HTTP front end and for SiYuan's own."""

    def __init__(self, port, authorization):
        super().__init__(port, authorization)
        self.headers["Accept"] = "application/json, text/event-stream"
        client = {"name": "bench", "version": "1"}
        self.rpc("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client})
        session = self.response.getheader("Mcp-Session-Id")
        self.headers.update({"Mcp-Session-Id": session} if session else {})

    def rpc(self, method, params):
        return self.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})["result"]

    def __call__(self, action, /, **arguments):
        tool, verb = action.split(".")
        result = self.rpc("tools/call", {"name": tool, "arguments": {"action": verb, **arguments}})
        assert not result.get("isError"), result
        return result["content"][0]["text"]


class Stopwatch:
    """Each `with` adds a time, in milliseconds."""

    def __init__(self):
        self.times = []

    def __enter__(self):
        self.started = time.perf_counter()

    def __exit__(self, *_):
        self.times.append((time.perf_counter() - self.started) * 1000)


def race(rounds, **contenders):
    """Median milliseconds by contender. Each is a function of a stopwatch and a number that no other call gets.

    They take turns, so that all meet the same load. The first round only warms up.
    """
    watches = {name: Stopwatch() for name in contenders}
    for turn, name in enumerate([*contenders] * (rounds + 1)):
        contenders[name](watches[name], turn)
    return {name: statistics.median(watch.times[1:]) for name, watch in watches.items()}


class Meter:
    """Runs the server from bytecode through metered.py, and reads what that noted of the latest call."""

    command = (sys.executable, str(Path(__file__).with_name("metered.py")))

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.file = Path(self.folder.name, "meter.json")
        py_compile.compile(shutil.copy(SCRIPT, self.folder.name), doraise=True)
        self.settings = {"BENCH_METER": str(self.file), "PYTHONPATH": self.folder.name}

    def read(self):
        """Milliseconds spent waiting for the kernel, the number of requests, and the endpoint that took longest."""
        return SimpleNamespace(**json.loads(self.file.read_text()))


def peak_memory(process):
    """The most that a running process has had resident, in MiB."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def verdict(figure, limit):
    return "met" if figure <= limit else "**missed**"


def table(head, rows):
    def cell(value):
        if isinstance(value, float):
            return f"{value:.1f}" if value < 100 else f"{value:,.0f}"
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else value.replace("|", "\\|")

    names = head.split(" | ")
    numeric = [any(isinstance(row[at], (int, float)) for row in rows) for at in range(len(names))]
    lines = [names, ["--:" if right else "---" for right in numeric], *(map(cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
