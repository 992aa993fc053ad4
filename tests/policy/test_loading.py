import os

import pytest

from egressproxy.errors import PolicyError
from egressproxy.policy.decide import decide
from egressproxy.policy.lint import warnings
from egressproxy.policy.load import load
from egressproxy.policy.names import Target

CLEAN = "version: 1\ntools:\n  Bash:\n    allow:\n      - a.test\n"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("tools:\n  Bash:\n    alow: [a.test]", 4, "did you mean 'allow'"),
        ("tools:\n  Bash: {}\n  Bash: {}", 4, "duplicate key 'Bash'"),
        ("tools:\n  Bash:\n    allow:\n      - *.git.test", 5, 'quote it: "*.git.test"'),
        ("deny: [*]", 2, 'quote it: "*"'),
        ("tools:\n\tBash: {}", 3, "spaces, not tabs"),
        ("tools:\n  Bash: [a.test]", 3, "under `allow:`"),
        ("tools: {Bash: {allow: [git.test/org]}}", 2, "no scheme"),
        ("tools: {Bash: {allow: ['git*.test']}}", 2, "whole first label"),
        ("tools: {Bash: {allow: [.git.test]}}", 2, '"*.git.test"'),
        ("tools: {Bash: {allow: ['a.test b.test']}}", 2, "not a host name"),
        ("tools: {Bash: {allow: [10.0.0.0/8]}}", 2, "dns.baseline"),
        ("tools: {Bash: {allow: ['a.test:0']}}", 2, "port"),
        ("tools: {Bash: {allow: ['https://a.test/*.js']}}", 2, "whole segment"),
        ("tools: {Bash: {allow: ['https://a.test/x?y=1']}}", 2, "query"),
        ("tools: {Bash: {allow: [{host: a.test, methods: [GTE]}]}}", 2, "not an HTTP method"),
        ("tools: {Bash: {allow: [{host: a.test, methods: []}]}}", 2, "`methods` is empty"),
        ("tools: {Bash: {allow: [{url: 'https://a.test/x', tunnel: true}]}}", 2, "not decrypted"),
        ("tools: {Bash: {include: [github-raed]}}", 2, "did you mean 'github-read'"),
        ("tools: {Bash: {include: [missing.yaml]}}", 2, "cannot read"),
        ("tools: {Bash: {packages: maybe}}", 2, "true or false"),
        ("mode: enforcing", 2, "did you mean 'enforce'"),
        ("dns: {resolvers: [dns.test]}", 2, "is a name"),
        ("dns: {baseline: {a.test: [10.0.0.1/8]}}", 2, "host bits"),
        ("dns:\n  baseline:\n    a.test: [public]\n    A.test.: [public]", 5, "duplicate baseline"),
        ("limits: {after_close: 5}", 2, "a unit"),
        ("mode: !!python/object:os.system x", 2, "tags"),
        ("mode: audit\n---\nmode: enforce", 4, "second YAML document"),
        ("deny: " + "[" * 100_000, 2, "limit of 20"),
        (
            "a: &a [x,x,x,x,x,x,x,x]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            None,
            "limit of 2,000,000",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_file_the_line_and_the_fix(policy, text, line, words):
    with pytest.raises(PolicyError) as caught:
        policy(text)
    assert f"policy.yaml:{line or ''}" in str(caught.value)
    assert words in str(caught.value)
    assert caught.value.fix


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("a.test", '" A.Test. "').encode(),
        CLEAN.replace("  ", "\u00a0\u00a0").encode(),
        f"---\n{CLEAN}...\n".encode(),
    ],
)
def test_a_policy_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "policy.yaml").write_bytes(data)
    assert decide(load(tmp_path / "policy.yaml"), "Bash", Target.from_url("https://a.test/")).allowed


@pytest.mark.parametrize(("text", "words"), [("", "no version"), ("version: 2\nnew: 1", "upgrade egressproxy")])
def test_a_missing_or_newer_version_is_an_error(tmp_path, text, words):
    with pytest.raises(PolicyError, match=words):
        load(tmp_path / "policy.yaml", text=text)


def test_a_file_that_is_too_large_or_not_a_file_is_refused_unread(tmp_path):
    (tmp_path / "large.yaml").write_bytes(b"#" * (17 << 20))
    os.mkfifo(tmp_path / "fifo.yaml")
    for name, words in (("large.yaml", "limit of 16 MiB"), ("fifo.yaml", "not a regular file")):
        with pytest.raises(PolicyError, match=words):
            load(tmp_path / name)


def test_an_include_is_relative_to_its_file_and_part_of_the_digest(policy, tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/team.yaml").write_text("include: [more.yaml]\n")
    (tmp_path / "lists/more.yaml").write_text("allow:\n  - a.test\n")
    text = "tools: {Bash: {include: [lists/team.yaml]}}"
    first = policy(text)
    assert decide(first, "Bash", Target.from_url("https://a.test/")).where == "lists/more.yaml:2"
    (tmp_path / "lists/more.yaml").write_text("allow: [b.test]\n")
    assert policy(text).digest != first.digest
    (tmp_path / "lists/more.yaml").write_text("include: [team.yaml]\n")
    with pytest.raises(PolicyError, match=r"more.yaml:1: 'team.yaml' includes itself"):
        policy(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tools: {T: {allow: [a.test]}}\ndeny: ['*']", "can never apply"),
        ("tools: {T: {allow: ['https://x.a.test/v1/']}}\ndeny: ['*.a.test']", "can never apply"),
        ("tools: {T: {allow: [a.test, {url: 'https://a.test/v1', methods: [GET]}]}}", "restricts nothing"),
        ("tools: {T: {allow: [a.test, A.test]}}", "restricts nothing"),
        ("tools: {T: {allow: ['*.github.io']}}", "shared hosting"),
        ("tools: {T: {allow: ['*.amazonaws.com']}}", "shared hosting"),
        ("tools: {T: {allow: [169.254.169.254]}}", "never reachable"),
        ("tools: {T: {allow: ['*.example.com', example.com]}}\ndeny: [x.example.com]", None),
        ("tools: {T: {allow: [a.test, {host: 'a.test:443', tunnel: true}]}}", None),
        ("tools: {T: {include: [docs, github-read, model-apis, agent-logins, build-caches]}}", None),
    ],
)
def test_check_warns_once_of_what_is_probably_not_meant(policy, text, words):
    found = [problem for _, problem in warnings(policy(text))]
    assert [words in problem for problem in found] == ([True] if words else [])
