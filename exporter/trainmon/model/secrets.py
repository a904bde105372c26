"""Masking secrets in settings, commands and console output, before they are stored or sent.

Masking is wide, since a hidden setting costs little and a leaked key much. So it is never applied to what a
person has written or a model has generated.
"""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice

from trainmon.model.run import Setting

MASK = "***"
MIN_ALIGNED = 6  # A shorter value in a table is no secret.
MAX_SETTINGS = 1000
MAX_SETTING_LENGTH = 1000

_STRONG_WORD = re.compile(
    r".*(?:token|secrets?|passw(?:or)?ds?|passphrase|pwd|credentials?)|authorization|signature|webhook|cookies?"
    r"|(?:api|access|secret|private|auth|license|account|wandb|app)keys?"
)
# Standing alone in a line of code or of prose, these mostly mean something else.
_WEAK_WORDS = frozenset(["key", "keys", "pass", "ak", "sk", "auth"])
_VAGUE_WORDS = _WEAK_WORDS | {"token", "signature", "cookie", "cookies"}
# Settings such as `pad_token` and `key_dim` are no secrets. The word before or after shows that.
_HARMLESS_BEFORE = frozenset(
    [
        "pad",
        "padding",
        "eos",
        "bos",
        "unk",
        "sep",
        "cls",
        "mask",
        "eot",
        "eod",
        "start",
        "end",
        "stop",
        "special",
        "image",
        "video",
        "audio",
        "vision",
        "placeholder",
        "per",
        "next",
        "first",
        "last",
        "max",
        "min",
        "num",
        "n",
        "unexpected",
        "missing",
        "duplicate",
        "invalid",
        "unknown",
        "prompt",
        "input",
        "output",
        "label",
        "text",
        "response",
        "answer",
        "chosen",
        "rejected",
        "message",
        "messages",
        "content",
        "source",
        "target",
        "stage",
        "fn",
        "reward",
        "sort",
        "group",
        "cache",
        "monitor",
        "metric",
        "ignore",
        "meta",
        "modality",
        "query",
        "forward",
        "backward",
        "single",
        "multi",
        "one",
        "two",
        "use",
    ]
)
_HARMLESS_AFTER = frozenset(
    [
        "file",
        "path",
        "dir",
        "type",
        "types",
        "dim",
        "len",
        "length",
        "size",
        "value",
        "prefix",
        "level",
        "mode",
        "mean",
        "sum",
        "loss",
        "name",
        "names",
        "columns",
        "ids",
        "index",
        "budget",
        "at",
        "to",
    ]
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NAMED = re.compile(
    r"""(?<![\w.-])(?=[\w.-]{0,80}?(?:trainmon_|token|secret|pass|pwd|cred|auth|sign|webhook|cookie|key|[as]k\b))"""
    r"""(?:(?P<flag>--[\w.-]{1,100})(?:=| +(?!--)|["'], ?(?!["']--))"""
    r"""|(?P<name>(?:[\w-]|\.(?!\.)){1,100})(?:\x1b\[0?m)?\\?["']?(?:[ \t]{0,80}[:=](?![:=>])"""
    # Settings are printed in aligned columns, after a row of dots, and in tables.
    r"""|(?P<gap>[ \t]{0,80}(?:[│┃║|：]|[=-]>|\.{2,200}|-{3,200})|\t|  |(?<=["']), (?=["'])| (?=\S{0,40}\d)))[ \t]{0,80})""",
    re.IGNORECASE,
)
_QUOTED = r""""[^"\n]{1,500}"|'[^'\n]{1,500}'"""
_VALUE = re.compile(rf"""(?:Bearer |Basic )?(?:{_QUOTED}|\[[^\]\n]{{1,500}}\]|[^\s"',;&)}}\]]+)""")
_ARGUMENT = re.compile(rf"""{_QUOTED}|[^\s"']+""")
_NO_SECRET = re.compile(r"(?i)true|false|none|null|-?\d+\.\d+(?:e[-+]?\d+)?\w{0,2}\.?|[\d.]+%")
_OWN_VARIABLE = r"TRAINMON_(?:APPRISE_URLS|(?:FEISHU|DINGTALK|WECOM|WEBHOOK|HEARTBEAT)_URL)"
# This is narrower than `is_secret`, since a metric may well be called `pass` or `loss/token`.
SECRET_METRIC = re.compile(
    r"(?i)(?<![a-z])(?:(?:api|access|secret|private|auth|license|account|wandb|app)[ _.-]?key"
    r"|(?:api|access|auth|hf|hub|trainmon)[ _.-]?token|secret|passw(?:or)?d|passphrase|pwd)$"
)
_GAP = r"""["', ]+"""  # Python prints a failed command as a list of words.
# Each pattern keeps its first group. Repeats are bounded where they could make a long line slow.
_COMMANDS = [
    re.compile(rf"""(\b(?:wandb|swanlab){_GAP}login(?:{_GAP}(?:--relogin|-k))?{_GAP})[^\s"']{{6,}}"""),
    re.compile(r"""((?<![\w-])(?:-[uU]|--user|--proxy-user)["', =]+[^\s"':]{1,100}:)(?!\d+\b)[^\s"']+"""),
    re.compile(rf"""((?<![\w-])-i{_GAP})[^\s"']+(?={_GAP}-k\b)"""),
    re.compile(rf"""((?<![\w-])-k{_GAP})(?![-/.]|\w+://)[^\s"']{{6,}}"""),
    re.compile(
        r"""(\b(?:sshpass|mysql\w*|login|redis-cli)\b[^\n|;&]{0,200}?(?<![\w-])-[pa]["', ]*)[^\s"']+"""
    ),
    re.compile(r"""((?:密码|密钥|令牌) ?[:：=] ?|\b[Cc]ookie["']?: ?["']?)[^\n"'，。]+"""),
]
_SHAPES = [
    re.compile(
        r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----\s?)"
        r"(?:[^-]{1,10000}(?=\s-----END)|[\w\s+/=:,\\]{1,10000}(?<!\n))"
    ),
    # This is a line of such a key, whose beginning may have been cut off.
    re.compile(
        r"(?m)(^|\s)(?=\S{0,63}[a-z])(?=\S{0,63}[A-Z])(?=\S{0,63}\d)(?!/)[A-Za-z0-9+/]{64}(?:\w{6})?$"
    ),
    re.compile(
        rf"""(\b{_OWN_VARIABLE}["']?[ \t]{{0,80}}[=:│|][ \t]{{0,80}})["']?[a-zA-Z][\w+.-]*://[^\n"'│]*["']?"""
    ),
    re.compile(
        r"(\b(?:tgram|slack|discord|dingtalk|feishu|wecombot|msteams|pover|ntfys?|mailtos?)://)[^\s\"']+"
    ),
    re.compile(r"(\b(?:Bearer|(?<=: )Basic|(?<=: )token) +)[\w.~+/=-]{8,}"),
    re.compile(r"(://[^\s/:@]{0,200}:)(?!\d{1,5}/)\S{1,500}(?=@[\w\[])"),
    re.compile(r"(://)[\w-]{20,200}(?=@)"),
    re.compile(r"([?&](?:key|sig|sign|(?:access_)?token)=)[^\s&'\"]+", re.IGNORECASE),
    re.compile(r"(/bot/v2/hook/|hooks\.slack\.com/services/|/api/webhooks/|api\.telegram\.org/bot)[\w/:-]+"),
    re.compile(
        r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
        r"|xox[abprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|LTAI\w{12,}|AIza[\w-]{30,}|wandb_v1_\w{20,}"
        r"|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]+)"
    ),
]


def mask(text: str) -> str:
    """Mask a command or console output."""
    return _mask_named(_replace(_COMMANDS, mask_known_shapes(text)))


def mask_known_shapes(text: str) -> str:
    """Mask only what can be nothing but a secret. This is for a person's own words, on their way to a chat."""
    return _replace(_SHAPES, text)


def _replace(patterns: list[re.Pattern[str]], text: str) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def _mask_named(text: str) -> str:
    """Mask the values of `--db-pass X`, `OPENAI_KEY=X` and `"token": "X"`."""
    pieces, done = [], 0
    for named in _NAMED.finditer(text):
        # In a command only a space ends a value, whatever it holds.
        in_call = text.endswith(("(", ", "), 0, named.start())
        in_command = named["flag"] or (named[0].endswith("=") and not in_call)
        in_address = named.start() and text[named.start() - 1] in "?&;"
        value = (_ARGUMENT if in_command and not in_address else _VALUE).match(text, named.end())
        if named.start() < done or not value or _NO_SECRET.fullmatch(value[0].rstrip(",)")):
            continue
        name, before = named["flag"] or named["name"], ""
        if named["name"] and name.isalpha():  # It may be prose, such as "Loss per token: 3".
            before = "".join(re.findall(r"[A-Za-z]+ $", text[max(0, named.start() - 20) : named.start()]))
            is_code = len(value[0]) < 8 or (in_call and re.match(r"[A-Za-z_]", value[0]))
            is_word = name.lower() == "token" and re.fullmatch(r"[\"']?[a-z_]{1,15}[\"']?", value[0])
            if is_word or (name.lower() in _WEAK_WORDS and is_code):
                continue
        # Tables and prose are full of tokens and keys, so there a name must leave no doubt.
        if named["gap"] and (len(value[0]) < MIN_ALIGNED or name.rpartition(".")[2].lower() in _VAGUE_WORDS):
            continue
        if is_secret(before + name, number=bool(named["gap"]) or value[0].rstrip(",)").isdecimal()):
            pieces += [text[done : value.start()], MASK]
            done = value.end()
    return "".join([*pieces, text[done:]])


def is_secret(name: str, *, number: bool = False) -> bool:
    """A number is secret only if the name ends with the telling word: `db_pass`, but not `token_limit`."""
    words = [word.lower() for word in _WORD.findall(name.rpartition(".")[2])]
    if name.endswith(("Error", "Exception", "Warning")):
        return False
    if re.search(_OWN_VARIABLE, name):
        return True
    for index in range(len(words)):
        before, word, after = ["", *words, ""][index : index + 3]
        weak = word in _WEAK_WORDS
        if (weak or _STRONG_WORD.fullmatch(word)) and not (after and number):
            ambiguous = weak or word.endswith("token")
            if not (after in _HARMLESS_AFTER or (ambiguous and before in _HARMLESS_BEFORE)):
                return True
    return False


def safe_settings(settings: Mapping[str, object]) -> dict[str, Setting]:
    """Return the settings flattened, bounded in size, fit for JSON, and with secrets masked."""
    return {name: _safe(name, value) for name, value in islice(_flatten(settings, "", 0), MAX_SETTINGS)}


def safe_tag(tag: str) -> str:
    """Mask a run's tag such as `token=X`, which is really a setting."""
    name, is_setting, value = tag.partition("=")
    return f"{name}={MASK}" if is_setting and _safe(name, value) != value else tag


def _flatten(settings: Mapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        name = f"{prefix}{key}"[:200]
        if isinstance(value, Mapping) and depth < 5 and not is_secret(name, number=True):
            yield from _flatten(value, name + ".", depth + 1)
        else:
            yield name, value


def _safe(name: str, value: object) -> Setting:
    if value is None or isinstance(value, bool):
        return value
    if is_secret(name, number=isinstance(value, int | float)):
        return MASK
    if isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value):
        return value
    text = mask(str(value)[: 2 * MAX_SETTING_LENGTH])[:MAX_SETTING_LENGTH]
    return text.encode(errors="replace").decode()
