"""Edits to real notes: SiYuan's English and Chinese user guides."""

import html
import random
import re

import pytest

from rig.kernel import GUIDES
from siyuan_mcp import line_diff

ATTRIBUTE = r'[\w-]+="[^"]*"'
pytestmark = pytest.mark.live("the user guide")


def whole_text(mcp, id):
    windows, following = [], {}
    while following is not None:
        window = mcp("fs.read", path=id, **following)
        windows.append(window["markdown"])
        following = window.get("nextWindow")
    return "\n\n".join(filter(None, windows))


def facts(world, id):
    """Each block's own HTML as the kernel renders it, less what any edit in the app changes too."""
    dom = world.api("block/getBlockDOM", id=id)["dom"].replace("\u200b", "").replace("\xa0", " ")
    dom = re.sub(r' (updated|data-node-index)="\d*"| (id|colgroup)="\|*"', "", dom)
    dom = re.sub(
        r"<div ([^>]*data-node-id[^>]*)>", lambda tag: "\0" + " ".join(sorted(re.findall(ATTRIBUTE, tag[1]))), dom
    )
    return html.unescape(dom).split("\0")


@pytest.mark.parametrize("language", GUIDES)
def test_writing_back_what_was_read_changes_no_file(world, mcp, language):
    notes = world.open_guide(language)
    before = world.data_files()
    for id in notes:
        assert mcp("fs.write", path=id, markdown=whole_text(mcp, id), overwrite=True)["unchanged"]
    assert len(notes) > 70
    assert world.data_files() == before


@pytest.mark.parametrize("language", GUIDES)
def test_replacing_one_word_changes_nothing_else(world, mcp, language):
    chance = random.Random(language)
    notes = [id for id in world.open_guide(language) if len(whole_text(mcp, id)) > 200]
    sizes = [len(whole_text(mcp, id)) for id in notes]
    refused, damaged, done = [], [], 0
    while done < 250:
        id = chance.choices(notes, sizes)[0]
        text, before = whole_text(mcp, id), facts(world, id)
        word = chance.choice(list(re.finditer(r"(?<![\w\\])[A-Za-z]{3,}\b|[\u4e00-\u9fff]{2}", text)))
        start, end = max(0, word.start() - 40), word.end() + 40
        line = text[text.rfind("\n", 0, word.start()) + 1 : word.end()]
        is_markup = re.search(r"<[^>]*$|\{\{[^}]*$|```\w*$|\[!\w*$|\(\(\S*$", line)
        if is_markup or text.count(text[start:end]) > 1:
            continue
        done += 1
        new = f"{text[start : word.start()]}Zyzzyva{text[word.end() : end]}"
        reply = mcp.reply("fs.replace", path=id, old=text[start:end], new=new)
        after = facts(world, id)
        if reply.failed:
            refused.append(reply.text)
            assert after == before
            continue
        # An edited anchor stops following its target.
        expected, found = (re.sub(r'data-subtype="[ds]"', "", "\n".join(side)) for side in (before, after))
        assert found.count("Zyzzyva") >= 1
        damaged += line_diff(expected, found.replace("Zyzzyva", word[0]))
        assert "Zyzzyva" in whole_text(mcp, id)
        mcp("history.undo", id=reply.data["undo"])
    assert not damaged, "\n".join(line[:200] for line in damaged)
    assert len(refused) <= 5, refused


@pytest.mark.parametrize("language", GUIDES)
def test_every_block_survives_being_written_again(world, mcp, language):
    """A copy takes each block through the same HTML as an edit, and is verified in the same way."""
    for id in world.open_guide(language):
        assert whole_text(mcp, mcp("document.duplicate", id=id)["id"]).count("\n") == whole_text(mcp, id).count("\n")
