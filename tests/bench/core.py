"""Everyday jobs through the real stdio process, beside the bare kernel calls and SiYuan's built-in MCP server."""

import json

from measure import BareKernel, HttpMcp, race, settle, table, verdict
from samples import COLUMNS, papers, prose

from rig.kernel import GUIDES
from rig.process import StdioProcess
from rig.world import handle

READS, WRITES, BULK = 21, 7, 3  # rounds
WINDOW = 120  # top-level blocks, which hold 200 in all


def floor(times):
    return 1.25 * times["bare"] + 4


class Jobs:
    """A job yields rows: its name, the times, the limit on ours, and how that is reckoned."""

    def __init__(self, world, process):
        self.world, self.ours = world, process
        self.bare, self.built_in = (
            kind(world.kernel.port, f"Token {world.kernel.token}") for kind in (BareKernel, HttpMcp)
        )
        self.box = world.notebook("Bench")

    def note(self, name, blocks):
        path = f"/Bench/{name} {blocks}"
        id = self.world.note(path, prose(blocks))
        settle(self.world)
        return path, id

    def race(self, rounds, check, prepare=lambda n: None, **calls):
        """Each call is a function of a number. `check` gets that number and the call's result."""

        def contender(call):
            def turn(watch, n):
                prepare(n)
                if self.world.file("/temp/queue/index.queue") != b"":
                    settle(self.world)
                with watch:
                    result = call(n)
                assert check(n, result), result

            return turn

        return race(rounds, **{name: contender(call) for name, call in calls.items()})

    def update(self, id, markdown):
        return self.bare("block/updateBlock", id=id, dataType="markdown", data=markdown)

    def reading(self, blocks, start):
        path, id = self.note(f"Read from {start}", blocks)
        changing = self.world.blocks(id)[start + 5]["id"]
        job = (
            "read 200 blocks"
            if blocks == 200
            else f"read 200 of {blocks:,} blocks, {'a later' if start else 'first'} window"
        )
        window = {"path": path, "blockStart": start, "blockLimit": WINDOW}
        others = {
            "bare": lambda n: self.bare("block/getBlockKramdown", id=id)["kramdown"],
            "built_in": lambda n: self.built_in("block.get_kramdown", id=id),
        }
        calls = {"ours": lambda n: self.ours("fs.read", **window), **others}

        def whole(n, text):
            return all(f"第{start // 6 + part}步的结论：先整理**会议记录**" in text for part in range(20))

        times = self.race(READS, whole, **calls)
        yield (
            f"{job}, unchanged",
            times,
            *((times["built_in"] / 2, "half the built-in") if start else (floor(times), "floor")),
        )
        if start:
            return
        times = self.race(
            WRITES,
            lambda n, text: whole(n, text) and f"Edit {n}." in text,
            lambda n: self.update(changing, f"Edit {n}."),
            **calls,
        )
        yield f"{job}, just changed", times, floor(times), "floor"

        def unseen(watch, n):
            with StdioProcess(self.world.environment()) as process:
                for _ in range(2):
                    process("fs.read", path=other)
                with watch:
                    text = process("fs.read", **window)
            assert whole(n, text)

        other, _ = self.note("Warm-up for " + str(blocks), 20)
        times = {**self.race(WRITES, whole, **others), **race(WRITES, ours=unseen)}
        yield f"{job}, never seen", times, floor(times), "floor"

    def guide(self):
        box, notes = GUIDES["english"], self.world.open_guide("english")
        listing = f"SELECT id, hpath FROM blocks WHERE type='d' AND box='{box}' LIMIT 999"
        titles = [row["hpath"].rpartition("/")[2] for row in self.world.sql(listing) if row["id"] in notes]
        times = self.race(
            READS,
            lambda n, result: all(title in str(result) for title in titles),
            ours=lambda n: self.ours("fs.tree", path=box, maxDepth=7),
            bare=lambda n: self.bare("query/sql", stmt=listing),
        )
        yield "tree of the user guide", times, floor(times), "floor"
        times = self.race(
            READS,
            lambda n, result: str(result).lower().count("template") >= 20,
            ours=lambda n: self.ours("search.fulltext", query="template"),
            bare=lambda n: self.bare("search/fullTextSearchBlock", query="template", pageSize=20, orderBy=7),
            built_in=lambda n: self.built_in("search.fulltext", query="template", orderBy=7),
        )
        yield "search the user guide", times, floor(times), "floor"
        query = f"SELECT id, content FROM blocks WHERE type='p' AND box='{box}' ORDER BY updated DESC, id LIMIT 50"
        ids = [row["id"] for row in self.world.sql(query)]
        times = self.race(
            READS,
            lambda n, result: len(ids) == 50 and all(id in str(result) for id in ids),
            ours=lambda n: self.ours("search.query_sql", stmt=query),
            bare=lambda n: self.bare("query/sql", stmt=query),
            built_in=lambda n: self.built_in("sql.query", stmt=query),
        )
        yield "SQL, 50 rows", times, floor(times), "floor"

    def editing(self, job, blocks, **calls):
        """Jobs that turn one paragraph, which says `Draft n-1.`, into `Draft n.` and leave the rest alone."""
        path, id = self.note(job, blocks)
        before = self.world.blocks(id)
        at = len(before) // 2 + 5
        target, heading = before[at]["id"], before[at - 5]["id"]
        self.update(target, "Draft -1.")

        def texts(n):
            return [f"Draft {n}." if block["id"] == target else block["markdown"] for block in before]

        def edited(n, _):
            return [(each["id"], each["markdown"]) for each in self.world.blocks(id)] == [
                (block["id"], text) for block, text in zip(before, texts(n))
            ]

        def bare(n):
            endpoint, scope = calls["bare"]
            found = self.bare(endpoint, id=heading if scope == "section" else id)
            self.update(target, f"Draft {n}.")
            return found

        times = self.race(WRITES, edited, ours=lambda n: calls["ours"](n, path, texts(n), at), bare=bare)
        return job, times, floor(times), "floor"

    def edits(self):
        def replace(n, path, texts, at):
            return self.ours("fs.replace", path=path, old=f"Draft {n - 1}.", new=f"Draft {n}.")

        def overwrite(n, path, texts, at):
            return self.ours("fs.write", path=path, markdown="\n\n".join(texts), overwrite=True)

        def section(n, path, texts, at):
            body = "\n\n".join(texts[at - 4 : at + 1])
            return self.ours("fs.write", path=f"{path}#{texts[at - 5][3:]}", markdown=body, overwrite=True)

        for blocks in (200, 2_000):
            yield self.editing(
                f"replace a word in {blocks:,} blocks", blocks, ours=replace, bare=("block/getBlockKramdown", "note")
            )
        yield self.editing(
            "overwrite 200 blocks, one changed", 200, ours=overwrite, bare=("block/getChildBlocks", "note")
        )
        yield self.editing(
            "replace a section of 200 blocks", 200, ours=section, bare=("block/getChildBlocks", "section")
        )

    def appending(self):
        path, id = self.note("Append", 200)
        times = self.race(
            WRITES,
            lambda n, _: self.world.texts(id)[-1] == f"Line {n}",
            ours=lambda n: self.ours("fs.append", path=path, markdown=f"Line {n}"),
            bare=lambda n: self.bare("block/appendBlock", parentID=id, dataType="markdown", data=f"Line {n}"),
            built_in=lambda n: self.built_in("block.append", parentID=id, dataType="markdown", data=f"Line {n}"),
        )
        yield "append to 200 blocks", times, floor(times), "floor"

    def creating(self):
        body, box = prose(10), self.box

        def made(*paths):
            return all("\n\n".join(self.world.texts(path)) == body for path in paths)

        times = self.race(
            WRITES,
            lambda n, _: made(f"/Bench/New {n}"),
            ours=lambda n: self.ours("fs.write", path=f"/Bench/New {n}", markdown=body),
            bare=lambda n: self.bare(
                "filetree/createDoc", notebook=box, path=f"/20200101000000-{n:07}.sy", title=f"New {n}", md=body
            ),
            built_in=lambda n: self.built_in(
                "document.create", notebook=box, path=f"/New {n}", title=f"New {n}", markdown=body
            ),
        )
        yield "create a note", times, floor(times), "floor"

        def fifty(n):
            paths = [f"/Bench/Many {n}/Note {k}" for k in range(50)]
            self.ours("document.create_many", documents=[{"path": path, "markdown": body} for path in paths])
            return paths

        def one(n):
            self.bare("filetree/createDocWithMd", notebook=box, path=f"/One {n}", markdown=body)
            return [f"/Bench/One {n}"]

        times = self.race(BULK, lambda n, paths: made(*paths), ours=fifty, one=one)
        yield "create 50 notes", times, 3.3 * times["one"], "3.3 singles"
        notes = [self.world.id(f"/Bench/Many 0/Note {k}") for k in range(50)]
        yield self.attributes("in 50 notes", [self.world.blocks(id)[1]["id"] for id in notes])
        yield self.attributes(
            "in one note", [block["id"] for block in self.world.blocks(self.note("Attributes", 200)[1])[:50]]
        )

    def attributes(self, where, ids):
        def fifty(n):
            self.ours("block.set_attrs_many", items=[{"blockID": id, "attrs": {"custom-n": str(n)}} for id in ids])
            return ids

        def one(n):
            self.bare("attr/setBlockAttrs", id=ids[0], attrs={"custom-n": str(n)})
            return ids[:1]

        def stored(n, ids):
            return all(self.world.attrs(id)["custom-n"] == str(n) for id in ids)

        def batch(n):
            self.bare("attr/batchSetBlockAttrs", blockAttrs=[{"id": id, "attrs": {"custom-n": str(n)}} for id in ids])
            return ids

        times = self.race(BULK, stored, ours=fifty, bare=batch, one=one)
        return f"set 50 attributes {where}", times, 3.3 * times["one"], "3.3 singles"

    def databases(self):
        rows, setup, made = papers(1_000), self.world.server(), {}

        def prepare(n):
            made["id"] = setup("av.create", path=f"/Bench/Table {n}", name=f"Papers {n}", columns=COLUMNS)["avID"]
            keys = [
                each["key"] for each in json.loads(self.world.file(f"/data/storage/av/{made['id']}.json"))["keyValues"]
            ]
            made["values"] = [[kernel_value(key, row[key["name"]]) for key in keys] for row in rows]

        def filled(n, _):
            found = [(row["Title"], row["Year"], row["Status"], row["Link"]) for row in self.world.table(made["id"])]
            return found == [(row["Title"], row["Year"], [row["Status"]], row["Link"]) for row in rows]

        times = self.race(
            BULK,
            filled,
            prepare,
            ours=lambda n: self.ours("av.upsert", db=made["id"], rows=rows),
            bare=lambda n: self.bare(
                "av/appendAttributeViewDetachedBlocksWithValues", avID=made["id"], blocksValues=made["values"]
            ),
        )
        yield "add 1,000 rows of 6 columns", times, 1.5 * times["bare"] + 50, "1.5x + 50"

        where = [{"column": "Status", "op": "=", "value": "Unread"}, {"column": "Year", "op": ">=", "value": 2020}]
        wanted = sum(row["Status"] == "Unread" and row["Year"] >= 2020 for row in rows)
        calls = {
            "ours": lambda n: int(handle(self.ours("av.query", db=made["id"], where=where), "total")) == wanted,
            "bare": lambda n: (
                self.bare("av/renderAttributeView", id=made["id"], pageSize=50)["view"]["rowCount"] == 1_000
            ),
        }
        row, summary = self.world.table(made["id"])[0]["$id"], made["values"][0][3]["keyID"]

        def change(n):
            value = {"text": {"content": f"Edit {n}"}}
            self.bare("av/setAttributeViewBlockAttr", avID=made["id"], keyID=summary, itemID=row, value=value)

        for state, before in (("unchanged", lambda n: None), ("just changed", change)):
            times = self.race(WRITES, lambda n, right: right, before, **calls)
            yield f"filter 1,000 rows, {state}", times, 1.5 * times["bare"] + 10, "1.5x + 10"


def kernel_value(key, value):
    field, content = {
        "number": ("number", {"content": value, "isNotEmpty": True}),
        "select": ("mSelect", [{"content": value, "color": "1"}]),
        "checkbox": ("checkbox", {"checked": value}),
    }.get(key["type"], (key["type"], {"content": value}))
    return {"keyID": key["id"], field: content}


def run(world):
    with StdioProcess(world.environment(SIYUAN_LOG_LEVEL="info")) as process:
        jobs = Jobs(world, process)
        groups = [jobs.guide(), jobs.reading(200, 0), jobs.reading(2_000, 0), jobs.reading(2_000, 600)]
        groups += [jobs.edits(), jobs.appending(), jobs.creating(), jobs.databases()]
        rows = [
            (job, times["ours"], times.get("built_in"), times.get("bare"), rule, limit, verdict(times["ours"], limit))
            for group in groups
            for job, times, limit, rule in group
        ]
    return [table("job | this server | built-in | bare kernel | target | limit | result", rows)]
