"""Exchanges with a real kernel, recorded and replayed.

A recording is one compressed JSON file for each test module; `python -m lzma` or `xzcat` shows it. It holds the
time of each exchange, which is the clock that the server sees, so that a replay makes the very same requests.
"""

import hashlib
import json
import lzma
import random
import threading
import time
from collections import deque
from pathlib import Path

import pytest

import siyuan_mcp

FOLDER = Path(__file__).parent.parent / "recordings"
ADVICE = "Record it again on a real kernel: see docs/development.md."


def load(module):
    path = FOLDER / f"{module}.json.xz"
    return json.loads(lzma.decompress(path.read_bytes())) if path.exists() else {}


def save(module, tapes):
    (FOLDER / f"{module}.json.xz").write_bytes(lzma.compress(json.dumps(tapes, indent=0, sort_keys=True).encode()))


def request_key(path, body):
    return f"{path} {hashlib.sha256(body or b'').hexdigest()[:10]}"


class Tape:
    """One test's exchanges. Given a recording it replays that; given none it records."""

    def __init__(self, name, recording=None):
        self.replaying = recording is not None
        self.recording = recording or {"start": round(time.time(), 3), "exchanges": [], "actions": []}
        self.now = self.recording["start"]
        self.random = random.Random(f"{name} {self.now}")
        self.lock = threading.Lock()
        self.replies = {}
        for exchange in self.recording["exchanges"]:
            self.replies.setdefault(exchange[0], deque()).append(exchange)

    def exchange(self, path, body, send):
        key = request_key(path, body)
        if self.replaying:
            if not self.replies.get(key):
                pytest.fail(f"The recording has no answer to {path} {(body or b'')[:300]!r}. {ADVICE}")
            _, elapsed, status, reply = self.replies[key].popleft()
        else:
            try:
                status, content = send()
                reply = content.decode("latin-1")
            except siyuan_mcp.Unanswered as fault:
                status, reply = "late" if fault.late else "lost", str(fault)
            elapsed = round(time.time() - self.recording["start"], 3)
            self.recording["exchanges"].append([key, elapsed, status, reply])
        self.now = self.recording["start"] + elapsed
        if isinstance(status, str):
            raise siyuan_mcp.Unanswered(reply, late=status == "late")
        return status, reply.encode("latin-1")

    def note_action(self, name, endpoints):
        """Which actions and flat tools succeeded on the real kernel, and what they called there."""
        if not self.replaying:
            self.recording["actions"].append([name, sorted(set(endpoints))])

    def random_bytes(self, count):
        with self.lock:
            return self.random.randbytes(count)

    def pause(self, seconds):
        if not self.replaying:
            time.sleep(seconds)
