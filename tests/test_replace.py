"""Replacing text where it meets markup: fs.replace and search.find_replace."""

import pytest

import siyuan_mcp as s

TABLE = "| a | b |\n| --- | --- |\n| c | d |"
REF = "20200101000000-abcdefg"


def replaced(text, old, new, *, every=True, spare=False):
    replacer = s.Replacer([(old, new, every)], whole_word=False, spare=spare)
    return s.body_view(s.parse_markdown(replacer.edited_view(s.parse_markdown(text))))


@pytest.mark.parametrize("spare", [False, True], ids=["replace_all", "recursive"])
@pytest.mark.parametrize(
    ("markup", "old", "new"),
    [
        (f"{TABLE}\n\n---", "--", "—"),
        (TABLE, "|", "/"),
        ("{{{row\nfirst\n\nsecond\n}}}", "row", "record"),
        ("![p](assets/p.png)", "!", "！"),
        ("- top\n  - nested", "  ", " "),
        ("1. a\n2. b", "2", "two"),
        ("1. a\n2. b", " b", "B"),
        ("1. a\n2. b", ". ", "。"),
        ("H<sub>2</sub>O", "sub", "subscription"),
        ("> [!NOTE]\n> text", "NOTE", "MEMO"),
        ("- [x] done", "x", "y"),
        (f'(({REF} "anchor"))', '"', "”"),
        (f"[l](http://x.y) ![i](assets/a.png) (({REF} 'a'))", "(", "（"),
        (f"[l](http://x.y) ![i](assets/a.png) (({REF} 'a'))", ")", "）"),
        ("a #tag# b", "#", "no. "),
        ("## Head\n\n- a\n- b", "\n", " "),
    ],
    ids=range(16),
)
def test_replacing_each_match_in_prose_leaves_markup_alone(markup, old, new, spare):
    assert replaced(f"v{old}w\n\n{markup}", old, new, spare=spare) == f"v{new}w\n\n{markup}"


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [("- [ ] a\n- [ ] b", "[ ]", "[x]"), ("**a** and **b**", "**", ""), ("## a\n\n## b", "## ", "### ")],
    ids=range(3),
)
def test_markup_is_replaced_where_nothing_else_can_be_meant(text, old, new):
    assert replaced(text, old, new) == text.replace(old, new)
    assert replaced(text, old, new, spare=True) == text


@pytest.mark.parametrize(("old", "new"), [("**Acme** Inc", "Acme"), ("[ ] call", "[x] call"), ("a_b", "c")])
def test_a_recursive_replace_may_quote_markup_beside_prose(old, new):
    text = "**Acme** Inc has a_b\n\n- [ ] call"
    assert replaced(text, old, new, spare=True) == text.replace(old, new)


def test_a_recursive_replace_stays_in_its_cell():
    assert replaced(TABLE, "c", "x|y\nz", spare=True) == TABLE.replace("c", "x\\|y<br>z")


@pytest.mark.parametrize("margin", ["  ", "> "])
@pytest.mark.parametrize("indented", [False, True])
def test_new_lines_stay_in_a_nested_code_block(margin, indented):
    def note(*code):
        lines = "\n".join(margin + line for line in ["```py", *code, "```"])
        return ("- a\n\n" if margin.isspace() else "") + f"{lines}\n\n## Next"

    new = f"\n{margin if indented else ''}".join(["x = 1", "# comment", "y = 2"])
    assert replaced(note("x = 1"), "x = 1", new, every=False) == note("x = 1", "# comment", "y = 2")


def test_spared_markup_is_counted(world, mcp):
    world.note("/NB/A", f"a -- b\n\n{TABLE}")
    reply = mcp("fs.replace", path="/NB/A", old="--", new="—", replace_all=True)
    assert (reply["replaced"], reply["sparedMarkup"]) == (1, 2)
    assert [block["type"] for block in world.blocks("/NB/A")] == ["p", "t"]


def test_a_callout_with_only_a_title_is_found_and_keeps_its_id(world, mcp):
    world.notebook("NB")
    mcp("fs.write", path="/NB/A", markdown="> [!NOTE] The giraffe deadline\n\n> [!TIP]\n> okapi")
    before = [block["id"] for block in world.blocks("/NB/A")]
    for word in ("giraffe", "okapi"):
        assert mcp("fs.search", query=word)["total"] == mcp("search.fulltext", query=word)["total"] == 1
    mcp("fs.replace", path="/NB/A", old="giraffe", new="zebra")
    mcp("search.find_replace", ids=["/NB/A"], k="deadline", r="date")
    assert [block["id"] for block in world.blocks("/NB/A")] == before
    assert "The zebra date" in world.texts("/NB/A")[0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"k": r"\s+$|^ ", "r": "", "method": 3}, "Hello **big** world https://x.io/big/a"),
        ({"k": "^", "r": "» ", "method": 3}, "» Hello **big** world https://x.io/big/a"),
        ({"k": "big", "r": "small"}, "Hello **small** world https://x.io/big/a"),
        ({"k": "Hello big", "r": "Hi"}, "Hi world https://x.io/big/a"),
    ],
    ids=range(4),
)
def test_find_replace_sees_a_paragraph_whole_and_spares_addresses(world, mcp, given, expected):
    world.note("/NB/A", "Hello **big** world https://x.io/big/a")
    mcp("search.find_replace", ids=["/NB/A"], **given)
    assert world.texts("/NB/A") == [expected]


def test_a_group_in_the_style_of_sed_is_refused():
    with pytest.raises(s.Failure, match=r"written \$1"):
        s.regex_edits(r"(\w+) (\w+)", r"\2 \1", ["John Smith"])


@pytest.mark.parametrize("mode", [{"every": False}, {}, {"spare": True}], ids=["once", "replace_all", "recursive"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [("a **very good** b", "a  **good** b"), ("a *good very* b", "a *good*  b"), ("a ~~very~~, b", "a , b")],
    ids=range(3),
)
def test_a_mark_outlives_the_loss_of_its_first_or_last_word(text, expected, mode):
    assert replaced(text, "very", "", **mode) == expected


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        ("5USD-10USD", "USD", "$", r"5\$-10\$"),
        ("— said he", "—", "-", r"\- said he"),
        ("• item", "• ", "- ", "- item"),
        ("see Acme", "Acme", "**Acme**", "see **Acme**"),
        ("![a chart](assets/a.png)", "chart", "plot (1)", "![a plot (1)](assets/a.png)"),
    ],
    ids=range(5),
)
def test_a_recursive_replace_makes_markup_only_of_what_is_markup_by_itself(text, old, new, expected):
    assert replaced(text, old, new, spare=True) == expected


def regex_replaced(text, pattern, new):
    spans = s.parse_inline(text)
    whole = "".join(span.text for span in spans)
    (edits,) = s.regex_edits(pattern, new, [whole])
    return s.view(s.Block("p", spans=s.edited_spans(spans, edits, [False] * len(whole))))


def test_a_group_keeps_its_links_or_the_edit_is_refused():
    rest = f'see (({REF} "spec")) and [plan](http://x.y) #work#'
    assert regex_replaced(f"TODO: {rest}", "^TODO: (.*)$", "DONE: $1") == f"DONE: {rest}"
    assert regex_replaced("[plan](http://x.y)", "$", ".") == "[plan](http://x.y)."
    with pytest.raises(s.Failure, match="would lose its link"):
        regex_replaced("[a](http://x.y), b c d", r"(\w), (.*)", "$2, $1")


@pytest.mark.parametrize(
    ("text", "edits", "expected"),
    [
        ("in 2026 we ship 50", {"2026": "2027", "50": "60"}, "in 2027 we ship 60"),
        ("Acme & Sons", {"Acme": "Acme Inc.", "&": "and"}, "Acme Inc. and Sons"),
        ("Acme x", {"Acme": "Foo-Bar", "Foo-Bar": "Z"}, "Z x"),
        ("a **very good** R & D 3", {"very": "", "&": "and", "3": "4", "a ": ""}, "**good** R and D 4"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("spare", [False, True])
def test_each_edit_sees_the_plain_result_of_those_before(text, edits, expected, spare):
    replacer = s.Replacer([(*edit, True) for edit in edits.items()], whole_word=False, spare=spare)
    assert s.body_view(s.parse_markdown(replacer.edited_view(s.parse_markdown(text)))) == expected


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        ("请#注意#，以下", "请", "Please"),
        ("完成！[文档](https://x.y)", "！", "!"),
        ("**Acme***b*", "Acme", "Acme Inc."),
        ("run `a` and **b** and `c` now", " and ", ""),
        ("is $x$ n", " n", "5"),
        ("[d](https://a.b/c),Acme", "Acme", "Zed"),
        ("Step 2. Install\n\nStep # 3\n\n- Step - a", "Step ", ""),
    ],
    ids=range(7),
)
def test_an_edit_of_prose_leaves_the_marks_and_blocks_beside_it(text, old, new):
    def shape(blocks, change=str):
        return [
            (each.kind, change(s.plain(each)), [span.marks for span in each.spans if span.marks])
            for each in s.walk(blocks)
        ]

    before = s.parse_markdown(text)
    for spare in (True, False) if "Step" not in text else (True,):
        after = s.parse_markdown(s.Replacer([(old, new, True)], whole_word=False, spare=spare).edited_view(before))
        assert shape(after) == shape(before, lambda words: words.replace(old, new))


def test_the_label_of_a_pdf_annotation_is_spared():
    text = f'<<assets/a.pdf/{REF} "Acme report">>'
    assert replaced(f"Acme {text}", "Acme", "Acme Inc.", spare=True) == f"Acme Inc. {text}"
