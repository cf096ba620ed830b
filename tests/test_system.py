"""The system and mascot tools."""

import datetime
import json

import pytest

import siyuan_mcp

PURSE = "/temp/siyuan-mcp/mascot.json"


@pytest.fixture
def conf(world):
    """The kernel's settings. Those that tests here change are put back."""
    conf = world.api("system/getConf")["conf"]
    yield conf
    if world.kernel:
        world.kernel.api("system/setNetworkProxy", **conf["system"]["networkProxy"])
        world.kernel.api("sync/setSyncEnable", enabled=conf["sync"]["enabled"])
        world.kernel.api("sync/setSyncProvider", provider=conf["sync"]["provider"])
        world.kernel.api("sync/setSyncProviderWebDAV", webdav=conf["sync"]["webdav"])


def test_overview_shows_what_is_visible_in_one_call(world):
    world.note("/工作/计划/一月", "#项目# #项目/甲#\n\n#项目#")
    world.note("/Archive/Old")
    world.note("/Diary/Zebra", "#zebra#")
    world.api("notebook/closeNotebook", notebook=world.notebook("Shut"))
    world.api("riff/createRiffDeck", name="Verbs")
    world.server()("av.create", path="/工作/计划", name="Papers", columns=[{"name": "Title", "type": "text"}])
    reply = world.server(SIYUAN_PERMISSIONS="Diary=none,Archive=r").succeeds("system.overview")
    assert {row["name"]: (row["level"], row["notes"], row["top"]) for row in reply.data["notebooks"]} == {
        "工作": ("rwd", 2, ["计划 (1)"]),
        "Archive": ("r", 1, ["Old"]),
        "Shut": ("rwd", "closed", []),
    }
    assert reply.data["tags"] == ["项目 (2)", "项目/甲 (1)"]
    assert "Papers" in reply.text and "Verbs" in reply.text and "工作" in reply.text
    assert "zebra" not in reply.text.lower() and "Diary" not in reply.text


def test_version_time_boot_progress_and_changelog_are_the_kernels(world, mcp):
    assert mcp("system.get_version") == {"version": world.api("system/version"), "server": siyuan_mcp.__version__}
    assert mcp("system.boot_progress")["progress"] == world.api("system/bootProgress")["progress"]
    before, now, after = (
        world.api("system/currentTime"),
        mcp("system.get_current_time"),
        world.api("system/currentTime"),
    )
    assert before <= now["currentTime"] <= after
    assert datetime.datetime.fromisoformat(now["iso"]).timestamp() == now["currentTime"] // 1000
    world.api("system/getChangelog")  # news is told only once
    assert mcp("system.changelog") == {"show": world.api("system/getChangelog")["show"], "text": ""}


def test_workspace_info_is_off_until_the_operator_enables_it(world, mcp):
    assert "SIYUAN_ENABLE" in mcp.fails("system.workspace_info")
    enabled = world.server(SIYUAN_ENABLE="system.workspace_info")
    assert enabled("system.workspace_info") == world.api("system/getWorkspaceInfo")


def test_conf_gives_a_summary_first_and_parts_by_key(conf, mcp):
    summary = mcp("system.conf")["conf"]
    assert (summary["lang"], summary["editor"]) == (conf["lang"], "…")
    for key in ("editor.fontSize", "conf.editor.fontSize"):
        assert mcp("system.conf", mode="get", keyPath=key)["conf"] == conf["editor"]["fontSize"]
    editor = mcp("system.conf", mode="get", keyPath="editor", maxDepth=1, maxItems=500)["conf"]
    assert (editor["readOnly"], editor["markdown"]) == (conf["editor"]["readOnly"], "…")
    assert "Sections" in mcp.fails("system.conf", mode="get", keyPath="editor.fontSize.more")


def test_conf_and_network_hold_no_secret(world, conf, mcp):
    webdav = {**conf["sync"]["webdav"], "endpoint": "http://127.0.0.1:9/", "username": "zebra", "password": "zebra"}
    world.api("sync/setSyncProviderWebDAV", webdav=webdav)
    world.api("system/setNetworkProxy", scheme="http", host="zebra:ze@bra@127.0.0.1", port="9")
    assert "zebra" in json.dumps(world.api("system/getConf")["conf"]["sync"])
    assert mcp("system.network") == {"proxy": {"scheme": "http", "host": "127.0.0.1", "port": "9"}}
    everything = json.dumps(mcp("system.conf", mode="get", maxDepth=99))
    assert "fontSize" in everything and "zebra" not in everything and conf["api"]["token"] not in everything
    for key in ("api", "api.token", "repo.key", "ai", "accessAuthCode", "sync.webdav.password", "system"):
        assert "may be shown" in mcp.fails("system.conf", mode="get", keyPath=key)


def test_fonts_come_as_a_summary_in_pages_or_by_name(world, mcp):
    families = list(dict.fromkeys(font["family"] for font in world.api("system/getSysFonts")))
    summary = mcp("system.sys_fonts")
    assert (summary["total"], summary["fonts"]) == (len(families), families[:10])
    assert mcp("system.sys_fonts", mode="list", offset=1, limit=2)["fonts"] == families[1:3]
    assert families[-1] in mcp("system.sys_fonts", mode="list", query=families[-1].upper())["fonts"]


def test_the_kernel_accepts_messages_and_an_empty_one_is_refused(mcp):
    for action, endpoint in (("system.push_msg", "pushMsg"), ("system.push_err_msg", "pushErrMsg")):
        assert "no text" in mcp.fails(action, msg=" ")
        mcp(action, msg="preview", dryRun=True)
        assert mcp(action, msg="完成 <b>", timeout=1000)["id"]
        assert mcp.endpoints.count(f"notification/{endpoint}") == 1


def test_sync_says_so_when_there_is_none(mcp):
    assert "no sync" in mcp.fails("system.sync")
    assert "sync/performSync" not in mcp.endpoints


def test_a_sync_that_siyuan_declines_for_want_of_an_account_is_no_success(world, conf, mcp):
    local_folder = 4
    world.api("sync/setSyncProvider", provider=local_folder)
    world.api("sync/setSyncEnable", enabled=True)
    error = mcp.fails("system.sync")
    assert world.api("sync/getSyncInfo")["synced"] == conf["sync"]["synced"]
    assert "account" in error


def test_each_successful_call_earns_a_coin_and_a_read_saves_nothing(world, mcp):
    mcp("system.get_version")
    mcp("fs.ls", path="/")
    mcp.fails("fs.read", path="/Absent/Note")
    assert world.file(PURSE) is None
    assert mcp("mascot.get_balance") == {"balance": 2, "totalEarned": 2}
    assert json.loads(world.file(PURSE))["balance"] == 2
    mcp.service.close()
    assert world.server()("mascot.get_balance") == {"balance": 3, "totalEarned": 3}


def test_buying_spends_coins_that_the_mascot_has(world, mcp):
    items = mcp("mascot.shop")["items"]
    assert len(items) == 7
    assert {"id": "milk", "label": "Milk", "cost": 3, "type": "drink", "emoji": "🥛"} in items
    assert "costs 3 coins" in mcp.fails("mascot.buy", item_id="milk")
    assert "cat-food" in mcp.fails("mascot.buy", item_id="caviar")
    for _ in range(3):
        mcp("system.get_version")
    bought = mcp("mascot.buy", item_id="milk")
    assert (bought["bought"], bought["balance"], bought["totalEarned"]) == ("🥛 Milk", 1, 4)
    assert json.loads(world.file(PURSE)) == {"format": 1, "balance": 1, "totalEarned": 4}


@pytest.mark.parametrize("content", [b'{"format": 2}', b'{"format": 1}', b"[1]"], ids=["newer", "bare", "list"])
def test_an_unreadable_purse_is_left_alone_and_fails_no_write(world, mcp, content):
    note = world.note("/NB/A", "one")
    world.put_file(PURSE, content)
    mcp("system.get_version")
    mcp("fs.append", path="/NB/A", markdown="two")
    assert world.texts(note) == ["one", "two"]
    assert "mascot" in mcp.fails("mascot.get_balance")
    assert world.file(PURSE) == content
