"""Detects API keys and passwords in settings, since settings are saved to disk and printed with Make's commands."""

import os
import re
from urllib.parse import unquote

_SECRET_VARIABLE = r"(?:KEY|TOKEN|SECRET|PASSWORD)"
# Do not search settings for secrets shorter than this: a placeholder API key such as `none` occurs in ordinary text.
_MIN_SECRET_LENGTH = 12
# Matches the first character of a literal secret. `$VARIABLE` does not match, since a reference reveals no secret.
_VALUE = r"""['"]?[^\s$'"&]"""
_CREDENTIAL = re.compile(
    "|".join(
        [
            # An environment assignment, such as `env HF_TOKEN=...`.
            rf"{_SECRET_VARIABLE}={_VALUE}",
            # A named key or an option, such as `hf_token=...` or `--api-key ...`.
            rf"(?i:(?:api|access|auth|hf)[-_]?(?:key|token)(?:=|: ?){_VALUE})",
            rf"(?i:--(?:[\w-]*-)?(?:api-?key|token|password|secret)[= ]{_VALUE})",
            r"Authorization: ?\w+ [^\s$]",
            r"\b(?:sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,})",
            # A URL with user information, a query parameter named like a credential, or a long opaque query value.
            r"://(?:[^/?#\s:@$,]+|[^/?#\s:,]*:(?!\d+,)[^/\s$]*)@",
            rf"(?i:://\S*[?&#;](?:[\w-]*(?:key|token|secret|passw|pwd|auth|sig|credential)[\w-]*|code)={_VALUE})",
            r"://\S*[?&#;](?:[\w-]+=)?[\w%+/]{20,}",
        ]
    )
)


def has_credential(value: str) -> bool:
    secrets = (secret for name, secret in os.environ.items() if re.search(f"{_SECRET_VARIABLE}$", name))
    if any(len(secret) >= _MIN_SECRET_LENGTH and secret in value for secret in secrets):
        return True
    return any(_CREDENTIAL.search(text) for text in (value, unquote(value)))
