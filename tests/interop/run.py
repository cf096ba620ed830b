"""Try the server with the official conformance suite and the official Python and TypeScript clients.

    python tests/interop/run.py

It needs the dev extra on Python 3.10 or newer, and Node 24, and it installs the packages of package.json beside itself.
Where SIYUAN_KERNEL and SIYUAN_APP are set, the clients also edit and remove notes on a real kernel.
"""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:1] = [str(HERE.parent), str(HERE.parent.parent)]

from interop import python_client  # noqa: E402
from rig.kernel import LIVE, LiveKernel, isolate_network  # noqa: E402
from rig.process import SCRIPT  # noqa: E402
from rig.tape import Tape  # noqa: E402
from rig.wire import KEY, LEGACY, MODERN, HttpProcess, Loopback, StubKernel  # noqa: E402
from rig.world import World  # noqa: E402

# The scenarios that any server can pass. The rest need the tools of the suite's example server.
COMMON = (
    "tools-list resources-list prompts-list completion-complete dns-rebinding-protection server-sse-multiple-streams"
)
SCENARIOS = {
    LEGACY[-1]: f"{COMMON} server-initialize ping server-session-lifecycle",
    MODERN: f"{COMMON} server-stateless caching http-header-validation sep-2164-resource-not-found "
    "input-required-result-unsupported-methods",
}


def node(*arguments, **options):
    done = subprocess.run(["node", *arguments], cwd=HERE, capture_output=True, encoding="utf-8", check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def key_adding_proxy(server):
    """The suite cannot send a key. All else passes through as it came, Host and Origin included."""

    def forward(handler, body):
        status, headers, reply = server.exchange(handler.command, handler.path, body, dict(handler.headers))
        return status, reply, *headers.items()

    return Loopback(forward).start()


def conform(url, version, scenario):
    suite = "node_modules/@modelcontextprotocol/conformance/dist/index.js"
    choice = ["--url", url, "--spec-version", version, "--scenario", scenario]
    excuses = ["--expected-failures", "baseline.yml"] * (scenario == "server-stateless")
    counts = re.search(r"Passed: .*", node(suite, "server", *choice, *excuses))[0]
    return counts + "; baseline.yml says why" * bool(excuses) + "; it applies to sessions only" * ("0/0" in counts)


def try_client(kernel, language, target, mode):
    if kernel:
        kernel.wipe()
        world = World(Tape("interop"), kernel)
        world.note("/NB/Keep", "one")
        world.note("/NB/Drop")
    if language == "Python":
        python_client.check(target, mode, edits=bool(kernel))
    else:
        stdio = {"command": sys.executable, "args": [str(SCRIPT)], "env": target}
        server = {"url": target, "key": KEY} if isinstance(target, str) else stdio
        version = LEGACY[-1] if mode == "legacy" else MODERN
        node(
            "typescript_client.js",
            input=json.dumps({**server, "mode": mode, "version": version, "edits": bool(kernel)}),
        )
    if kernel:
        assert (world.titles("/NB"), world.texts("/NB/Keep")) == (["Keep"], ["二"])
    return "edited and removed notes" if kernel else "no kernel, so no edits"


def passes(name, check, *arguments):
    try:
        print(f"ok    {name}: {check(*arguments)}", flush=True)
    except Exception:
        print(f"FAIL  {name}\n{traceback.format_exc()}", flush=True)
        return False
    return True


def main():
    if not shutil.which("node") or int(node("-p", "parseInt(process.versions.node)")) < 24:
        sys.exit("The conformance suite needs Node 24 or newer on PATH.")
    flags = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    subprocess.run([shutil.which("npm"), "install", *flags], cwd=HERE, check=True)
    results, kernel = [], None
    with contextlib.ExitStack() as stack:
        if LIVE:
            isolate_network()
            kernel = stack.enter_context(contextlib.closing(LiveKernel().start()))
            settings = World(Tape("interop"), kernel).environment()
        else:
            settings = stack.enter_context(StubKernel().start()).environment(SIYUAN_LOG_LEVEL="error")
        server = stack.enter_context(HttpProcess(settings))
        url = stack.enter_context(key_adding_proxy(server)).url + "/mcp"
        for version, scenarios in SCENARIOS.items():
            results += [passes(f"{version} {each}", conform, url, version, each) for each in scenarios.split()]
        targets, modes = {"stdio": settings, "HTTP": server.url}, ("legacy", "auto", MODERN)
        for language, transport, mode in itertools.product(("Python", "TypeScript"), targets, modes):
            name = f"{language} client, {transport}, {mode}"
            results.append(passes(name, try_client, kernel, language, targets[transport], mode))
    print(f"{sum(results)} of {len(results)} passed")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
