"""Random notes and edits, for the property tests."""

from hypothesis import strategies as st

from siyuan_mcp import OBJECT, Block, Span, renumbered

TARGET = "20200101000000-abcdefg"
WORDS = ["alpha", "beta", "gamma", "delta", "笔记", "été", "a_b", "x"]
SIGNS = [
    *" \n\\`*_~=[]()<>$#^&|!-+.:{}'\"1；",
    "&amp;",
    "**",
    "```",
    "<u>",
    "{: ",
    "((",
    "))",
    "1. ",
    "- [ ] ",
    "{{{",
    "}}}",
]
words = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(" ".join)
awkward = st.lists(st.sampled_from(WORDS + SIGNS), min_size=1, max_size=6).map("".join)
markdown_soup = st.lists(
    st.sampled_from([*WORDS, *SIGNS, "\n", "\n\n", "\t", "  ", "> ", "# ", "$$", "|-|", "<div>", "[[/", f"(({TARGET}"]),
    max_size=40,
).map("".join)


def spans(text):
    line = text.map(lambda each: each.replace("\n", " ")).filter(str.strip).map(str.strip)
    styles = st.lists(st.sampled_from(["strong", "em", "s", "mark", "u", "kbd", "sup"]), max_size=2, unique=True)
    one = st.one_of(
        text.map(Span),
        text.map(Span),
        st.builds(Span, text, styles.map(tuple), st.just(())),
        st.builds(lambda each, mark: Span(each, (mark,)), line, st.sampled_from(["code", "tag", "inline-math"])),
        st.builds(lambda each, to: Span(each, ("a",), (("data-href", f"http://x/{to}"),)), line, line),
        line.map(lambda each: Span(each, ("block-ref",), (("data-id", TARGET), ("data-subtype", "s")))),
        line.map(lambda each: Span(OBJECT, ("img",), (("alt", each), ("src", "assets/a b.png")))),
        text.map(lambda each: Span(each, ("text",), (("style", "color: red;"),))),
    )
    return st.lists(one, min_size=1, max_size=4).filter(lambda some: any(span.text.strip() for span in some))


def blocks(text):
    paragraph = spans(text).map(lambda some: Block("p", spans=some))
    cell = spans(text).map(lambda some: Block("td", spans=some))
    rows = st.lists(st.lists(cell, min_size=2, max_size=2), min_size=1, max_size=3)
    leaf = st.one_of(
        paragraph,
        paragraph,
        st.builds(lambda level, title: Block("h", level, spans=[Span(title)]), st.sampled_from("123"), words),
        st.builds(Block, st.just("c"), st.sampled_from(["", "py"]), text),
        st.just(Block("tb")).map(Block.but),
        rows.map(
            lambda some: Block(
                "t", children=[Block("tr", "" if n else "head", children=row) for n, row in enumerate(some)]
            )
        ),
    )

    def containers(inner):
        def listing(flavour, items):
            marker = {"u": "-", "o": "1.", "t": "[ ]"}[flavour]
            return renumbered(
                Block("l", flavour, children=[Block("i", marker, children=[p, *rest]) for p, rest in items])
            )

        items = st.lists(st.tuples(paragraph, st.lists(inner, max_size=2)), min_size=1, max_size=3)
        children = st.lists(inner, min_size=1, max_size=3)
        return st.one_of(
            st.builds(listing, st.sampled_from("uot"), items),
            st.builds(listing, st.sampled_from("uot"), items),
            children.map(lambda some: Block("b", children=some)),
            children.map(lambda some: Block("s", "col", children=some)),
            children.map(lambda some: Block("callout", "TIP", "💡", [Span("Tip")], some)),
        )

    return st.lists(st.recursive(leaf, containers, max_leaves=6), min_size=1, max_size=6)


@st.composite
def edited(draw, text):
    """A text after a few edits of the kinds that people make."""
    lines = text.split("\n")
    for _ in range(draw(st.integers(1, 4))):
        at, to = (draw(st.integers(0, max(0, len(lines) - 1))) for _ in range(2))
        line = "".join(lines[at : at + 1])
        change = draw(
            st.sampled_from(["word", "delete", "insert", "move", "indent", "outdent", "quote", "item", "swap"])
        )
        if change == "move":
            del lines[at : at + 1]
            lines[to:to] = ["", line, ""]
        elif change == "swap":
            lines = [*lines[at:], "", *lines[:at]]
        else:
            lines[at : at + 1] = {
                "word": [line.replace("alpha", "omega").replace("beta", "new words")],
                "delete": [],
                "insert": [line, "", draw(words), ""],
                "indent": [f"  {line}"],
                "outdent": [line.removeprefix("  ")],
                "quote": [f"> {line}"],
                "item": [f"- {line}"],
            }[change]
    return "\n".join(lines)
