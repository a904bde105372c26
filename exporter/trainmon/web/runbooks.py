"""What to check for each alert, as a page that needs no internet."""

import html
import re

from trainmon.model.runbooks import RUNBOOKS


def runbooks_page() -> str:
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">',
        "<title>trainmon runbooks</title>",
        "<style>body{font:16px/1.5 system-ui;max-width:48em;margin:auto;padding:1em}"
        ":target{color:#d9480f}</style>\n<h1>Runbooks</h1>",
    ]
    for name, runbook in RUNBOOKS.items():
        parts.append(f'<h2 id="{name.lower()}">{name}</h2>')
        for language in ("en", "zh"):
            title = _markup(runbook.title.in_language(language))
            checks = "".join(f"<li>{_markup(check.in_language(language))}" for check in runbook.checks)
            parts.append(f'<div lang="{language}"><p>{title}</p><ol>{checks}</ol></div>')
    return "\n".join(parts)


def _markup(text: str) -> str:
    return re.sub(r"`(.+?)`", r"<code>\1</code>", html.escape(text))
