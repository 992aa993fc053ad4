"""Private, link-local and metadata addresses are judged here, on the pure function, and never contacted."""

import pytest

from egressproxy.policy.addresses import vet_answer, vet_name

NEVER = [
    *("169.254.169.254", "169.254.170.2", "fe80::1", "fd00:ec2::254", "100.100.100.200", "168.63.129.16", "0.0.0.0"),
    *("::", "224.0.0.1", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "2002:a9fe:a9fe::1", "fe80::1%eth0"),
]
PRIVATE = [
    *("10.1.2.3", "172.16.0.1", "192.168.1.1", "127.0.0.1", "100.64.0.1", "198.18.0.1", "::1", "fd12::1", "fec0::1"),
    *("::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::1", "::10.0.0.1", "192.0.0.8"),
]
BASELINE = """
dns:
  baseline:
    "*.corp.test": [10.0.0.0/8]
    pool.test: [8.8.8.0/24, "2001:4860::/32"]
    wide.test: [0.0.0.0/0, "::/0"]
    generous.test: [169.254.0.0/16, 100.64.0.0/10, "fd00::/8", "fe80::/10"]
    "*.cache.test": ["cname:cdn.example"]
"""


@pytest.mark.parametrize("address", NEVER)
def test_no_policy_grants_a_link_local_or_metadata_address(policy, address):
    for host in ("generous.test", "wide.test", "unlisted.test", address):
        refusal = vet_answer(policy(BASELINE).dns, host, [address], granted=True)
        assert (refusal.violation, refusal.relaxable) == ("private_address", False)


@pytest.mark.parametrize("address", PRIVATE)
def test_one_private_address_among_public_ones_refuses_the_answer(policy, address):
    for host in ("unlisted.test", "wide.test", "pool.test", "x.cache.test"):
        refusal = vet_answer(policy(BASELINE).dns, host, ["8.8.8.8", address], ["edge.cdn.example"])
        assert (refusal.violation, refusal.relaxable) == ("private_address", False)


@pytest.mark.parametrize(
    ("host", "addresses", "cnames", "violation", "relaxable"),
    [
        ("unlisted.test", ["8.8.4.4", "2606:4700::1"], [], None, None),
        ("git.corp.test", ["10.9.9.9"], [], None, None),
        ("git.corp.test", ["192.168.0.1"], [], "dns_deviation", False),
        ("git.corp.test", ["8.8.8.8"], [], "dns_deviation", True),
        ("pool.test", ["8.8.8.77", "2001:4860:1::1"], [], None, None),
        ("pool.test", ["8.8.8.8", "9.9.9.9"], [], "dns_deviation", True),
        ("pool.test", ["9.9.9.9", "10.0.0.1"], [], "private_address", False),
        ("a.cache.test", ["9.9.9.9"], ["a.edge.cdn.example"], None, None),
        ("a.cache.test", ["9.9.9.9"], ["evilcdn.example"], "dns_deviation", True),
        ("a.cache.test", ["9.9.9.9"], [], "dns_deviation", True),
    ],
)
def test_answers_are_held_to_the_baseline(policy, host, addresses, cnames, violation, relaxable):
    refusal = vet_answer(policy(BASELINE).dns, host, addresses, cnames)
    assert (refusal and refusal.violation, refusal and refusal.relaxable) == (violation, relaxable)


def test_a_mirror_gets_its_private_address_unless_the_baseline_lists_it(policy):
    dns = policy(BASELINE).dns
    assert vet_answer(dns, "mirror.test", ["192.168.0.9"], granted=True) is None
    assert vet_answer(dns, "mirror.corp.test", ["192.168.0.9"], granted=True).violation == "dns_deviation"


def test_unlisted_hosts_can_be_refused_before_any_query(policy):
    dns = policy(BASELINE + "  unlisted: block\n").dns
    assert vet_name(dns, "other.test").violation == "dns_deviation"
    assert vet_name(dns, "pool.test") is None
