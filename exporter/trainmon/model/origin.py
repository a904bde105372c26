"""Where a run's loss comes from, and how to say so."""

import os
from dataclasses import dataclass
from typing import Literal

from trainmon.model.finding import Localized
from trainmon.model.logs import Source
from trainmon.model.run import StepUnit

NO_LOSS = Localized(
    'No loss is seen, so NaN and divergence cannot be caught. Add `print(f"step {step} loss {loss:.4f}")` to the training loop.',
    '未看到损失值，因此无法发现 NaN 和发散。请在训练循环中加入 `print(f"step {step} loss {loss:.4f}")`。',
)
TOO_SHORT = Localized(
    "The Trainer ended before it logged a loss. Set `logging_steps` below the number of steps.",
    "Trainer 在记录损失之前就结束了。请把 `logging_steps` 设为小于总步数的值。",
)
FILE_IS_GONE = Localized(
    "The loss was read from {}, which is gone, so its curves cannot be drawn.",
    "损失原本读自 {}，该文件已不存在，因此无法绘制曲线。",
)
_COUNTED = {
    "step": Localized("", ""),
    "epoch": Localized(" Its steps are epochs.", "步数按轮次（epoch）计。"),
    "line": Localized(" It prints no step, so its lines are counted.", "输出中没有步数，因此按行计数。"),
}


@dataclass(frozen=True)
class Origin:
    source: Source | Literal["pushes"]
    file: str = ""
    unit: StepUnit = "step"

    def describe(self) -> Localized:
        name, counted = os.path.basename(self.file), _COUNTED[self.unit]
        if self.source == "pushes":
            return Localized("The loss is pushed by the trainer.", "损失由训练进程推送。")
        if not name:
            return Localized(
                f"The loss is read from what the job prints.{counted.en}", f"损失读自任务的输出。{counted.zh}"
            )
        return Localized(f"The loss is read from {name}.{counted.en}", f"损失读自 {name}。{counted.zh}")
