import base64

import pytest

from egressproxy.secrets.redact import Redactor
from tests.secrets.samples import ENCODINGS, credentials, sample

REDACTOR = Redactor(["correct horse"])


@pytest.mark.parametrize(
    "template",
    [
        "curl -u bob:{} https://a.test",
        "curl -sSu 'bob:{}' https://a.test",
        "curl --user=bob:{} https://a.test",
        "curl -b session={} https://a.test",
        "curl -H 'Authorization: Bearer {}' https://a.test",
        'curl -H "X-Api-Key: {}" https://a.test',
        "curl -H 'PRIVATE-TOKEN: {}' https://a.test",
        "curl -H 'Cookie: id={}' https://a.test",
        """curl -d '{{"password": "{}"}}' https://a.test""",
        "TOKEN={} make deploy",
        "export DB_PASSWORD='{}'; make",
        "tool --password {} --verbose",
        "tool --api-key={} --verbose",
        "mysql -u root -p{} app",
        "docker login -u bob -p {} registry.test",
        "npm config set //mirror.test/:_authToken {} --global",
        "https://a.test/cb?state=1&access_token={}&next=2",
        "https://a.test/blob?sv=1&sig={}",
        "https://a.test/o?X-Amz-Signature={}",
        "https://a.test/maps?key={}",
    ],
)
def test_a_value_in_a_secret_position_is_hidden_and_the_rest_stays(template):
    redacted = REDACTOR.text(template.format("Zq81mnop"))
    assert "Zq81mnop" not in redacted
    assert redacted.startswith(template[:5])
    assert redacted.endswith(template.rpartition("{}")[2].replace("}}", "}"))


@pytest.mark.parametrize("userinfo", ["bob:Zq81", "call:v1.Zq81-abc_d", "Zq81:x-oauth-basic", "bob:Zq81@x"])
def test_userinfo_is_hidden(userinfo):
    assert REDACTOR.url(f"http://{userinfo}@127.0.0.1:8080/") == "http://[redacted]@127.0.0.1:8080/"


def test_a_credential_in_a_host_name_is_hidden_although_it_lost_its_case_and_was_cut_into_labels():
    key, token = sample("aws_access_key").lower(), sample("github_token").lower()
    for labels in (key, f"{token[:20]}.{token[20:]}", base64.b32encode(token.encode()).decode().lower()):
        assert REDACTOR.url(f"https://{labels}.a.test/x") == "https://[redacted].a.test/x"
        assert REDACTOR.text(f"{labels}.a.test:443 is not allowed") == "[redacted].a.test:443 is not allowed"


def test_a_registered_url_is_hidden():
    assert Redactor(["https://hooks.test/abc"]).url("https://hooks.test/abc?x=1") == "[redacted]?x=1"


@pytest.mark.parametrize(
    "text",
    [
        "git clone ssh://git@git.test/org/repo && git push -u origin main",
        "https://mirror.test:8443/@scope%2fname/-/name-1.0.0.tgz?page=2&max_tokens=100",
        'curl -H "Authorization: Bearer $TOKEN" https://a.test',
        "TOKEN=$(cat file) make; mkdir -p out; sort -u names",
        "the body holds a credential of kind github_token (in base64)",
        "sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
        "naïve \udcff text",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert REDACTOR.text(text) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_whatever_the_detector_finds_is_hidden(encoding):
    for _, text, secret in [*credentials(), ("", "correct horse", "correct horse")]:
        encoded = ENCODINGS[encoding](text)
        redacted = REDACTOR.text(f"echo {encoded} | done")
        assert "[redacted]" in redacted
        assert redacted.endswith("| done")
        assert not any(secret[at : at + 8] in redacted for at in range(len(secret) - 7)), redacted


def test_headers_are_hidden_by_name_and_by_content():
    headers = [
        ("Authorization", "Bearer abc"),
        ("Proxy-Authorization", "abc def"),
        ("Set-Cookie", "a=b"),
        ("x-goog-api-key", "abc"),
        ("Referer", "https://a.test/?token=abc"),
        ("X-Note", "correct horse"),
        ("Accept", "*/*"),
    ]
    assert [value for _, value in REDACTOR.headers(headers)] == [
        "Bearer [redacted]",
        *["[redacted]"] * 3,
        "https://a.test/?token=[redacted]",
        "[redacted]",
        "*/*",
    ]
