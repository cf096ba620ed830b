"""Random notes and random edits, on the real kernel."""

import itertools
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import siyuan_mcp as s
from strategies import TARGET, awkward, blocks, edited, words

pytestmark = pytest.mark.live("many writes")
many = settings(
    max_examples=settings().max_examples // 2, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
names = map("/NB/Note {}".format, itertools.count())


def text_of(world, note):
    """References must have a target, and a notebook's own note will do."""
    return s.body_view(note).replace(TARGET, world.notebook("NB"))


def leaves(world, id):
    """The kernel's own account of a note: (ID, Markdown) for each block that holds no others."""
    rows = world.sql(
        f"SELECT DISTINCT id, markdown FROM blocks WHERE root_id='{id}' AND type IN ('p','h','c','t','tb') LIMIT 999"
    )
    return {(row["id"], row["markdown"]) for row in rows if row["markdown"]}


@many
@given(blocks(awkward))
def test_any_text_is_stored_as_it_was_written(world, mcp, note):
    text = text_of(world, note)
    id = mcp("fs.write", path=next(names), markdown=text)["id"]
    assert mcp("fs.read", path=id)["markdown"] == s.body_view(s.parse_markdown(text))


@many
@given(blocks(words), st.data())
def test_an_edit_reads_back_as_asked_keeps_ids_and_can_be_undone(world, mcp, note, data):
    text = text_of(world, note)
    id = mcp("fs.write", path=next(names), markdown=text)["id"]
    before, kramdown = leaves(world, id), world.kramdown(id)
    text = data.draw(edited(text))
    result = mcp("fs.write", path=id, markdown=text, overwrite=True)
    assert mcp("fs.read", path=id)["markdown"] == s.body_view(s.parse_markdown(text))
    after = leaves(world, id)
    unchanged = Counter(text for _, text in before) & Counter(text for _, text in after)
    assert Counter(text for _, text in before & after) == unchanged
    if result["undo"]:
        mcp("history.undo", id=result["undo"])
    assert world.kramdown(id) == kramdown
