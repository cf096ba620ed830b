"""A small workspace with one of everything, and working arguments for every action on it.

The sweeps and the benchmark walk ACTIONS with these, so a new action fails them until it has a line here.
"""

import base64
import re
from types import SimpleNamespace

import siyuan_mcp

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
EVERYTHING_ON = {
    "SIYUAN_ENABLE": "notebook.remove,file.remove_unused_assets,system.workspace_info",
    "SIYUAN_CONFIRM": "off",
}
# These need an embedding provider or a paid account.
NEEDS_A_SERVICE = ("search.semantic", "system.sync")


def furnish(world, top, word):
    """Fill a notebook or a note with things that all hold a word. Returns their names and IDs."""
    world.notebook(top.split("/")[1])
    mcp = world.server(SIYUAN_CONFIRM="off")
    at = SimpleNamespace(top=top, word=word, plan=f"{top}/Plan {word}", log=f"{top}/Log", db=f"Papers {word}")
    at.image, at.spare, at.text = (f"assets/{name}" for name in (f"{word}.png", f"spare{len(top)}.png", f"{word}.txt"))
    for path, content in ((at.image, PNG), (at.spare, PNG), (at.text, f"report on {word}".encode())):
        world.put_file(f"/data/{path}", content)
    world.put_file("/data/templates/Meeting.md", b"## .action{.title}")
    plan = (
        f"## Goals {word}\n\nThe {word} text, #{word}# and [a report]({at.text}).\n"
        f'{{: custom-k="{word}" name="{word}"}}\n\n- [ ] Ship {word}\n- [x] Done\n\n## Later\n\n![{word}]({at.image})'
    )
    notes = [
        {"path": at.plan, "markdown": plan, "tags": [f"own{word}"]},
        {"path": f"{at.plan}/Child", "markdown": word},
    ]
    notes.append({"path": at.log, "markdown": f"See [[{at.plan}]].\n\nPlan {word} again"})
    assert mcp("document.create_many", documents=notes)["created"] == 3
    at.heading, at.paragraph, at.tasks = (block["id"] for block in world.blocks(at.plan)[:3])
    columns = [{"name": "Title"}, {"name": "Year", "type": "number"}, {"name": "Kind", "type": "select"}]
    rows = [{"Title": f"Paper {word}", "Year": 2024, "Kind": word}, {"$note": f"{at.plan}/Child", "Year": 2020}]
    at.av = mcp("av.create", path=f"{top}/Tables", name=at.db, columns=columns, rows=rows)["avID"]
    at.row = world.table(at.av)[0]["$id"]
    mcp("flashcard.create", path=f"{top}/Cards", cards=[{"front": f"{word}?", "back": word}])
    at.card = world.blocks(f"{top}/Cards")[0]["id"]
    world.api("history/createDocHistory", id=world.id(at.log))
    at.version = mcp("history.versions", path=at.log)["versions"][0]
    at.undo = mcp("fs.append", path=at.log, markdown=f"Last {word}")["undo"]
    for _ in range(10):
        mcp("mascot.get_balance")
    return at


def arguments(at, local_file=""):
    """By action. `local_file` is a file under SIYUAN_FILE_ROOTS."""
    notebook, child, word = at.top.split("/")[1], f"{at.plan}/Child", at.word
    plan, paragraph, db, av = {"id": at.plan}, {"id": at.paragraph}, {"db": at.db}, {"avID": at.av}
    siblings = [f"{at.top}/{name}" for name in ("Cards", "Tables", "Log", f"Plan {word}")]
    cell = {"rowID": at.row, "columnID": "Year", "valueType": "number", "number": 1999}
    append = {"path": at.plan, "markdown": "More"}
    examples = {
        "fs.ls": {"path": at.top},
        "fs.tree": {"path": at.top},
        "fs.read": {"path": at.plan, "images": True},
        "fs.write": {"path": at.plan, "markdown": f"## Later\n\nThe {word} text, changed.\n\n> new", "overwrite": True},
        "fs.append": append,
        "fs.replace": {"path": at.top, "old": word, "new": "other", "recursive": True},
        "fs.search": {"path": at.top, "query": word},
        "fs.reorder": {"path": at.top, "orderedPaths": siblings},
        "fs.rm": {"path": at.plan},
        "fs.mv": {"from": at.plan, "to": f"{at.top}/New/Moved"},
        "search.fulltext": {"query": word, "context": "section"},
        "search.query_sql": {"stmt": "SELECT * FROM blocks LIMIT 1000"},
        "search.digest": {"since": "7d"},
        "search.get_backlinks": plan,
        "search.get_backmentions": plan,
        "search.search_refs": {"k": word},
        "search.by_tag": {"tag": word},
        "search.search_tag": {"k": word},
        "search.semantic": {"query": word},
        "search.find_replace": {"k": word, "r": "other", "paths": [at.top]},
        "search.fulltext_asset_content": {"query": "report"},
        "search.get_asset_content": {"id": at.text},
        "batch.run": {"steps": [{"do": "fs.append", "args": append}, {"do": "fs.rm", "args": {"path": at.log}}]},
        "history.diff": {"id": at.undo},
        "history.undo": {"id": at.undo},
        "history.versions": {"path": at.log},
        "history.restore": {"path": at.log, "version": at.version},
        "av.query": db,
        "av.create": {"path": at.log, "name": "New", "columns": [{"name": "A"}], "rows": [{"$note": at.plan}]},
        "av.upsert": {**db, "rows": [{"Title": f"Paper {word}", "Year": 1}, {"Title": "New", "$note": at.log}]},
        "av.update": {**db, "where": [{"column": "Year", "op": ">", "value": 0}], "set": {"Year": None}},
        "av.configure": {**db, "name": "Renamed"},
        "av.get": {"id": at.av},
        "av.render_attribute_view": {"id": at.av},
        "av.get_attribute_view_keys": {"id": at.av},
        "av.get_attribute_view_filter_sort": {"id": at.av},
        "av.get_primary_key_values": av,
        "av.add_rows": {**av, "blockIDs": [at.paragraph], "previousID": at.row},
        "av.remove_rows": {**av, "srcIDs": [at.row, child]},
        "av.add_column": {**av, "keyName": "Notes", "keyType": "text"},
        "av.remove_column": {**av, "keyID": "Year"},
        "av.batch_set_cells": {**av, "items": [cell]},
        "av.set_cell": {**av, **cell},
        "av.duplicate_block": av,
        "document.create": {"path": f"{at.top}/A/B", "markdown": "Text", "icon": "1f4d4"},
        "document.create_empty": {"path": at.top, "title": "Empty"},
        "document.create_many": {"documents": [{"path": f"{at.top}/{n}", "markdown": n, "tags": [n]} for n in "AB"]},
        "document.get_or_create": {"path": at.log, "markdown": "Anew", "updateIfExists": True},
        "document.upsert_section": {**plan, "heading": "Later", "markdown": "Soon"},
        "document.append_to_section": {**plan, "heading": f"Goals {word}", "markdown": "- [ ] More"},
        "document.set_tags": {"path": at.plan, "add": ["new"], "remove": [f"own{word}"]},
        "document.split": {"path": at.plan, "level": 2},
        "document.rename": {**plan, "title": "Renamed"},
        "document.move": {"fromIDs": [at.log, child], "toID": f"{at.top}/Cards"},
        "document.remove": {"id": f"{at.top}/Tables"},
        "document.remove_batch": {"paths": [at.log, f"{at.top}/Cards", child]},
        "document.heading_to_doc": {"headingID": at.heading, "target": at.top},
        "document.doc_to_heading": {"srcID": at.log, "targetID": at.paragraph},
        "document.set_icon": {**plan, "icon": "1f4d4"},
        "document.set_cover": {**plan, "source": at.image},
        "document.create_daily_note": {"notebook": notebook},
        "document.search_docs": {"query": word},
        "document.exists": {"path": at.plan},
        "document.get_ids": {"path": at.plan},
        "document.list_tree": {"path": at.top},
        "block.insert": {"data": "One\n\nTwo", "previousID": at.paragraph},
        "block.prepend": {"data": "- [ ] First", "parentID": at.tasks},
        "block.append": {"data": "Last", "parentID": at.plan},
        "block.append_daily_note": {"notebook": notebook, "data": "Today"},
        "block.prepend_daily_note": {"notebook": notebook, "data": "Today"},
        "block.capture_task": {"notebook": notebook, "text": "Call"},
        "block.update": {**paragraph, "data": "- a list now\n\nand more"},
        "block.batch_insert": {"blocks": [{"data": "A", "nextID": at.paragraph}, {"data": "B", "parentID": at.log}]},
        "block.batch_update": {"blocks": [{**paragraph, "data": "A"}, {"id": at.heading, "data": "# B"}]},
        "block.delete": {"id": at.card},
        "block.move": {**paragraph, "parentID": at.log},
        "block.set_task": {"path": at.plan, "match": ["Ship"]},
        "block.set_attrs": {**paragraph, "attrs": {"custom-k": "", "memo": "new"}},
        "block.set_attrs_many": {"items": [{"blockID": at.paragraph, "attrs": {"alias": "a"}}]},
        "block.set_fold_state": {"id": at.heading, "folded": True},
        "block.transfer_ref": {"fromID": at.plan, "toID": at.heading},
        "block.word_count": {"ids": [at.plan]},
        "block.docs_info": {"ids": [at.plan, child]},
        "notebook.create": {"name": "New"},
        "notebook.set_open_state": {"notebook": notebook, "opened": False},
        "notebook.rename": {"notebook": notebook, "name": "Renamed"},
        "notebook.set_icon": {"notebook": notebook, "icon": "1f4d4"},
        "notebook.set_conf": {"notebook": notebook, "conf": {"sortMode": 0}},
        "notebook.set_permission": {"notebook": notebook, "permission": "r"},
        "file.upload_asset": {"localFilePath": str(local_file)},
        "file.read_image": {"path": at.image},
        "file.get_image_ocr_text": {"path": at.image},
        "file.delete_asset": {"path": at.spare},
        "file.rename_asset": {"oldPath": at.image, "newName": "renamed"},
        "file.set_image_alpha": {"path": at.image, "alpha": 0.5},
        "file.export_resources": {"paths": [at.image]},
        "file.render_template": {**plan, "path": "Meeting.md"},
        "file.render_sprig": {"template": "{{add 1 2}}"},
        "file.save_template": {**plan, "name": "Saved"},
        "file.export_pdf": plan,
        "tag.rename": {"oldLabel": word, "newLabel": "renamed"},
        "tag.remove": {"label": f"own{word}"},
        "flashcard.get_cards": {"deckID": "Built-in"},
        "flashcard.review_card": {"cardID": at.card, "rating": 3},
        "flashcard.skip_review_card": {"cardID": at.card},
        "flashcard.add_card": {"blockIDs": [at.paragraph]},
        "flashcard.remove_card": {"blockIDs": [at.card]},
        "flashcard.create": {"path": at.log, "cards": [{"front": "Q", "back": "A", "source": at.paragraph}]},
        "system.push_msg": {"msg": "Hello"},
        "system.push_err_msg": {"msg": "Hello"},
        "mascot.buy": {"item_id": "milk"},
    }
    # The rest take nothing, or only a note or a notebook.
    plain = {"id": at.plan, "notebook": notebook}
    for name, action in siyuan_mcp.ACTIONS.items():
        required = [param.name for param in action.params if param.default is siyuan_mcp.REQUIRED]
        examples[name] = examples[name] if name in examples else {each: plain[each] for each in required}
    return examples


def await_asset_text(world, *paths):
    """SiYuan indexes the text of assets in the background."""
    world.api("asset/fullReindexAssetContent")
    while not all(world.api("search/getAssetContentByPath", path=path)["assetContent"] for path in paths):
        world.wait(0.5)


def ids_for(world, at, value):
    """Arguments with each path that holds the marked word given as an ID, as an agent that must not know it would."""
    if isinstance(value, dict):
        return {name: ids_for(world, at, each) for name, each in value.items()}
    if isinstance(value, list):
        return [ids_for(world, at, each) for each in value]
    if value == at.db:
        return at.av
    if isinstance(value, str) and value.startswith(at.top):
        return "".join(world.ids(value)[:1] if value.count("/") > 1 else [world.notebook(value[1:])]) or value
    return re.sub(at.word, at.word[:-1], value) if isinstance(value, str) and not value.startswith("assets/") else value
