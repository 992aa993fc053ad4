import pytest

from egressproxy.errors import EgressError, PolicyError
from egressproxy.policy.load import load
from egressproxy.secrets.vault import placeholder_env, redactor_for, vault_for


def policy(tmp_path, text):
    return load(tmp_path / "policy.yaml", text=f"version: 1\n{text}\n")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("secrets: {action: warn}", "block, record, off"),
        ("secrets: {ignore: [github]}", "github_token"),
        ("secrets: {register: {db: {hosts: [a.test]}}}", "either `file` or `env`"),
        ("secrets: {register: {db: {env: $DB}}}", "with no \\$"),
        ("secrets: {inject: {api: {env: A, hosts: [a.test]}}}", "has no `tools`"),
        ("secrets: {inject: {api: {env: A, tools: [Bash], hosts: ['*']}}}", "any host"),
        ("secrets: {inject: {api: {env: A, tools: [Bash], hosts: ['http://a.test']}}}", "write a host"),
        ("secrets: {inject: {api: {env: A, tools: [Bash], hosts: [a.test], placeholder: x}}}", "8 or more"),
        ("budgets: {call: {rate: 10}}", "10/s"),
        ("budgets: {call: {rate: 0/s}}", "10/s"),
        ("budgets: {call: {lifetime: 1h}}", "unknown key"),
        ("budgets: {session: {requests: -1}}", "whole number"),
        ("budgets: {session: {lifetime: 8}}", "duration"),
        ("budgets: {quarantine: [credential_leek]}", "credential_leak"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_fix(tmp_path, text, complaint):
    with pytest.raises(PolicyError, match=f"policy.yaml:2: .*{complaint}"):
        policy(tmp_path, text)


def test_a_value_pasted_into_the_policy_is_not_repeated_in_the_error(tmp_path):
    with pytest.raises(PolicyError) as error:
        policy(tmp_path, "secrets: {register: {db: hunter2hunter2}}")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_value_is_read_however_an_editor_saved_it(tmp_path, saved):
    (tmp_path / "db").write_bytes("hunter2hunter2\r\n".encode(saved))
    loaded = policy(tmp_path, "secrets: {register: {db: {file: db}}}")
    assert redactor_for(loaded).text("is hunter2hunter2 it") == "is [redacted] it"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot be read"),
        (b"short", "8 to 8192"),
        (b"\xff\xfa" * 9, "not text"),
        (b"one line\nand two", "header"),
    ],
)
def test_a_value_that_cannot_be_used_is_an_error_that_names_the_secret(tmp_path, content, complaint):
    if content:
        (tmp_path / "api").write_bytes(content)
    loaded = policy(tmp_path, "secrets: {inject: {api: {file: api, tools: [Bash], hosts: [a.test]}}}")
    with pytest.raises(EgressError, match=f"policy.yaml:2: secret 'api' .*{complaint}"):
        vault_for(loaded).require_all()


def test_no_tool_inherits_the_variable_that_a_secret_is_read_from(tmp_path):
    loaded = policy(tmp_path, "secrets: {inject: {api: {env: REAL, as: TOKEN, tools: ['mcp__*'], hosts: [a.test]}}}")
    placeholder = "egressproxy-api-placeholder"
    assert placeholder_env(loaded, "mcp__a__b") == {"REAL": placeholder, "TOKEN": placeholder}
    assert placeholder_env(loaded, "Bash") == {"REAL": ""}
