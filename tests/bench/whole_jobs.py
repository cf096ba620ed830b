"""The calls and bytes that the ten jobs of tests/jobs.py take. Each job checks its own end state."""

from measure import table, verdict

from jobs import GOALS, JOBS
from rig.process import StdioProcess


def run(world):
    rows = []
    for name, job in JOBS:
        with StdioProcess(world.environment()) as process:
            job(world, process)
        calls, size = process.traffic["calls"], process.traffic["bytes"]
        rows.append((name, calls, GOALS[name], size, verdict(calls, GOALS[name])))
    calls, goal, size = (sum(row[at] for row in rows) for at in (1, 2, 3))
    total = (
        "**all ten** (target: under 50,000 bytes)",
        calls,
        goal,
        size,
        verdict(max(calls / goal, size / 49_999), 1),
    )
    return [table("job | calls | target | bytes | result", [*rows, total])]
