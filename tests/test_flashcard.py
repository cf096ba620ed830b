"""The flashcard tool: making, listing and reviewing cards."""

import pytest

import siyuan_mcp

BUILT_IN = "20230218211946-2kw8jgx"
CARDS = [{"front": "2 + 2?", "back": "4"}, {"front": "Capital of **Peru**?", "back": "Lima\n\n- on the coast"}]


def create(world, mcp, path="/NB/Cards", cards=CARDS, deck="Maths"):
    world.notebook(path.split("/")[1])
    return mcp("flashcard.create", path=path, cards=cards, deck=deck)


@pytest.fixture
def deck(world, mcp):
    create(world, mcp)
    (deck,) = world.api("riff/getRiffDecks")
    return deck["id"]


def registered(world, deck):
    """A deck's cards by block ID."""
    world.sql("SELECT 1")
    blocks = world.api("riff/getRiffCards", id=deck, page=1, pageSize=999)["blocks"]
    return {block["id"]: {"id": block["riffCardID"], **block["riffCard"]} for block in blocks if block["riffCardID"]}


def due(mcp, scope="all", filter="due", **more):
    return mcp("flashcard.list_cards", scope=scope, filter=filter, **more)["cards"]


def fronts(cards):
    return sorted(card["front"] for card in cards)


def test_create_makes_the_note_and_the_deck_and_skips_known_fronts(world, mcp, deck):
    ids = {block["id"] for block in world.blocks("/NB/Cards")}
    assert set(registered(world, deck)) == ids
    assert [world.attrs(id)["custom-riff-decks"] for id in sorted(ids)] == [deck, deck]
    source = world.note("/NB/Lecture")
    new = {"front": "3 + 3?", "back": "6", "source": "/NB/Lecture"}
    result = create(world, mcp, cards=[*CARDS, new, new], deck="maths")
    assert (result["cards"], result["skipped"]) == (1, 3)
    assert world.texts(world.blocks("/NB/Cards")[-1]["id"]) == ["3 + 3?", "6", f"(({source} 'Lecture'))"]
    assert mcp("flashcard.get_decks")["decks"] == [
        {"id": BUILT_IN, "name": "Built-in", "size": 0},
        {"id": deck, "name": "Maths", "size": 3},
    ]
    assert len(registered(world, deck)) == 3
    assert "Card 2" in mcp.fails("flashcard.create", path="/NB/Cards", cards=[new, {"front": "?", "back": " "}])


def test_create_is_previewed_and_undone_with_its_cards(world, mcp, deck):
    files, before = world.data_files(), world.state()
    planned = mcp("flashcard.create", path="/NB/Cards", cards=[{"front": "Q", "back": "A"}], deck="Maths", dryRun=True)
    assert world.data_files() == files
    undo = mcp("flashcard.create", plan=planned["plan"])["undo"]
    assert len(registered(world, deck)) == 3
    mcp("history.undo", id=undo)
    assert world.state() == before
    assert len(registered(world, deck)) == 2
    assert world.api("riff/getRiffDecks")[0]["size"] == 2


def test_lists_carry_the_text_and_cover_every_deck_in_each_scope(world, mcp, deck):
    create(world, mcp, "/NB/Cards/Inner", [{"front": "Inner", "back": "x"}], "")
    create(world, mcp, "/Other/Cards", [{"front": "Other", "back": "x"}], "Maths")
    own = fronts(CARDS)
    assert fronts(due(mcp)) == [*own, "Inner", "Other"]
    assert fronts(due(mcp, "deck", deckID=deck)) == [*own, "Other"]
    assert fronts(due(mcp, "deck", deckID=BUILT_IN)) == ["Inner"]
    assert fronts(due(mcp, "notebook", notebook=world.notebook("NB"))) == [*own, "Inner"]
    assert fronts(due(mcp, "tree", rootID=world.id("/NB/Cards/Inner"))) == ["Inner"]
    assert "deckID" in mcp.fails("flashcard.list_cards", scope="deck", filter="due")
    cards = mcp("flashcard.get_cards", deckID=deck)["cards"]
    assert {card["blockID"]: card["cardID"] for card in cards} == {
        id: card["id"] for id, card in registered(world, deck).items()
    }
    assert all(card in [{"front": each["front"], "back": each["back"]} for each in cards] for card in CARDS)


def test_more_than_20_new_cards_are_each_listed_once(world, mcp):
    cards = [{"front": f"Q{n}", "back": "A"} for n in range(25)]
    create(world, mcp, cards=cards)
    assert fronts(due(mcp, filter="new") + due(mcp, filter="new", page=2)) == fronts(cards)
    pages = [mcp("flashcard.get_cards", deckID="Maths", page=page, pageSize=10)["cards"] for page in (1, 2, 3)]
    assert fronts(card for page in pages for card in page) == fronts(cards)


def test_a_review_counts_once_and_a_rating_out_of_range_is_refused(world, mcp, deck, monkeypatch):
    first, second = due(mcp)
    card = {"deckID": deck, "cardID": first["cardID"]}
    mcp("flashcard.review_card", **card, rating=1, reviewedCards=[])
    before = world.data_files()
    assert [registered(world, deck)[each["blockID"]]["reps"] for each in (first, second)] == [1, 0]
    for rating in (0, 5, -1):
        assert "rating" in mcp.fails("flashcard.review_card", **card, rating=rating)
    assert "twice" in mcp.fails("flashcard.review_card", **card, rating=3)
    assert "no such card" in mcp.fails("flashcard.review_card", deckID=deck, cardID=deck, rating=3)
    assert world.data_files() == before
    assert (due(mcp), due(mcp, filter="old")) == ([second], [])
    monkeypatch.setattr(siyuan_mcp, "clock", lambda: world.tape.now + 3_600)
    assert (fronts(due(mcp, filter="old")), due(mcp, filter="new")) == ([first["front"]], [second])
    mcp("flashcard.review_card", **card, rating=4, reviewedCards=[{"cardID": first["cardID"]}])
    after = registered(world, deck)[first["blockID"]]
    assert (after["reps"], after["state"]) == (2, 2)


def test_a_skip_holds_for_the_round_in_any_process_and_grades_nothing(world, mcp, deck, monkeypatch):
    first, second = due(mcp)
    mcp("flashcard.skip_review_card", deckID=deck, cardID=first["cardID"])
    assert due(mcp) == due(world.server()) == [second]
    assert registered(world, deck)[first["blockID"]]["reps"] == 0
    monkeypatch.setattr(siyuan_mcp, "clock", lambda: world.tape.now + 3_700)
    assert fronts(due(mcp)) == fronts(CARDS)


def test_blocks_are_added_to_a_deck_and_removed_from_that_deck_alone(world, mcp, deck):
    note = world.note("/NB/Text", "Cloze ==here==\n\n- Item\n  - Answer\n\n## Heading\n\nBelow")
    texts, ids = world.texts(note), [block["id"] for block in world.blocks(note)[:3]]
    assert "Decks:" in mcp.fails("flashcard.add_card", deckID="20270102093000-abc1234", blockIDs=ids)
    assert "custom-riff-decks" not in world.attrs(ids[0])
    for each in (BUILT_IN, deck):
        mcp("flashcard.add_card", deckID=each, blockIDs=ids)
    assert {card["front"]: card["back"] for card in due(mcp, "deck", deckID=BUILT_IN)} == {
        "Cloze ==here==": "",
        "Item": "- Answer",
        "## Heading": "Below",
    }
    mcp.confirmed("flashcard.remove_card", deckID=BUILT_IN, blockIDs=ids)
    assert registered(world, BUILT_IN) == {}
    assert set(registered(world, deck)) >= set(ids)
    assert world.texts(note) == texts
    assert "no card" in mcp.fails("flashcard.remove_card", deckID=BUILT_IN, blockIDs=ids)


def test_a_card_is_as_hidden_or_read_only_as_its_note(world, mcp, deck):
    card, before = due(mcp)[0], world.data_files()
    hidden, reader, writer = (world.server(SIYUAN_PERMISSIONS=f"NB/Cards={level}") for level in ("none", "r", "rw"))
    assert due(hidden) == hidden("flashcard.get_cards", deckID=deck)["cards"] == []
    assert {each["size"] for each in hidden("flashcard.get_decks")["decks"]} == {0}
    assert "no such card" in hidden.fails("flashcard.review_card", deckID=deck, cardID=card["cardID"], rating=3)
    assert fronts(due(reader)) == fronts(CARDS)
    assert "Permission denied" in reader.fails("flashcard.review_card", deckID=deck, cardID=card["cardID"], rating=3)
    assert "Permission denied" in reader.fails("flashcard.add_card", deckID=BUILT_IN, blockIDs=[card["blockID"]])
    assert "Permission denied" in writer.fails("flashcard.remove_card", deckID=deck, blockIDs=[card["blockID"]])
    assert world.data_files() == before


def test_cards_that_the_kernel_failed_to_register_are_registered_by_a_rerun(world, proxy):
    world.notebook("NB")
    mcp = world.server(SIYUAN_URL=proxy.url)
    proxy.spoil("riff/addRiffCards", "lie")
    mcp.fails("flashcard.create", path="/NB/Cards", cards=CARDS)
    mcp("flashcard.create", path="/NB/Cards", cards=CARDS)
    assert len(registered(world, BUILT_IN)) == len(world.blocks("/NB/Cards")) == 2


def test_a_batch_may_move_the_cards_that_it_has_made(world, mcp):
    world.note("/NB/Lecture", "a\n\n## S\n\nb")
    steps = [{"do": "flashcard.create", "args": {"path": "/NB/Lecture", "cards": [{"front": "q", "back": "a"}]}}]
    steps.append({"do": "document.split", "args": {"path": "/NB/Lecture", "level": 2}})
    assert mcp("batch.run", steps=steps)["applied"] == 2
    assert [block["type"] for block in world.blocks("/NB/Lecture/S")] == ["h", "p", "s"]


def test_a_card_goes_again_after_undo_and_redo(world, mcp):
    world.note("/NB/Lecture", "a")
    undo = mcp("flashcard.create", path="/NB/Lecture", cards=[{"front": "q", "back": "a"}], deck="Again")["undo"]
    for size in (0, 1, 0):
        undo = mcp("history.undo", id=undo)["undo"]
        assert [deck["size"] for deck in world.api("riff/getRiffDecks") if deck["name"] == "Again"] == [size]


def test_a_deck_with_only_hidden_cards_is_hidden(world, mcp):
    world.notebook("Diary")
    mcp("flashcard.create", path="/Diary/Cards", cards=[{"front": "q", "back": "a"}], deck="Zebra")
    agent = world.server(SIYUAN_PERMISSIONS="Diary=none")
    texts = [
        agent.text("flashcard.get_decks"),
        agent.text("system.overview"),
        agent.fails("flashcard.get_cards", deckID="x"),
    ]
    assert "Zebra" not in str(texts)
