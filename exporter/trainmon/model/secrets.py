"""Masking secrets before text is stored or sent."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice

from trainmon.model.run import Setting

MASK = "***"
MAX_SETTINGS = 1000
MAX_SETTING_LENGTH = 1000

_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|authorization|signature|webhook(?:[_-]?url)?"
    r"|(?:api|access|secret|private|auth|license|account|wandb)[_-]?key(?:[_-]?id)?)"
)
# A tokenizer's special tokens are no secret.
_HARMLESS = r"(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!per_)(?<!unexpected )"
_VALUE = r"""(?:"[^"\n]{1,500}"|'[^'\n]{1,500}'|[^\s"',;&)}\]]+)"""
_SECRET_NAME = re.compile(rf"{_HARMLESS}{_NAME}$", re.IGNORECASE)
# Each pattern keeps its first group. Repeats are bounded where they could make a long line slow.
_PATTERNS = [
    re.compile(r"(\b(?:Bearer|(?<=: )Basic|(?<=: )token) +)[\w.~+/=-]{8,}"),
    re.compile(rf"""({_HARMLESS}{_NAME}\\?["']? ?[:=] ?)(?!Bearer |Basic ){_VALUE}""", re.IGNORECASE),
    re.compile(rf"""(--[\w-]{{0,40}}?{_HARMLESS}{_NAME}(?: +|["'], ?))(?!-){_VALUE}""", re.IGNORECASE),
    re.compile(
        r"""(\b(?:(?:wandb|swanlab)["', ]+login(?:["', ]+(?:--relogin|-k))?|sshpass["', ]+-p)["', ]+)[^\s"']{6,}"""
    ),
    re.compile(r"""((?:密码|密钥|令牌) ?[:：=] ?|\b[Cc]ookie["']?: ?["']?)[^\n"'，。]+"""),
    re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)"),
    re.compile(r"(://)[\w-]{20,200}(?=@)"),
    re.compile(r"([?&](?:key|sig|sign)=)[^\s&'\"]+", re.IGNORECASE),
    re.compile(r"(/bot/v2/hook/|hooks\.slack\.com/services/|/api/webhooks/|api\.telegram\.org/bot)[\w/:-]+"),
    re.compile(
        r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
        r"|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|LTAI\w{12,}|AIza[\w-]{30,}|wandb_v1_\w{20,}"
        r"|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]+)"
    ),
]


def mask(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def safe_settings(settings: Mapping[str, object]) -> dict[str, Setting]:
    """Return the settings flattened, bounded in size, fit for JSON, and with secrets masked."""
    return {name: _safe(name, value) for name, value in islice(_flatten(settings, "", 0), MAX_SETTINGS)}


def _flatten(settings: Mapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        name = f"{prefix}{key}"[:200]
        if isinstance(value, Mapping) and depth < 5 and not _SECRET_NAME.search(name):
            yield from _flatten(value, name + ".", depth + 1)
        else:
            yield name, value


def _safe(name: str, value: object) -> Setting:
    if value is None or isinstance(value, bool):
        return value
    if _SECRET_NAME.search(name):
        return MASK
    if isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value):
        return value
    text = mask(str(value)[: 2 * MAX_SETTING_LENGTH])[:MAX_SETTING_LENGTH]
    return text.encode(errors="replace").decode()
