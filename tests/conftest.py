"""One suite, run live where SIYUAN_KERNEL names a kernel, and otherwise replayed. See docs/development.md."""

import functools
import os
import time
from types import SimpleNamespace

import hypothesis
import pytest

import siyuan_mcp
from rig import tape as tapes
from rig.kernel import LIVE, LiveKernel, isolate_network
from rig.proxy import FaultProxy
from rig.wire import StubKernel
from rig.world import World

pytest.register_assert_rewrite("jobs")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.register_profile("fuzz", deadline=None, database=None, max_examples=20_000)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
recordings = functools.cache(tapes.load)
recorded = {}


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="save the exchanges of the live tests that pass")


def pytest_configure(config):
    config.addinivalue_line("markers", "live(reason): needs a real kernel, and is never recorded")
    os.environ["TZ"] = "UTC"  # IDs and dates hold local time
    if hasattr(time, "tzset"):
        time.tzset()
    if config.getoption("--record") and not LIVE:
        raise pytest.UsageError("--record needs SIYUAN_KERNEL and SIYUAN_APP")
    if LIVE:
        isolate_network()


def pytest_runtest_setup(item):
    live = item.get_closest_marker("live")
    if live and not LIVE:
        pytest.skip(f"live only ({live.args[0]}): set SIYUAN_KERNEL and SIYUAN_APP")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    world = getattr(item, "funcargs", {}).get("world")
    if world and call.when == "call" and report.passed and not item.get_closest_marker("live"):
        recorded.setdefault(item.path.stem, {})[item.name] = world.tape.recording
    return report


def pytest_sessionfinish(session):
    """A run of whole modules replaces their recordings. A run of chosen tests replaces only those."""
    chosen = session.config.option.keyword or any("::" in argument for argument in session.config.args)
    for module, tests in recorded.items() if session.config.getoption("--record") else ():
        tapes.save(module, {**(tapes.load(module) if chosen else {}), **tests})


@pytest.fixture(scope="session")
def live_kernel():
    kernel = LiveKernel().start() if LIVE else None
    yield kernel
    if kernel:
        kernel.close()


@pytest.fixture
def world(request, live_kernel, monkeypatch):
    recording = None if LIVE else recordings(request.node.path.stem).get(request.node.name)
    if LIVE:
        live_kernel.wipe()
    elif recording is None:
        pytest.fail(f"This test has no recording. {tapes.ADVICE}")
    tape = tapes.Tape(request.node.name, recording)
    if not request.node.get_closest_marker("live"):
        monkeypatch.setattr(siyuan_mcp, "clock", lambda: tape.now)
        monkeypatch.setattr(siyuan_mcp, "pause", tape.pause)
        monkeypatch.setattr(siyuan_mcp, "random_bytes", tape.random_bytes)
    else:
        tape.exchange = lambda path, body, send: send()
    world = World(tape, live_kernel)
    yield world
    for server in world.servers:
        while server.service.kernel.idle:
            server.service.kernel.idle.pop().close()


@pytest.fixture
def mcp(world):
    """A server with default settings."""
    return world.server()


@pytest.fixture
def stub():
    """A stand-in for the kernel, for tests of the wire."""
    with StubKernel().start() as stub:
        yield stub


@pytest.fixture
def proxy(world):
    """The fault proxy. In a replay its faults are on the tape already."""
    if not LIVE:
        yield SimpleNamespace(url="http://127.0.0.1:9", spoil=lambda *_, **__: None, heal=lambda: None)
        return
    proxy = FaultProxy(world.kernel)
    yield proxy
    proxy.close()
