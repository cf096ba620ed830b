"""The action table, what derives from it, and the file's layers."""

import ast
import json
import os
import re
from pathlib import Path

import jsonschema
import pytest

import siyuan_mcp
from rig import tape
from siyuan_mcp import ACTIONS, FLAT_TOOLS

SOURCE = Path(siyuan_mcp.__file__).read_text(encoding="utf-8")
ALL_ON = ",".join(name for name, action in ACTIONS.items() if action.off)


def tools(**settings):
    return siyuan_mcp.Protocol(siyuan_mcp.Service(siyuan_mcp.Settings(settings))).tools


def test_a_layer_uses_only_those_above_it():
    starts = [SOURCE.count("\n", 0, banner.start()) for banner in re.finditer(r"(?m)^# Layer \d:", SOURCE)]
    assert len(starts) == 9
    statements = [(sum(node.lineno > start for start in starts), node) for node in ast.parse(SOURCE).body]
    homes = {}
    for layer, node in statements:
        targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
        names = [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
        for name in [node.name] if hasattr(node, "name") else names:
            assert name not in homes, f"{name} is defined twice"
            homes[name] = layer
    for layer, node in statements:
        inside = list(ast.walk(node))
        local = {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        local |= {each.arg for each in inside if isinstance(each, ast.arg)} | {
            getattr(each, "name", "") for each in inside
        }
        used = {each.id for each in inside if isinstance(each, ast.Name)} - local
        assert not [name for name in used if homes.get(name, 0) > layer], node.lineno


def test_the_tool_list_and_instructions_fit_their_budget():
    listing = tools(SIYUAN_ENABLE=ALL_ON)
    assert len(siyuan_mcp.encode_message({"tools": listing, "instructions": siyuan_mcp.INSTRUCTIONS})) < 20_000
    assert listing[0]["name"] == "fs"
    assert len(siyuan_mcp.INSTRUCTIONS) < 2_000


def lint(schema):
    assert set(schema) <= {"type", "properties", "items", "enum", "required"}
    assert isinstance(schema["type"], str)
    assert ("items" in schema, "properties" in schema) == (schema["type"] == "array", schema["type"] == "object")
    assert all(isinstance(value, str) for value in schema.get("enum", ()))
    for inner in [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]:
        lint(inner)


@pytest.mark.parametrize("style", ["grouped", "flat"])
def test_the_schemas_suit_every_known_client_and_match_their_snapshot(style):
    listing = tools(SIYUAN_TOOLS=style, SIYUAN_ENABLE=ALL_ON)
    for tool in listing:
        assert re.fullmatch(r"[a-z0-9_]{1,30}", tool["name"])
        assert len(tool["description"]) < 1_000
        assert len(json.dumps(tool["inputSchema"])) < 4_000
        assert {"readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"} <= set(tool["annotations"])
        lint(tool["inputSchema"])
    snapshot = Path(__file__).parent / "snapshots" / f"{style}.jsonl"
    text = "".join(json.dumps(tool, ensure_ascii=False) + "\n" for tool in listing)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text, encoding="utf-8")
    assert snapshot.read_text(encoding="utf-8") == text, "If this change is meant, run with UPDATE_SNAPSHOTS=1."


def test_an_argument_has_one_type_throughout_a_tool():
    types = {}
    for action in ACTIONS.values():
        for param in action.accepted:
            schema = siyuan_mcp.schema_of(param.type, brief=True)
            assert types.setdefault((action.tool, siyuan_mcp.name_key(param.name)), schema) == schema, (
                action.name,
                param,
            )


@pytest.mark.parametrize("name", ACTIONS)
def test_the_example_in_help_validates(name):
    action = ACTIONS[name]
    example = json.loads(action.help().rpartition("Example: ")[2])
    schema = next(tool["inputSchema"] for tool in tools(SIYUAN_ENABLE=ALL_ON) if tool["name"] == action.tool)
    jsonschema.validate(example, schema)
    assert set(map(siyuan_mcp.name_key, example)) <= set(map(siyuan_mcp.name_key, schema["properties"]))
    assert action.bind({key: value for key, value in example.items() if key != "action"}) is not None
    assert action.summary


def test_every_call_that_a_message_suggests_exists():
    strings = (
        node.value
        for node in ast.walk(ast.parse(SOURCE))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    pattern = rf"(?<![\w/.-])({'|'.join(siyuan_mcp.TOOLS)}) ([a-z]+_[a-z_]+)\b"
    suggested = {f"{tool}.{verb}" for text in strings for tool, verb in re.findall(pattern, text)}
    assert len(suggested) > 10
    assert suggested <= set(ACTIONS)


def test_every_action_and_flat_tool_has_succeeded_on_a_real_kernel():
    """Only the tests that check an action's effect count, so the sweeps do not."""
    modules = [path.name.partition(".")[0] for path in tape.FOLDER.glob("*.json.xz") if "sweeps" not in path.name]
    ran = {name for module in modules for test in tape.load(module).values() for name, _ in test["actions"]}
    wanted = {*ACTIONS, *(f"siyuan_{name}" for name in FLAT_TOOLS)}
    assert len(FLAT_TOOLS) == 40
    assert wanted - ran == {"system.sync"}  # it needs a paid account; its refusals are tested
