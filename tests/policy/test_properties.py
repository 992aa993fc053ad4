import posixpath
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from hypothesis import given
from hypothesis import strategies as st

from egressproxy.errors import PolicyError
from egressproxy.policy.decide import decide
from egressproxy.policy.load import load
from egressproxy.policy.names import BadName, Target, canonical_host

labels = st.text("ab_-0", min_size=1, max_size=3).map(lambda label: f"x{label}")
hosts = st.lists(labels, min_size=1, max_size=3).map(lambda parts: ".".join([*parts, "test"]))
few_hosts = st.sampled_from(["test", "a.test", "b.test", "a.a.test", "b.a.test", "aa.test"])
segments = st.lists(st.sampled_from(["a", "b", "ab"]), max_size=3)
tricky = st.sampled_from(["v1", "x", "..", ".", "", "%2e%2e", "%2E.", "a%2fb", "..%2f", "..;", "%5c..", "%252e%252e"])


def from_text(text):
    return load(Path("/nowhere/policy.yaml"), text=f"version: 1\n{text}")


@given(st.text(max_size=40) | st.text("0123456789.xX:[]af", max_size=20))
def test_canonicalising_twice_changes_nothing(text):
    with suppress(BadName):
        once = canonical_host(text)
        assert once.isascii() and once == once.lower() and not once.endswith(".")
        assert canonical_host(once) == once


@given(hosts, st.randoms(use_true_random=False))
def test_case_and_a_trailing_dot_never_matter(host, random):
    def respelled():
        return "".join(random.choice((c, c.upper())) for c in host) + random.choice(("", "."))

    rules = from_text(f"tools: {{T: {{allow: ['{respelled()}']}}}}")
    assert decide(rules, "T", Target.from_url(f"https://{respelled()}/")).allowed


@given(st.integers(0, 2**32 - 1))
def test_other_spellings_of_an_address_are_not_names(number):
    a, b, c, d = number.to_bytes(4)
    for text in (str(number), hex(number), f"{a}.{number & 0xFFFFFF}", f"0{a:o}.{b}.{c}.{d}", f"{a}.{b}.{c}.{d:#x}"):
        try:
            canonical_host(text)
        except BadName:
            continue
        raise AssertionError(f"{text} was accepted")


@given(st.lists(tricky, max_size=6))
def test_an_allowed_path_stays_inside_its_prefix_for_common_servers(parts):
    path = "/" + "/".join(["v1", *parts])
    if decide(
        from_text("tools: {T: {allow: ['https://a.test/v1/']}}"), "T", Target("https", "a.test", 443, path)
    ).allowed:
        for read in (path, unquote(path), unquote(path).replace("\\", "/"), path.replace("..;", "..")):
            assert (posixpath.normpath(read) + "/").startswith("/v1/")


rules = st.tuples(st.booleans(), few_hosts, st.lists(st.sampled_from(["a", "b", "*"]), max_size=3), st.booleans())


@given(st.lists(rules, max_size=5), st.lists(rules, max_size=2), few_hosts, segments)
def test_the_index_agrees_with_trying_every_rule(allow, deny, host, path):
    def written(rule):
        wildcard, name, prefix, exact = rule
        return f"https://{'*.' * wildcard}{name}/{'/'.join(prefix)}{'$' * exact}"

    def matches(rule):
        wildcard, name, prefix, exact = rule
        fits = len(path) == len(prefix) if exact else len(path) >= len(prefix)
        same = all(want in ("*", got) for want, got in zip(prefix, path, strict=False))
        return (host.endswith(f".{name}") if wildcard else host == name) and fits and same

    policy = from_text(f"tools: {{T: {{allow: {list(map(written, allow))}}}}}\ndeny: {list(map(written, deny))}")
    decision = decide(policy, "T", Target("https", host, 443, "/" + "/".join(path)))
    assert decision.allowed == (any(map(matches, allow)) and not any(map(matches, deny)))


@given(
    st.lists(
        st.sampled_from([*"[]{}:,-*&!'\"\n #", "tools", "allow", "deny", "a.test", "dns", "\n  ", ": "]), max_size=14
    )
)
def test_any_text_loads_or_is_a_policy_error(pieces):
    try:
        assert from_text("".join(pieces)).digest
    except PolicyError as error:
        assert error.line and error.fix
