"""The server, noting after each call how long it waited for the kernel. BENCH_METER names the file for that."""

import json
import os
import sys
import time
from collections import Counter

from siyuan_mcp import Kernel, Service, main

waits = []
exchange, call = Kernel.exchange, Service.call


def timed_exchange(kernel, path, *rest):
    started = time.perf_counter()
    try:
        return exchange(kernel, path, *rest)
    finally:
        waits.append((path.removeprefix("/api/"), (time.perf_counter() - started) * 1000))


def noted_call(*arguments):
    waits.clear()
    reply = call(*arguments)
    by_endpoint = Counter()
    for endpoint, milliseconds in waits:
        by_endpoint[endpoint] += milliseconds
    longest = max(by_endpoint, key=by_endpoint.get, default="")
    with open(os.environ["BENCH_METER"], "w") as file:
        json.dump({"kernel": float(sum(by_endpoint.values())), "requests": len(waits), "longest": longest}, file)
    return reply


Kernel.exchange, Service.call = timed_exchange, noted_call
sys.exit(main())
