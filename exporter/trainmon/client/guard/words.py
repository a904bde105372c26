"""What the guard says."""

from trainmon.model.finding import Localized, join

ADVICE = (
    Localized(
        "Next time use a smaller batch with more accumulation, or gradient checkpointing.",
        "下次请减小 batch 并增加梯度累积，或启用梯度检查点。",
    ),
)
NO_ROWS = "an unsplittable batch"
SAVED = Localized("Saved a checkpoint.", "已保存检查点。")
NOT_SAVED = Localized("No checkpoint could be saved, so it goes on.", "未能保存检查点，训练继续。")
STOPPED = Localized(
    "Its need is still growing. Saved a checkpoint and stopped.", "显存需求仍在增长。已保存检查点并停止训练。"
)
RESUMED = Localized("Resumed.", "已恢复训练。")
GAVE_UP = Localized("The other process is still there. Resumed anyway.", "其他进程仍未退出，已继续训练。")


def need(pressure: float, no_cut: str | None) -> Localized:
    level = Localized(
        f"The job needs {pressure:.0%} of the GPU memory that it can have.",
        f"任务已需要可用显存的 {pressure:.0%}。",
    )
    why = Localized(f"The batch cannot be cut safely ({no_cut}).", f"无法安全地拆分 batch（{no_cut}）。")
    return join(level, why if no_cut else None)


def cut(before: int, after: int) -> Localized:
    return Localized(
        f"Cut the micro-batch from {before} to {after}; the effective batch is the same.",
        f"已将 micro-batch 从 {before} 减为 {after}，等效 batch 不变。",
    )


def paused(seconds: float) -> Localized:
    return Localized(
        f"Paused for up to {seconds:g} s, while another process holds the memory.",
        f"其他进程占用了显存，已暂停，最长等待 {seconds:g} 秒。",
    )


def paused_for_signal(pid: int) -> Localized:
    return Localized(f"Paused until `kill -USR1 {pid}`.", f"已暂停，执行 `kill -USR1 {pid}` 后恢复。")
