"""The real server process, spoken to over stdio."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).parent.parent.parent / "siyuan_mcp.py"


def clean_environment(settings):
    """This process's environment, with no setting of the server's but those given."""
    ours = ("SIYUAN_", "MCP_", "TRANSPORT", "HOST", "PORT", "GIT_COMMIT", "UPSTREAM_")
    return {**{name: value for name, value in os.environ.items() if not name.startswith(ours)}, **settings}


class StdioProcess:
    """`traffic` counts the tool calls, and the bytes of their arguments and results."""

    def __init__(self, settings, command=(sys.executable, str(SCRIPT))):
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, env=clean_environment(settings), **pipes)
        self.ids = itertools.count()
        self.traffic = {"calls": 0, "bytes": 0}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait(60)
        self.process.stdout.close()
        self.errors.close()

    def send(self, message):
        self.process.stdin.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n")
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def rpc(self, method, params=None):
        self.send({"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params or {}})
        return self.receive()

    def result(self, action, /, **arguments):
        tool, _, verb = action.partition(".")
        arguments = {"action": verb, **arguments} if verb else arguments
        result = self.rpc("tools/call", {"name": tool, "arguments": arguments})["result"]
        texts = [json.dumps(arguments, ensure_ascii=False), *(part.get("text", "") for part in result["content"])]
        self.traffic["calls"] += 1
        self.traffic["bytes"] += sum(len(text.encode()) for text in texts)
        return result

    def __call__(self, action, /, **arguments):
        """The text of a call, such as `fs.read`, that must succeed."""
        result = self.result(action, **arguments)
        assert not result.get("isError"), result
        return result["content"][0]["text"]

    def log(self):
        self.errors.seek(0)
        return self.errors.read().decode()
