"""Ten whole jobs, done through the real process, for test_jobs.py and the benchmark.

Each is a function of a `World` and a `StdioProcess`. It sets up a notebook of its own, so the jobs can share a
workspace; does the work, knowing only the request and what earlier results said; and checks the end state through the
raw kernel API. `process.traffic` then holds its calls and bytes.
"""

import base64
import datetime
import re

from rig.world import handle

JOBS = []  # (name, function)
GOALS = {}  # the most calls that each may take
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAP///wAAACH5BAEAAAAALAAAAAABAAEAAAICRAEAOw==")


def job(calls):
    def register(function):
        name = function.__name__.replace("_", " ")
        JOBS.append((name, function))
        GOALS[name] = calls
        return function

    return register


def step(do, /, **args):
    return {"do": do, "args": args}


def table(text, name):
    """The rows of a table in a result. A line `/path:` gives the rows below it their path."""
    head, *lines = re.search(rf"(?ms)^{name}: (.*?)(?:\n\n|\Z)", text)[1].splitlines()
    rows, group = [], {}
    for line in lines:
        if re.fullmatch("/.*:", line):
            group = {"path": line[:-1]}
        else:
            rows.append({**group, **dict(zip(head.split(" | "), line.split(" | ")))})
    return rows


def day(offset=0):
    return (datetime.date.today() + datetime.timedelta(offset)).isoformat()


def daily_note(world, notebook):
    where = f"name='custom-dailynote-{day().replace('-', '')}' AND box='{world.notebook(notebook)}'"
    (row,) = world.sql(f"SELECT DISTINCT block_id FROM attributes WHERE {where}")
    return row["block_id"]


def cited_by(world, note):
    return {row["id"] for row in world.sql(f"SELECT def_block_id AS id FROM refs WHERE root_id='{note}' LIMIT 999")}


@job(calls=2)
def sum_up_a_week(world, process):
    sources = set()
    for n in range(12):
        tasks = "\n".join(f"- [ ] Follow up on point {n}.{k}" for k in range(6))
        sources.add(world.note(f"/Week/Project {n}", f"Milestone {n} was reached.\n\n{tasks}\n- [x] Send report {n}"))
    old = '{: id="20200101000000-aaaaaaa" updated="20200101000000"}'
    world.note("/Week/Old", f"Long ago.\n{old}", id="20200101000000-bbbbbbb")

    digest = process("search.digest", since="7d", path="/Week")
    tasks = table(digest, "openTasks")
    lines = [
        f"- [[{note['path']}]]: {note['text']} {sum(task['path'] == note['path'] for task in tasks)} tasks are open."
        for note in table(digest, "notes")
    ]
    totals = f"{handle(digest, 'openTotal')} tasks are open, and {handle(digest, 'finishedTotal')} were finished."
    process("fs.write", path="/Week/Summary", markdown="\n".join([totals, "", *lines]))

    summary = world.id("/Week/Summary")
    first, items = world.texts(summary)
    assert first == "72 tasks are open, and 12 were finished."
    assert items.count("was reached. 6 tasks are open.") == 12
    assert cited_by(world, summary) == sources


@job(calls=3)
def triage_an_inbox(world, process):
    topics = ("Travel", "Money", "Health", "House")
    notes = [
        world.note(f"/Triage/Inbox/Untitled {n}", f"{topics[n % 4]}: idea number {n}\n\n- [ ] Act on idea {n}")
        for n in range(20)
    ]

    steps, tasks = [], []
    for part in process("fs.read", path="/Triage/Inbox/*").split("\n=== ")[1:]:
        path, (topic, title) = re.match('path="(.*?)"', part)[1], re.search(r"(?m)^(\w+): (.*)", part).groups()
        steps.append(step("document.set_tags", path=path, add=[topic.lower()]))
        steps.append(step("fs.mv", **{"from": path, "to": f"/Triage/{topic}/{title.capitalize()}"}))
        tasks += re.findall(r"(?m)^- \[ \] .*", part)
    steps.append(step("fs.append", path="/Triage/@today", markdown="\n".join(tasks)))
    preview = process("batch.run", steps=steps, dryRun=True)
    assert preview.count("Idea number") >= 20
    assert len(world.titles("/Triage/Inbox")) == 20
    process("batch.run", plan=handle(preview, "plan"))

    assert world.titles("/Triage/Inbox") == []
    for n, note in enumerate(notes):
        assert world.id(f"/Triage/{topics[n % 4]}/Idea number {n}") == note
        assert world.attrs(note)["tags"] == topics[n % 4].lower()
    (pulled,) = filter(None, world.texts(daily_note(world, "Triage")))
    assert sorted(pulled.splitlines()) == sorted(f"- [ ] Act on idea {n}" for n in range(20))


@job(calls=3)
def build_a_database_of_papers(world, process):
    world.notebook("Lit")
    papers = {f"Paper {n}": {"Year": 2020 + n % 7, "Status": "Unread" if n % 3 else "Read"} for n in range(30)}

    process("document.create_many", documents=[{"path": f"/Lit/Papers/{title}"} for title in papers])
    columns = [{"name": "Title"}, {"name": "Year", "type": "number"}, {"name": "Status", "type": "select"}]
    rows = [{"$note": f"/Lit/Papers/{title}", **cells} for title, cells in papers.items()]
    made = process("av.create", path="/Lit/Papers", name="Papers", columns=columns, rows=rows)
    where = [{"column": "Status", "op": "=", "value": "Unread"}, {"column": "Year", "op": ">=", "value": 2024}]
    unread = table(process("av.query", db="Papers", where=where, fields=["Title", "Year"]), "rows")

    assert [row["Title"] for row in unread] == [f"Paper {n}" for n in range(30) if n % 3 and n % 7 >= 4]
    assert [(row["Title"], row["$note"], row["Year"], row["Status"]) for row in world.table(handle(made, "avID"))] == [
        (title, world.id(f"/Lit/Papers/{title}"), cells["Year"], [cells["Status"]]) for title, cells in papers.items()
    ]


@job(calls=2)
def make_flashcards_from_a_lecture(world, process):
    for name in ("cell", "cycle"):
        world.put_file(f"/data/assets/{name}.gif", PIXEL + name.encode())
    facts = "\n\n".join(f"**Term {n}** is the part of the cell that does job {n}." for n in range(13))
    lecture = world.note("/Study/Lecture", f"{facts}\n\n![cell](assets/cell.gif)\n\n![cycle](assets/cycle.gif)")

    text, *attached = process.result("fs.read", path="/Study/Lecture", images=True)["content"]
    pictures = [base64.b64decode(part["data"]) for part in attached if part["type"] == "image"]
    pairs = [(f"What is {term}?", answer) for term, answer in re.findall(r"\*\*(.*)\*\* is (.*)", text["text"])]
    pairs += [
        (f"What does {image} show?", f"The {name}.") for image, name in re.findall(r"(!\[(.*)\].*)", text["text"])
    ]
    cards = [{"front": front, "back": back, "source": "/Study/Lecture"} for front, back in pairs]
    process("flashcard.create", path="/Study/Cards", cards=cards, deck="Biology")

    assert pictures == [PIXEL + b"cell", PIXEL + b"cycle"]
    assert cited_by(world, world.id("/Study/Cards")) == {lecture}
    (deck,) = (deck["id"] for deck in world.api("riff/getRiffDecks") if deck["name"] == "Biology")
    due = {card["blockID"] for card in world.api("riff/getRiffDueCards", deckID=deck)["cards"]}
    blocks = [block["id"] for block in world.blocks("/Study/Cards")]
    assert (due, len(blocks)) == (set(blocks), 15)
    assert [tuple(world.texts(block)[:2]) for block in blocks] == pairs


@job(calls=1)
def fix_a_typo_in_a_long_note(world, process):
    target = world.note("/Long/Glossary", "Terms")
    red = '<span data-type="text" style="color: var(--b3-font-color1);">red</span>'
    blocks = [
        "| A | B |\n| --- | --- |\n| 1 | **2** |"
        if n % 50 == 49
        else f"Line {n} is {red}, see (({target} 'Glossary'))."
        for n in range(2_000)
    ]
    blocks[1_234] = f"We recieve {red} letters, see (({target} 'Glossary'))."
    note = world.note("/Long/Book", "\n\n".join(blocks))
    before = world.kramdown(note)
    assert before.count("--b3-font-color1") >= 1_960
    assert len(world.blocks(note)) == 2_000

    process("fs.replace", path="/Long/Book", old="recieve", new="receive")

    assert world.kramdown(note) == before.replace("recieve", "receive") != before


@job(calls=2)
def rename_a_term_across_notes(world, process):
    spared = ("Run `Falcon --help` or see https://example.com/Falcon/docs today.", "```\nimport Falcon\n```")
    notes = [
        world.note(f"/Wiki/Page {n}", f"Part {n} of **Falcon** is ready.\n\n{spared[n % 2]}\n\nFalconry is a sport.")
        for n in range(80)
    ]
    before = list(map(world.kramdown, notes))

    preview = process(
        "fs.replace", path="/Wiki", old="Falcon", new="Heron", recursive=True, wholeWord=True, dryRun=True
    )
    assert (handle(preview, "notes"), handle(preview, "replaced")) == ("80", "80")
    assert list(map(world.kramdown, notes)) == before
    process("fs.replace", plan=handle(preview, "plan"))

    after = list(map(world.kramdown, notes))
    assert after == [text.replace(">Falcon</span> is", ">Heron</span> is") for text in before]
    assert all("Heron" in text for text in after)


@job(calls=2)
def file_minutes(world, process):
    tasks = "- [ ] Book the room\n- [ ] Draft the budget\n- [ ] Order the parts"
    note = world.note("/Team/Launch", f"## Decisions\n\n- Start in May\n\n## Status\n\nLate.\n\n## Tasks\n\n{tasks}")
    ids = [block["id"] for block in world.blocks(note)]

    text = process("fs.read", path="/Team/Launch")
    decisions, status, _ = (f"/Team/Launch#{name}" for name in re.findall("(?m)^## (.*)", text))
    done = [task for task in re.findall(r"(?m)^- \[ \] (.*)", text) if "room" in task or "parts" in task]
    steps = [
        step(
            "fs.append", path=decisions, markdown="- Ship in June\n- Keep the name", revision=handle(text, "revision")
        ),
        step("fs.write", path=status, markdown="On track.", overwrite=True),
        step("block.set_task", path="/Team/Launch", match=done, done=True),
        step("fs.append", path="/Team/@today", markdown="Filed the minutes in [[/Team/Launch]]."),
    ]
    process("batch.run", steps=steps)

    assert world.texts(note)[1::2] == [
        "- Start in May\n- Ship in June\n- Keep the name",
        "On track.",
        "- [X] Book the room\n- [ ] Draft the budget\n- [X] Order the parts",
    ]
    assert [block["id"] for block in world.blocks(note)] == ids
    assert cited_by(world, daily_note(world, "Team")) == {note}


@job(calls=2)
def answer_with_citations(world, process):
    world.note("/Diary/Monday", "I have private doubts about the pricing.")
    for n in range(5):
        world.note(
            f"/Company/Sync {n}", f"## Agenda\n\nPricing was put off, for time number {n}.\n\n## Other\n\nLunch."
        )
    board = world.note(
        "/Company/Board", "## Pricing\n\nWe decided on 12 a month.\n\nYearly is 120.\n\n## Hiring\n\nNone."
    )

    found = process("search.fulltext", query="pricing", exclude=["/Diary"], context="section")
    (hit,) = (part for part in found.split("\n=== ") if "decided" in part)
    answer, citation = hit.partition("\n\n")[2].strip(), handle(hit, "id")

    assert "doubts" not in found
    assert "Diary" not in found
    assert found.count("put off") == 5
    assert answer == "## Pricing\n\nWe decided on 12 a month.\n\nYearly is 120."
    assert citation == world.blocks(board)[0]["id"]


@job(calls=2)
def mark_overdue_rows_on_a_board(world, process):
    world.notebook("Board")
    columns = [{"name": "Task"}, {"name": "Status", "type": "select"}, {"name": "Due", "type": "date"}]
    rows = [{"Task": f"Task {n}", "Status": ("Todo", "Doing", "Done")[n % 3], "Due": day(n - 12)} for n in range(30)]
    setup = world.server()
    db = setup("av.create", path="/Board/Sprint", name="Sprint", columns=columns, rows=rows)["avID"]
    setup("av.configure", db=db, view="By status", layout="kanban", group="Status")

    board = table(process("av.query", db="/Board/Sprint"), "rows")
    late = [row["Task"] for row in board if row["Due"] < day() and row["Status"] != "Done"]
    where = [{"column": "Due", "op": "<", "value": day()}, {"column": "Status", "op": "!=", "value": "Done"}]
    steps = [
        step("av.update", db="Sprint", where=where, set={"Status": "Late"}, expect=len(late)),
        step(
            "fs.write",
            path="/Board/Sprint#Summary",
            markdown=f"{len(late)} of {len(board)} are late: {', '.join(late)}.",
        ),
    ]
    process("batch.run", steps=steps)

    overdue = [f"Task {n}" for n in range(12) if n % 3 != 2]
    assert {row["Task"]: row["Status"] for row in world.table(db)} == {
        row["Task"]: ["Late" if row["Task"] in overdue else row["Status"]] for row in rows
    }
    assert world.texts("/Board/Sprint")[-2:] == ["## Summary", f"8 of 30 are late: {', '.join(overdue)}."]


@job(calls=3)
def split_a_note_and_undo_it(world, process):
    body = "\n\n".join(f"Paragraph {n} of the chapter." for n in range(20))
    chapters = [f"Chapter {n}" for n in range(1, 9)]
    note = world.note("/Manual/Guide", "Preface.\n\n" + "\n\n".join(f"## {name}\n\n{body}" for name in chapters))
    ids = [block["id"] for block in world.blocks(note)]
    citing = world.note("/Manual/Index", f"(({ids[30]} 'a paragraph'))")
    before = world.kramdown(note)

    (level,) = {row["level"] for row in table(process("fs.read", path="/Manual/Guide", view="outline"), "outline")}
    split = process("document.split", path="/Manual/Guide", level=int(level[1]))
    assert world.titles("/Manual/Guide") == chapters
    parts = ["/Manual/Guide", *(f"/Manual/Guide/{name}" for name in chapters)]
    assert [block["id"] for path in parts for block in world.blocks(path)] == ids
    process("history.undo", id=handle(split, "undo"))

    assert (world.kramdown(note), world.titles("/Manual/Guide")) == (before, [])
    assert cited_by(world, citing) == {ids[30]}
