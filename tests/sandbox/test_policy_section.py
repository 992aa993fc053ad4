from pathlib import Path

import pytest

from egressproxy.errors import PolicyError
from egressproxy.policy.load import load
from egressproxy.policy.sections.isolate import expand


def isolate(tmp_path, text):
    (tmp_path / "policy.yaml").write_text(f"version: 1\nisolate:\n  {text}\n")
    return load(tmp_path / "policy.yaml").isolate


def test_paths_expand_for_whoever_launches(tmp_path):
    entries = isolate(tmp_path, 'read: ["~", ~/data, build/out, /srv/x, $SET/a, "${SET}b", $UNSET/c]').read
    paths = expand(entries, project=Path("/p"), home=Path("/h"), env={"SET": "/s"})
    assert list(map(str, paths)) == ["/h", "/h/data", "/p/build/out", "/srv/x", "/s/a", "/sb"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hide: [~/.ssh/id_*]", "wildcard"),
        ("write: [/]", "undo the sandbox"),
        ("read: [/proc/1/root]", "undo the sandbox"),
        ("read: [~bob/x]", "another user"),
        ("writable: [x]", "did you mean 'write'"),
    ],
)
def test_an_entry_that_would_not_do_what_it_says_is_an_error_with_its_line(tmp_path, text, message):
    with pytest.raises(PolicyError, match=message) as caught:
        isolate(tmp_path, text)
    assert "policy.yaml:3" in str(caught.value)
