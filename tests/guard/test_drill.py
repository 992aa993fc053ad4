import json

import pytest

from egressproxy.workflows.drill import CONTROLS
from tests.guard.scratch import put


def failed_rows(scratch, *arguments):
    done = scratch.cli("drill", "--json", *arguments)
    assert done.stdout, done.stderr
    rows = json.loads(done.stdout)["rows"]
    failed = [row["row"] for row in rows if not row["passed"]]
    assert [row["row"] for row in rows] == list(CONTROLS)
    assert done.returncode == bool(failed)
    return failed


def test_the_drill_passes_and_touches_nothing_of_the_users(scratch):
    before = sorted(scratch.root.rglob("*"))
    done = scratch.cli("drill")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" pass ") == 5 and "Time to contain: " in done.stdout
    assert sorted(scratch.root.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize(("row", "control"), [(row, one) for row, controls in CONTROLS.items() for one in controls])
def test_switching_off_one_control_fails_exactly_its_row(scratch, row, control):
    assert failed_rows(scratch, "--without", control) == [row]


@pytest.mark.slow
def test_the_drill_shows_what_the_users_own_policy_lets_through(scratch):
    put(scratch.policy, "version: 1\nguard: {protected_path: record}\n")
    assert failed_rows(scratch) == ["layering"]
