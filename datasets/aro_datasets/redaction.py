"""Keeping credentials out of text that is stored: an error may quote anything that its process knows."""

import base64
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|passcode|credential|token(?!i[sz])|webhook|(api|access|private)key"
    r"|(key|(?<!by)pass|pwd|auth|authorization|cookie|creds|jwt|bearer|connection_?string)s?(?![a-z])"
    r"|(?<![a-z])(pw|pat|sas|dsn)(?![a-z])"
)
_SETTING_NAME = re.compile(
    r"_(file|path|dir|folder|sock|mode|type|name|enabled|disabled|length|limit|method|backend|provider)$"
    r"|^(old)?pwd$|(^|_)((mon|tur|hoc|don|hot)key|compass|(sort|metric|label|cache|partition)_key)s?$"
)
"""Of a variable that says where a secret is or how it is used, or that only sounds like one."""
_COUNT_NAME = re.compile(r"tokens|keys")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_LOGIN = re.compile(r'(?<=://)(?:(?:(?!",)[^/\s])+|[^/\s":@]*:(?!\d+/)[^\s"@]+)(?=@)')
"""The second kind has a slash in its password, which is not a port and a path."""
_PARAMETER = re.compile(
    r"(?i)([?&;](?:[\w-]*(?:key|token|secret|password|signature|credential)|sig|pwd)=)[^\s&;'\"<>]+"
)
_TOKEN = re.compile(r"""[^\s,;:"']{16,}""")
_SHORTEST_SECRET = 6


def redacted(text: str) -> str:
    """Masks the secrets in this process's environment, and those in URLs. Cut the text only afterwards."""
    secrets = {secret for name, value in os.environ.items() for secret in _secrets(name, value)}
    forms = {form for secret in secrets for form in _forms(secret)}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "***")
    return _PARAMETER.sub(r"\1***", _LOGIN.sub("***", text))


def _secrets(name: str, value: str) -> Iterator[str]:
    """Yields a variable's secret, and parts that may be quoted alone: a URL's password, one key of a list."""
    for login in _LOGIN.findall(value):
        yield from (password := login.partition(":")[2], unquote(password))
    if _is_secret(name, value):
        yield value
        yield from _TOKEN.findall(value)


def _is_secret(name: str, value: str) -> bool:
    spellings = name.lower(), _WORD_START.sub("_", name).lower()
    if not any(map(_SECRET_NAME.search, spellings)) or _SETTING_NAME.search(spellings[1]):
        return False
    is_count = value.isdigit() and _COUNT_NAME.search(spellings[0])
    is_path = os.path.isabs(value) and os.path.exists(value)  # noqa: PTH110, PTH117  Path raises on a long key.
    return not (is_count or is_path)


def _forms(secret: str) -> Iterator[str]:
    """Yields the secret and each of its lines, as they are and as a program would quote them."""
    lines = secret.replace("\\n", "\n").splitlines()
    for part in {secret, secret.strip(), *map(str.strip, lines)}:
        if len("".join(part.split())) >= _SHORTEST_SECRET:
            data = os.fsencode(part)
            as_json = json.dumps(part)[1:-1]
            yield from (part, " ".join(part.split()), repr(part)[1:-1], repr(data)[2:-1])
            yield repr(f'"{part}')[2:-1]  # Beside a double quote, repr escapes single ones.
            yield from (as_json, as_json.replace("/", "\\/"), json.dumps(part, ensure_ascii=False)[1:-1])
            yield from (quote(data), quote(data, safe=""), quote_plus(data), base64.b64encode(data).decode())
