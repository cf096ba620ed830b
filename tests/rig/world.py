"""What a test works with: servers in this process, and the raw kernel API to check them by."""

import json
import re

import siyuan_mcp
from rig.kernel import GUIDES

ID = r"\d{14}-[a-z0-9]{7}"


def handle(text, name):
    """The value of `name=` in a result."""
    return re.search(rf"\b{name}=(\S+)", text)[1]


class Server:
    """One server, as one process would be. `endpoints` lists its kernel calls."""

    def __init__(self, world, environment):
        self.world = world
        self.service = siyuan_mcp.Service(siyuan_mcp.Settings(environment))
        self.protocol = siyuan_mcp.Protocol(self.service)
        self.session = siyuan_mcp.Session("stdio")
        self.endpoints = []
        exchange, call = self.service.kernel.exchange, self.service.call

        def taped(path, body, kind, patient):
            self.endpoints.append(path.removeprefix("/api/") if body is not None else "GET /assets")
            return world.tape.exchange(path, body, lambda: exchange(path, body, kind, patient))

        def noted(name, arguments, caller):
            start = len(self.endpoints)
            reply = call(name, arguments, caller)
            if not reply.failed and not {"dryRun", "postponed"} & reply.data.keys():
                world.tape.note_action(name, self.endpoints[start:])
            return reply

        self.service.kernel.exchange, self.service.call = taped, noted

    def reply(self, action, /, caller=None, **arguments):
        return self.service.call(action, arguments, caller or siyuan_mcp.Caller("stdio"))

    def succeeds(self, action, /, **arguments):
        reply = self.reply(action, **arguments)
        assert not reply.failed, reply.text
        return reply

    def __call__(self, action, /, **arguments):
        """The data of a call that must succeed."""
        return self.succeeds(action, **arguments).data

    def text(self, action, /, **arguments):
        """What a model reads after a call that must succeed."""
        return self.succeeds(action, **arguments).text

    def fails(self, action, /, **arguments):
        """What a model reads after a call that must fail."""
        reply = self.reply(action, **arguments)
        assert reply.failed, reply.text
        assert "Internal error" not in reply.text, self.service.recent[-1]["error"]
        return reply.text

    def confirmed(self, action, /, **arguments):
        """A risky call: it must stop at a plan, which then carries it out."""
        return self(action, plan=handle(self.fails(action, **arguments), "plan"))

    def rpc(self, method, params=None):
        """The whole JSON-RPC reply, as it would come off the wire."""
        message = {"jsonrpc": "2.0", "id": 1, "method": method, **({} if params is None else {"params": params})}
        return json.loads(siyuan_mcp.encode_message(self.protocol.handle(message, self.session)[0]))

    def tool(self, name, /, **arguments):
        """The result of tools/call."""
        result = self.rpc("tools/call", {"name": name, "arguments": arguments})["result"]
        if self.service.settings.flat and not result.get("isError"):
            self.world.tape.note_action(f"siyuan_{name.removeprefix('siyuan_')}", [])
        return result


class World:
    """An empty workspace. `kernel` is None in a replay."""

    def __init__(self, tape, kernel):
        self.tape, self.kernel = tape, kernel
        self.notebooks = {}
        self.wait = tape.pause
        self.servers = []

    def environment(self, **settings):
        url, token = (self.kernel.url, self.kernel.token) if self.kernel else ("http://127.0.0.1:9", "replayed")
        return {"SIYUAN_URL": url, "SIYUAN_TOKEN": token, "SIYUAN_LOG_LEVEL": "error", **settings}

    def server(self, **settings):
        self.servers.append(Server(self, self.environment(**settings)))
        return self.servers[-1]

    def post(self, endpoint, body, kind="application/json"):
        path = f"/api/{endpoint}"
        return self.tape.exchange(path, body, lambda: self.kernel.post(path, body, kind))

    def api(self, endpoint, /, **arguments):
        reply = json.loads(self.post(endpoint, json.dumps(arguments).encode())[1])
        assert reply["code"] == 0, reply
        return reply["data"]

    def file(self, path):
        status, content = self.post("file/getFile", json.dumps({"path": path}).encode())
        return content if status == 200 else None

    def put_file(self, path, content):
        part = b"--rig\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
        body = part % (b'"path"', path.encode()) + part % (b'"file"; filename="f"', content) + b"--rig--\r\n"
        assert json.loads(self.post("file/putFile", body, "multipart/form-data; boundary=rig")[1])["code"] == 0

    def files(self, folder):
        """Every file below a workspace folder."""
        entries = json.loads(self.post("file/readDir", json.dumps({"path": folder}).encode())[1])["data"] or []
        paths = [(f"{folder}/{entry['name']}", entry["isDir"]) for entry in entries]
        return [file for path, is_folder in paths for file in (self.files(path) if is_folder else [path])]

    def sql(self, statement):
        self.await_indexing()
        self.api("sqlite/flushTransaction")
        return self.api("query/sql", stmt=statement) or []

    def await_indexing(self):
        while b'"indexing"' in self.post("filetree/getHPathByID", b'{"id":"19700101000000-0000001"}')[1]:
            self.wait(0.1)

    def notebook(self, name):
        """The ID of a notebook, which is made if the test has not asked for it before."""
        if name not in self.notebooks:
            self.notebooks[name] = self.api("notebook/createNotebook", name=name)["notebook"]["id"]
            self.await_indexing()  # a note made sooner is indexed twice
        return self.notebooks[name]

    def note(self, path, markdown="", **more):
        """Make a note with the kernel's own parser, and return its ID."""
        _, name, hpath = path.split("/", 2)
        arguments = {"notebook": self.notebook(name), "path": f"/{hpath}", "markdown": markdown}
        return self.api("filetree/createDocWithMd", **arguments, **more)

    def ids(self, path):
        _, name, hpath = path.split("/", 2)
        return self.api("filetree/getIDsByHPath", notebook=self.notebook(name), path=f"/{hpath}")

    def id(self, path):
        (id,) = self.ids(path)
        return id

    def blocks(self, id):
        """The child blocks of a block, or of the note at a path."""
        return self.api("block/getChildBlocks", id=self.id(id) if id.startswith("/") else id)

    def texts(self, id):
        return [block.get("markdown", "") for block in self.blocks(id)]

    def attrs(self, id):
        return self.api("attr/getBlockAttrs", id=id)

    def kramdown(self, id):
        """A block with every ID, attribute and mark, less times and zero-width marks."""
        text = self.api("block/getBlockKramdown", id=id, mode="textmark")["kramdown"].replace("\u200b", "")

        def in_order(match):
            pairs = re.findall(r'[\w-]+="[^"]*"', match[0])
            return (
                "{: " + " ".join(sorted(pair for pair in pairs if not pair.startswith(("updated=", "av-names=")))) + "}"
            )

        return re.sub(r"\{: [^}]*\}", in_order, text)

    def titles(self, path):
        """The notes directly in a place, in the app's order."""
        name, _, hpath = path[1:].partition("/")
        folder = self.api("filetree/getPathByID", id=self.id(path))["path"] if hpath else "/"
        listing = self.api("filetree/listDocsByPath", notebook=self.notebook(name), path=folder, maxListCount=0)
        return [file["name"] for file in listing["files"]]

    def data_files(self):
        """The bytes of every note, asset, template, database and deck."""
        paths = (path for path in self.files("/data") if not path.startswith(("/data/.siyuan", "/data/storage/siyuan")))
        wanted = r"\.sy$|/\.siyuan/|^/data/(assets|templates|storage/riff)/|/storage/av/.*json$"
        return {path: self.file(path) for path in paths if re.search(wanted, path)}

    def state(self):
        """What undo must bring back: each note's place, order, IDs, attributes and text, and each database's rows."""
        state = {}

        def visit(box, path, where):
            files = self.api("filetree/listDocsByPath", notebook=box, path=path, maxListCount=0)["files"]
            state[where] = [file["name"] for file in files]
            for file in files:
                state[f"{box}{file['path']}"] = self.kramdown(file["id"])
                if file["subFileCount"]:
                    visit(box, file["path"], f"{where}/{file['name']}")

        for notebook in self.api("notebook/lsNotebooks")["notebooks"]:
            state[notebook["id"]] = self.api("notebook/getNotebookConf", notebook=notebook["id"])["conf"]
            if not notebook["closed"]:
                visit(notebook["id"], "/", notebook["name"])
        for id in sorted(set(re.findall(rf"data-av-id=\W*({ID})", json.dumps(state)))):
            state[id] = self.table(id)
        return state

    def table(self, database):
        """A database's rows as the kernel renders them: row ID, bound block and cells by column name."""
        arguments = {"createIfNotExist": False, "targetItemID": "-", "pageSize": 100_000}
        view = self.api("av/renderAttributeView", id=database, **arguments)["view"]
        names = {column["id"]: column["name"] for column in view.get("columns") or view["fields"]}
        rows = {}
        for part in (view, *(view.get("groups") or ())):
            for item in part.get("rows") or part.get("cards") or ():
                row = rows.setdefault(item["id"], {"$id": item["id"]})
                for value in (cell["value"] for cell in item.get("cells") or item["values"]):
                    row[names[value["keyID"]]] = plain_cell(value)
                    if value["type"] == "block" and not value.get("isDetached"):
                        row["$note"] = value["block"]["id"]
        return list(rows.values())

    def open_guide(self, language):
        """Open a user guide, wait until it is indexed, and return its notes' IDs. For live tests only."""
        box = GUIDES[language]
        self.api("notebook/openNotebook", notebook=box)
        notes = {path.rpartition("/")[2][:-3] for path in self.files(f"/data/{box}") if path.endswith(".sy")} - {box}
        while notes - {
            row["id"] for row in self.sql(f"SELECT id FROM blocks WHERE type='d' AND box='{box}' LIMIT 999")
        }:
            self.wait(0.2)
        self.wait(1)
        return sorted(notes)


def plain_cell(value):
    """A rendered cell's stored value, with None for empty."""
    kind = value["type"]
    inner = value.get("mSelect" if kind == "select" else kind)
    if not inner or kind in ("created", "updated", "lineNumber"):
        return None
    if isinstance(inner, list):
        return [item["content"] for item in inner]
    if kind in ("number", "date"):
        return inner["content"] if inner["isNotEmpty"] else None
    if kind == "rollup":
        return [plain_cell(item) for item in inner.get("contents") or ()] or None
    return inner.get({"checkbox": "checked", "relation": "blockIDs"}.get(kind, "content")) or None
