"""Keeps passwords and signed query strings out of logs and incident files."""

import re

# The first form is a password with a slash in it, which a port and a path must not be taken for.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:]{1,256}:(?!\d+/)[^\s?]{1,2048}|[^/\s]{1,2048})@")
_QUERY = re.compile(r"""(?<=[\w/])\?(?=[\w%.~*-]{1,256}=)[^\s"]*|(?<=://)([^\s'"?]{0,2048})\?[^\s"]+""")
_CLOSING_PUNCTUATION = "'),]>"


def _hide_query(match: re.Match[str]) -> str:
    return f"{match[1] or ''}?***{match[0][len(match[0].rstrip(_CLOSING_PUNCTUATION)) :]}"


def redact(text: str) -> str:
    return _QUERY.sub(_hide_query, _USER_INFO.sub("***@", text))
