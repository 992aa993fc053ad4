"""Where a credential is at home. These hosts are real, so the verdict is tested without a request."""

import base64
import random
import re

import pytest

from egressproxy.policy.names import HostPattern, Target
from egressproxy.policy.sections.secrets import Secrets
from egressproxy.secrets.judge import BODY, Judge
from egressproxy.secrets.vault import Vault
from tests.secrets.samples import jwt, sample

VAULT = Vault(Secrets())
JUDGE = Judge(Secrets(), VAULT, {"npm_token": [HostPattern("mirror.test")]})
GITHUB, AWS, JWT = sample("github_token"), sample("aws_access_key"), sample("jwt")
GIT_BASIC = "Basic " + base64.b64encode(f"x-access-token:{GITHUB}".encode()).decode()
SCOPE = "20300101/us-east-1/s3/aws4_request"


@pytest.mark.parametrize(
    ("url", "header", "expected"),
    [
        ("https://api.github.com/user", f"Authorization: Bearer {GITHUB}", []),
        ("https://github.com/o/r.git/git-receive-pack", f"Authorization: {GIT_BASIC}", []),
        ("https://api.anthropic.com/v1/messages", f"x-api-key: {sample('anthropic_key')}", []),
        (f"https://maps.googleapis.com/x?key={sample('google_api_key')}", "Accept: */*", []),
        ("https://mirror.test/left-pad", f"Authorization: Bearer {sample('npm_token')}", []),
        ("https://s3.corp.test/b/k", f"Authorization: AWS4-HMAC-SHA256 Credential={AWS}/{SCOPE}, Signature=ab", []),
        ("https://s3.corp.test/b/k", f"Authorization: AWS {AWS}:c2lnbmF0dXJl", []),
        (f"https://cdn.test/k?AWSAccessKeyId={AWS}&Expires=1&Signature=abcdefgh", "Accept: */*", []),
        (f"https://cdn.test/k?sig=abcdefgh&jwt={JWT}", "Accept: */*", ["record"]),
        ("https://a.test/", f"Authorization: Bearer {JWT}", ["record"]),
        ("https://a.test/", f"Cookie: a=b; session={JWT}", ["record"]),
        ("https://a.test/", f"X-Data: {JWT}", ["block"]),
        (f"https://a.test/?q={JWT}", "Accept: */*", ["block"]),
        ("https://a.test/", f"Authorization: {GIT_BASIC}", ["block"]),
        ("https://a.test/", f"Cookie: session={JWT}; x={GITHUB}", ["record", "block"]),
        ("https://github.com.a.test/", f"Authorization: Bearer {GITHUB}", ["block"]),
        ("https://someone.github.io/", f"Authorization: Bearer {GITHUB}", ["block"]),
        ("https://api.github.com/user", f"Authorization: Bearer {sample('npm_token')}", ["block"]),
        (f"https://cdn.test/k?X-Amz-Signature=abcdefgh&x={GITHUB}", "Accept: */*", ["block"]),
        (f"https://cdn.test/k?X-Amz-Signature=abcdefgh&x={AWS}", "Accept: */*", ["block"]),
    ],
    ids=range(20),
)
def test_a_credential_is_normal_only_at_its_own_service(url, header, expected):
    sightings, _ = JUDGE.head(Target.from_url(url), "GET", [("X-Näme", "é"), tuple(header.split(": ", 1))], "block")
    assert [sighting.action for sighting in sightings] == expected


@pytest.mark.parametrize(
    ("host", "text", "blocked"),
    [
        ("slack.com", sample("slack_token"), False),
        ("oauth2.googleapis.com", sample("google_client_secret"), False),
        ("login.test", jwt(random.Random(0), aud="https://login.test/token"), False),
        ("other.test", jwt(random.Random(0), aud="https://login.test/token"), True),
        ("other.test", jwt(random.Random(0), aud={"odd": 1}, iss="http://["), True),
        ("api.github.com", GITHUB, True),
        ("storage.googleapis.com", sample("google_oauth_token"), True),
        ("gmail.googleapis.com", sample("google_client_secret"), True),
        ("github.com", "ghr" + GITHUB[3:], False),
        ("api.github.com", "ghr" + GITHUB[3:], True),
    ],
    ids=range(10),
)
def test_a_body_may_hold_a_credential_only_where_the_service_asks_for_it_there(host, text, blocked):
    matches = VAULT.detector.scan(text.encode()).matches
    assert bool(JUDGE.content(matches, Target("https", host, 443), BODY, "block")) == blocked


@pytest.mark.parametrize(
    "kind",
    ["aws_access_key", "google_api_key", "google_client_secret", "pypi_token", "atlassian_token", "sendgrid_key"],
)
def test_a_key_is_known_in_a_host_name_that_the_client_wrote_in_lower_case(kind):
    name = ".".join(re.findall(r"[^.]{1,60}", sample(kind).lower())) + ".cdn.test"
    assert {sighting.kind for sighting in JUDGE.host(name, "block")} == {kind}


def test_a_name_that_only_begins_like_a_key_passes():
    for name in ("aizawa-laboratory-research-data-bucket-2030.s3.cdn.test", "sg.static-assets.region.cdn.test"):
        assert JUDGE.host(name, "block") == []
