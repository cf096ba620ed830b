"""The SQL guard."""

import contextlib
import re
import sqlite3
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import siyuan_mcp
from siyuan_mcp import SQL_TABLES

QUERIES = """
SELECT count(*) FROM blocks
SELECT count(*) AS n, type FROM blocks GROUP BY type ORDER BY type
SELECT id, type FROM blocks ORDER BY id LIMIT 3
SELECT type, id FROM blocks ORDER BY id LIMIT 2, 5
SELECT id FROM blocks ORDER BY id LIMIT 5 OFFSET 2
SELECT * FROM blocks WHERE type='d' ORDER BY id
SELECT * FROM spans ORDER BY id
SELECT * FROM attributes ORDER BY id
SELECT * FROM assets ORDER BY id
SELECT * FROM refs ORDER BY id
SELECT * FROM file_annotation_refs
select hpath from BLOCKS where Type = "d" order by 1;
SELECT content FROM "blocks" WHERE content LIKE '%word%' ORDER BY id -- a comment
SELECT content FROM [blocks] WHERE content LIKE '%100!%%' ESCAPE '!' ORDER BY id
/* first */ SELECT content FROM blocks WHERE content REGEXP '^W\\w+ [0-9]' ORDER BY id
SELECT content FROM blocks WHERE content GLOB '*笔记*' ORDER BY id
SELECT content FROM blocks WHERE content = 'a; DROP TABLE blocks' OR content LIKE 'limit%' ORDER BY id
SELECT DISTINCT box FROM blocks ORDER BY box
SELECT max(length), min(length), avg(length), sum(length) FROM blocks
SELECT count(DISTINCT root_id) FROM blocks
SELECT root_id, count(*) c FROM blocks GROUP BY 1 HAVING c > 5 ORDER BY 1
SELECT b.id, d.content FROM blocks b JOIN blocks d ON d.id = b.root_id ORDER BY b.id
SELECT b.id, a.value FROM blocks b LEFT JOIN attributes a ON a.block_id = b.id ORDER BY 1, 2
SELECT count(*) FROM blocks a, blocks b WHERE a.type = 'h' AND b.type = 'd'
SELECT count(*) FROM blocks JOIN spans USING (root_id)
SELECT d.id, count(r.id) FROM blocks d LEFT JOIN refs r ON r.def_block_root_id = d.id WHERE d.type='d' GROUP BY d.id
SELECT content FROM blocks WHERE id IN (SELECT block_id FROM refs) ORDER BY id
SELECT content FROM blocks WHERE type='d' AND id NOT IN (SELECT def_block_root_id FROM refs) ORDER BY id
SELECT id FROM blocks b WHERE EXISTS (SELECT 1 FROM spans s WHERE s.block_id = b.id) ORDER BY id
SELECT id, (SELECT count(*) FROM blocks c WHERE c.parent_id = b.id) AS children FROM blocks b ORDER BY id
SELECT content FROM blocks WHERE type='h' UNION SELECT content FROM spans ORDER BY 1
SELECT root_id FROM blocks EXCEPT SELECT root_id FROM assets ORDER BY 1
SELECT root_id FROM spans INTERSECT SELECT root_id FROM attributes ORDER BY 1
WITH docs AS (SELECT * FROM blocks WHERE type='d') SELECT hpath FROM docs ORDER BY hpath
WITH RECURSIVE t(id, n) AS (SELECT id, 0 FROM blocks WHERE type='d' \
UNION SELECT b.id, n+1 FROM blocks b JOIN t ON b.parent_id=t.id) SELECT * FROM t ORDER BY 1
SELECT id, row_number() OVER (PARTITION BY root_id ORDER BY id) AS n FROM blocks ORDER BY id
SELECT group_concat(content, '|') FROM (SELECT content FROM blocks WHERE type='h' ORDER BY id)
SELECT CASE subtype WHEN 't' THEN 'task' ELSE 'other' END AS kind, count(*) FROM blocks GROUP BY 1
SELECT markdown FROM blocks WHERE type='i' AND subtype='t' AND markdown LIKE '%[ ]%' ORDER BY id
SELECT substr(created, 1, 8) AS day, count(*) FROM blocks GROUP BY day
SELECT upper(content) || '!', length(content) * 1.5 FROM blocks WHERE type='h' ORDER BY id
SELECT content, count(*) FROM spans WHERE type LIKE '%tag%' GROUP BY content ORDER BY content
SELECT name, value FROM attributes WHERE name LIKE 'custom-%' ORDER BY 1, 2
SELECT path, docpath FROM assets ORDER BY 1, 2
SELECT id FROM blocks WHERE tag LIKE '%#shared#%' ORDER BY id
SELECT id FROM blocks WHERE updated BETWEEN '2000' AND '3000' AND sort = 5 ORDER BY id DESC
SELECT coalesce(nullif(memo, ''), NULL) AS memo FROM blocks ORDER BY id
SELECT j.value, count(*) FROM json_each('["p","h"]') j JOIN blocks ON blocks.type = j.value GROUP BY 1
SELECT id FROM blocks WHERE 0
SELECT 1 + 1, 'text', NULL
""".strip().split("\n")


def test_guarded_sql_equals_the_query_on_a_copy_without_the_hidden_rows(world):
    previous = world.notebook("NB")
    for n, path in enumerate(("/NB/A", "/Diary/D", "/NB/Private", "/NB/Private/P", "/NB/A/B", "/NB/C")):
        text = f'## Word {n}\n\n100% 笔记 #shared# #t{n}# (({previous} "r")) ![](assets/{n}.png)'
        text += f'\n{{: custom-n="{n}"}}\n\n- [ ] word\n- [x] b'
        previous = world.note(path, text)
    hidden = (world.notebook("Diary"), world.id("/NB/Private"))
    rows = {table: world.sql(f"SELECT * FROM {table} LIMIT 9999") for table in SQL_TABLES}
    shown = {row["id"] for row in rows["blocks"] if not any(id in row["box"] + row["path"] for id in hidden)}
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none,NB/Private=none")
    with contextlib.closing(sqlite3.connect(":memory:")) as copy:
        copy.create_function("regexp", 2, lambda pattern, text: bool(re.search(pattern, text)))
        for table, columns in ((table, names.split()) for table, names in SQL_TABLES.items()):
            kept = [row for row in rows[table] if {row["root_id"], row.get("def_block_id", row["root_id"])} <= shown]
            copy.execute(f"CREATE TABLE {table} ({','.join(columns)})")
            copy.executemany(f"INSERT INTO {table} VALUES ({','.join(':' + name for name in columns)})", kept)
        assert len(QUERIES) == 50
        for query in QUERIES:
            expected = copy.execute(query)
            result = mcp("search.query_sql", stmt=query, pageSize=1000)["rows"]
            assert [tuple(row.values()) for row in result] == expected.fetchall(), query
            assert all(list(row) == [column[0] for column in expected.description] for row in result), query


def test_paging_has_no_silent_cap(world, mcp):
    world.note("/NB/A", "\n\n".join(f"p{n}" for n in range(130)))
    query = "SELECT content FROM blocks WHERE type='p' AND content != ''"
    pages = [mcp("search.query_sql", stmt=query, page=page) for page in (1, 2, 3)]
    assert [(page["count"], page["next"]) for page in pages] == [(50, {"page": 2}), (50, {"page": 3}), (30, None)]
    assert {row["content"] for page in pages for row in page["rows"]} == {f"p{n}" for n in range(130)}
    assert mcp("search.query_sql", stmt=f"{query} LIMIT 120")["count"] == 120
    assert mcp.text("search.query_sql", stmt="SELECT 1 AS path, 2 AS box, 3 AS box").endswith(
        "path | box | box:3\n1 | 2 | 3"
    )


def test_an_error_in_mid_fetch_is_not_an_empty_result(world, mcp):
    world.note("/NB/A", "text")
    assert "failed while it ran" in mcp.fails("search.query_sql", stmt="SELECT id FROM blocks WHERE content REGEXP '('")


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM blocks RETURNING id",
        "WITH x AS (SELECT 1) UPDATE blocks SET content='' RETURNING id",
        "SELECT 1; DROP TABLE blocks",
        "PRAGMA table_info(blocks)",
        "ATTACH 'x' AS y",
        "EXPLAIN SELECT 1",
        "SELECT * FROM main.blocks",
        'SELECT * FROM "main"."blocks"',
        "SELECT * FROM blocks_fts",
        "SELECT * FROM blocks JOIN sqlite_master USING (name)",
        "SELECT * FROM pragma_table_info('blocks')",
        "SELECT 1) SELECT * FROM main.blocks /*",
        "SELECT 1 /* unclosed",
        "SELECT contnet FROM blocks",
        "WITH RECURSIVE x(n) AS (SELECT 1 UNION ALL SELECT n+1 FROM x) SELECT count(*) FROM x",
        "SELECT " + "1," * 60_000 + "1",
        "",
    ],
    ids=range(17),
)
def test_anything_but_one_select_on_the_public_tables_is_refused(statement):
    with pytest.raises(siyuan_mcp.Failure):
        siyuan_mcp.checked_select(statement)


def workspace_on(index, hidden):
    """A workspace whose kernel is a local database."""

    def run(statement):
        with contextlib.suppress(sqlite3.Error):  # the kernel too answers a failed query with no rows
            return [dict(row) for row in index.execute(statement)]
        return []

    kernel = SimpleNamespace(settings=None, settle=lambda: None, untrusted_sql=run)
    workspace, levels = siyuan_mcp.Workspace(kernel, None), siyuan_mcp.Levels
    workspace.known_policy = siyuan_mcp.Policy(levels({hidden: siyuan_mcp.NONE}), levels({}), frozenset())
    return workspace


SQL_NAMES = "main. temp. \"main\". [main]. `main`. 'main'. blocks spans refs blocks_fts _q x content"
SQL_SYNTAX = "( ) ) , ; ' \" -- /* */ * \0 \\ AS WITH SELECT FROM UNION JOIN WHERE LIMIT 1"
SQL_PIECES = SQL_NAMES.split() + SQL_SYNTAX.split()


@given(st.sampled_from(QUERIES), st.lists(st.tuples(st.integers(0, 40), st.sampled_from(SQL_PIECES)), max_size=4))
def test_a_garbled_query_is_refused_or_sees_no_hidden_row(query, changes):
    words = query.split(" ")
    for at, piece in changes:
        words.insert(at % (len(words) + 1), piece)
    with contextlib.closing(sqlite3.connect(":memory:")) as index:
        index.row_factory = sqlite3.Row
        for table, names in {**SQL_TABLES, "blocks_fts": SQL_TABLES["blocks"]}.items():
            index.execute(f"CREATE TABLE {table} ({names.replace(' ', ',')})")
            for word in ("shown", "zebra"):
                index.execute(f"INSERT INTO {table} VALUES ({','.join(repr(word) for _ in names.split())})")
        workspace = workspace_on(index, "zebra")
        assert workspace.guarded_sql("SELECT content FROM blocks", 9, 0) == (["content"], [["shown"]])
        with contextlib.suppress(siyuan_mcp.Failure):
            assert "zebra" not in str(workspace.guarded_sql(" ".join(words), 9, 0))


@pytest.mark.live("timing")
def test_a_runaway_times_out_and_two_of_them_stop_further_queries(world, proxy):
    world.note("/NB/A", "text")
    mcp, release = world.server(SIYUAN_URL=proxy.url, SIYUAN_SQL_TIMEOUT="0.3"), threading.Event()
    proxy.choose = lambda number, endpoint, body: release.wait() and None if b"runaway" in body else None
    for _ in range(2):
        assert "do not repeat it" in mcp.fails("search.query_sql", stmt="SELECT 'runaway'")
    assert "still running" in mcp.fails("search.query_sql", stmt="SELECT 1")
    assert proxy.calls.count("query/sql") == 2
    assert mcp("fs.search", query="text")["total"] == 1
    release.set()
    assert mcp("search.query_sql", stmt="SELECT 1 AS n")["rows"] == [{"n": 1}]
