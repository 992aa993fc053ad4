import pytest

from egressproxy import signing
from egressproxy.errors import PolicyError
from egressproxy.policy.load import load

NPM = "  mirrors: {npm: {url: 'https://mirror.example/npm', replaces: [registry.public.example]}}\n"


def read(folder, section, rest=""):
    return load(folder / "policy.yaml", text=f"version: 1\npackages:\n{section}{rest}").packages


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("  mirrors: {pypy: 'https://a.example/'}", "did you mean 'pypi'"),
        ("  mirrors: {npm: {replaces: [a.example]}}", "has no `url`"),
        ("  mirrors: {npm: mirror.example}", "not an http"),
        ("  mirrors: {npm: 'https://me:hunter2@mirror.example/'}", "holds a credential"),
        ("  mirrors: {npm: {url: 'https://a.example/', credentials: hunter2}}", "does not hold it"),
        ("  mirrors: {npm: {url: 'https://a.example/', credentials: {username: me}}}", "either `env` or `file`"),
        ("  mirrors: {npm: {url: 'https://a.example/', files: ['*']}}", "every host"),
        ("  mirrors: {npm: 'https://a.example/x/../y'}", "not a plain folder"),
        (
            "  mirrors: {npm: ['https://a.example/', {url: 'https://b.example/', replaces: a.example}]}",
            "already belongs",
        ),
        ("  min_age: 3", "not a duration"),
        ("  min_age_exempt: [left-pad]", "neither npm: nor pypi:"),
        ("  min_age_exempt: ['npm:left-pad@1.0.0']", "takes no version"),
        ("  min_age_exempt: ['pypi:demo==1.0']", "takes no version"),
        ("  signers: [{packages: ['npm:a'], repository: org/a}]", "with its `workflow`"),
        ("  signers: [{repository: org/a, workflow: release.yml}]", "needs `packages`"),
        ("  signers: [{packages: ['npm:a'], key: missing.pub}]", "cannot read"),
        ("  revoked: [abc]", "not a SHA-256"),
    ],
)
def test_a_mistake_is_an_error_with_its_line_and_fix_and_no_secret(tmp_path, section, words):
    with pytest.raises(PolicyError) as caught:
        read(tmp_path, section)
    assert words in str(caught.value)
    assert caught.value.line == 3 and caught.value.fix
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("host", ["mirror.example", "registry.public.example:443", "*.public.example", "*:*"])
def test_a_tunnel_to_a_mirror_is_an_error(tmp_path, host):
    with pytest.raises(PolicyError, match=r"policy.yaml:4: the tunnel .* around the npm mirror"):
        read(tmp_path, NPM, f"tools: {{Bash: {{allow: [{{host: '{host}', tunnel: true}}]}}}}")


def test_ssh_to_the_host_of_a_mirror_may_be_tunnelled(tmp_path):
    packages = read(tmp_path, NPM, "tools: {Bash: {allow: [{host: 'mirror.example:22', tunnel: true}]}}")
    assert packages.serves("mirror.example", 443) and not packages.serves("mirror.example", 22)


def test_exemptions_match_by_name_scope_and_any_spelling_of_a_project(tmp_path):
    packages = read(tmp_path, "  min_age: 3d\n  min_age_exempt: ['npm:@corp', 'npm:left-pad', 'PyPI:Corp_*']")
    exempt = [("npm", "@corp/ui"), ("npm", "left-pad"), ("pypi", "corp-tools")]
    held = [("npm", "@corporate/ui"), ("npm", "left-pad2"), ("pypi", "left-pad"), ("npm", "corp-tools")]
    assert [packages.min_age_for(*package) for package in exempt + held] == [0] * 3 + [3 * 86400] * 4


def test_a_key_needs_a_place_for_its_signatures_and_covers_only_its_packages(tmp_path):
    signing.generate(tmp_path / "security")
    signers = "  signers: [{packages: ['npm:@corp/*'], key: security.pub}]\n"
    with pytest.raises(PolicyError, match="no place is named"):
        read(tmp_path, signers)
    packages = read(tmp_path, signers + "  attestations: signed/")
    assert packages.attestations == tmp_path / "signed"
    assert (len(packages.keys_for("npm", "@corp/a")), packages.keys_for("npm", "a")) == (1, [])
