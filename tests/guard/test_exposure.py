import os
from pathlib import Path

import pytest

from egressproxy.errors import EgressError, PolicyError
from egressproxy.guard.exposure import policy_warnings, refuse_policy_in_workspace
from egressproxy.policy.load import load
from tests.guard.scratch import put


def test_a_read_only_mode_does_not_hide_that_its_owner_can_rewrite_the_policy(scratch):
    scratch.policy.chmod(0o444)
    (warning,) = policy_warnings([scratch.policy], signed=False)
    assert str(scratch.policy) in warning and "--policy-key" in warning
    assert policy_warnings([scratch.policy], signed=True) == []


def test_only_root_is_warned_about_a_file_of_roots():
    assert bool(policy_warnings([Path("/etc/passwd")], signed=False)) == (os.geteuid() == 0)


def test_an_unsigned_policy_in_the_workspace_is_refused_also_behind_a_link(scratch):
    inside = put(scratch.work / "policy.yaml", "version: 1\n")
    (scratch.root / "outside.yaml").symlink_to(inside)
    (scratch.work / "link.yaml").symlink_to(scratch.policy)
    (scratch.work / "folder").symlink_to(scratch.policy.parent)
    through_folder = scratch.work / "folder" / scratch.policy.name
    for file in (inside, scratch.root / "outside.yaml", scratch.work / "link.yaml", through_folder):
        with pytest.raises(EgressError, match="inside the workspace"):
            refuse_policy_in_workspace([scratch.policy, file], scratch.work, signed=False)
    refuse_policy_in_workspace([scratch.policy], scratch.work, signed=False)
    refuse_policy_in_workspace([inside], scratch.work, signed=True)


@pytest.mark.parametrize(
    ("setting", "fix"),
    [
        ("syntax_error: warn", "block, record, off"),
        ("protected_paths: off", "protected_path"),
        ("commands: {git_discard: off}", "git-discard"),
        ("require_trust: [vendor]", "starts with /"),
        ("trusted: [abc]", "trust list"),
        ("baseline_key: policy.yaml", ".pub"),
    ],
)
def test_a_mistake_in_the_guard_section_names_its_line_and_the_fix(scratch, setting, fix):
    with pytest.raises(PolicyError) as raised:
        load(put(scratch.policy, f"version: 1\nguard:\n  {setting}\n"))
    assert "policy.yaml:3" in str(raised.value) and fix in str(raised.value)
