"""Addresses as people and models garble them, and a workspace that changes under a running server."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.world import handle


@pytest.mark.live("makes thousands of requests")
def test_any_address_names_a_visible_place_or_gets_a_plain_error(world):
    ids = [world.note(path, "## H\n\ntext") for path in ("/NB/A", "/NB/A/C# é", "/NB/Shut/Open")]
    ids += [world.note("/Diary/A", "## H\n\nzebra"), world.blocks("/Diary/A")[1]["id"], *world.notebooks.values()]
    world.note("/NB/Shut/zebra", "zebra")
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none,NB/Shut=none,NB/Shut/Open=r")
    names = ["NB", "nb", "A", "C# é", "H", "Diary", "Shut", "Open", "@today", "@2027-02-30", "@0000-1-1", "*", *ids]
    signs = [*"///##. '\"%\\\0\n\u200b", "..", ".sy", "((", "))", "siyuan://blocks/", "?focus=1", "{{"]
    addresses = st.lists(st.one_of(st.sampled_from(names), st.sampled_from(signs), st.text(max_size=2)), max_size=8)

    @given(st.sampled_from(["", "/NB/", "/Diary/"]), addresses.map("".join))
    def check(start, rest):
        for action, more in (("fs.read", {}), ("fs.ls", {}), ("fs.write", {"markdown": "x", "dryRun": True})):
            text = mcp.reply(action, path=start + rest, **more).text
            assert "Internal error" not in text, mcp.service.recent[-1]["error"]
            assert "zebra" not in text

    check()


def test_a_wrong_path_names_the_visible_notes_of_that_title(world):
    for path in ("/NB/Projects/2027/Plan", "/Diary/Plan"):
        world.note(path, "text")
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    for path in ("/NB/plan", "/Plan", "/NB/Projekte/Plan"):
        assert "With that title: /NB/Projects/2027/Plan." in mcp.fails("fs.read", path=path)


@pytest.mark.parametrize(("stored", "typed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_text_is_found_in_either_unicode_form(world, mcp, stored, typed):
    text, word = unicodedata.normalize(stored, "un café noir"), unicodedata.normalize(typed, "café")
    for path in ("/NB/A", "/NB/B"):
        world.note(path, text)
    assert mcp("fs.search", query=word)["total"] == mcp("search.fulltext", query=f"{word} noir")["total"] == 2
    assert mcp("search.fulltext", query=word)["total"] == 2
    mcp("fs.replace", path="/NB/A", old=word, new="thé")
    mcp("fs.replace", path="/NB", old=word, new="thé", recursive=True)
    assert world.texts("/NB/A") == world.texts("/NB/B") == ["un thé noir"]


def test_a_running_server_follows_what_another_client_does(world, mcp):
    id, box = world.note("/NB/A", "one"), world.notebook("NB")
    revision = handle(mcp.text("fs.read", path="/NB/A"), "revision")
    world.api("block/updateBlock", id=world.blocks(id)[0]["id"], dataType="markdown", data="two")
    assert mcp("fs.read", path="/NB/A")["markdown"] == "two"
    assert "has changed" in mcp.fails("fs.append", path="/NB/A", markdown="x", revision=revision)

    world.api("notebook/closeNotebook", notebook=box)
    assert "is closed" in mcp.fails("fs.read", path="/NB/A")
    assert "closed" in mcp.fails("fs.read", path=id)
    world.api("notebook/openNotebook", notebook=box)
    world.await_indexing()

    world.api("filetree/renameDocByID", id=id, title="B")
    world.note("/NB/A", "a new note at the old path")
    assert mcp("fs.read", path="/NB/A")["markdown"] == "a new note at the old path"
    mcp("fs.replace", path=id, old="two", new="three")
    assert world.texts("/NB/B") == ["three"]
