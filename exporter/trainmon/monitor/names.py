"""Which run a directory's files belong to, given pushes' claims and the other watched directories."""

from trainmon.model.logs import RunLocation


class RunNames:
    def __init__(self) -> None:
        self._claims: dict[str, str] = {}  # directory: the pushed run that writes there
        self._claimants: dict[str, str | None] = {}  # the same by `RunLocation.home`, as far as looked up
        self._homes: dict[str, set[str]] = {}  # by the name that each would like
        self._places: dict[str, RunLocation] = {}  # by home

    def of(self, place: RunLocation) -> str:
        shared = len(self._homes.get(place.run, ())) > 1
        return self._claimant(place.home) or (place.long_name if shared else place.run)

    def at(self, home: str) -> str:
        """The run that lives in a directory, if any."""
        return self.of(self._places[home]) if home in self._places else self._claims.get(home, "")

    def meet(self, place: RunLocation) -> bool:
        """Returns whether other runs' names may have changed."""
        self._places[place.home] = place
        homes = self._homes.setdefault(place.run, set())
        new = place.home not in homes
        homes.add(place.home)
        return new and len(homes) == 2

    def claim(self, directory: str, run: str) -> bool:
        """Returns whether other runs' names may have changed."""
        if self._claims.get(directory) == run:
            return False
        self._claims[directory] = run
        self._claimants.clear()
        return True

    def transfer(self, run: str, successor: str) -> None:
        self._claims = {
            directory: successor if name == run else name for directory, name in self._claims.items()
        }
        self._claimants.clear()

    def release(self, run: str) -> None:
        self._claims = {directory: name for directory, name in self._claims.items() if name != run}
        self._claimants.clear()

    def _claimant(self, home: str) -> str | None:
        if home.startswith("/"):
            return self._claims.get(home)
        # Under compose the home may be relative to a directory that we cannot know.
        if home not in self._claimants:
            matches = (name for path, name in reversed(self._claims.items()) if path.endswith("/" + home))
            self._claimants[home] = next(matches, None)
        return self._claimants[home]
