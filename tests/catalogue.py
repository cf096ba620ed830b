"""Write docs/tools.md from the action table and the recordings: python tests/catalogue.py"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from rig import tape  # noqa: E402
from siyuan_mcp import ACTIONS, FLAT_TOOLS, REQUIRED, TOOLS, flat_params  # noqa: E402

PAGE = ROOT / "docs" / "tools.md"
SHARED = {
    "Read notes, databases, notebook settings and levels": ("file/getFile", "file/readDir"),
    "Resolve addresses": (
        "block/checkBlocksExist",
        "filetree/getHPathByID",
        "filetree/getIDsByHPath",
        "filetree/getPathByID",
    ),
    "Bring the index up to date": ("sqlite/flushTransaction",),
    "Keep the journal, and write other workspace files": ("file/putFile", "file/removeFile"),
}
INTRODUCTION = """\
# Tools

<!-- Written by tests/catalogue.py. Change the handlers' signatures and docstrings, not this page. -->

{actions} actions in {tools} tools, and {flat} [flat tools](#flat-tools). `?` marks an optional argument. An action that
names no level is a read, and needs `r`. Every tool also has the action `help`, and `cursor` continues a result that was
cut. See also [addresses](editing.md#addresses) and [permissions](permissions.md).

*Kernel* lists the endpoints under `/api/` that an action called in the recorded tests. It leaves out those that any
call may use:

| To | Endpoints |
|---|---|"""


def recorded_endpoints():
    """By action, for those that succeeded in a recorded test."""
    found = {}
    for path in tape.FOLDER.glob("*.json.xz"):
        for recording in tape.load(path.name.removesuffix(".json.xz")).values():
            for name, endpoints in recording["actions"]:
                found.setdefault(name, set()).update(endpoints)
    return found


def codes(names):
    return ", ".join(f"`{name}`" for name in names)


def prose(text):
    return re.sub(r"[\\*<$]", r"\\\g<0>", text)


def link(action):
    return f"[`{action.name}`](#{action.name.replace('.', '')})"


def kernel_line(endpoints):
    if endpoints is None:
        return "Kernel: no successful run is recorded."
    own = sorted(endpoints.difference(*SHARED.values()))
    return f"Kernel: {codes(own) or ('only the shared endpoints' if endpoints else 'none')}."


def action_section(action, endpoints):
    signature, *lines, example = action.help().split("\n")
    arguments = [line for line in lines if line.startswith("- ")]
    start = lines.index(arguments[0]) if arguments else len(lines)
    remarks = lines[start + len(arguments) :]
    remarks += ["It is confirmed under `SIYUAN_CONFIRM=all`."] * (action.risk == "ask")
    remarks += ["It is off unless `SIYUAN_ENABLE` names it."] * action.off
    return [
        f"### {action.name}",
        f"`{signature}`",
        prose("\n".join(lines[:start])),
        prose("\n".join(re.sub(r"^- (\w+)", r"- `\1`", line) for line in arguments)),
        prose("\n".join(remarks)),
        f"Example: `{example.removeprefix('Example: ')}`",
        kernel_line(endpoints),
    ]


def flat_row(name, flat):
    action = ACTIONS[flat.action]
    options = {option.name for option in action.options}
    arguments = [
        param.name + ("" if param.default is REQUIRED else "?" if param.default is None else f"={param.default}")
        for param, _ in flat_params(flat)
        if param.name not in options
    ]
    fields = codes(spec.partition(":")[0] for spec in flat.result.split())
    result = f"A list of {fields}" if fields and flat.rows else fields or f"The bare {flat.rows}"
    return f"| `siyuan_{name}({', '.join(arguments)})` | {link(action)} | {result} |"


def catalogue():
    endpoints = recorded_endpoints()
    head = INTRODUCTION.format(actions=len(ACTIONS), tools=len(TOOLS), flat=len(FLAT_TOOLS))
    parts = [
        "\n".join([head, *(f"| {purpose} | {codes(names)} |" for purpose, names in SHARED.items())]),
        "\n".join(["| Tool | For |", "|---|---|", *(f"| [`{tool}`](#{tool}) | {TOOLS[tool]} |" for tool in TOOLS)]),
    ]
    for tool in TOOLS:
        actions = [action for action in ACTIONS.values() if action.tool == tool]
        parts += [f"## {tool}", ", ".join(map(link, actions))]
        parts += [part for action in actions for part in action_section(action, endpoints.get(action.name))]
    parts += [
        "## Flat tools",
        "`SIYUAN_TOOLS=flat` lists these instead. Each runs one action. "
        "Writes also take `dry_run`, `plan` and `idempotency_key`.",
        "\n".join(["| Tool | Action | Result |", "|---|---|---|", *(flat_row(*each) for each in FLAT_TOOLS.items())]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_bytes(catalogue().encode())
