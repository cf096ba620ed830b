"""A loopback proxy in front of the kernel, which spoils the calls that a test picks."""

import http.server
import threading
import time

SUCCESS = b'{"code":0,"msg":"","data":null}'
FAULTS = {
    "drop": "the connection closes, and the kernel never gets the call",
    "lose_reply": "the kernel gets the call, and the connection closes",
    "fail": "HTTP 502, and the kernel never gets the call",
    "fail_after": "the kernel gets the call, and the answer is HTTP 502",
    "lie": "code 0, and the kernel never gets the call",
    "delay": "the kernel gets the call only after `delay` seconds",
}


class FaultProxy:
    """`choose(number, endpoint, body)` returns the name of a fault, or None. Calls are numbered from 0."""

    def __init__(self, kernel):
        self.choose = lambda number, endpoint, body: None
        self.calls = []
        self.delay = 1.0
        self.delayed = []
        proxy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True

            def do_POST(self):
                body, endpoint = self.rfile.read(int(self.headers["Content-Length"])), self.path.removeprefix("/api/")
                fault = None
                if endpoint != "system/bootProgress":  # it comes with each new connection, and so at no fixed place
                    proxy.calls.append(endpoint)
                    fault = proxy.choose(len(proxy.calls) - 1, endpoint, body)
                if fault == "delay":
                    proxy.delayed.append(threading.current_thread())
                    time.sleep(proxy.delay)
                status, reply = 200, SUCCESS
                if fault not in ("drop", "fail", "lie"):
                    status, reply = kernel.post(self.path, body, self.headers["Content-Type"])
                self.close_connection = fault in ("drop", "lose_reply", "delay")
                if fault not in ("drop", "lose_reply"):
                    self.send_response(502 if fault in ("fail", "fail_after") else status)
                    self.send_header("Content-Length", str(len(reply)))
                    self.end_headers()
                    self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.handle_error = lambda *_: None  # the client hangs up on a delay
        self.url = f"http://127.0.0.1:{self.server.server_address[1]}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def spoil(self, wanted, fault, times=1):
        """Spoil the next calls to an endpoint."""
        left = [fault] * times
        self.choose = lambda number, endpoint, body: left.pop() if endpoint == wanted and left else None

    def heal(self):
        """Stop spoiling, and let delayed calls arrive."""
        self.choose = lambda number, endpoint, body: None
        while self.delayed:
            self.delayed.pop().join()

    def close(self):
        self.server.shutdown()
        self.server.server_close()
