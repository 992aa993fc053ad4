"""Shows a setting's value without the secret that it may be."""

import re

from egressproxy.secrets.redact import MASK, Redactor

_SECRET_NAME = re.compile(
    r"(?i)token|secret|passw|passphrase|auth(?!or\b)|credentials?$|(api|access|private)[_-]?key|cookie"
)
_VARIABLES = re.compile(r"(?i)(^|\.)(env|\w*headers|extraheader|set)(\.|\[|$)")
_HARMLESS_NAME = r"(?:\w*(?:_URL|_PROXY|PATH|_DIR|_HOME|_HOST|_OPTIONS|_PRELOAD|_REGISTRY|_COMMAND)|BASH_ENV|EDITOR)"
_ASSIGNED = re.compile(rf"""\b(?!(?i:{_HARMLESS_NAME})=)([A-Z][A-Z_\d]*=)("[^"]*"|'[^']*'|\S+)""")
_FISH_SET = re.compile(rf"^(set(?: -\w+)* (?!{_HARMLESS_NAME} )\w+ ).+")
_OPAQUE = re.compile(r"(?<![\w+-])(?=[\w+-]*\d)(?=[\w+-]*[A-Za-z])[\w+-]{24,}")
_LONGEST = 200


def shown_value(key: str, value: str, redactor: Redactor, previous: str = "") -> str:
    """`previous` is the item before this one in a list, as `--token` is in a server's arguments."""
    name = re.sub(r"\[\d+\]$", "", key).rpartition(".")[2]
    variable = (_VARIABLES.search(key) and "." in key) or name.isupper()
    if _SECRET_NAME.search(name) or (previous.startswith("-") and re.search(r"(?i)key|token|secret|pass", previous)):
        return MASK
    if variable and not re.fullmatch(f"(?i){_HARMLESS_NAME}", name):
        return MASK
    text = _FISH_SET.sub(rf"\1{MASK}", _ASSIGNED.sub(rf"\1{MASK}", redactor.text(value)[: 10 * _LONGEST]))
    text = _OPAQUE.sub(MASK, text)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
