"""Keeps passwords and signed query strings out of logs and incident files."""

import re

# The second form is a password with a slash in it, which a port and a path must not be taken for.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s]{1,2048}|[^/\s:]{1,256}:(?!\d+/)[^\s@]{1,2048})@")
_QUERY = re.compile(r"""(?<=[\w/])\?(?=[\w%.~-]{1,256}=)[^\s'"]*|(?<=://)([^\s'"?]{0,2048})\?[^\s'"]+""")


def redact(text: str) -> str:
    return _QUERY.sub(lambda match: f"{match[1] or ''}?***", _USER_INFO.sub("***@", text))
