"""Every action through each front end, on a small and a large workspace, with and without hidden notes."""

import contextlib
import itertools
import json
import statistics
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

from measure import HttpMcp, Meter, Stopwatch, progress, settle, table
from samples import fill_folder

from examples import EVERYTHING_ON, NEEDS_A_SERVICE, arguments, await_asset_text, furnish
from rig.kernel import free_port
from rig.process import StdioProcess, clean_environment
from rig.world import handle
from siyuan_mcp import ACTIONS

# PDF export is timed by its renderer, which is an extra.
LEFT_OUT = (*NEEDS_A_SERVICE, "file.export_pdf")
REPORT = "assets/report.txt"  # indexed once, for every sweep
# Writes that cannot be undone and that take away what others need, in an order in which each still has its subject.
LAST = [
    "history.undo",
    "history.restore",
    "av.remove_column",
    "flashcard.remove_card",
    "file.rename_asset",
    "file.delete_asset",
    "file.remove_unused_assets",
    "tag.rename",
    "tag.remove",
    "document.doc_to_heading",
    "document.heading_to_doc",
    "notebook.remove",
    "notebook.set_open_state",
    "notebook.set_permission",
]


@contextlib.contextmanager
def stdio(settings):
    with StdioProcess(settings, Meter.command) as process:
        yield process


@contextlib.contextmanager
def http(settings):
    port = free_port()
    settings = {**settings, "TRANSPORT": "http", "PORT": str(port), "MCP_API_KEY": "bench"}
    with subprocess.Popen(Meter.command, env=clean_environment(settings)) as process:
        try:
            client = None
            while client is None and process.poll() is None:
                time.sleep(0.05)
                with contextlib.suppress(ConnectionRefusedError):
                    client = HttpMcp(port, "Bearer bench")
            yield client
            client.connection.close()
        finally:
            process.terminate()


@contextlib.contextmanager
def command_line(settings):
    def call(action, /, **given):
        flags = [word for name, value in given.items() for word in (f"--{name}-json", json.dumps(value))]
        command = [*Meter.command, *action.split("."), *flags, "--yes"]
        done = subprocess.run(command, env=clean_environment(settings), capture_output=True, text=True)
        assert done.returncode == 0, (action, done.stderr)
        return done.stdout

    yield call


def sweep(world, front, rules, number, failures):
    """Each action once, in a notebook furnished for it. A write is undone where it can be, off the clock."""
    notebook, meter, janitor = f"Sweep {number}", Meter(), world.server(**EVERYTHING_ON)
    at = furnish(world, f"/{notebook}", f"word{number}x")
    upload = Path(meter.folder.name, f"upload{number}.txt")
    upload.write_text(at.word)
    examples = arguments(at, upload)
    examples["notebook.create"] = {"name": f"New {number}"}
    examples["notebook.remove"] = {"notebook": f"New {number}"}
    examples["search.get_asset_content"] = {"id": REPORT}
    examples["file.save_template"]["name"] += str(number)

    def order(name):
        return name in LAST and LAST.index(name) + 1, ACTIONS[name].writes, ACTIONS[name].undo != "exact"

    settings = world.environment(**EVERYTHING_ON, **meter.settings, **rules, SIYUAN_FILE_ROOTS=meter.folder.name)
    with front(settings) as call:
        call("fs.read", path=at.log)
        settle(world)
        for name in sorted(ACTIONS.keys() - LEFT_OUT, key=lambda name: (order(name), name)):
            watch = Stopwatch()
            try:
                with watch:
                    text = call(name, **examples[name])
            except AssertionError as error:
                progress(f"{name} failed: {error}")
                failures.append(f"`{name}`")
                continue
            yield SimpleNamespace(name=name, writes=ACTIONS[name].writes, total=watch.times[0], **vars(meter.read()))
            if "undo=" in text and ACTIONS[name].writes and name not in LAST:
                undone = janitor.reply("history.undo", id=handle(text, "undo"))
                if undone.failed:
                    progress(f"the undo of {name} failed: {undone.text}")
                    failures.append(f"the undo of `{name}`")
            if ACTIONS[name].writes:
                settle(world)
    world.api("notebook/removeNotebook", notebook=world.notebook(notebook))
    (world.kernel.workspace / "data/storage/siyuan-mcp/levels.json").unlink()


def run(world, full=False):
    fronts = {"stdio": stdio, "HTTP": http, "command line": command_line}
    hiding = {"no": {}, "yes": {"SIYUAN_PERMISSIONS": "Diary=none,Archive/Folder 0=none"}}
    fill_folder(world, "/Diary/Days", 3, 20)
    fill_folder(world, "/Archive/Folder 0", 3, 20)
    world.put_file(f"/data/{REPORT}", b"a report")
    world.note("/Archive/Reports", f"[Report]({REPORT})")
    await_asset_text(world, REPORT)
    summary, calls, failures, numbers = [], [], [], itertools.count()
    for size in ("small", "large"):
        for n in range(1, 11) if size == "large" else ():
            fill_folder(world, f"/Archive/Folder {n}", 500, 20)
        for hidden, front in itertools.product(hiding, fronts):
            if not (full or front == "stdio" or (size, hidden) in (("small", "no"), ("large", "yes"))):
                continue
            timed = list(sweep(world, fronts[front], hiding[hidden], next(numbers), failures))
            row = [size, hidden, front, len(timed)]
            for writes in (False, True):
                kind = [call for call in timed if call.writes == writes]
                row += [statistics.median(getattr(call, part) for call in kind) for part in ("total", "kernel")]
            summary.append(row)
            progress(f"{size} workspace, hidden notes: {hidden}, {front}")
            calls += [(call, f"{size}{', hidden notes' * (hidden == 'yes')}") for call in timed if front == "stdio"]

    def ten(key):
        worst = {call.name: (call, where) for call, where in sorted(calls, key=lambda pair: key(pair[0]))}
        rows = [
            (f"`{call.name}`", where, call.total, call.kernel, call.requests, f"`{call.longest}`")
            for call, where in sorted(worst.values(), key=lambda pair: -key(pair[0]))[:10]
        ]
        return table("action | workspace | ms | in the kernel | requests | longest wait", rows)

    return [
        table(
            "workspace | hidden | front end | actions | median read | in the kernel | median write | in the kernel",
            summary,
        ),
        f"Calls that failed, and so were not timed: {', '.join(failures) or 'none'}.",
        "The ten slowest actions through stdio, each on its worst workspace:",
        ten(lambda call: call.total),
        "The ten that spend longest outside the kernel:",
        ten(lambda call: call.total - call.kernel),
    ]
