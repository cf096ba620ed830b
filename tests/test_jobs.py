"""Ten whole jobs through the real process, within their budgets of calls and bytes."""

import pytest

from jobs import GOALS, JOBS
from rig.process import StdioProcess

pytestmark = pytest.mark.live("runs the real process with a kernel")


@pytest.fixture
def process(world):
    with StdioProcess(world.environment()) as process:
        yield process


@pytest.mark.parametrize(("name", "job"), JOBS, ids=[name for name, _ in JOBS])
def test_a_job_is_done_within_its_goal_of_calls(world, process, name, job):
    job(world, process)
    assert 0 < process.traffic["calls"] <= GOALS[name]


def test_the_ten_jobs_take_at_most_22_calls_and_under_50_kb(world, process):
    for _, job in JOBS:
        job(world, process)
    assert len(JOBS) == 10
    assert process.traffic["calls"] <= sum(GOALS.values()) == 22
    assert process.traffic["bytes"] < 50_000
