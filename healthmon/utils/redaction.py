"""Removal of credentials from text that a scheduler, a driver or a library produced.

Redact a text before truncating it, because a partial secret is no longer recognizable.
"""

import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

REDACTED = "***"
MIN_SECRET_LENGTH = 4  # masking a shorter string would reveal it, and damage ordinary text
_MIN_SUBSTRING_SECRET_LENGTH = 8  # a shorter secret is masked only where it is a whole word

_SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase)|(?<![a-z])pass|(?-i:Pass)|pwd|secret|token|credentials?|signature|authorization|cookie"
    r"|(?:api|access|account|app|auth|client|encryption|fernet|private|routing|secret|signing)[_. -]?key"
    r"|密码|口令|密钥)"
)
_PASSWORD_COMMAND = r"\b(?:mysql|mariadb|sshpass|beeline)[\w-]{0,10}"  # their option -p is a password
_QUOTED_VALUE = r"""(?:\\?"(?:[^"\\\n]|\\.){0,4000}"?|\\?'(?:[^'\\\n]|\\.){0,4000}'?|\{[^}\n]{0,4000}\})"""
_VALUE = rf"(?!\*\*\*(?!\w))(?:(?:bearer|basic|token) +)?(?:b?{_QUOTED_VALUE}\S*?(?=[\s,;)}}\]]|$)|\S+)"
# In each pattern, group 1 is the context that is retained, and the rest of the match is the secret. Every repetition
# that can fail after consuming text is bounded, so that the time is linear.
_SECRET_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"()-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,30}KEY-----|\Z)",
        # Oracle's USER/PASSWORD@HOST; USER:PASSWORD@HOST, also after a malformed scheme or none; https://TOKEN@HOST
        r"((?:\bthin:|\boci:|\bsqlplus (?:-\w+ )?)\w+/)\S{1,500}(?=@)",
        r"([\w/]:)(?!//)(?:(?!://|/\*\*\*@)\S){1,500}(?=@)",
        r"(\bhttps?://)[^\s/:@]{1,500}(?=@)",
        # NAME=VALUE and NAME: VALUE, with or without quotes. MySQL's `(using password: YES)` has no secret.
        rf"""({_SECRET_NAME}(?:\\?["'])?\]?[ \t]{{0,40}}(?:=>|[=:：])[ \t]{{0,40}})(?!(?:YES|NO)\)){_VALUE}""",
        rf"(<[\w.-]{{0,30}}{_SECRET_NAME}>)[^<\n]{{1,500}}(?=</)",
        r"([?&](?:key|sig|sign|auth)=)[^\s&]+",
        rf"((?<![^\s'])--[\w-]{{0,30}}{_SECRET_NAME}(?: +|', )){_VALUE}",
        rf"(\bidentified (?:with \w+ )?by +|\bpassword +(?=')){_VALUE}",
        rf"({_PASSWORD_COMMAND} (?:[^\n]{{0,300}}? )?(?-i:-p) ?){_VALUE}",
        # The same commands as the argument list that `subprocess` quotes in its errors
        rf"({_PASSWORD_COMMAND}', (?:[^\n]{{0,300}}? )?'(?-i:-p)(?:', ')?)[^'\n]+",
        r"""([ '](?:-u|--user)(?:',)? ['"]?[\w.@-]{1,100}:)\S+""",
        r"(\bbearer +)[\w.~+/=-]{8,}",
        r"(hooks\.slack\.com/\w+/|/bot/v2/hook/|/api/webhooks/|api\.telegram\.org/bot)\S+",
        # Tokens with a well-known prefix: AWS, Alibaba Cloud, GitHub, GitLab, Slack, and JSON Web Tokens
        r"()\b(?-i:(?:AKIA|ASIA|LTAI|gh[opsur]_|github_pat_|glpat-|xox[abps]-|eyJ)[\w.-]{16,})",
    )
]

_known_secrets: set[str] = set()
_known_secret_patterns: list[re.Pattern[str]] = []


def register_secrets(secrets: Iterable[str]) -> None:
    """Make `redact_text` mask each of `secrets`, also in escaped forms, for the rest of the process's life."""
    for secret in secrets:
        if len(secret) >= MIN_SECRET_LENGTH:
            escaped_forms = quote(secret, safe="", errors="replace"), quote_plus(secret, errors="replace")
            _known_secrets.update((secret, *escaped_forms, repr(secret)[1:-1], ascii(secret)[1:-1]))
    alternatives = [
        re.escape(secret) if len(secret) >= _MIN_SUBSTRING_SECRET_LENGTH else rf"(?<!\w){re.escape(secret)}(?!\w)"
        for secret in sorted(_known_secrets, key=len, reverse=True)
    ]
    _known_secret_patterns[:] = [re.compile("|".join(alternatives))] if alternatives else []


def redact_text(text: str) -> str:
    """Return `text` with each registered secret, and each value in the form of a credential, replaced by `***`."""
    for pattern in _known_secret_patterns:
        text = pattern.sub(REDACTED, text)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text
