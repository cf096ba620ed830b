"""The search tool, but for SQL and tags, which have files of their own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import siyuan_mcp
from rig.world import handle

MINUTES = """Before any pricing heading.

# Decisions

## Money

Intro.

We set **pricing** at 5 < 6 & more.

Outro.

## People

- Hire two
- Review pricing
"""


def contents(result):
    return sorted(row["content"] for row in result["blocks"])


def fulltext(mcp, query, **arguments):
    return contents(mcp("search.fulltext", query=query, **arguments))


def block_ids(world, note):
    return [block["id"] for block in world.blocks(note)]


def day(days_ago):
    stamp = siyuan_mcp.timestamp(siyuan_mcp.clock() - days_ago * 86_400)
    return f"{stamp[:4]}-{stamp[4:6]}-{stamp[6:8]}"


def old_note(world, path, *blocks):
    """A note whose blocks were last changed in March 2020."""
    marked = (
        f'{text}\n{{: id="20200310120000-old000{at}" updated="20200310120000"}}' for at, text in enumerate(blocks)
    )
    return world.note(path, "\n\n".join(marked))


def test_fulltext_gives_plain_hits_with_note_heading_path_and_id(world, mcp):
    note = world.note("/NB/Minutes", MINUTES)
    reply = mcp.succeeds("search.fulltext", query="PRICING")
    assert {(row["path"], row["heading"], row["content"]) for row in reply.data["blocks"]} == {
        ("/NB/Minutes", None, "Before any pricing heading."),
        ("/NB/Minutes", "#Decisions/Money", "We set pricing at 5 < 6 & more."),
        ("/NB/Minutes", "#Decisions/People", "Review pricing"),
    }
    assert reply.data["total"] == 3 and block_ids(world, note)[4] in reply.text
    (title,) = mcp("search.fulltext", query="minutes", stripHtml=True, groupBy=1)["blocks"]
    assert (title["id"], title["path"]) == (note, "/NB/Minutes")


def test_fulltext_context_adds_the_block_or_its_section_once(world, mcp):
    world.note("/NB/Minutes", MINUTES)
    assert "We set **pricing** at" in mcp.text("search.fulltext", query="pricing", context="block")
    assert "Intro" not in mcp.text("search.fulltext", query="pricing", context="block")
    section = mcp.text("search.fulltext", query="intro outro", context="section")
    assert section.count("**pricing**") == 1 and "Hire" not in section
    assert "Hire two" in mcp.text("search.fulltext", query="review", context="section")
    preamble = mcp.text("search.fulltext", query="before", context="section")
    assert "Before any" in preamble and "Intro" not in preamble


def test_fulltext_keeps_to_a_scope_and_leaves_out_exclusions(world, mcp):
    work = world.note("/NB/Work", "# A\n\nfig a\n\n# B\n\nfig b")
    world.note("/NB/Work/HR", "fig hr")
    world.note("/NB/Workshop", "fig shop")
    world.note("/Diary/Day", "fig diary")
    assert fulltext(mcp, "fig", path="/NB/Work") == ["fig a", "fig b", "fig hr"]
    assert fulltext(mcp, "fig", path="/NB/Work#B") == ["fig b"]
    assert fulltext(mcp, "fig", exclude=["/Diary", "/NB/Work"]) == ["fig shop"]
    assert fulltext(mcp, "fig", path="/NB/Work", exclude="/NB/Work/HR") == ["fig a", "fig b"]
    assert fulltext(mcp, "fig", paths=[world.notebook("Diary")]) == ["fig diary"]
    assert fulltext(mcp, "fig", paths=[f"{world.notebook('NB')}/{work}.sy"]) == ["fig a", "fig b", "fig hr"]
    assert fulltext(mcp, "fig", parentId=block_ids(world, work)[0]) == ["fig a"]
    assert "Diary" in mcp.fails("search.fulltext", query="fig", exclude=["/Dairy"])
    hiding = world.server(SIYUAN_PERMISSIONS="Diary=none,NB/Work/HR=none")
    assert hiding("search.fulltext", query="fig")["total"] == 3


def test_fulltext_finds_chinese_words_phrases_and_patterns(world, mcp):
    world.note("/NB/Both", "red apple\n\napple is red\n\n我们决定了定价策略")
    world.note("/NB/One", 'red car 42\n\nsay "it\'s" 100%')
    assert fulltext(mcp, "red apple") == ["apple is red", "red apple"]
    assert fulltext(mcp, '"red apple"', method=1) == ["red apple"]
    assert fulltext(mcp, "red NOT apple", method=1) == ["red car 42"]
    assert fulltext(mcp, r"car \d+$", method=3) == ["red car 42"]
    for query in ("定价", "价", "策略 决定", "策略\u3000决定"):
        assert fulltext(mcp, query) == ["我们决定了定价策略"]
    for query in ('"it\'s"', "100%"):
        assert fulltext(mcp, query) == ['say "it\'s" 100%']
    partial = mcp("search.fulltext", query="car unicorn")
    assert contents(partial) == ["red car 42"] and "all the words" in partial["warnings"][0]
    assert "red car 42" in mcp.text("search.fulltext", query="SELECT * FROM blocks WHERE content LIKE '%42'", method=2)


def test_fulltext_filters_by_type_and_tag_and_sorts(world, mcp):
    old_note(world, "/NB/Old", "fig old")
    world.note("/NB/New", "# fig head\n\nfig #ripe#\n\n```\nfig code\n```")
    assert fulltext(mcp, "fig", types={"heading": True, "paragraph": False}) == ["fig head"]
    assert [text.strip() for text in fulltext(mcp, "fig", types={"codeBlock": True})] == ["fig code"]
    assert mcp("search.fulltext", query="fig", typeShortcodes=["h", "p"])["total"] == 3
    assert [mcp("search.fulltext", query="fig", hasTags=has)["total"] for has in (True, False)] == [1, 3]
    assert mcp("search.fulltext", query="fig", orderBy=1)["blocks"][0]["content"] == "fig old"
    assert mcp("search.fulltext", query="fig", sortBy="date")["blocks"][-1]["content"] == "fig old"
    assert [mcp("search.fulltext", query="fig", orderBy=order)["total"] for order in range(8)] == [4] * 8


def test_fulltext_takes_every_type_name_of_siyuans_own_search(world, mcp):
    world.note("/NB/A", "fig")
    names = """document heading list listItem codeBlock mathBlock table blockquote superBlock paragraph htmlBlock
        embedBlock databaseBlock audioBlock videoBlock iframeBlock widgetBlock callout"""
    assert fulltext(mcp, "fig", types=dict.fromkeys(names.split(), True)) == ["fig"]


def test_fulltext_pages_by_twenty_and_shows_the_hit_in_a_long_block(world, mcp):
    lines = [f"fig {number}" for number in range(25)]
    world.note("/NB/A", "\n\n".join([*lines, "x " * 900 + "needle" + " y" * 900]))
    first = mcp("search.fulltext", query="fig")
    second = mcp("search.fulltext", query="fig", **first["next"])
    assert (first["total"], len(first["blocks"]), second["next"]) == (25, 20, None)
    assert sorted(contents(first) + contents(second)) == sorted(lines)
    assert len(fulltext(mcp, "fig", page=2, pageSize=3)) == 3
    (snippet,) = fulltext(mcp, "needle")
    assert "needle" in snippet and len(snippet) < 400


def test_a_bad_search_is_an_error_and_not_an_empty_result(world, mcp):
    world.note("/NB/A", "fig")
    for arguments, hint in (
        ({"query": " "}, "query"),
        ({"method": 4}, "method"),
        ({"sortBy": "colour"}, "relevance"),
        ({"types": {"poem": True}}, "types"),
        ({"page": 0}, "page"),
        ({"query": "fig) OR (x", "method": 1}, "parentheses"),
        ({"query": "fig AND", "method": 1}, "syntax"),
        ({"query": "fig(", "method": 3}, "regular expression"),
    ):
        assert hint in mcp.fails("search.fulltext", **{"query": "fig", **arguments})


def test_digest_sums_up_a_period(world, mcp):
    old_note(world, "/NB/Old", "ancient prose")
    world.note("/NB/Week", "决定涨价\n\n- [ ] call [Bob]\n  - [x] find number\n- [X] pay")
    world.note("/Other/Else", "- [ ] elsewhere")
    daily = world.api("filetree/createDailyNote", notebook=world.notebook("NB"))["id"]
    digest = mcp("search.digest", since="7d", path="/NB")
    assert digest["dailyNotes"] == ["/NB" + world.api("filetree/getHPathByID", id=daily)]
    assert [(row["path"], row["text"]) for row in digest["notes"]] == [("/NB/Week", "决定涨价")]
    assert [row["content"].strip() for row in digest["openTasks"]] == ["call [Bob]"]
    assert sorted(row["content"].strip() for row in digest["finishedTasks"]) == ["find number", "pay"]
    assert (digest["changedNotes"], digest["openTotal"], digest["finishedTotal"]) == (1, 1, 2)
    assert mcp("search.digest", since=day(1), until=day(0))["openTotal"] == 2
    past = mcp("search.digest", since="2020-03-10", until="2020-03-10")
    assert ([row["text"] for row in past["notes"]], past["dailyNotes"], past["openTotal"]) == (["ancient prose"], [], 0)
    assert mcp("search.digest", since="2019-01-01", until="2019-12-31")["changedNotes"] == 0


def test_digest_refuses_a_period_that_it_cannot_read(mcp):
    for since in ("last week", "03/04/2027", "2027-02-30", ""):
        assert "7d" in mcp.fails("search.digest", since=since)
    assert "until" in mcp.fails("search.digest", since="2021-01-02", until="2021-01-01")


def test_digest_totals_stay_exact_when_its_lists_are_cut(world, mcp):
    world.note("/NB/Many", "\n".join(f"- [ ] t{number}" for number in range(205)))
    digest = mcp("search.digest", since="1w")
    assert (digest["openTotal"], len(digest["openTasks"])) == (205, 200)
    assert "search tasks" in digest["warnings"][0]
    assert len(mcp("search.tasks", page=5)["blocks"]) == 5


def test_tasks_are_listed_by_state_place_and_age(world, mcp):
    world.note("/NB/A", "- [ ] open\n  - [x] inner\n- plain [ ] item\n\n1. [ ] 编号")
    old_note(world, "/Other/B", '- {: id="20200310120000-item000" updated="20200310120000"}[ ] stale')

    def tasks(**arguments):
        return [text.strip() for text in contents(mcp("search.tasks", **arguments))]

    assert tasks() == ["open", "stale", "编号"]
    assert tasks(checked=True) == ["inner"]
    assert tasks(days=7) == tasks(path="/NB/A") == ["open", "编号"]
    assert tasks(notebook=world.notebook("Other")) == ["stale"]


def test_backlinks_mentions_and_reference_candidates(world, mcp):
    target = world.note("/NB/路线图", "milestone")
    (inner,) = block_ids(world, target)
    world.api("attr/setBlockAttrs", id=target, attrs={"alias": "roadmap"})
    first = world.note("/NB/A", f'see (({target} "路线图"))\n\nthe Roadmap slips')
    second = world.note("/NB/B", f'- also (({inner} "that"))\n\n讨论路线图')
    assert contents(mcp("search.get_backlinks", id=target)) == ["also that", "see 路线图"]
    assert contents(mcp("search.get_backlinks", id=inner)) == ["also that"]
    assert contents(mcp("search.get_backlinks", id=target, keyword="SEE")) == ["see 路线图"]
    assert contents(mcp("search.get_backlinks", id=target, refTreeID=second)) == ["also that"]
    assert contents(mcp("search.get_backmentions", id=target)) == ["the Roadmap slips", "讨论路线图"]
    assert contents(mcp("search.get_backmentions", id=target, keyword="讨论")) == ["讨论路线图"]
    assert contents(mcp("search.get_backmentions", id=target, refTreeID=first)) == ["the Roadmap slips"]
    assert mcp("search.get_backmentions", id=inner)["total"] == 0
    editor = {"rootID": first, "beforeLen": 512, "isSquareBrackets": False, "isDatabase": False, "reqId": 1}
    assert [row["id"] for row in mcp("search.search_refs", id=first, k="milest", **editor)["blocks"]] == [inner]
    assert contents(mcp("search.search_refs", id=inner)) == ["also that"]


def test_invalid_refs_are_those_whose_target_is_gone_and_not_just_hidden(world):
    gone, hidden = world.note("/NB/Gone"), world.note("/Diary/Day")
    note = world.note("/NB/A", f'(({gone} "broken"))\n\n(({hidden} "hidden"))')
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    assert mcp("search.list_invalid_refs")["total"] == 0
    world.api("filetree/removeDocByID", id=gone)
    world.wait(3.5)
    found = mcp("search.list_invalid_refs", page=1, pageSize=10)["blocks"]
    assert [row["id"] for row in found] == block_ids(world, note)[:1]
    assert mcp("search.list_invalid_refs", page=2)["blocks"] == []


def test_conflicts_and_orphans_are_found(world, mcp):
    world.note("/NB/Plan/Child")
    conflict = world.note("/NB/Plan (Conflicted 2026-01-02 03:04:05)")
    found = mcp("search.conflicts", notebook=world.notebook("NB"))["notes"]
    assert [(row["id"], row["reason"]) for row in found] == [(conflict, "sync_conflict")]
    assert mcp("search.orphans")["total"] == 0
    parent, child = world.id("/NB/Plan"), world.id("/NB/Plan/Child")
    world.api("filetree/removeIndexes", paths=[f"/{world.notebook('NB')}/{parent}.sy"])
    world.sql("SELECT 1")
    assert [(row["id"], row["reason"]) for row in mcp("search.orphans", path="/NB")["notes"]] == [(child, "orphan")]


def test_find_replace_changes_only_the_given_blocks_and_can_be_undone(world, mcp):
    note = world.note(
        "/NB/A", "旧名 **旧名** [旧名](https://example.com/旧名)\n\n旧名 stays\n\n- 旧名\n\n```\n旧名\n```"
    )
    ids, before = block_ids(world, note), world.state()
    text = mcp.text("search.find_replace", k="旧名", r="a<b", ids=[ids[0], *ids[2:]], orderBy=0, groupBy=0)
    rows = {row["id"]: row for row in world.sql("SELECT id, content, markdown FROM blocks")}
    assert rows[ids[0]]["markdown"].count("a<b") + rows[ids[0]]["markdown"].count("a&lt;b") == 3
    assert "example.com/旧名" in rows[ids[0]]["markdown"]
    assert [rows[id]["content"].strip() for id in ids[1:]] == ["旧名 stays", "a<b", "a<b"]
    mcp("history.undo", id=handle(text, "undo"))
    assert world.state() == before


def test_find_replace_takes_paths_patterns_types_and_places(world, mcp):
    note = world.note("/NB/v1 notes", "# v1\n\nv1 [v1](https://example.com/v1)")
    other = world.note("/Other/B", "v1")
    mcp("search.find_replace", k=r"v(\d)", r="$1.0", ids=[], paths=["/NB"], method=3, types={"heading": True})
    assert world.texts(note) == ["# 1.0", "v1 [v1](https://example.com/v1)"]
    mcp("search.find_replace", k="v1", r="v2", ids=[note], replaceTypes={"aHref": True, "docTitle": True})
    assert world.texts(note)[1] == "v1 [v1](https://example.com/v2)"
    assert (world.titles("/NB"), world.texts(other)) == (["v2 notes"], ["v1"])


def test_find_replace_writes_nothing_on_bad_input_or_without_a_match(world, mcp):
    note = world.note("/NB/A", "v1")
    for arguments, hint in (
        ({"ids": []}, "ids or paths"),
        ({"k": ""}, "Give k"),
        ({"k": "v(", "method": 3}, "not valid"),
        ({"replaceTypes": {"txet": True}}, "replaceTypes"),
        ({"types": {"poem": True}}, "types"),
    ):
        assert hint in mcp.fails("search.find_replace", **{"k": "v1", "r": "v2", "ids": [note], **arguments})
    assert mcp("search.find_replace", k="absent", r="x", ids=[note])["unchanged"]
    assert world.texts(note) == ["v1"]


def test_assets_are_found_by_name_and_extension(world, mcp):
    for name in ("Chart.PNG", "chart.txt", "sub/图表.png"):
        world.put_file(f"/data/assets/{name}", b"x")
    assert mcp("search.search_assets", k="chart")["assets"] == ["assets/Chart.PNG", "assets/chart.txt"]
    assert mcp("search.search_assets", k="", exts=[".png"])["assets"] == ["assets/Chart.PNG", "assets/sub/图表.png"]
    assert mcp("search.search_assets", k="图", exts=["png"])["assets"] == ["assets/sub/图表.png"]
    assert mcp("search.search_assets", k="assets")["total"] == 0


def test_the_text_inside_visible_assets_is_searched_and_read(world):
    text = "季度 budget: 5 < 6 & more\nsecond line"
    world.put_file("/data/assets/report.txt", text.encode())
    world.put_file("/data/assets/private.txt", b"budget zebra")
    world.note("/Diary/Day", "[file](assets/private.txt)")
    world.api("asset/fullReindexAssetContent")
    for _ in range(60):
        indexed = world.api("search/fullTextSearchAssetContent", query="budget")["assetContents"] or []
        if len(indexed) == 2:
            break
        world.wait(0.5)
    ids = {row["path"]: row["id"] for row in indexed}
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    found = mcp("search.fulltext_asset_content", query="budget", types={".txt": True}, orderBy=0, page=1, pageSize=5)
    assert (found["total"], found["assets"][0]["id"]) == (1, ids["assets/report.txt"])
    assert "budget: 5 < 6 & more" in found["assets"][0]["content"]
    assert mcp("search.fulltext_asset_content", query="季度")["total"] == 1
    assert mcp("search.fulltext_asset_content", query="bud.et", method=3)["total"] == 1
    assert "method" in mcp.fails("search.fulltext_asset_content", query="SELECT 1", method=2)
    for id in (ids["assets/report.txt"], "assets/report.txt"):
        assert mcp("search.get_asset_content", id=id, query="budget", queryMethod=0)["text"].split() == text.split()
    for id in (ids["assets/private.txt"], "assets/private.txt", "assets/absent.txt"):
        assert "zebra" not in mcp.fails("search.get_asset_content", id=id, query="budget")


class Embeddings(BaseHTTPRequestHandler):
    """A provider that knows two topics, money and pets."""

    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        topics = (("price", "cost"), ("cat", "pet"))
        vectors = [[0.1, *(float(any(word in text for word in topic)) for topic in topics)] for text in texts]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"embedding": vector} for vector in vectors]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def embed_notes(world):
    """Switches semantic search on and waits for its index. The port varies, so this stays off the tape."""
    kernel = world.kernel
    if not kernel:
        yield lambda: None
        return
    provider = ThreadingHTTPServer(("127.0.0.1", 0), Embeddings)
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    settings = kernel.api("system/getConf")["conf"]["ai"]

    def embed():
        url = f"http://127.0.0.1:{provider.server_port}/v1"
        embedding = {"enabled": True, "apiKey": "none", "baseURL": url, "name": "topics", "timeout": 10}
        kernel.api("sqlite/flushTransaction")
        kernel.api("setting/setAI", **{**settings, "embedding": embedding})
        kernel.api("ai/reindexEmbedding")
        for _ in range(120):
            state = kernel.api("ai/embeddingStat")
            if state["indexed"] and not state["pending"]:
                return
            world.wait(0.25)
        pytest.fail(f"The notes were not embedded: {state}")

    yield embed
    kernel.api("setting/setAI", **settings)
    provider.shutdown()
    provider.server_close()


def test_semantic_search_ranks_visible_blocks_by_meaning(world, embed_notes):
    world.note("/NB/Work", "The cat sleeps.\n\nWe raised the price.")
    world.note("/NB/Home", "Our cat has a price.")
    world.note("/Diary/Day", "The price of a zebra.")
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    assert "switched off" in mcp.fails("search.semantic", query="cost")
    embed_notes()
    ranked = [row["content"] for row in mcp("search.semantic", query="what does it cost")["blocks"]]
    assert ranked[:2] == ["We raised the price.", "Our cat has a price."] and "zebra" not in str(ranked)
    assert contents(mcp("search.semantic", query="my pet", pageSize=1)) == ["The cat sleeps."]
    assert contents(mcp("search.semantic", query="cost", path="/NB/Home")) == ["Our cat has a price."]
    assert "page size" in mcp.fails("search.semantic", query="cost", pageSize=0)
    assert "query" in mcp.fails("search.semantic", query="")


def test_tasks_that_were_written_together_are_listed_in_their_order(world, mcp):
    world.notebook("NB")
    steps = [f"step {n}" for n in range(12)]
    mcp("fs.write", path="/NB/Plan", markdown="\n".join(f"- [ ] {step}" for step in steps))
    assert [row["content"] for row in mcp("search.digest", since="1d")["openTasks"]] == steps
    assert [row["content"] for row in mcp("search.tasks")["blocks"]] == steps
