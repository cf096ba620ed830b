"""The manual says what the code does."""

import re
import shlex

import pytest

import siyuan_mcp
from catalogue import PAGE, ROOT, catalogue
from siyuan_mcp import ACTIONS, MIB, TOOLS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = r"(?ms)^```(\w*)\n(.*?)^```"


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def row_with(page, text):
    return next((line for line in read(page).split("\n") if line.startswith("|") and text in line), "")


def links(page):
    """Each link within the repository, as a file and an anchor."""
    text = re.sub(r"`[^`\n]*`", "", re.sub(FENCED, "", read(page)))
    targets = (target.partition("#") for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(FENCED, "", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """The words of each example that runs an action."""
    shell = "".join(code for language, code in re.findall(FENCED, read(page)) if language in ("sh", "console"))
    pattern = rf"(?:siyuan-mcp|siyuan_mcp\.py) ((?:{'|'.join(TOOLS)}) (?:'[^']*'|\\\n|[^'\n<])*)"
    return [shlex.split(found.replace("\\\n", ""), comments=True) for found in re.findall(pattern, shell)]


def test_the_catalogue_is_current():
    assert read(PAGE) == catalogue(), "Run python tests/catalogue.py"


def test_the_settings_page_lists_exactly_what_the_code_reads():
    in_code = re.findall(
        r'\b(?:text|number|choice|secret|items|environment\.get)\(\s*"([A-Z_]+)"', read("siyuan_mcp.py")
    )
    assert {"SIYUAN_URL", "PORT"} <= set(in_code)
    assert set(re.findall(r"(?m)^\| `([A-Z_]+)` \|", read("docs/settings.md"))) == set(in_code)


def test_the_settings_page_gives_the_defaults():
    defaults = re.findall(r'\b(?:number|choice)\(\s*"([A-Z_]+)", "?([\w.]+)', read("siyuan_mcp.py"))
    assert defaults
    for name, default in defaults:
        assert row_with("docs/settings.md", f"| `{name}` |").split("|")[2].strip(" `") == default, name


def test_the_limits_page_gives_every_named_cap():
    classes = [each for each in vars(siyuan_mcp).values() if isinstance(each, type)]
    owners = {"": siyuan_mcp, **{f"{each.__name__}.": each for each in classes if each.__module__ == "siyuan_mcp"}}
    for prefix, owner in owners.items():
        for name, value in vars(owner).items():
            if name.startswith("MAX_"):
                spellings = {f"{value:,}", f"{value / 1024:g} KiB", f"{value / MIB:g} MiB"}
                cells = row_with("docs/limits.md", f"`{prefix}{name}`").split(" | ")
                assert spellings.intersection(cells), prefix + name


@pytest.mark.parametrize(("risk", "row"), [("confirm", "| `risky`"), ("ask", "| `all`")])
def test_the_permissions_page_lists_what_is_confirmed(risk, row):
    listed = set(re.findall(r"`(\w+\.\w+)`(?! with)", row_with("docs/permissions.md", row)))
    assert listed == {name for name, action in ACTIONS.items() if action.risk == risk}


def test_every_action_that_a_page_names_exists():
    named = {name for page in PAGES for name in re.findall(rf"`((?:{'|'.join(TOOLS)})\.\w+)`", read(page))}
    assert named <= set(ACTIONS)


def test_every_example_command_has_valid_arguments(monkeypatch):
    monkeypatch.setattr(siyuan_mcp, "read_text", lambda path: "text")
    examples = [words for page in PAGES for words in commands(page) if words[-1] != "--help"]
    assert examples
    for tool, verb, *flags in examples:
        action = ACTIONS[f"{tool}.{verb}"]
        arguments = siyuan_mcp.command_arguments(action, flags)
        action.bind({name: value for name, value in arguments.items() if name not in ("json", "yes", "dryrun")})


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in links(page):
            assert target.exists(), (page.name, target.name)
            assert not anchor or anchor in anchors(target), (page.name, anchor)


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_ci_runs_the_readmes_test_command():
    (command,) = (code.strip() for _, code in re.findall(FENCED, read("README.md")) if "pytest" in code)
    assert command in read(".ci/run")
