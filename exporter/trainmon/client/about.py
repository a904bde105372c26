"""A run's config, tags and description, made safe to send."""

from collections.abc import Iterable, Mapping
from typing import Any

from trainmon.model.push_protocol import MAX_TEXT_LENGTH, RunMetadata
from trainmon.model.run import MAX_RUN_TAG_LENGTH, MAX_RUN_TAGS
from trainmon.model.secrets import safe_settings, safe_tag


def amended(
    about: RunMetadata, config: Any, tags: Iterable[object] | None, description: object
) -> RunMetadata:
    """`config` may be a mapping, or an object with attributes such as argparse's."""
    settings = {} if config is None else config if isinstance(config, Mapping) else vars(config)
    if isinstance(tags, str):
        tags = [tags]
    names = (safe_tag(str(tag).strip())[:MAX_RUN_TAG_LENGTH] for tag in tags or ())
    return RunMetadata(
        config=safe_settings({**about.config, **settings}),
        tags=list(dict.fromkeys([*about.tags, *filter(None, names)]))[:MAX_RUN_TAGS],
        description=str(description or about.description)[:MAX_TEXT_LENGTH],
    )
