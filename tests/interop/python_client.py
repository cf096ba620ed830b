"""The official Python client, on a workspace that holds /NB/Keep, with the text "one", and /NB/Drop."""

import asyncio
import contextlib
import re
import sys

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from rig.process import SCRIPT
from rig.wire import KEY, LEGACY, MODERN, YES


def check(target, mode, edits=True):
    """`target` is the settings of a stdio server, or a URL. `mode` is legacy, auto or the modern revision."""
    asyncio.run(asyncio.wait_for(session(target, mode, edits), 120))


async def session(target, mode, edits):
    questions, on_http = [], isinstance(target, str)

    async def agree(context, question):
        questions.append(question.message)
        return types.ElicitResult(**YES)

    async def fs(action, **arguments):
        return (await client.call_tool("fs", {"action": action, **arguments})).content[0].text

    async with contextlib.AsyncExitStack() as stack:
        if on_http:
            web = httpx2.AsyncClient(headers={"Authorization": f"Bearer {KEY}"}, trust_env=False, timeout=60)
            server = streamable_http_client(target, http_client=await stack.enter_async_context(web))
        else:
            server = StdioServerParameters(command=sys.executable, args=[str(SCRIPT)], env=target)
        client = await stack.enter_async_context(Client(server, mode=mode, elicitation_callback=agree))
        assert client.protocol_version == (LEGACY[-1] if mode == "legacy" else MODERN)
        assert (await client.list_tools()).tools[0].name == "fs"
        assert (await client.call_tool("fs", {"action": "read", "path": "/不在"})).is_error
        assert "root_id" in (await client.read_resource("siyuan://schema")).contents[0].text
        assert "日记" in (await client.get_prompt("daily_review", {"notebook": "日记"})).messages[0].content.text
        if edits:
            assert "undo=" in await fs("replace", path="/NB/Keep", old="one", new="二")
            assert "二" in (await client.read_resource("siyuan://note/NB/Keep")).contents[0].text
            removal = await fs("rm", path="/NB/Drop")
            if on_http and mode == "legacy":  # there is no session to ask through
                await fs("rm", plan=re.search(r"plan=(\S+)", removal)[1])
            else:
                assert len(questions) == 1
