"""The kinds of credential that are known by their shape.

Each pattern is the shortest text that proves the kind, so a stream can be stopped before the rest arrives.
A kind needs a fixed prefix or a label beside it: guessing from entropy would block every lock file.
"""

import string
from dataclasses import dataclass

ALNUM = (string.ascii_letters + string.digits).encode()
WORD = ALNUM + b"_-"
REGISTERED = "registered_secret"


@dataclass(frozen=True)
class Kind:
    name: str
    prefix: str
    body: str
    #: Bytes that continue the credential past its shortest form.
    tail: bytes = b""
    #: Hosts that issue it, and accept it in a request's URL or headers.
    services: tuple[str, ...] = ()
    #: Those that take it in a request body. At the others a body is content, which the service may publish.
    in_body: tuple[str, ...] = ()
    #: The prefix is short enough to turn up by chance in encoded binary data.
    weak: bool = False


_A = "[A-Za-z0-9]"
_W = "[A-Za-z0-9_-]"
_H = "[a-f0-9]"
_B64 = "[A-Za-z0-9+/]"
# In a form, a space is written as a plus sign.
_ASSIGN = r"""\\?["']?[ \t+]{0,8}[=:> +][ \t+]{0,8}\\?["']?"""
_GITHUB = (
    "github.com",
    "*.github.com",
    "ghcr.io",
    "raw.githubusercontent.com",
    "*.githubcopilot.com",
)
_GOOGLE = ("*.googleapis.com", "accounts.google.com", "gcr.io", "*.gcr.io", "*.pkg.dev", "*.googlesource.com")
_GOOGLE_LOGINS = (
    *(f"{name}.googleapis.com" for name in ("oauth2", "sts", "iamcredentials", "identitytoolkit")),
    *("accounts.google.com", "gcr.io", "*.gcr.io", "*.pkg.dev"),
)
_ANTHROPIC = ("*.anthropic.com", "claude.ai", "*.claude.com")
_DOCKER = ("*.docker.io", "*.docker.com")
_SLACK = ("slack.com", "*.slack.com")
# Between a key's first line and its material: line breaks, plain or escaped, string quoting and PEM or PGP headers.
_PEM_GAP = r"""(?:[\s"'+,#>*]|\\+[rn]|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*)*"""
_URL_PART = r"""[^\s:/@"'`<>\\\x00-\x1f\x7f-\xff]"""
_DATABASES = "postgres(?:ql)?|mysql|mariadb|mongodb|rediss?|amqps?|mssql|sqlserver|oracle|clickhouse|cockroachdb|neo4j"

KINDS = (
    Kind("aws_access_key", "(?:AKIA|ASIA)", "[A-Z0-9]{16}", weak=True),
    Kind("aws_secret_key", f"(?i:secret[_-]?access[_-]?key|aws[_-]?secret[_-]?key){_ASSIGN}", _B64 + "{40}"),
    Kind("azure_storage_key", "(?:AccountKey|SharedAccessKey)=", _B64 + "{43}", ALNUM + b"+/="),
    Kind("google_api_key", "AIza", _W + "{35}", services=_GOOGLE, weak=True),
    Kind("google_oauth_token", r"ya29\.", r"(?:[a-z]\.)?" + _W + "{40}", WORD + b".", _GOOGLE, _GOOGLE_LOGINS),
    Kind("google_client_secret", "GOCSPX-", _W + "{28}", services=_GOOGLE, in_body=_GOOGLE_LOGINS),
    Kind("github_token", "gh[pous]_", _A + "{36}", ALNUM, _GITHUB, weak=True),
    Kind("github_token", "ghr_", _A + "{36}", ALNUM, _GITHUB, ("github.com",), weak=True),
    Kind("github_token", "github_pat_", "[A-Za-z0-9_]{60}", ALNUM + b"_", _GITHUB),
    Kind("gitlab_token", "gl(?:pat|dt|rt|ptt|cbt|oas)-", _W + "{20}", WORD + b".", ("gitlab.com", "*.gitlab.com")),
    Kind("anthropic_key", "sk-ant-", _W + "{32}", WORD, _ANTHROPIC, _ANTHROPIC),
    Kind("openai_key", "sk-(?:proj|svcacct|admin)-", _W + "{32}", WORD, ("*.openai.com", "chatgpt.com")),
    Kind("openai_key", "sk-", _A + "{48}", ALNUM, ("*.openai.com", "chatgpt.com"), weak=True),
    Kind("openrouter_key", "sk-or-v1-", _H + "{64}", services=("openrouter.ai",)),
    Kind("groq_key", "gsk_", _A + "{52}", services=("api.groq.com",), weak=True),
    Kind("xai_key", "xai-", _A + "{80}", services=("api.x.ai",), weak=True),
    Kind("perplexity_key", "pplx-", _A + "{48}", services=("api.perplexity.ai",)),
    Kind("huggingface_token", "hf_", _A + "{34}", ALNUM, ("huggingface.co", "*.huggingface.co", "hf.co"), weak=True),
    Kind("slack_token", "(?:xox[abeprs]|xapp)-", "[0-9]+-[A-Za-z0-9-]{20}", WORD, _SLACK, _SLACK),
    Kind("slack_webhook", "/services/T[A-Z0-9]{8,}/B[A-Z0-9]{8,}/", _A + "{23}", ALNUM, _SLACK),
    Kind("stripe_key", "[sr]k_live_", _A + "{24}", ALNUM, ("*.stripe.com",)),
    Kind("stripe_webhook_secret", "whsec_", _A + "{32}", ALNUM),
    # The policy names the package registries, so these two get their services from it.
    Kind("npm_token", "npm_", _A + "{36}", weak=True),
    Kind("pypi_token", "pypi-AgE", _W + "{50}", WORD),
    Kind("rubygems_key", "rubygems_", _H + "{48}", services=("rubygems.org",)),
    Kind("docker_token", "dckr_[po]at_", _W + "{27}", WORD, _DOCKER, _DOCKER),
    Kind("sendgrid_key", r"SG\.", _W + r"{22}\." + _W + "{43}", services=("api.sendgrid.com",)),
    Kind("digitalocean_token", "do[por]_v1_", _H + "{64}", services=("*.digitalocean.com",)),
    Kind("shopify_token", "shp(?:at|ca|pa|ss)_", "[a-fA-F0-9]{32}", services=("*.myshopify.com",)),
    Kind("databricks_token", "dapi", _H + "{32}", services=("*.databricks.com", "*.azuredatabricks.net")),
    Kind("vault_token", r"hv[sb]\.", _W + "{24}", WORD),
    Kind("terraform_token", r"\.atlasv1\.", _W + "{60}", WORD, ("app.terraform.io",)),
    Kind("atlassian_token", "ATATT3", _W + "{100}", WORD + b"=", ("*.atlassian.net", "*.atlassian.com")),
    Kind("linear_key", "lin_api_", _A + "{40}", services=("*.linear.app",)),
    Kind("notion_token", "ntn_", "[0-9]{11}" + _A + "{35}", services=("*.notion.com",)),
    Kind("sentry_token", "sntry[su]_", _B64 + "{60}", WORD + b"+/=", ("sentry.io", "*.sentry.io")),
    Kind("grafana_token", "glsa_", _A + "{32}_" + _H + "{8}", services=("*.grafana.net",)),
    Kind("tailscale_key", "tskey-(?:api|auth|client)-", _A + "+-" + _A + "{20}", ALNUM, ("*.tailscale.com",)),
    Kind(
        "private_key",
        f"BEGIN[ +](?:[A-Z0-9]+[ +]){{0,2}}PRIVATE[ +]KEY(?:[ +]BLOCK)?-----{_PEM_GAP}",
        _B64 + "{40}",
        ALNUM + b"+/=\\\r\n\t ",
    ),
    Kind("private_key", "Private-Lines:[ +][0-9]+" + _PEM_GAP, _B64 + "{40}", ALNUM + b"+/=\\\r\n"),
    Kind("private_key", "AGE-SECRET-KEY-1", "[A-Z0-9]{58}"),
    Kind(
        "database_url",
        rf"(?:{_DATABASES})(?:\+[a-z0-9]+)?://{_URL_PART}*:",
        r"""[^\s@"'`\\\x00-\x1f\x7f-\xff]+@[A-Za-z0-9\[]""",
        WORD + b".:]",
    ),
    Kind("jwt", "eyJ", rf"{_W}{{10,}}\.e[wy]{_W}{{8,}}\.{_W}{{20}}", WORD, ("*.githubusercontent.com",)),
)

KIND_NAMES = tuple(sorted({kind.name for kind in KINDS}))
