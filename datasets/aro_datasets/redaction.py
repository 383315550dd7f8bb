"""Keeping credentials out of text that is stored: an error may quote anything that its process knows."""

import os
import re

_SECRET_NAME = re.compile(r"(?:^|_)(?:SECRET|TOKEN|PASSWORD|ACCESS_KEY|API_KEY)(?:_ID|_KEY)?$")
_SHORTEST_SECRET = 6


def redacted(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return re.sub(r"(?<=://)[^/\s@]+(?=@)", "***", text)
