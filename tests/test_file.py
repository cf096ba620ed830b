"""The file tool: assets, templates and export. PDF has a file of its own."""

import base64
import hashlib
import io
import os
import re
import tempfile
import zipfile
from pathlib import Path

import pytest

import siyuan_mcp
from rig.world import ID, handle
from test_fs_read import PNG


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def rooted(world, root):
    """A server that may use the files in `root`."""
    return world.server(SIYUAN_FILE_ROOTS=str(root))


def put_assets(world, *names):
    for name in names:
        world.put_file(f"/data/assets/{name}", PNG if name.endswith(".png") else name.encode())


def assets(world):
    paths = (path.removeprefix("/data/assets/") for path in world.files("/data/assets"))
    return sorted(path for path in paths if path != "ocr-texts.json")


def unzipped(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_upload_stores_the_bytes_under_the_path_that_it_returns(world, root, rooted):
    world.notebook("NB")
    for name, folder, prefix in (("图表 1", "/assets/", "assets/图表"), ("chart", "assets/sub", "assets/sub/chart")):
        file, content = root / f"{name}.png", PNG + name.encode()
        file.write_bytes(content)
        path = rooted("file.upload_asset", assetsDirPath=folder, localFilePath=str(file))["path"]
        assert path.startswith(prefix) and world.file(f"/data/{path}") == content
        assert rooted("file.upload_asset", assetsDirPath=folder, localFilePath=str(file))["path"] == path
        rooted("fs.write", path=f"/NB/{name}", markdown=f"![]({path})")
    assert world.api("asset/getUnusedAssets") == []


def test_upload_reads_only_below_the_roots(world, mcp, tmp_path, root, rooted):
    (tmp_path / "rooted").mkdir()
    for path in (tmp_path / "outside.txt", tmp_path / "rooted/beside.txt", root / "inside.txt"):
        path.write_text("text")
    (root / "link.txt").symlink_to(tmp_path / "outside.txt")
    (root / "folder").symlink_to(tmp_path)
    assert "SIYUAN_FILE_ROOTS" in mcp.fails("file.upload_asset", localFilePath=str(root / "inside.txt"))
    for name in ("../outside.txt", "../rooted/beside.txt", "link.txt", "folder/outside.txt", "../absent.txt"):
        assert "SIYUAN_FILE_ROOTS" in rooted.fails("file.upload_asset", localFilePath=str(root / name))
    assert "not a readable file" in rooted.fails("file.upload_asset", localFilePath=str(root / "absent.txt"))
    for folder in ("/templates/", "/assets/../templates", "../conf", ""):
        error = rooted.fails("file.upload_asset", assetsDirPath=folder, localFilePath=str(root / "inside.txt"))
        assert "assets/" in error
    assert assets(world) == []
    linked = world.server(SIYUAN_FILE_ROOTS=os.pathsep.join([str(root / "none"), str(root / "folder/rooted")]))
    path = linked("file.upload_asset", localFilePath=str(tmp_path / "rooted/beside.txt"))["path"]
    assert world.file(f"/data/{path}") == b"text"


def test_a_large_upload_needs_its_flag(world, root):
    (root / "big.txt").write_bytes(b"x" * 2000)
    mcp = world.server(SIYUAN_FILE_ROOTS=str(root), SIYUAN_LARGE_UPLOAD_MB="0.001")
    arguments = {"assetsDirPath": "/assets/", "localFilePath": str(root / "big.txt")}
    assert "confirmLargeFile" in mcp.fails("file.upload_asset", **arguments)
    assert assets(world) == []
    assert world.file("/data/" + mcp("file.upload_asset", **arguments, confirmLargeFile=True)["path"]) == b"x" * 2000


def test_an_image_is_shown_and_its_ocr_text_read(world, mcp):
    put_assets(world, "图 1.png", "notes.txt")
    world.api("asset/setImageOCRText", path="assets/图 1.png", text="发票 42")
    for path in ("assets/图 1.png", "/data/assets/%E5%9B%BE%201.png"):
        image = mcp.tool("file", action="read_image", path=path)["content"][-1]
        assert (image["type"], image["mimeType"], base64.b64decode(image["data"])) == ("image", "image/png", PNG)
    assert mcp("file.get_image_ocr_text", path="assets/图 1.png")["text"] == "发票 42"
    assert mcp("file.get_image_ocr_text")["text"] == ""
    assert "PNG" in mcp.fails("file.read_image", path="assets/notes.txt")
    assert "No such asset" in mcp.fails("file.read_image", path="assets/absent.png")
    assert "No such asset" in mcp.fails("file.get_image_ocr_text", path="assets/absent.png")


def test_asset_paths_cannot_leave_the_assets_folder(world, mcp):
    world.put_file("/data/templates/kept.md", b"kept")
    paths = ("assets/../templates/kept.md", "assets/%2e%2e/templates/kept.md", "assets\\..\\x", "templates/kept.md")
    for path in paths:
        for action, arguments in (
            ("file.read_image", {"path": path}),
            ("file.delete_asset", {"path": path}),
            ("file.rename_asset", {"oldPath": path, "newName": "x"}),
            ("file.export_resources", {"paths": [path]}),
            ("search.get_asset_content", {"id": path}),
        ):
            assert "looks like assets/" in mcp.fails(action, **arguments)
    assert world.file("/data/templates/kept.md") == b"kept"


def test_doc_assets_lists_each_link_once(world, mcp):
    markdown = """![a](assets/a.png) ![again](assets/a.png) ![web](https://example.com/w.png)

| h |
|---|
| ![b](assets/b%20c.png) [report](assets/报告.pdf?page=2) |

<video controls="controls" src="assets/clip.mp4"></video>"""
    note = world.note("/NB/A", markdown)
    images = ["assets/a.png", "assets/b c.png"]
    assert mcp("file.get_doc_assets", id=note, assetType="image")["assets"] == images
    assert mcp("file.get_doc_assets", id=note)["assets"] == [*images, "assets/报告.pdf", "assets/clip.mp4"]


def test_unused_assets_are_listed_and_removed_but_not_one_with_an_encoded_link(world, mcp):
    put_assets(world, "used.png", "a b.png", "spare.png", "old/spare.txt")
    world.note("/NB/A", "![](assets/used.png) ![](assets/a%20b.png)")
    assert "assets/a b.png" in [row["item"] for row in world.api("asset/getUnusedAssets")]
    unused = mcp("file.list_unused_assets")["assets"]
    assert "assets/spare.png" in unused and not {"assets/used.png", "assets/a b.png"} & set(unused)
    assert "SIYUAN_ENABLE" in mcp.fails("file.remove_unused_assets")
    world.server(SIYUAN_ENABLE="file.remove_unused_assets").confirmed("file.remove_unused_assets")
    assert assets(world) == ["a b.png", "used.png"]


def test_delete_asset_removes_only_a_file_that_exists_and_is_unused(world, mcp):
    put_assets(world, "used.png", "a b.png", "cover.png", "spare.png", "old/one.txt", "old/two.txt")
    note = world.note("/NB/A", "![](assets/used.png) ![](assets/a%20b.png)")
    world.api("attr/setBlockAttrs", id=note, attrs={"title-img": 'background-image:url("assets/cover.png")'})
    for name in ("used.png", "a b.png", "cover.png"):
        assert "is in use" in mcp.fails("file.delete_asset", path=f"assets/{name}")
    for name in ("absent.png", "old"):
        assert "No such asset" in mcp.fails("file.delete_asset", path=f"assets/{name}")
    for name in ("spare.png", "old/one.txt"):
        mcp.confirmed("file.delete_asset", path=f"assets/{name}")
    assert assets(world) == ["a b.png", "cover.png", "old/two.txt", "used.png"]
    assert any(path.endswith("/spare.png") for path in world.files("/history"))


def test_rename_asset_moves_the_file_and_its_links(world, mcp):
    put_assets(world, "old.png", "a b.png")
    note = world.note("/NB/A", "![](assets/old.png)\n\n![](assets/a%20b.png)")
    assert "No such asset" in mcp.fails("file.rename_asset", oldPath="assets/absent.png", newName="x")
    assert "percent-encoded" in mcp.fails("file.rename_asset", oldPath="assets/a b.png", newName="x")
    for name in ("", "../x", "a:b"):
        assert "Nothing was written" in mcp.fails("file.rename_asset", oldPath="assets/old.png", newName=name)
    path = mcp("file.rename_asset", oldPath="assets/old.png", newName="销售.png")["path"]
    assert path.startswith("assets/销售-") and path.count(".png") == 1
    assert (world.file(f"/data/{path}"), world.file("/data/assets/old.png")) == (PNG, None)
    assert path in world.texts(note)[0] and path in mcp.text("fs.read", path="/NB/A")


def test_an_asset_that_a_restricted_note_uses_is_protected(world):
    put_assets(world, "shared.png", "private.png")
    world.note("/NB/A", "![](assets/shared.png)")
    world.note("/Diary/Day", "![](assets/shared.png) ![](assets/private.png)")
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    assert "Permission denied" in mcp.fails("file.rename_asset", oldPath="assets/shared.png", newName="x")
    assert "Permission denied" in mcp.fails("file.set_image_alpha", path="assets/shared.png", alpha=0.5)
    assert "Diary" not in mcp.fails("file.delete_asset", path="assets/shared.png")
    for action in ("file.read_image", "file.delete_asset", "file.get_image_ocr_text"):
        assert "No such asset" in mcp.fails(action, path="assets/private.png")
    assert mcp("search.search_assets", k="png")["assets"] == ["assets/shared.png"]
    assert mcp("file.export_resources", paths=["assets/"], dryRun=True)["files"] == 1


def test_image_alpha_sets_the_opacity_of_each_use(world, mcp):
    put_assets(world, "a.png", "b.png", "spare.png")
    first = world.note("/NB/A", '![](assets/a.png){: style="width: 50px;"} ![](assets/b.png)')
    second = world.note("/NB/B", "- ![](assets/a.png)")
    before = world.state()
    assert "alpha" in mcp.fails("file.set_image_alpha", path="assets/a.png", alpha=50)
    assert "No note" in mcp.fails("file.set_image_alpha", path="assets/spare.png", alpha=0.5)
    text = mcp.text("file.set_image_alpha", path="assets/a.png", alpha=0.5)
    assert [world.kramdown(note).count("opacity: 0.5") for note in (first, second)] == [1, 1]
    assert "width: 50px" in world.kramdown(first) and world.file("/data/assets/a.png") == PNG
    mcp("history.undo", id=handle(text, "undo"))
    assert world.state() == before
    for alpha in (0, 1):
        mcp("file.set_image_alpha", path="assets/a.png", alpha=alpha)
    assert world.state() == before


def test_export_md_writes_out_references_embeds_columns_and_databases(world):
    (quoted,) = (block["id"] for block in world.blocks(world.note("/NB/Source", "引文 quoted")))
    hidden = world.note("/Diary/Day", "zebra")
    markdown = f"""See (({quoted} "this")) and (({hidden} "that")).

{{{{SELECT * FROM blocks WHERE type='p' AND (id='{quoted}' OR root_id='{hidden}')}}}}

{{{{{{col
left

right
}}}}}}

# Data"""
    note = world.note("/NB/A", markdown)
    columns = [{"name": "Title", "type": "text"}, {"name": "Year", "type": "number"}]
    world.server()("av.create", path="/NB/A", name="Papers", columns=columns, rows=[{"Title": "a|b", "Year": 2024}])
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    text = mcp("file.export_md", id=note)["markdown"]
    assert text.startswith(f"See [this](siyuan://blocks/{quoted})")
    assert "> 引文 quoted\n\nleft\n\nright" in text and "a\\|b" in text and "2024" in text
    assert not any(mark in text for mark in ("zebra", "{{", "{:", "[^"))
    assert mcp("file.export_md", id="/NB/A#Data")["markdown"] == text[text.index("# Data") :]


def test_export_md_leaves_out_the_columns_that_the_view_hides(world, mcp):
    note = world.note("/NB/A")
    columns = [{"name": "Name", "type": "text"}, {"name": "Salary", "type": "number"}]
    mcp("av.create", path="/NB/A", name="Staff", columns=columns, rows=[{"Name": "first", "Salary": 777}])
    (block,) = world.sql("SELECT id, markdown FROM blocks WHERE type='av'")
    database = re.search(f'data-av-id="({ID})"', block["markdown"])[1]
    salary = world.api("av/getAttributeView", id=database)["av"]["keyValues"][1]["key"]["id"]
    hide = {"action": "setAttrViewColHidden", "avID": database, "blockID": block["id"], "id": salary, "data": True}
    world.api("transactions", reqId=1, transactions=[{"doOperations": [hide]}])
    assert world.api("av/renderAttributeView", id=database)["view"]["columns"][1]["hidden"]
    text = mcp("file.export_md", id=note)["markdown"]
    assert "first" in text and "Salary" not in text and "777" not in text


def test_export_resources_packs_files_and_folders(world, root, rooted, monkeypatch):
    put_assets(world, "图.png", "docs/a.txt", "docs-old/b.txt")
    paths, wanted = ["assets/图.png", "/data/assets/docs/"], {"assets/图.png": PNG, "assets/docs/a.txt": b"docs/a.txt"}
    result = rooted("file.export_resources", paths=paths, outputPath=str(root / "out.zip"))
    assert unzipped(root / "out.zip") == wanted
    assert result["sha256"] == hashlib.sha256((root / "out.zip").read_bytes()).hexdigest()
    monkeypatch.setattr(tempfile, "tempdir", str(root))
    file = Path(rooted("file.export_resources", paths=paths, name="../备份")["file"])
    assert file.parent.parent == root and file.name.endswith("备份.zip") and unzipped(file) == wanted
    (embedded,) = rooted.succeeds("file.export_resources", caller=siyuan_mcp.Caller("http"), paths=paths).attachments
    assert unzipped(io.BytesIO(base64.b64decode(embedded["resource"]["blob"]))) == wanted
    for paths in ([], ["assets/图.png", "assets/absent.png"]):
        assert "names no asset" in rooted.fails("file.export_resources", paths=paths)


def test_an_export_writes_only_new_files_below_the_roots(world, tmp_path, root, rooted):
    put_assets(world, "a.txt")
    (root / "taken.zip").write_text("mine")
    (root / "dangling.zip").symlink_to(tmp_path / "outside.zip")
    (root / "folder").symlink_to(tmp_path)

    def refusal(name):
        return rooted.fails("file.export_resources", paths=["assets/a.txt"], outputPath=str(root / name))

    for name in ("../outside.zip", "dangling.zip", "folder/outside.zip"):
        assert "SIYUAN_FILE_ROOTS" in refusal(name)
    for name in ("taken.zip", "absent/new.zip"):
        assert "new file" in refusal(name) and "Nothing was written" in refusal(name)
    assert (root / "taken.zip").read_text() == "mine" and list(tmp_path.iterdir()) == [root]


def test_a_note_is_saved_as_a_template_listed_and_rendered(world, mcp):
    source = world.note("/NB/Source", "## 议程 .action{.title}\n\n- [ ] item")
    target = world.note("/NB/Monday", "untouched")
    mcp("file.save_template", id=source, name="会议")
    assert "## 议程 .action{.title}" in world.file("/data/templates/会议.md").decode()
    (found,) = world.api("search/searchTemplate", k="会议")["templates"]
    assert mcp("file.list_templates")["templates"] == ["会议.md"]
    for path in ("会议.md", found["path"]):
        assert mcp("file.render_template", id=target, path=path)["text"] == "## 议程 Monday\n\n- [ ] item"
    assert world.texts(target) == ["untouched"]
    dom = mcp("file.render_template", id=target, path="会议", dataType="dom")["text"]
    world.api("block/appendBlock", parentID=target, dataType="dom", data=dom)
    assert world.texts(target)[:2] == ["untouched", "## 议程 Monday"]


def test_a_template_is_replaced_only_when_asked_and_stays_in_its_folder(world, mcp):
    note = world.note("/NB/A", "new")
    world.put_file("/data/templates/T.md", b"old")
    world.put_file("/data/assets/outside.md", b"outside")
    assert "overwrite" in mcp.fails("file.save_template", id=note, name="T")
    for name in ("", "..", "a\\b", "../assets/outside"):
        assert "Nothing was written" in mcp.fails("file.save_template", id=note, name=name)
    for path in ("../assets/outside.md", "/data/templates/../assets/outside.md", "absent.md"):
        assert "No such template" in mcp.fails("file.render_template", id=note, path=path)
    assert world.file("/data/templates/T.md") == b"old"
    mcp.confirmed("file.save_template", id=note, name="T.md", overwrite=True)
    assert world.file("/data/templates/T.md").startswith(b"new\n")


def test_templates_render_as_in_siyuan(world, mcp):
    note = world.note("/NB/Plan")
    template = '.action{$n := 2}.action{range until $n}x.action{end} .action{$.title} .action{"a" | upper} {{kept}}'
    world.put_file("/data/templates/sub/T.md", template.encode())
    assert mcp("file.render_template", id=note, path="sub/T.md")["text"] == "xx Plan A {{kept}}"
    sprig = '{{"年" | repeat 2}} {{add 1 2}} {{toDate "2006-01-02" "2027-03-01" | date "Jan 2"}}'
    assert mcp("file.render_sprig", template=sprig)["text"] == "年年 3 Mar 1"
    assert "nonsense" in mcp.fails("file.render_sprig", template="{{nonsense}}")


def test_templates_cannot_query_hidden_notes(world):
    note = world.note("/NB/A")
    world.note("/Diary/Day", "zebra")
    query = 'queryBlocks "SELECT * FROM blocks"'
    world.put_file("/data/templates/T.md", f".action{{{query}}}".encode())
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    assert "zebra" not in mcp.fails("file.render_sprig", template=f"{{{{{query}}}}}")
    assert "zebra" not in mcp.fails("file.render_template", id=note, path="T.md")


def test_a_link_with_a_fragment_uses_its_asset(world, mcp):
    world.put_file("/data/assets/doc.pdf", b"%PDF")
    note = world.note("/NB/Reading", "[page 3](assets/doc.pdf#page=3)")
    assert "assets/doc.pdf" not in mcp("file.list_unused_assets")["assets"]
    assert "is in use" in mcp.fails("file.delete_asset", path="assets/doc.pdf")
    assert mcp("file.get_doc_assets", id=note)["assets"] == ["assets/doc.pdf"]


def test_a_saved_template_gives_the_text_of_its_note(world, mcp):
    markdown = r"""Hi **.action{.title}**! A **(b)** c <kbd>\\</kbd> `a*b*<c>` $x<y$ #tag# [l](http://x/?a&b)"""
    memo = '<span data-type="inline-memo" data-inline-memo-content="mm">memo</span>'
    world.notebook("NB")
    mcp("fs.write", path="/NB/Source", markdown=f"{markdown} {memo}\n\n- [ ] task\n\n| a |\n|---|\n| **b\\|c** |")
    mcp("file.save_template", id="/NB/Source", name="Rich")
    text = mcp("file.render_template", id=world.note("/NB/Target"), path="Rich.md")["text"]
    assert text == mcp("fs.read", path="/NB/Source")["markdown"].replace(".action{.title}", "Target")
