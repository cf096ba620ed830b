"""Time and memory at the usual size and at ten times that, and on Markdown that is made to be slow."""

import json
import threading
from types import SimpleNamespace

from measure import Meter, Stopwatch, peak_memory, progress, settle, table, verdict
from samples import COLUMNS, fill_folder, papers, prose

from rig.process import StdioProcess
from rig.world import handle

MOST_GROWTH = 20  # for ten times the input: linear gives 10, quadratic 100
NOISE = 50  # milliseconds
PATIENCE = 10  # seconds, for awkward text
AWKWARD = ("*", "*a ", "**a** ", "_a ", "~", "[", "]", "[a](", "![", "[[/", "((", "`", "`a``", " ", "\t", "<", "<span ")
AWKWARD += (
    "<<assets/",
    "<b>",
    "$",
    "$a ",
    "#",
    " #a",
    "|",
    "\\",
    "&",
    '{: a="b" ',
    "- ",
    "> ",
    "a\n",
    "- a\n",
    "{{{\n",
)


class Probe:
    """Times each call in a process of its own, so that the peak of memory is that call's."""

    def __init__(self, world):
        self.world, self.meter = world, Meter()

    def __call__(self, action, /, patience=600, **arguments):
        """None, if the server had to be stopped."""
        settle(self.world)
        with StdioProcess(self.world.environment(**self.meter.settings), Meter.command) as process:
            process("system.get_version")
            watch, guard = Stopwatch(), threading.Timer(patience, process.process.kill)
            guard.start()
            try:
                with watch:
                    result = process.result(action, **arguments)
            except json.JSONDecodeError:
                return None
            finally:
                guard.cancel()
            kernel, memory = self.meter.read().kernel, peak_memory(process.process)
        text, refused = result["content"][0]["text"], result.get("isError")
        progress(f"{action} {arguments.get('path', '')}: {watch.times[0]:.0f} ms, {kernel:.0f} in the kernel")
        assert "Internal error" not in text, (action, text)
        return SimpleNamespace(text=text, refused=refused, own=watch.times[0] - kernel, kernel=kernel, memory=memory)


def stored(world, path):
    """A note's file. The kernel's other ways to read a long note take seconds."""
    place = world.api("filetree/getPathByID", id=world.id(path))
    return world.file(f"/data/{place['notebook']}{place['path']}").decode()


def long_note(world, probe, times):
    path, text, middle = f"/Scale/Long {times}", prose(2_000 * times), 100 * times
    yield "create a note of 2,000 blocks", probe("fs.write", path=path, markdown=text)
    assert stored(world, path).count('"ID"') == 2_000 * times + 1
    read = probe("fs.read", path=path, blockStart=6 * middle, blockLimit=120)
    assert read.text.endswith("\n\n".join(text.split("\n\n")[6 * middle : 6 * middle + 120]))
    yield "read a window of it", read
    yield "replace a word in it", probe("fs.replace", path=path, old=f"step {middle} found", new="step X found")
    assert "step X found" in stored(world, path)
    changed = text.replace("stands", "holds", 10)
    yield "overwrite it, 11 blocks changed", probe("fs.write", path=path, markdown=changed, overwrite=True)
    file = stored(world, path)
    assert (file.count("holds"), file.count('"ID"')) == (10, 2_000 * times + 1)


def repetition(world, probe, times):
    """Previews, which do all the pairing and diffing of a write."""
    for name, line, gap in (("1,000 equal paragraphs", "{}", "\n\n"), ("a list of 200 equal items", "- {}", "\n")):
        path, count = f"/Scale/{name} {times}", (1_000 if gap == "\n\n" else 200) * times
        world.server()("fs.write", path=path, markdown=gap.join([line.format("Same")] * count))
        text = gap.join(line.format("Same" if n % (count // 10) else "Other") for n in range(count))
        preview = probe("fs.write", path=path, markdown=text, overwrite=True, dryRun=True)
        assert f"+ {line.format('Other')}" in preview.text
        yield f"preview 10 changes in {name}", preview
    path, items = f"/Scale/List {times}", [f"- Item {n}" for n in range(200 * times)]
    yield "create a list of 200 items", probe("fs.write", path=path, markdown="\n".join(items))
    yield "replace a word in the list", probe("fs.replace", path=path, old="Item 0", new="First")
    file = stored(world, path)
    assert (file.count('"NodeListItem"'), file.count('"First"')) == (len(items), 1)


def full_folder(world, probe, times):
    path, count = f"/Scale/Folder {times}", 600 * times
    fill_folder(world, path, count, 10)
    listing = probe("fs.ls", path=path)
    assert handle(listing.text, "total") == str(count)
    yield "list a folder of 600 notes", listing
    tree = probe("fs.tree", path=path)
    assert tree.text.count("Note ") >= 600
    yield "tree of it", tree
    yield "create a note in it", probe("fs.write", path=f"{path}/New", markdown="Text")
    titles = ["New", *(f"Note {n}" for n in range(count))]
    yield "reorder it", probe("fs.reorder", path=path, orderedPaths=[f"{path}/{title}" for title in titles])
    assert world.titles(path) == titles
    documents = [{"path": f"/Scale/Many {times}/Note {n}", "markdown": prose(10)} for n in range(60 * times)]
    yield "create 60 notes in one call", probe("document.create_many", documents=documents)
    assert len(world.titles(f"/Scale/Many {times}")) == len(documents)


def database(world, probe, times):
    rows = papers(1_000 * times)
    made = probe("av.create", path=f"/Scale/Table {times}", name=f"Papers {times}", columns=COLUMNS, rows=rows)
    yield "create a database of 1,000 rows", made
    db = handle(made.text, "avID")
    found = probe("av.query", db=db, where=[{"column": "Year", "op": "=", "value": 2024}], sort=["-Title"])
    assert handle(found.text, "total") == str(len(rows) // 25)
    yield "filter and sort it", found
    again = probe("av.upsert", db=db, rows=rows)
    assert (handle(again.text, "addedRows"), handle(again.text, "updatedRows")) == ("0", "0")
    yield "upsert the same rows again", again


def growth(small, large):
    return verdict(large.own, MOST_GROWTH * small.own + NOISE) if small and large else "**missed**"


def sizes(world, probe):
    rows = []
    for series in (long_note, repetition, database, full_folder):
        usual, tenfold = (list(series(world, probe, times)) for times in (1, 10))
        for (job, small), (_, large) in zip(usual, tenfold):
            assert not (small.refused or large.refused), (job, small.text, large.text)
            figures = [getattr(each, name) for name in ("own", "kernel", "memory") for each in (small, large)]
            rows.append((job, *figures, growth(small, large)))
    return table("job at 1x | server ms | at 10x | kernel ms | at 10x | peak MiB | at 10x | linear", rows)


def awkward_text(world, probe):
    """Each piece is repeated inside a paragraph, and again at the start of a line."""
    world.note("/Scale/Awkward", "One **short** paragraph.")
    rows = []
    for piece in AWKWARD:
        runs = (piece * (size // 2 // len(piece)) for size in (10_000, 100_000))
        small, large = (
            probe(
                "fs.write",
                PATIENCE,
                path="/Scale/Awkward",
                markdown=f"One {run}x\n\n{run}x",
                overwrite=True,
                dryRun=True,
            )
            for run in runs
        )
        figures = [each and each.own for each in (small, large)]
        outcome = "stopped" if large is None else "refused" if large.refused else "previewed"
        rows.append((f"`` {json.dumps(piece)} ``", *figures, large and large.memory, outcome, growth(small, large)))
    rows.sort(key=lambda row: -(row[2] or PATIENCE * 1000))
    shown = [row for at, row in enumerate(rows) if at < 8 or row[-1] != "met"]
    return [
        f"Of {len(rows)} kinds of awkward text, the slowest, and all that grow faster than their size:",
        table("repeated piece | server ms, 10 KB | 100 KB | peak MiB | outcome | linear", shown),
    ]


def run(world):
    probe = Probe(world)
    world.notebook("Scale")
    awkward = awkward_text(world, probe)
    return [sizes(world, probe), *awkward]
