"""Telling credentials from other values, and keeping them out of what is stored or shown."""

import base64
import os
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote_plus, unquote, urlsplit

MASK = "***"
# Variables that list names, with commas between them: the credentials that workers may have, and those they lack.
PASSED, WITHHELD = "KERNELOPT_PASSED", "KERNELOPT_WITHHELD"
# Words of a name. PGPASSWORD counts, and TOKENIZERS_PARALLELISM, MAX_TOKENS and KEYPOINTS do not.
_PASSWORD = re.compile(r"SECRET(?!ARY)|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|_(PASS|PWD|PW)$")
_KEY = re.compile(
    r"TOKEN(_|\d|$)|(^|_|API|ACCESS|PRIVATE|AUTH|ACCOUNT)KEYS?(_|\d|$)|DATABASE_URL|CONNECTION_STRING"
    r"|(^|_)(PASS|PAT|AUTH|AUTHORIZATION|BEARER|JWT|COOKIES?|CREDS|DSN|WEBHOOK|HEADERS|SIG|SIGNATURE)(_|$)"
)
_SWITCH = re.compile(r"|true|false|yes|no|on|off|[01]", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"-?[\d.]{1,6}")
_USER_INFO = re.compile(r"(?:(?<=http://)|(?<=https://))[^/\s]+(?=@)|(?<=://)[^/\s:]*:[^/\s]+(?=@)")
_ASSIGNED = re.compile(r"[?&;]([\w-]+)=([^&;\s]+)")  # in a URL's query, or a connection string
_SHORTEST_SECRET = 6  # characters; masking shorter ones would garble a message


def is_credential(name: str, value: str) -> bool:
    """By its name, unless it holds a mere switch or count; or by a value that has a password or key inside."""
    pairs = [(name, value), *_ASSIGNED.findall(value)]
    return any(_is_named_secret(*pair) for pair in pairs) or bool(_USER_INFO.search(value)) or "PRIVATE KEY--" in value


def _is_named_secret(name: str, value: str) -> bool:
    words = name.upper().replace("-", "_")
    if _SWITCH.fullmatch(value):
        return False
    return bool(_PASSWORD.search(words) or (_KEY.search(words) and not _SMALL_NUMBER.fullmatch(value)))


def advice_on_withheld(message: str) -> str:
    """For a worker's error that names a variable which the worker was not given."""
    lacking = set(os.environ.get(WITHHELD, "").split(",")) & set(re.findall(r"\w+", message))
    return "".join(
        f". {name} looks like a credential, so workers lack it: name it in pass_env" for name in sorted(lacking)
    )


def masked_url(url: str) -> str:
    """The address with a mask in place of its user, password and query."""
    parts = urlsplit(url)
    _, at, host = parts.netloc.rpartition("@")
    return parts._replace(netloc=(at and MASK) + at + host, query=parts.query and MASK, fragment="").geturl()


def secrets_in(url: str) -> list[str]:
    """Whatever `masked_url` hides, in each form that a server might echo."""
    parts = urlsplit(url)
    user, password = parts.username or "", parts.password or ""
    values = [password or user, *(value or name for name, value in parse_qsl(parts.query, keep_blank_values=True))]
    basic = base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
    return [basic, parts.query, *(form for value in values for form in (value, unquote(value), quote_plus(value)))]


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without these secrets, the credentials in this process's environment, or any URL's password."""
    known = {*secrets, *(value for name, value in os.environ.items() if value in text and is_credential(name, value))}
    text = _USER_INFO.sub(MASK, text)
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text
    return text
