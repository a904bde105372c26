"""The bundle's alerts, with what a person is told of each. The runbooks are made from this."""

from typing import NamedTuple

from trainmon.model.finding import Kind, Localized


class Runbook(NamedTuple):
    title: Localized
    checks: tuple[Localized, ...]
    # A template that the alert's labels and annotations fill in. An alert for a finding uses the finding's message.
    problem: Localized | None
    kind: Kind | None
    clears: bool  # A message is sent when the alert resolves.


def _runbook(
    title: Localized,
    *checks: Localized,
    problem: Localized | None = None,
    kind: Kind | None = None,
    clears: bool = True,
) -> Runbook:
    return Runbook(title, checks, problem, kind, clears)


# fmt: off
_COOLING = Localized("Check the fans, the filters and the room's temperature.", "检查风扇、滤网和机房温度。")
_SMALLER = Localized("Lower the batch size, or turn on gradient checkpointing.", "减小批大小，或开启梯度检查点。")
_DMESG = Localized("Read the lines with `Xid` in `dmesg`.", "查看 `dmesg` 中含 `Xid` 的记录。")
_RESET = Localized("Stop the GPU's jobs and trainmon, and run `nvidia-smi -r -i GPU` or reboot.",
              "停止该 GPU 上的任务和 trainmon，然后执行 `nvidia-smi -r -i GPU` 或重启主机。")
_RESUME = Localized("Resume from a checkpoint saved before it began.", "从问题出现之前保存的检查点恢复。")
_RATE = Localized("Lower the learning rate, lengthen the warm-up, or clip gradients.", "降低学习率、延长预热或裁剪梯度。")
_BATCHES = Localized("Look at the batches around that step.", "检查该步附近的数据。")
_PEERS = Localized("Compare its clock, temperature and throttling with its peers'.",
              "将其频率、温度和降频情况与其他 GPU 对比。")

_RANK = Localized("Compare that rank's wait for data, its GPU's clock and its host's load with the others'.",
             "将该 rank 的数据等待时间、GPU 频率和主机负载与其他 rank 对比。")

RUNBOOKS: dict[str, Runbook] = {
    "GpuTemperatureHigh": _runbook(
        Localized("A GPU is too hot", "GPU 温度过高"),
        _COOLING,
        Localized("Lower the power limit with `nvidia-smi -i GPU -pl WATTS`.",
             "用 `nvidia-smi -i GPU -pl WATTS` 降低功耗上限。"),
        problem=Localized("GPU {gpu} is at {value} °C.", "GPU {gpu} 温度为 {value} °C。"),
    ),
    "GpuMemoryElevated": _runbook(
        Localized("A GPU's memory is over 80% full", "GPU 显存占用超过 80%"),
        Localized("A steady level needs nothing. If it climbs, look for tensors kept across steps.",
             "占用平稳则无需处理；若持续上升，请排查跨步保留的张量。"),
    ),
    "GpuMemoryHigh": _runbook(
        Localized("A GPU's memory is nearly full", "GPU 显存即将用尽"),
        Localized("A steady level may be only a framework's cache. If it grows, save a checkpoint before it runs out.",
             "占用平稳时可能只是框架的缓存；若持续增长，请在显存耗尽前保存检查点。"),
        problem=Localized("GPU {gpu} has {value}% of its memory in use.", "GPU {gpu} 显存已使用 {value}%。"),
    ),
    "GpuMemoryOnlyCache": _runbook(
        Localized("A full GPU holds mostly cache", "GPU 显存大多只是缓存"),
        Localized("Nothing: PyTorch gives its cache up when it needs to. This keeps GpuMemoryHigh out of the chat.",
             "无需处理：PyTorch 会在需要时释放缓存。此告警使 GpuMemoryHigh 不发送到聊天。"),
    ),
    "GpuThrottled": _runbook(
        Localized("A GPU is being slowed down", "GPU 正在降频"),
        _COOLING,
        Localized("For a power brake, check the power supplies and their cables.", "若为电源制动，请检查电源及其线缆。"),
        problem=Localized("Heat or the power brake has slowed GPU {gpu} for {value}% of the last two minutes.",
                     "过去两分钟内，GPU {gpu} 有 {value}% 的时间因过热或电源制动而降频。"),
    ),
    "GpuSeriousXid": _runbook(
        Localized("A GPU reported a serious fault", "GPU 报告严重故障"),
        _RESET,
        Localized("If it comes back, stop using the card and give the vendor the output of `nvidia-bug-report.sh`.",
             "若再次出现，请停用该卡，并把 `nvidia-bug-report.sh` 的输出交给厂商。"),
        problem=Localized("GPU {gpu} reported XID {xid}.", "GPU {gpu} 报告了 XID {xid}。"),
        clears=False,
    ),
    "GpuNeedsRecovery": _runbook(
        Localized("The driver says that a GPU needs recovery", "驱动报告 GPU 需要恢复操作"),
        _RESET,
        problem=Localized("GPU {gpu} needs the action {action}.", "GPU {gpu} 需要执行恢复操作：{action}。"),
    ),
    "GpuMemoryErrors": _runbook(
        Localized("A GPU has uncorrectable memory errors", "GPU 出现不可纠正的显存错误"),
        _RESET,
        _RESUME,
        problem=Localized("GPU {gpu} has had uncorrectable ECC errors since its driver was loaded: {value}.",
                     "自驱动加载以来，GPU {gpu} 出现 {value} 次不可纠正的 ECC 错误。"),
    ),
    "GpuRemapFailed": _runbook(
        Localized("A GPU cannot repair its memory", "GPU 无法修复显存"),
        Localized("Move the jobs off the card, and ask the vendor to replace it.", "将任务迁出该卡，并联系厂商更换。"),
        problem=Localized("GPU {gpu} failed to remap a faulty memory row.", "GPU {gpu} 重映射故障显存行失败。"),
    ),
    "GpuLost": _runbook(
        Localized("A GPU has stopped answering", "GPU 失去响应"),
        _DMESG,
        Localized("If `nvidia-smi` works on the host and not in the container, restart the container. "
                  "`systemctl daemon-reload` can cause this.",
             "若 `nvidia-smi` 在宿主机上正常而在容器内失败，请重启容器。`systemctl daemon-reload` 可能导致此问题。"),
        Localized("Otherwise reboot, and check the card's power and seating.", "否则请重启主机，并检查该卡的供电和插槽。"),
        problem=Localized("GPU {gpu} does not answer.", "GPU {gpu} 没有响应。"),
    ),
    "GpuIdleHoldingMemory": _runbook(
        Localized("An idle GPU holds memory", "空闲的 GPU 仍占用显存"),
        Localized("Ask its user to end what a crashed job or a forgotten notebook left behind. `trainmon gpus` has the PID.",
             "请占用者结束崩溃任务或被遗忘的 notebook 留下的进程；PID 可用 `trainmon gpus` 查看。"),
    ),
    "GpuSlowerThanPeers": _runbook(
        Localized("A GPU runs slower than its peers", "某个 GPU 比同任务的其他 GPU 慢"),
        _PEERS,
        Localized("Look on the GPUs dashboard for a lowered power limit.", "在 GPUs 面板上检查功耗上限是否被调低。"),
    ),
    "TrainingFailed": _runbook(
        Localized("Training failed", "训练失败"),
        Localized("Run `trainmon diagnose` on its console log.", "对其控制台日志运行 `trainmon diagnose`。"),
        Localized("If the log has no error, look in `dmesg` and the scheduler's log for a kill.",
             "若日志中没有报错，请在 `dmesg` 和调度器日志中查找进程被杀的记录。"),
        kind="failure",
        clears=False,
    ),
    "TrainingStalled": _runbook(
        Localized("Training has stalled", "训练卡住"),
        Localized("Run `py-spy dump --pid PID` on the suspect rank.", "对可疑的 rank 运行 `py-spy dump --pid PID`。"),
        Localized("Check the data loader, the storage and the network.", "检查数据加载、存储和网络。"),
        kind="stall",
    ),
    "TrainingLossNotFinite": _runbook(
        Localized("The loss is NaN or infinite", "损失为 NaN 或无穷大"),
        _BATCHES,
        Localized("Use bf16 in place of fp16.", "用 bf16 代替 fp16。"),
        _RESUME,
        kind="non_finite",
    ),
    "TrainingLossCollapsed": _runbook(
        Localized("The loss is stuck at 0", "损失停留在 0"),
        Localized("Look for NaN in the gradient norm: Hugging Face logs a NaN loss as 0.",
             "查看梯度范数是否为 NaN：Hugging Face 会把 NaN 损失记为 0。"),
        Localized("Check that masking or truncation has left some labels.", "确认掩码或截断之后仍有有效标签。"),
        kind="collapse",
    ),
    "TrainingDiverged": _runbook(
        Localized("Training has diverged", "训练发散"),
        _RATE,
        _RESUME,
        kind="divergence",
    ),
    "TrainingLossSpike": _runbook(
        Localized("The loss spiked", "损失出现尖峰"),
        _BATCHES,
        Localized("If spikes recur, clip gradients.", "若反复出现，请裁剪梯度。"),
        kind="spike",
    ),
    "TrainingPlateau": _runbook(
        Localized("The loss has stopped falling", "损失不再下降"),
        Localized("Check the schedule, and that the intended parameters are trainable.",
             "检查学习率调度，并确认应训练的参数未被冻结。"),
        kind="plateau",
    ),
    "TrainingOverfitting": _runbook(
        Localized("The model is overfitting", "模型过拟合"),
        Localized("Keep the checkpoint at `training_best_score_step`, and stop early or add data.",
             "保留 `training_best_score_step` 处的检查点，并提前停止或增加数据。"),
        kind="overfitting",
    ),
    "TrainingGradientExplosion": _runbook(
        Localized("Gradients are exploding", "梯度爆炸"),
        _RATE,
        kind="gradient_explosion",
    ),
    "TrainingGradientVanishing": _runbook(
        Localized("Gradients are vanishing", "梯度消失"),
        Localized("Look for a detached tensor, frozen layers or fp16 underflow.",
             "排查被 detach 的张量、被冻结的层或 fp16 下溢。"),
        kind="gradient_vanishing",
    ),
    "TrainingRewardCollapsed": _runbook(
        Localized("The reward has collapsed", "奖励崩塌"),
        _RESUME,
        Localized("Lower the learning rate, or raise the KL penalty.", "降低学习率，或加大 KL 惩罚。"),
        Localized("Read some answers, and check that the reward function still parses them.",
             "查看一些回答，并确认奖励函数仍能正确解析它们。"),
        kind="reward_collapse",
    ),
    "TrainingNotLearning": _runbook(
        Localized("The policy is learning nothing", "策略没有学习信号"),
        Localized("If all answers to a prompt get one reward, check the reward function and the prompts' difficulty.",
             "若同一提示的所有回答奖励都相同，请检查奖励函数和提示的难度。"),
        Localized("If rewards differ, check that the parameters are trainable and the answers not all masked.",
             "若奖励存在差异，请确认参数可训练，且回答没有被全部屏蔽。"),
        kind="no_learning",
    ),
    "TrainingAnswersTruncated": _runbook(
        Localized("Most answers are cut off", "大部分回答被截断"),
        Localized("Raise the length limit, or check the end-of-text token.", "调高长度上限，或检查结束符（EOS）。"),
        kind="truncation",
    ),
    "TrainingKlExplosion": _runbook(
        Localized("The policy has drifted far from its reference", "策略严重偏离参考模型"),
        Localized("Lower the learning rate, or raise the KL penalty.", "降低学习率，或加大 KL 惩罚。"),
        kind="kl_explosion",
    ),
    "TrainingSlowdown": _runbook(
        Localized("Training has slowed down", "训练变慢"),
        Localized("Idle GPUs point to the input; busy ones to throttling or another job.",
             "GPU 空闲说明瓶颈在数据输入；GPU 繁忙则可能是降频或有其他任务。"),
        kind="slowdown",
    ),
    "TrainingWaitsForData": _runbook(
        Localized("Training waits for data", "训练在等待数据"),
        Localized("Give the loader more workers, and keep the data on a local disk.",
             "增加数据加载 worker，并把数据放在本地磁盘上。"),
        kind="data_wait",
    ),
    "TrainingGpuUnused": _runbook(
        Localized("A run is not using its GPUs", "任务没有使用分配的 GPU"),
        Localized("Check that PyTorch is a CUDA build, and that a job for several GPUs is started with torchrun.",
             "确认 PyTorch 是 CUDA 版，且多卡任务是用 torchrun 启动的。"),
        kind="gpu_unused",
    ),
    "TrainingStraggler": _runbook(
        Localized("One rank holds the others up", "某个 rank 拖慢了其他 rank"),
        _RANK,
        kind="straggler",
    ),
    "TrainingStragglerAcrossNodes": _runbook(
        Localized("One rank holds the other nodes up", "某个 rank 拖慢了其他节点"),
        _RANK,
    ),
    "TrainingMemoryGrowth": _runbook(
        Localized("Memory is running out", "内存即将耗尽"),
        Localized("Save a checkpoint, and look for tensors or batches kept across steps.",
             "先保存检查点，再排查跨步保留的张量或数据。"),
        kind="memory_growth",
    ),
    "TrainingDiskFilling": _runbook(
        Localized("The disk is filling up", "磁盘即将写满"),
        Localized("Delete old checkpoints, and limit how many are kept.", "删除旧的检查点，并限制保留数量。"),
        kind="disk_filling",
    ),
    "TrainingSharedLogdir": _runbook(
        Localized("Two jobs pass for one run", "两个任务被当作同一任务"),
        Localized("Give each job a log directory of its own.", "为每个任务使用单独的日志目录。"),
        kind="shared_logdir",
    ),
    "TrainingMemoryGuard": _runbook(
        Localized("The memory guard stepped in", "显存保护已介入"),
        Localized("Read on the run's page what it did.", "在任务页面查看它采取的措施。"),
        _SMALLER,
        kind="guard",
        clears=False,
    ),
    "TrainingCustomAlert": _runbook(
        Localized("A message from your training code", "来自训练代码的消息"),
        Localized("Read the text that the trainer gave to `run.alert()`, on the run's page.",
             "在任务页面查看训练代码传给 `run.alert()` 的内容。"),
        kind="custom",
        clears=False,
    ),
    "TrainingFinished": _runbook(
        Localized("Training finished", "训练完成"),
        Localized("Check the last evaluation, and release the GPUs.", "查看最后一次评估结果，并释放 GPU。"),
        clears=False,
    ),
    "TrainingStopped": _runbook(
        Localized("Training was stopped", "训练已被停止"),
        Localized("Nothing, if you stopped it. To go on, resume from its last checkpoint.",
             "若是你停止的则无需处理；如需继续，请从最近的检查点恢复。"),
        clears=False,
    ),
    "TrainingEnded": _runbook(
        Localized("Training ended, outcome unknown", "训练已结束，结果未知"),
        Localized("Read the end of its console log: it may have finished, been stopped, or hung.",
             "查看控制台日志的结尾：它可能已完成、被中止或卡住。"),
        Localized("To have the outcome known, call `trainmon.finish()` or start the job with `trainmon run`.",
             "如需得知结束方式，请调用 `trainmon.finish()`，或用 `trainmon run` 启动任务。"),
        clears=False,
    ),
    "TrainingRankBehind": _runbook(
        Localized("A rank is behind the others", "某个 rank 落后于其他 rank"),
        Localized("Check that rank's data loader and storage.", "检查该 rank 的数据加载和存储。"),
        _PEERS,
    ),
    "TrainingCutOff": _runbook(
        Localized("A run has lost an exporter or a GPU", "任务失去了 exporter 或 GPU"),
        Localized("See ExporterDown or GpuLost. This keeps the stall that follows out of the chat.",
             "参见 ExporterDown 或 GpuLost。有此告警时，随后的“训练卡住”不再发送到聊天。"),
    ),
    "ExporterDown": _runbook(
        Localized("The exporter is down", "exporter 已离线"),
        Localized("Check that the host is up: its runs may have died with it.",
             "确认主机是否在线：其上的任务可能已一同中止。"),
        Localized("On that host, read `journalctl -u trainmon`, `docker compose logs exporter`, "
                  "or the output of `trainmon serve` or `trainmon up`.",
             "在该主机上查看 `journalctl -u trainmon`、`docker compose logs exporter`，"
             "或 `trainmon serve`、`trainmon up` 的输出。"),
        problem=Localized("Prometheus cannot reach {instance}, so nothing there is being watched.",
                     "Prometheus 无法访问 {instance}，该主机上的任务已无人监控。"),
    ),
    "ExporterMissing": _runbook(
        Localized("There is no exporter", "没有任何 exporter"),
        Localized("On Kubernetes, read `kubectl describe daemonset trainmon`, and check the PodMonitor's labels.",
             "在 Kubernetes 上，请查看 `kubectl describe daemonset trainmon`，并检查 PodMonitor 的标签。"),
        Localized("Elsewhere, name the exporters' scrape job `trainmon`.",
             "其他环境下，请把 exporter 的抓取任务命名为 `trainmon`。"),
        problem=Localized("Prometheus knows of no exporter, so nothing is being watched.",
                     "Prometheus 没有发现任何 exporter，所有任务都无人监控。"),
    ),
    "ExporterSourceDown": _runbook(
        Localized("The exporter cannot read a source", "exporter 无法读取数据源"),
        Localized("Run `trainmon doctor` on that host.", "在该主机上运行 `trainmon doctor`。"),
        Localized("For a log directory, check its mount and permissions.", "若是日志目录，请检查挂载和权限。"),
        problem=Localized("The source {what} cannot be read.", "无法读取数据源 {what}。"),
    ),
    "ExporterDroppingData": _runbook(
        Localized("The exporter is dropping data", "exporter 正在丢弃数据"),
        Localized("For `tag_cap` raise `--max-tags`, and for `series_cap` raise `--max-series`.",
             "`tag_cap` 请调大 `--max-tags`；`series_cap` 请调大 `--max-series`。"),
        Localized("`damaged` is a corrupt log file, and `client_buffer` a trainer that could not reach the exporter.",
             "`damaged` 表示日志文件损坏；`client_buffer` 表示训练进程曾连不上 exporter。"),
    ),
    "NotificationsFailing": _runbook(
        Localized("A chat is not getting messages", "某个聊天渠道收不到消息"),
        Localized("Run `trainmon relay --test`, which prints each chat's answer.",
             "运行 `trainmon relay --test`，查看各聊天渠道的应答。"),
        Localized("Check the bot's address, secret, keywords and allowed IP addresses.",
             "检查机器人的地址、密钥、关键词和 IP 白名单。"),
        problem=Localized("Messages to {chat} are failing.", "发往 {chat} 的消息发送失败。"),
    ),
    "NotifierDown": _runbook(
        Localized("Alerts cannot be delivered", "告警无法送达"),
        Localized("Read `docker compose logs relay alertmanager`, or the output of `trainmon up`.",
             "查看 `docker compose logs relay alertmanager` 或 `trainmon up` 的输出。"),
        problem=Localized("Prometheus cannot reach {job}.", "Prometheus 无法访问 {job}。"),
    ),
    "Heartbeat": _runbook(
        Localized("The alerting path works", "告警链路正常"),
        Localized("Nothing: it fires while TRAINMON_HEARTBEAT_URL is set. If the outside service misses it, check the host.",
             "无需处理：设置了 TRAINMON_HEARTBEAT_URL 时它会一直触发。若外部服务收不到心跳，请检查主机。"),
    ),
}
# fmt: on
FOR_KIND: dict[Kind, str] = {runbook.kind: name for name, runbook in RUNBOOKS.items() if runbook.kind}
FOR_END = {"finished": "TrainingFinished", "stopped": "TrainingStopped", "ended": "TrainingEnded"}
EVENT_SECONDS = 600.0  # The rules keep an event's alert firing for this long.
SHARED_ENDS = (FOR_END["finished"], FOR_END["ended"])  # A sweep has many, so they share a message.
