"""A user's own alert rules that no chat will ever hear of."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainmon.model.finding import Localized
from trainmon.model.lazy import yaml
from trainmon.model.runbooks import RUNBOOKS

NEVER_SENT = Localized(
    "{} has `severity: warning`, so it is shown but never sent to a chat; to get it, make that `critical`",
    "{} 带有 `severity: warning`，因此只会显示、不会发送到聊天渠道；如需接收，请改为 `critical`",
)


def groups_in(directory: Path) -> Iterator[Mapping[str, Any]]:
    """promtool says what is wrong with a broken file."""
    for path in sorted(each for each in directory.glob("*") if each.suffix in (".yml", ".yaml")):
        with contextlib.suppress(OSError, yaml.YAMLError, TypeError, KeyError):
            yield from yaml.safe_load(path.read_bytes())["groups"]


def never_sent(groups: Iterable[Mapping[str, Any]]) -> Iterator[Localized]:
    """The groups are those of a rule file, or of Prometheus's API."""
    for group in groups:
        with contextlib.suppress(TypeError, AttributeError):
            for rule in group.get("rules") or ():
                name = rule.get("alert") or (rule.get("type") == "alerting" and rule.get("name"))
                labels = (group.get("labels") or {}) | (rule.get("labels") or {})
                if name and name not in RUNBOOKS and labels.get("severity") == "warning":
                    yield NEVER_SENT.format(name)
