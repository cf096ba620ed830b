"""What tests of the wire need: a stand-in for the kernel, the server as an HTTP process, and JSON-RPC messages."""

import http.client
import http.server
import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time

from rig.process import SCRIPT, clean_environment

TOKEN, KEY = "secret-siyuan-token", "secret-mcp-key"
MODERN, META = "2026-07-28", "io.modelcontextprotocol/"
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
GET_VERSION = {"name": "system", "arguments": {"action": "get_version"}}
YES = {"action": "accept", "content": {"ok": True}}


def request(method, params=None, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method, **({} if params is None else {"params": params})}


def modern(params=None, version=MODERN, **capabilities):
    return {**(params or {}), "_meta": {f"{META}protocolVersion": version, f"{META}clientCapabilities": capabilities}}


def greeting(version, **capabilities):
    return {"protocolVersion": version, "capabilities": capabilities, "clientInfo": {"name": "test", "version": "1"}}


def tool_call(action, /, **arguments):
    tool, verb = action.split(".")
    return {"name": tool, "arguments": {"action": verb, **arguments}}


def text_of(reply):
    return reply["result"]["content"][0]["text"]


def envelope(data, code=0, msg=""):
    return json.dumps({"code": code, "msg": msg, "data": data}, separators=(",", ":")).encode()


def until(check):
    deadline = time.monotonic() + 60
    while not (value := check()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


class Loopback(http.server.ThreadingHTTPServer):
    """Holds a port of its own, and refuses connections on it until `start`.

    `answer(handler, body)` gives the status, body and any headers of a reply, or None to hang up.
    """

    def __init__(self, answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True

            def serve(self):
                reply = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
                self.close_connection |= reply is None
                if reply:
                    status, body, *headers = reply
                    self.send_response_only(status)
                    for header in {**dict(headers), "Content-Length": len(body)}.items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(body)

            do_GET = do_POST = do_DELETE = serve

        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server_bind()
        self.url, self.started = f"http://127.0.0.1:{self.server_address[1]}", False

    def start(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        self.started = True
        return self

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __exit__(self, *_):
        if self.started:
            self.shutdown()
        self.server_close()


class StubKernel(Loopback):
    """Enough of an empty SiYuan to test transports with. It proves nothing about notes.

    `replies` maps an endpoint to a list of replies, of which the last is repeated.
    """

    def __init__(self):
        super().__init__(self.answer)
        self.requests, self.held, self.released = [], None, threading.Event()
        self.replies = {
            "system/bootProgress": [(200, envelope({"progress": 100}))],
            "system/version": [(200, envelope("3.7.0"))],
            "system/getConf": [(200, envelope({"conf": {}}))],
            "notebook/lsNotebooks": [(200, envelope({"notebooks": []}))],
            "file/getFile": [(202, envelope(None, 404))],
            "file/readDir": [(200, envelope([]))],
            "query/sql": [(200, envelope([]))],
        }

    def answer(self, handler, body):
        endpoint = handler.path.partition("/api/")[2]
        self.requests.append(handler.path)
        if endpoint != "system/bootProgress" and handler.headers["Authorization"] != f"Token {TOKEN}":
            return 401, envelope(None, -1)
        if endpoint == self.held:
            self.released.wait(60)
        replies = self.replies.get(endpoint, [(200, envelope(None))])
        return replies.pop(0) if len(replies) > 1 else replies[0]

    def count(self, endpoint):
        return sum(path.endswith(endpoint) for path in self.requests)

    def environment(self, **settings):
        return {"SIYUAN_URL": self.url, "SIYUAN_TOKEN": TOKEN, "SIYUAN_RETRY_INITIAL_BACKOFF": "0", **settings}

    def __exit__(self, *_):
        self.released.set()
        super().__exit__()


def run(settings, *words, stdin=b"", command=(sys.executable, str(SCRIPT)), **options):
    """The exit code, output and errors of one command."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "input": stdin, "timeout": 120, **options}
    done = subprocess.run([*command, *words], env=clean_environment(settings), check=False, **options)
    return done.returncode, (done.stdout or b"").decode(), done.stderr.decode()


class HttpProcess:
    """The real server process, listening on a port that it picks."""

    def __init__(self, settings):
        self.errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = clean_environment({**settings, "MCP_API_KEY": KEY, "SIYUAN_LOG_LEVEL": "debug"})
        command = [sys.executable, str(SCRIPT), "--transport", "http", "--port", "0"]
        self.process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stderr=self.errors)
        until(lambda: "/mcp" in self.log() or self.process.poll() is not None)
        self.port = int(re.search(r"listening on http://127.0.0.1:(\d+)/mcp", self.log())[1])
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(60)
        self.errors.close()

    def log(self):
        with open(self.errors.name, encoding="utf-8") as file:
            return file.read()

    def exchange(self, method, path, body=None, headers=None):
        """The status, headers and body of one reply. The key is sent, unless a header of None leaves it out."""
        headers = {
            name: value for name, value in {"Authorization": f"Bearer {KEY}", **(headers or {})}.items() if value
        }
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()
        finally:
            connection.close()

    def post(self, message, headers=None):
        status, _, body = self.exchange("POST", "/mcp", json.dumps(message).encode(), headers)
        return status, json.loads(body) if body else None
