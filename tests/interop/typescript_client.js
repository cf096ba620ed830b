// The official TypeScript client, on a workspace that holds /NB/Keep, with the text "one", and /NB/Drop.
// Standard input gives {url, key} or {command, args, env}, with mode (legacy, auto or a revision), version and edits.
import assert from "node:assert/strict";
import { json } from "node:stream/consumers";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { url, key, mode, version, edits, ...server } = await json(process.stdin);
const negotiation = mode === "legacy" ? {} : { versionNegotiation: { mode: mode === "auto" ? mode : { pin: mode } } };
const client = new Client({ name: "interop", version: "1" }, { capabilities: { elicitation: {} }, ...negotiation });
const fs = async (action, rest) => (await client.callTool({ name: "fs", arguments: { action, ...rest } })).content[0].text;
let questions = 0;
client.setRequestHandler("elicitation/create", async () => {
  questions += 1;
  return { action: "accept", content: { ok: true } };
});

await client.connect(
  url
    ? new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers: { Authorization: `Bearer ${key}` } } })
    : new StdioClientTransport(server),
);
try {
  assert.equal(client.getNegotiatedProtocolVersion(), version);
  assert.equal((await client.listTools()).tools[0].name, "fs");
  assert.ok((await client.callTool({ name: "fs", arguments: { action: "read", path: "/不在" } })).isError);
  assert.match((await client.readResource({ uri: "siyuan://schema" })).contents[0].text, /root_id/);
  const prompt = await client.getPrompt({ name: "daily_review", arguments: { notebook: "日记" } });
  assert.match(prompt.messages[0].content.text, /日记/);
  if (edits) {
    assert.match(await fs("replace", { path: "/NB/Keep", old: "one", new: "二" }), /undo=/);
    assert.match((await client.readResource({ uri: "siyuan://note/NB/Keep" })).contents[0].text, /二/);
    const removal = await fs("rm", { path: "/NB/Drop" });
    if (url && mode === "legacy") {
      await fs("rm", { plan: removal.match(/plan=(\S+)/)[1] }); // there is no session to ask through
    } else {
      assert.equal(questions, 1);
    }
  }
} finally {
  await client.close();
}
