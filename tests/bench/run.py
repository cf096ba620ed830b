"""Time the server on a real kernel and print Markdown tables. docs/performance.md gives the method."""

import argparse
import datetime
import importlib
import os
import platform
import re
import sys
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]
PAGE = ROOT / "docs" / "performance.md"
PARTS = {"core": "core", "startup": "startup", "jobs": "whole_jobs", "wide": "wide", "scale": "scale"}


def conditions(world, load, seconds):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"Measured on {datetime.date.today()} in {seconds:.0f} s: {processor[1] if processor else platform.machine()}, "
        f"{os.cpu_count()} cores, {memory:.0f} GiB, Linux, Python {platform.python_version()}, "
        f"SiYuan {world.api('system/version')}. Load average at the start: {load:.1f}."
    )


def publish(part, text):
    start, end = f"<!-- {part} -->", f"<!-- /{part} -->"
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(start)
    PAGE.write_text(f"{before}{start}\n{text}\n{rest[rest.index(end) :]}", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/performance.md")
    parser.add_argument("--full", action="store_true", help="in wide, use every front end on every workspace")
    options = parser.parse_args()
    if not PARTS.keys() >= set(options.parts):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if sys.platform != "linux" or not os.environ.keys() >= {"SIYUAN_KERNEL", "SIYUAN_APP"}:
        parser.error("this needs Linux, SIYUAN_KERNEL and SIYUAN_APP: see docs/performance.md")

    sys.path[1:1] = [str(ROOT), str(ROOT / "tests")]
    from measure import fresh_world

    from rig.kernel import isolate_network

    isolate_network()
    for part in options.parts or PARTS:
        load, started = os.getloadavg()[0], time.monotonic()
        with fresh_world() as world:
            tables = importlib.import_module(PARTS[part]).run(
                world, **({"full": options.full} if part == "wide" else {})
            )
            text = "\n\n".join([*tables, conditions(world, load, time.monotonic() - started)])
        print(f"## {part}\n\n{text}\n", flush=True)
        if options.write:
            publish(part, text)


if __name__ == "__main__":
    main()
