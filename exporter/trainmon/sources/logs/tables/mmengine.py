"""MMEngine's scalars.json, whose validation rows count epochs in `step`."""

from pathlib import Path

from trainmon.sources.logs.plans import whole
from trainmon.sources.logs.settings import SettingsFile
from trainmon.sources.logs.tables.columns import Row
from trainmon.sources.logs.tables.rows import Entry, History, count


def is_mmengine(columns: list[str]) -> bool:
    return {"step", "iter", "data_time"} <= set(columns)


class MMEngineHistory(History):
    def __init__(self, columns: list[str], path: Path) -> None:
        super().__init__(columns, path)
        self.settings = SettingsFile(path.with_name("config.py"))
        self._opening: tuple[int, int] | None = None  # This is the first row of an epoch: its epoch and step.
        self._epoch_steps: int | None = None
        self._validated = 0

    def add(self, row: Row) -> list[Entry] | None:
        if (step := count(row.get("step"))) is None:
            return None
        if "iter" not in row:
            self._validated = step
            values = {f"val/{name}": value for name, value in self._values(row).items()}
            return [Entry(max(step, self.last or 0), values)]
        if (epoch := count(row.get("epoch"))) is not None and epoch != self._last_epoch:
            # Each epoch logs at the same places, so their first rows are an epoch's length apart.
            if self._opening and epoch == self._opening[0] + 1 and step > self._opening[1]:
                self._epoch_steps = step - self._opening[1]
            self._opening = epoch, step
        return super().add(row)

    def _planned(self, name: str) -> int | None:
        loop = self.settings.values.get("train_cfg")
        return whole(loop.get(name)) if isinstance(loop, dict) else None

    @property
    def total(self) -> int | None:
        return (
            self._planned("max_iters")
            or (self._planned("max_epochs") or 0) * (self._epoch_steps or 0)
            or None
        )

    @property
    def finished(self) -> bool:
        return super().finished or self._validated == (
            self._planned("max_iters") or self._planned("max_epochs")
        )
