"""Findings for two jobs that pass for one run."""

from trainmon.model.finding import Finding, Localized


def shared_logdir(shown: str, other: str, step: int | None) -> Finding:
    message = Localized(
        f"Two writers log the same tags into one directory at once: {shown} and {other}. "
        "The metrics follow one of them at a time.",
        f"两个进程同时向同一目录写入相同的标签：{shown} 和 {other}。指标每次只跟随其中一个。",
    )
    advice = Localized(
        "Give each job a log directory of its own. If these are ranks of one job, write from rank 0 only.",
        "为每个任务使用单独的日志目录；若它们是同一任务的不同 rank，请只让 rank 0 写日志。",
    )
    return Finding("shared_logdir", "warning", step, message, (advice,))


def shared_name(step: int | None) -> Finding:
    message = Localized(
        "Two jobs push under this name at once. The metrics follow the newer one.",
        "两个任务同时使用此名称推送。指标跟随较新的任务。",
    )
    advice = Localized("Give each job a name of its own.", "为每个任务使用不同的名称。")
    return Finding("shared_logdir", "warning", step, message, (advice,))
