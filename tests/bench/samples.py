"""Notes and rows to measure with."""

import re
from collections import defaultdict
from pathlib import Path

from rig.world import ID
from siyuan_mcp import new_id

# Ten blocks, counting list items and what they hold.
SECTION = """\
## Part {n}

The review of step {n} found **two gaps** in the plan, and the *second* one needs a decision before the launch.

第{n}步的结论：先整理**会议记录**，再把待办事项分给各个小组，下周一之前完成。

Run `make step{n}` and compare the output with [the checklist](https://example.com/steps/{n}).

- Collect the figures for step {n}
- Send them to the ==whole team==

Nothing else changed in step {n}, so the schedule stands as it was agreed at the last meeting."""
COLUMNS = [
    {"name": "Title", "type": "block"},
    {"name": "Year", "type": "number"},
    {"name": "Status", "type": "select", "options": ["Read", "Unread"]},
    {"name": "Summary", "type": "text"},
    {"name": "Link", "type": "url"},
    {"name": "Starred", "type": "checkbox"},
]


def prose(blocks):
    return "\n\n".join(SECTION.format(n=n) for n in range(blocks // 10))


def papers(count):
    return [
        {
            "Title": f"Paper {n}",
            "Year": 2000 + n % 25,
            "Status": "Unread" if n % 3 else "Read",
            "Summary": f"What study {n} found, 以及它的局限。",
            "Link": f"https://example.com/papers/{n}",
            "Starred": n % 2 == 0,
        }
        for n in range(count)
    ]


def fill_folder(world, folder, count, blocks):
    """Write notes as files for the kernel to index, as a sync does. Its API would take a quarter second for each."""
    box = world.notebook(folder.split("/")[1])
    parent, model = (world.note(path, prose(blocks)) for path in (folder, f"{folder}/Note 0"))
    below = Path(box + world.api("filetree/getPathByID", id=parent)["path"].removesuffix(".sy"))
    text, files = (world.kernel.workspace / "data" / below / f"{model}.sy").read_text(encoding="utf-8"), []
    for n in range(1, count):
        ids = defaultdict(new_id)
        copy = re.sub(ID, lambda id, ids=ids: ids[id[0]], text).replace('"Note 0"', f'"Note {n}"')
        files.append(below / f"{ids[model]}.sy")
        (world.kernel.workspace / "data" / files[-1]).write_text(copy, encoding="utf-8")
    world.api("filetree/upsertIndexes", paths=[f"/{file}" for file in files])
    indexed = f"SELECT count(*) AS notes FROM blocks WHERE type='d' AND instr(path,'{parent}/')"
    assert world.sql(indexed) == [{"notes": count}]
