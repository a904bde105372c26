"""What a user has written or decided about a run, on the page. The history stores it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Notes:
    # While these two are None, the job's own are shown.
    tags: list[str] | None = None
    description: str | None = None
    title: str = ""  # The page shows it in place of the run's name.
    # Each kind of finding has been seen up to this time.
    dismissed: dict[str, float] = field(default_factory=dict)

    def joined(self, other: "Notes") -> "Notes":
        """Two runs have turned out to be one, and nothing that was typed for either is lost."""
        tags = [each.tags for each in (self, other) if each.tags is not None]
        texts = [each.description for each in (self, other) if each.description is not None]
        return Notes(
            tags=[*dict.fromkeys(tag for each in tags for tag in each)] if tags else None,
            description="\n\n".join(dict.fromkeys(filter(None, texts))) if texts else None,
            title=" / ".join(dict.fromkeys(filter(None, (self.title, other.title)))),
            dismissed=self.dismissed | other.dismissed,
        )


NO_NOTES = Notes()
