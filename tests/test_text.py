"""The text layer: the Markdown view, its parser, and the pairing of new text with old blocks."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import siyuan_mcp as s
from strategies import awkward, blocks, edited, markdown_soup, spans, words


def minter():
    return map("20270101000000-{:07d}".format, itertools.count()).__next__


def stored(parsed, mint):
    return [s.with_new_ids(block, mint) for block in parsed]


def rewritten(old, text, mint):
    return s.Reconciler(old, mint).run(s.parse_markdown(text, old))


def seen(block):
    """What the view must carry: structure, words, and the marks that it shows."""
    own = s.signature(s.Block("p", spans=[s.shown(span) for span in block.spans]))
    lines = [line.strip() for line in own[3].split("\n")]
    return block.kind, block.sub, block.text, lines, own[4], [seen(child) for child in block.children]


@given(spans(awkward))
def test_any_paragraph_parses_back_from_its_view(some):
    paragraph = s.Block("p", spans=some)
    assert [seen(block) for block in s.parse_markdown(s.view(paragraph))] == [seen(paragraph)]


@given(blocks(awkward))
def test_any_note_parses_back_from_its_view(note):
    assert [seen(block) for block in s.parse_markdown(s.body_view(note))] == [seen(block) for block in note]


@given(blocks(awkward))
def test_writing_the_view_back_keeps_every_block(note):
    mint = minter()
    old = stored(note, mint)
    assert rewritten(old, s.body_view(old), mint) == old
    assert s.Reconciler(old, mint).run(s.parse_markdown(s.body_view(old))) == old


@given(blocks(words), st.data())
def test_an_edit_reads_back_as_asked_and_unchanged_blocks_keep_their_ids(note, data):
    mint = minter()
    old = stored(note, mint)
    text = data.draw(edited(s.body_view(old)))
    new = rewritten(old, text, mint)
    assert s.body_view(new) == s.body_view(s.parse_markdown(text))
    ids = [block.id for block in s.walk(new) if block.id]
    assert len(ids) == len(set(ids))
    before, after = ([b for b in s.walk(side) if b.id and not b.blocks and not b.blank] for side in (old, new))
    unchanged = Counter(map(s.view, before)) & Counter(map(s.view, after))
    kept = Counter(s.view(block) for block in after if (block.id, s.view(block)) in {(b.id, s.view(b)) for b in before})
    assert kept == unchanged


@given(markdown_soup)
def test_any_text_parses_and_loses_no_word(text):
    parsed = s.parse_markdown(text)
    if "{: " not in text and "```" not in text and "~~~" not in text:
        assert s.body_view(parsed).count("gamma") == text.count("gamma")
    assert s.parse_dom("".join(s.block_dom(block, "") for block in parsed)) is not None


@given(blocks(awkward))
def test_the_editor_html_holds_text_as_text(note):
    dom = "".join(s.block_dom(block, "") for block in stored(note, minter()))
    assert "<u>" not in dom
    assert [block.kind for block in s.walk(s.parse_dom(dom))] == [block.kind for block in s.walk(note)]


@given(st.lists(st.integers(0, 5), max_size=30), st.lists(st.integers(0, 5), max_size=30))
def test_alignment_pairs_equal_items_in_order(old, new):
    pairs = s.align(old, new)
    assert all(old[i] == new[j] for i, j in pairs)
    assert all(a < c and b < d for (a, b), (c, d) in zip(pairs, pairs[1:]))


def test_the_diff_of_repeated_lines_is_only_what_changed():
    old = ["same"] * 20_000
    new = [*old[:5_000], "one", *old[5_001:15_000], "two", *old[15_001:]]
    assert s.line_diff("\n".join(old), "\n".join(new)) == ["- same", "+ one", "- same", "+ two"]


CLEAN = "# Title\n\n- a\n  - b\n\n1. c\n   - d\n\n| x | y |\n| --- | --- |\n| 1 | 2 |\n\n```go\n\tif x {\n```"


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        "\n\n" + CLEAN + "\n\n\n",
        CLEAN.replace("  - b", "\t- b").replace("   - d", "\t- d"),
        CLEAN.replace("  - b", "    * b").replace("   - d", "  - d"),
        CLEAN.replace("Title", "Title ##  ").replace("- a", "-   a  ").replace("\n\n1.", "\n \t\n1)"),
        CLEAN.replace("| x | y |\n| --- | --- |\n| 1 | 2 |", "x|y\n-|-\n1|2"),
        CLEAN.replace("```go", "~~~ go").replace("```", "~~~"),
        CLEAN.replace("Title\n\n", "Ti\u200btle\n"),
    ],
    ids=range(10),
)
def test_markdown_as_people_save_it_reads_like_clean_markdown(typed):
    assert s.body_view(s.parse_markdown(typed)) == CLEAN


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 and $6, 2 * 3 * 4, ~5 to ~10 min",
        "C# and F#, issue #12 and #13, snake_case_name, a == b == c",
        "[1] Smith, [x](javascript:alert(1)), <script>alert(1)",
        "https://example.com/a_b_c?x=1&copy=2#part",
    ],
    ids=range(4),
)
def test_ordinary_prose_is_not_taken_for_markup(text):
    assert s.parse_inline(text) == [s.Span(text)]


@pytest.mark.parametrize(
    ("text", "marked"),
    [
        ("**注意：**内容", [("注意：", "strong")]),
        ("***a** b*", [("a", "em strong"), (" b", "em")]),
        ("**a (*b*) c**", [("a (", "strong"), ("b", "em strong"), (") c", "strong")]),
        ("[**a**](http://x/(1))", [("a", "a strong")]),
        ("#工作/会议# `*a*` H~2~O", [("工作/会议", "tag"), ("*a*", "code"), ("2", "sub")]),
    ],
    ids=range(5),
)
def test_marks(text, marked):
    assert [(span.text, " ".join(sorted(span.marks))) for span in s.parse_inline(text) if span.marks] == marked


def test_a_player_brings_no_script_with_it():
    (block,) = s.parse_markdown('<video src="assets/a.mp4" onerror="alert(1)" poster="javascript:alert(1)"></video>')
    assert "alert" not in s.block_dom(block, "")


@pytest.mark.parametrize(
    "text",
    ["> " * 200 + "a", "".join("  " * n + "- a\n" for n in range(200)), "{{{row\n" * 200, "a\n" * 500_001],
    ids=["quotes", "lists", "super blocks", "lines"],
)
def test_text_past_a_limit_is_refused(text):
    with pytest.raises(s.Failure, match=r"deeper than 128|more than 500000 lines"):
        s.parse_markdown(text)


@pytest.mark.parametrize(
    ("yaml", "fields", "kept"),
    [
        ("tags: [a, 'b c']\nAuthor: \"A: B\"", {"tags": ["a", "b c"], "author": ["A: B"]}, ""),
        ("also:\n  - x\n\n  - y\nmore:\n- z", {"also": ["x", "y"], "more": ["z"]}, ""),
        ("tags: [C#, \"a, b\"] # mine\n# a remark\nn: '# 1'", {"tags": ["C#", "a, b"], "n": ["# 1"]}, ""),
        ("tags: null\nup: [[Parent]]", {"tags": [], "up": ["[[Parent]]"]}, ""),
        ("作者: 张三\ntags: a\nnested:\n  key: value", {"tags": ["a"]}, "作者: 张三\nnested:\n  key: value"),
        ("text: |\n  one\n  two", {}, "text: |\n  one\n  two"),
        ("# a remark\nmy key: 'it''s'\nmy_key: 2", {"my-key": ["it's"]}, "my_key: 2"),
        ('a: "say \\"hi\\""\nb: Don\'t stop # it\'s', {"a": ['say "hi"'], "b": ["Don't stop"]}, ""),
    ],
    ids=range(8),
)
def test_front_matter_becomes_fields_and_what_cannot_stays_as_code(yaml, fields, kept):
    assert s.split_front_matter(f"---\n{yaml}\n---\nbody") == (fields, (kept and f"```yaml\n{kept}\n```\n\n") + "body")


@pytest.mark.parametrize("text", ["---\n\nnote: a rule\n\n---", "---\nprose\n---", "---\na: b\nprose\n---"])
def test_text_between_rules_is_no_front_matter(text):
    assert s.split_front_matter(text) == ({}, text)


def test_a_mark_across_a_line_break_in_a_cell_is_written_back_unchanged():
    mint = minter()
    note = s.parse_markdown("- a\n\n  | a | **x** |\n  | --- | --- |\n\n* a")
    old = stored(
        [s.map_spans(each, lambda span: span._replace(text=span.text.replace("x", "b\nc"))) for each in note], mint
    )
    assert rewritten(old, s.body_view(old), mint) == old


LINK = (("data-href", "http://x/"),)


@pytest.mark.parametrize(
    "block",
    [
        s.Block("b", children=[s.Block("p", spans=[s.Span("!important", ("a",), LINK)])]),
        s.Block("b", children=[s.Block("p", spans=[s.Span("[!NOTE] no callout")])]),
        s.Block("l", "u", children=[s.Block("i", "-", children=[s.Block("p", spans=[s.Span("] a", ("a",), LINK)])])]),
        s.Block("p", spans=[s.Span("C:\\ \nnext")]),
        s.Block("p", spans=[s.Span("$\n\n"), s.Span("x", ("inline-math",))]),
        s.Block("p", spans=[s.Span("&amp;! ")]),
        s.Block("t", children=[s.Block("tr", "head", children=[s.Block("td", spans=[s.Span("$\n$")])])]),
    ],
    ids=range(7),
)
def test_escapes_at_line_ends_and_starts_change_no_text(block):
    (parsed,) = s.parse_markdown(s.view(block))
    assert seen(parsed) == seen(block)
    assert s.view(parsed) == s.view(block)


@pytest.mark.parametrize(
    "text",
    [
        "https://x.io/pkg/__init__.py",
        "see https://x.io/?a==b&c==d#/e#f",
        "http://x.io/~a~/$b$/c",
        "www.a.com/中文/__x__/y",
    ],
    ids=range(4),
)
def test_a_bare_address_holds_no_marks(text):
    assert s.parse_inline(text) == [s.Span(text)]
    assert s.parse_inline(f"**{text}**") == s.parse_inline(f"__{text}__") == [s.Span(text, ("strong",))]


def test_a_link_may_have_entities_and_a_title_in_single_quotes():
    (link,) = s.parse_inline("[t](https://x.io/?a=1&amp;b=2&copy=3 'title')")
    assert dict(link.attrs) == {"data-href": "https://x.io/?a=1&b=2&copy=3", "data-title": "title"}


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("<!-- toc -->\n## Head\n- [ ] task", ["html", "h", "l"]),
        ("<!-- a\n\nb -->\ntext", ["html", "p"]),
        ("```md\n- a\n    ```\n    x\n    ```\n```", ["c"]),
    ],
    ids=range(3),
)
def test_where_comments_and_fences_end(text, kinds):
    assert [block.kind for block in s.parse_markdown(text)] == kinds


def test_twin_containers_that_move_into_another_keep_ids_of_their_own():
    mint, quote = minter(), "> ```\n> a\n> ```\n>\n> a"
    old = stored(s.parse_markdown("{{{col\n```\na\n```\n\na\n}}}\n\n" + f"a\n\n{quote}\n\n{quote}"), mint)
    new = rewritten(old, s.body_view(old).replace("}}}\n", ""), mint)
    assert sorted(block.id for block in s.walk(new)) == sorted(block.id for block in s.walk(old))
