"""A real SiYuan kernel on a throwaway workspace."""

import ctypes
import http.client
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

LIVE = bool(os.environ.get("SIYUAN_KERNEL"))
GUIDES = {"english": "20210808180117-6v0mkxr", "chinese": "20210808180117-czj9bvb"}


def isolate_network():
    """Leave this process, and all that it starts, nothing but loopback. The kernel calls home and binds 0.0.0.0."""
    if sys.platform != "linux":
        return warnings.warn("The network cannot be isolated here: the kernel will reach it.", stacklevel=1)
    import fcntl

    new_net, new_user, uid, gid = 0x40000000, 0x10000000, os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(new_net | (new_user if uid else 0)) != 0:
        raise RuntimeError("Cannot make a network namespace. Allow user namespaces, or run the live tests as root.")
    if uid:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as sock:
        set_flags, up = 0x8914, 0x41
        return fcntl.ioctl(sock, set_flags, struct.pack("16sH14x", b"lo", up))


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


class LiveKernel:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="siyuan-test-"))
        self.workspace = self.folder / "workspace"
        self.workspace.mkdir()
        (self.folder / "app").symlink_to(Path(os.environ["SIYUAN_APP"]).resolve())
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None
        self.token = ""

    def start(self, *flags):
        command = [os.environ["SIYUAN_KERNEL"], "serve", f"--workspace={self.workspace}", f"--wd={self.folder / 'app'}"]
        command += [f"--port={self.port}", "--accessAuthCode=test", "--lang=en", *flags]
        environment = {**os.environ, "HOME": str(self.folder), "USERPROFILE": str(self.folder)}
        with open(self.folder / "errors.txt", "wb") as errors:
            self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=errors)
        deadline = time.monotonic() + 120
        while not self.booted():
            assert self.process.poll() is None and time.monotonic() < deadline, "the kernel did not start"
            time.sleep(0.1)
        self.token = json.loads((self.workspace / "conf/conf.json").read_text(encoding="utf-8"))["api"]["token"]
        return self

    def booted(self):
        try:
            return json.loads(self.post("/api/system/bootProgress", b"{}")[1])["data"]["progress"] >= 100
        except (OSError, ValueError):
            return False

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def restart(self, *flags):
        self.stop()
        self.start(*flags)

    def close(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def post(self, path, body, kind="application/json"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        try:
            connection.request("POST", path, body, {"Authorization": f"Token {self.token}", "Content-Type": kind})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def api(self, endpoint, **arguments):
        return json.loads(self.post(f"/api/{endpoint}", json.dumps(arguments).encode())[1])["data"]

    def wipe(self):
        """Leave nothing of an earlier test."""
        if self.process.poll() is not None:
            warnings.warn(f"The kernel died: {(self.folder / 'errors.txt').read_text()[:3000]}", stacklevel=1)
            self.start()
        for notebook in self.api("notebook/lsNotebooks")["notebooks"]:
            self.api("notebook/removeNotebook", notebook=notebook["id"])
        for deck in self.api("riff/getRiffDecks"):
            self.api("riff/removeRiffDeck", deckID=deck["id"])
        data = ("assets", "templates", "storage/av", "storage/siyuan-mcp", "storage/petal")
        for folder in ("temp/siyuan-mcp", "history", *(f"data/{name}" for name in data)):
            shutil.rmtree(self.workspace / folder, ignore_errors=True)
            if folder in ("history", "data/assets", "data/templates", "data/storage/av"):
                (self.workspace / folder).mkdir(parents=True, exist_ok=True)
        # Recordings hold nothing of SiYuan's own, so its theme gives way to two colours.
        theme = ':root { --b3-picture: url("data:image/png;base64,AAAA");\n'
        theme += "--b3-font-color1: #c00000; --b3-font-background1: #ffe0e0; }"
        (self.workspace / "conf/appearance/themes/daylight/theme.css").write_text(theme)
        while self.api("query/sql", stmt="SELECT 1 FROM blocks LIMIT 1"):
            self.api("sqlite/flushTransaction")
