"""PDF export, read back with pypdf."""

import base64
import hashlib
import io
import sys
import tempfile
import threading
import unicodedata
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pypdf
import pytest

import siyuan_mcp
from rig.kernel import free_port
from test_fs_read import PNG

RICH = """Plain **bold** <span data-type="text" style="color: var(--b3-font-color1);">red</span> 中文内容 `a < b` $x^2$

[a link](https://example.com/?a=1&b=2)

- [ ] open task
- [x] done task

3. third
4. fourth

> [!TIP]
> callout body

| name | size |
|---|---|
| cell | 42 |

```html
<b>code</b> &amp; more
```

$$
\\frac{a}{b} < 1
$$

<div><i>raw html</i></div>

{{{col
leftside

rightside
}}}
"""


@pytest.fixture
def renderer(monkeypatch, tmp_path):
    try:
        siyuan_mcp.pdf_libraries()
    except siyuan_mcp.Failure as failure:
        pytest.skip(str(failure))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def export(renderer):
    """Exports, and gives the PDF with the call's warnings."""

    def export(mcp, **arguments):
        result = mcp("file.export_pdf", **arguments)
        warnings = result.get("warnings", [])
        for warning in warnings:
            if warning.startswith("No installed font"):  # pypdf cannot read the text of such a file
                pytest.skip(warning)
        return pypdf.PdfReader(result["file"]), warnings

    return export


@pytest.fixture
def closed():
    """Calls file.export_pdf on a server whose SiYuan is not running."""
    settings = {"SIYUAN_URL": f"http://127.0.0.1:{free_port()}", "SIYUAN_RETRY_MAX_ATTEMPTS": "1"}
    service = siyuan_mcp.Service(siyuan_mcp.Settings(settings))
    return lambda action, **arguments: service.call(action, arguments, siyuan_mcp.Caller("stdio")).data


def text_of(*pages):
    return " ".join(unicodedata.normalize("NFKC", " ".join(page.extract_text() for page in pages)).split())


def test_a_note_is_printed_with_its_title_and_every_kind_of_block(world, mcp, export):
    pdf, warnings = export(mcp, id=world.note("/NB/计划 <A&B>", RICH))
    (page,) = pdf.pages
    text = text_of(page)
    assert pdf.metadata.title == "计划 <A&B>" and text.startswith("计划 <A&B>") and not warnings
    expected = """Plain bold red|中文内容|a < b|x^2|☐|☑|open task|3.|4.|fourth|Tip|callout body|cell 42
        |<b>code</b> &amp; more|\\frac{a}{b} < 1|raw html"""
    assert [part for part in map(str.strip, expected.split("|")) if part not in text] == []
    assert not any(mark in text for mark in ("**", "{{{", "[!", "<i>", "<div>"))
    assert [link.get_object()["/A"]["/URI"] for link in page["/Annots"]] == ["https://example.com/?a=1&b=2"]
    assert "leftside rightside" in page.extract_text(), "the columns share a line"
    assert b"0.752941 0 0 rg" in page.get_contents().get_data(), "the theme's red"


def test_a_character_that_no_font_has_is_reported(renderer, closed):
    if int(siyuan_mcp.pdf_libraries()[0].__version__.partition(".")[0]) < 67:
        pytest.skip("this WeasyPrint does not tell of missing glyphs")
    (warning,) = closed("file.export_pdf", markdown="a \U0010fffd b \U0010fffd")["warnings"]
    assert warning.startswith("No installed font has \U0010fffd, so boxes")
    assert "warnings" not in closed("file.export_pdf", markdown="plain")


def test_pages_are_numbered_and_headings_become_bookmarks(world, mcp, export):
    filler = "\n\n".join(["line"] * 40)
    world.note("/NB/Book", f"# One\n\n## 小节 **bold**\n\n{filler}\n\n# Two\n\nlast words")
    pdf, _ = export(mcp, id="/NB/Book", pageSize="A5")
    count = len(pdf.pages)
    assert count > 1 and all(f"{at} / {count}" in text_of(page) for at, page in enumerate(pdf.pages, 1))
    book, (one, (inner,), two) = pdf.outline
    assert [mark.title.strip() for mark in (book, one, inner, two)] == ["Book", "One", "小节 bold", "Two"]
    assert pdf.get_destination_page_number(two) == count - 1
    section = text_of(*export(mcp, id="/NB/Book#Two")[0].pages)
    assert "last words" in section and "line" not in section


def test_embeds_databases_and_images_are_printed_as_far_as_they_are_visible(world, export):
    for name in ("图 1.png", "private.png"):
        world.put_file(f"/data/assets/{name}", PNG)
    world.note("/NB/Source", "quoted passage")
    world.note("/Diary/Day", "zebra passage ![](assets/private.png)")
    markdown = """![alt](assets/图%201.png "caption")

{{SELECT * FROM blocks WHERE type='p' AND content LIKE '%passage%'}}

![](assets/absent.png)"""
    note = world.note("/NB/A", markdown)
    columns = [{"name": "Title", "type": "text"}, {"name": "Status", "type": "select"}]
    world.server()(
        "av.create", path="/NB/A", name="Papers", columns=columns, rows=[{"Title": "<P1>", "Status": "未读"}]
    )
    mcp = world.server(SIYUAN_PERMISSIONS="Diary=none")
    pdf, (warning,) = export(mcp, id=note)
    text = text_of(*pdf.pages)
    assert all(part in text for part in ("caption", "quoted passage", "Papers", "Title Status", "<P1> 未读"))
    assert "zebra" not in text and "SELECT" not in text
    assert len(pdf.pages[0].images) == 1 and "assets/absent.png" in warning
    pdf, (warning,) = export(mcp, markdown="![](assets/private.png)")
    assert len(pdf.pages[0].images) == 0 and "assets/private.png" in warning


def test_image_quality_shrinks_a_photograph(world, mcp, export):
    if world.kernel:  # off the tape, since encoders differ
        from PIL import Image

        Image.effect_noise((48, 48), 60).convert("RGB").save(world.kernel.workspace / "data/assets/p.jpg", quality=95)
    note = world.note("/NB/A", "![](assets/p.jpg)")
    low, high = (mcp("file.export_pdf", id=note, imageQuality=quality)["size"] for quality in (5, 95))
    assert low < high - 500


def test_the_pdf_is_a_new_file_on_stdio_and_embedded_over_http_and_in_the_flat_tool(world, renderer, tmp_path):
    note, target = world.note("/NB/A", "body"), tmp_path / "root/计划.pdf"
    target.parent.mkdir()
    mcp = world.server(SIYUAN_FILE_ROOTS=str(target.parent))
    result = mcp("file.export_pdf", id=note, outputPath=str(target))
    content = target.read_bytes()
    assert (Path(result["file"]), result["size"]) == (target.resolve(), len(content))
    assert "new file" in mcp.fails("file.export_pdf", id=note, outputPath=str(target))
    assert "SIYUAN_FILE_ROOTS" in mcp.fails("file.export_pdf", id=note, outputPath=str(tmp_path / "outside.pdf"))
    http = mcp.succeeds("file.export_pdf", caller=siyuan_mcp.Caller("http"), id=note)
    line, flat = world.server(SIYUAN_TOOLS="flat").tool("siyuan_export_pdf", id=note, page_size="A5")["content"]
    for text, part in ((http.text, http.attachments[0]), (line["text"], flat)):
        blob = base64.b64decode(part["resource"]["blob"])
        assert part["resource"]["mimeType"] == "application/pdf" and hashlib.sha256(blob).hexdigest() in text
        assert "body" in text_of(*pypdf.PdfReader(io.BytesIO(blob)).pages)
    assert target.read_bytes() == content and [path for path in tmp_path.rglob("*") if path.is_file()] == [target]


def test_markdown_is_printed_while_siyuan_is_closed(closed, export):
    markdown = "# 报告\n\n**bold** text\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n```\nx < y\n```\n\n![](assets/a.png)"
    pdf, (warning,) = export(closed, markdown=markdown)
    assert text_of(*pdf.pages).startswith("报告 bold text a b 1 2 x < y")
    assert pdf.outline[0].title == "报告" and "assets/a.png" in warning


@pytest.mark.parametrize(
    ("size", "points"),
    {
        "A3": (842, 1191),
        "A4": (595, 842),
        "A5": (420, 595),
        "Letter": (612, 792),
        "Legal": (612, 1008),
        "Tabloid": (792, 1224),
    }.items(),
)
def test_page_sizes_in_both_orientations(closed, export, size, points):
    for orientation, expected in (("portrait", points), ("landscape", points[::-1])):
        box = export(closed, markdown="x", pageSize=size, orientation=orientation)[0].pages[0].mediabox
        assert (round(box.width), round(box.height)) == expected


def test_no_local_file_and_no_web_address_is_fetched(world, mcp, export, tmp_path):
    requests = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    (tmp_path / "local.png").write_bytes(PNG)
    (tmp_path / "local.css").write_text("body::after { content: 'zebra' }")
    world.put_file("/data/templates/outside.png", PNG)
    with HTTPServer(("127.0.0.1", 0), Recorder) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        local, remote = tmp_path.as_uri(), f"http://127.0.0.1:{web.server_port}"
        svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><image href="{local}/local.png"/></svg>'
        markdown = f"""![]({local}/local.png) ![]({tmp_path}/local.png) ![]({remote}/assets/a.png)
![](assets/../templates/outside.png) ![](assets/%2e%2e/templates/outside.png)

<link rel="stylesheet" href="{local}/local.css"><link rel="attachment" href="{local}/local.css">
<style>@import "{remote}/a.css"; p {{ background: url({remote}/b.png) }}</style>
<a rel="attachment" href="{local}/local.png">file</a> {svg}"""
        pdf, warnings = export(mcp, markdown=markdown)
        web.shutdown()
    assert requests == [] and "GET /assets" not in mcp.endpoints
    assert len(pdf.pages[0].images) == 0 and not pdf.attachments and "zebra" not in text_of(*pdf.pages)
    assert not any(mark.get_object()["/Subtype"] == "/FileAttachment" for mark in pdf.pages[0].get("/Annots", ()))
    assert all(name in str(warnings) for name in ("local.png", "local.css", "a.png", "outside.png"))


def test_bad_arguments_are_refused(world, mcp):
    note = world.note("/NB/A")
    for arguments, hint in (
        ({}, "id or markdown"),
        ({"id": note, "markdown": "x"}, "id or markdown"),
        ({"id": note, "imageQuality": 0}, "1 to 100"),
        ({"id": note, "imageQuality": 101}, "1 to 100"),
        ({"id": note, "pageSize": "B5"}, "Tabloid"),
        ({"id": note, "orientation": "upright"}, "landscape"),
    ):
        assert hint in mcp.fails("file.export_pdf", **arguments)


@pytest.mark.parametrize("package", ["weasyprint", "markdown"])
def test_without_the_extra_the_error_gives_the_install_command(closed, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    error = closed("file.export_pdf", markdown="x")["error"]
    assert "pip install" in error and "Pango" in error
