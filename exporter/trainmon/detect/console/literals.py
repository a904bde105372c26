"""Searching a text for many words at once, at a cost that hardly grows with their number."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby


class Literals:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = frozenset(words) - {""}

    def occur_in(self, text: str) -> bool:
        return bool(self._regex.search(text))

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each occurrence of a word with its offset, also where words overlap."""
        start = 0
        while match := self._regex.search(text, start):
            for word in self._prefixes[match[0]]:
                yield match.start(), word
            start = match.start() + 1

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(_trie_regex(sorted(self._words)))

    @cached_property
    def _prefixes(self) -> dict[str, list[str]]:
        """The regex matches the longest word at an offset, so the words that it begins with are there too."""
        words = self._words
        return {word: [word[:n] for n in range(1, len(word) + 1) if word[:n] in words] for word in words}


def _trie_regex(words: list[str]) -> str:
    """Build a regex for sorted words that tries each shared prefix once, which is several times faster."""
    if len(words) == 1:
        return re.escape(words[0])
    groups = groupby(filter(None, words), key=lambda word: word[0])
    branches = [re.escape(first) + _trie_regex([word[1:] for word in group]) for first, group in groups]
    if not words[0]:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
