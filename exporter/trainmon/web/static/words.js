// The page's own words. English is the key; a name from the API has both.

export const language = localStorage.getItem("language") ?? (navigator.language.startsWith("zh") ? "zh" : "en");

const NAMES = {
  running: ["running", "训练中"], paused: ["paused", "已暂停"], stalled: ["stalled", "已卡住"],
  finished: ["finished", "已完成"], failed: ["failed", "已失败"], ended: ["ended", "已结束"], stopped: ["stopped", "已停止"], pruned: ["pruned", "已剪枝"],
  trouble: ["in trouble", "有问题"], alerted: ["with an alert", "有告警"], working: ["training and evaluation", "训练与评估"],
  data_wait: ["waiting for data", "等待数据"], redone: ["steps done twice", "重复训练"], between_attempts: ["between attempts", "两次启动之间"], unseen: ["not watched", "未监控"],
  starting: ["starting", "启动"], training: ["training", "训练"], eval: ["evaluation", "评估"], checkpoint: ["checkpoint", "保存检查点"], other: ["other", "其他"],
};

const CHINESE = {
  "Skip to the content": "跳到主要内容", "Resources": "资源", "Dark": "深色", "Light": "浅色",
  "The exporter does not answer.": "无法连接 exporter。", "What is shown is from {}.": "当前显示的是 {} 的数据。", "Overview": "概览",
  "Runs": "训练任务", "Filter by name": "按名称筛选", "Any state": "全部状态", "Any tag": "全部标签",
  "Compare": "对比", "Compare {}": "对比 {}", "Tick two runs to compare them.": "勾选两个任务即可对比。",
  "No run matches.": "没有符合条件的任务。", "{} more in the table": "表格中另有 {} 个", "{} more": "另有 {} 个", "{} runs": "{} 个任务",
  "Runs table": "任务表格", "Runs: {}": "共 {} 个任务", "Group by folder": "按目录分组", "No folder": "无目录", "Runs in trouble ({})": "有问题的任务（{}）",
  "Tick all": "全选", "Tick {}": "勾选 {}", "{} ticked": "已选 {} 个", "Tick runs to compare or delete them.": "勾选任务后可对比或删除。", "Up to {} runs can be compared.": "最多可对比 {} 个任务。",
  "Score": "得分", "Best score": "最佳得分", "best": "最佳", "Add a column": "添加列", "Hide {}": "隐藏 {}", "Metric": "指标", "Setting": "配置",
  "Delete": "删除", "Delete this run": "删除此任务", "Dismiss": "知道了", "Dismiss all": "全部知道了", "over": "已过去",
  "Delete {} from trainmon? Pushed points and notes are lost. Log files and checkpoints are not touched.": "从 trainmon 中删除 {}？上报的数据和备注将丢失，日志文件和检查点不受影响。",
  "Undo": "撤销", "Close": "关闭", "Deleted: {}": "已删除：{}", "Dismissed: {}": "已忽略：{}", "Nothing was deleted: {} is still running. Stop its job first.": "未删除任何任务：{} 仍在运行，请先停止它。",
  "Last loss": "最新损失", "last": "最新值", "lowest": "最小值", "highest": "最大值", "Which value of {}": "{} 的取值",
  "{} more settings differ.": "另有 {} 项配置不同。", "The settings of {} runs are not known.": "有 {} 个任务的配置未知。",
  "Only some of the logged steps are kept, evenly spread.": "这里只均匀保留了部分记录的步。",
  "No run has this name: {}": "没有这个名称的任务：{}", "No such curve in: {}": "这些任务没有该曲线：{}", "Only the first {} runs are drawn.": "仅绘制前 {} 个任务。",
  "Console": "控制台", "Traceback": "错误堆栈", "End of the output": "输出的末尾", "This is the last 16 KB of each log, with secrets masked.": "这里是每个日志的最后 16 KB，密钥已遮盖。",
  "No output is known. Start the job with “trainmon run”, or write its output to a .log file beside its other logs.": "没有已知的输出。请用 “trainmon run” 启动任务，或把输出写入其日志目录下的 .log 文件。",
  "The exporter does not answer. A server in between says: HTTP {}.": "无法连接 exporter。中间的服务器返回 HTTP {}。",
  "The script that draws charts did not load. Trying again.": "绘图脚本加载失败，正在重试。",
  "Minutes since start": "开始后的分钟数", "“to” must be greater than “from”.": "“到”必须大于“从”。",
  "No GPU readings are stored for this time.": "这段时间没有 GPU 记录。", "Outliers are counted at the edges. The values reach from {} to {}.": "离群值计入边缘。实际数值范围为 {} 到 {}。",
  "Alerts": "告警", "Runs of several users are here": "这里有多个用户的任务", "Log in to see their output and their alerts.": "登录后可查看它们的输出和告警。",
  "All is quiet.": "一切正常。", "Evidence and advice": "依据与建议", "step {}": "第 {} 步",
  "The exporter: {}": "Exporter：{}", "GPU {} does not answer": "GPU {} 无响应", "GPU {} is at {} °C": "GPU {} 温度达 {} °C",
  "Silences": "静默", "Silence for": "静默此告警", "2 hours": "2 小时", "1 day": "1 天", "1 week": "1 周", "End the silence": "取消静默",
  "Silenced by {} until {}": "已被 {} 静默，到 {} 为止", "It starts at {}.": "从 {} 开始生效。",
  "No runs yet": "还没有训练任务",
  "Watch a command, with no change to its code": "监控一条命令，无需改动代码",
  "Read the logs that you have": "读取已有的日志", "It prints the address of a page of its own.": "演示会打印它自己的页面地址。",
  "To follow them on this page, stop this exporter and start it again with `--logdir ./output`. Under compose, set TRAINMON_LOGDIR in .env.": "若要在本页面跟踪，请停止此 exporter，再加上 `--logdir ./output` 启动。使用 compose 时，请在 .env 中设置 TRAINMON_LOGDIR。",
  "Report from your training loop": "从训练循环中上报", "Or look around with a demo": "或者先看看演示",
  "No GPU was found. “trainmon doctor” says why.": "未发现 GPU，可运行 “trainmon doctor” 查看原因。",
  "GPU {} has failed, and needs a reset": "GPU {} 发生故障，需要复位", "GPU {} has failed, and the host needs a reboot": "GPU {} 发生故障，需要重启主机",
  "To watch a job that is not a run yet, run `trainmon watch PID` on the host.": "如需监控尚未列为任务的进程，请在宿主机上运行 `trainmon watch PID`。",
  "Watch a job that already runs": "监控已经在运行的任务", "Your own jobs that hold a GPU and write a loss to a file appear here by themselves.": "你自己的任务只要占用 GPU 并把损失写入文件，就会自动出现在这里。",
  "needs a reset": "需要复位", "{} more processes": "另有 {} 个进程", "A process": "一个进程",
  "GPU-hours by user, in this period": "这段时间各用户的卡时", User: "用户", Busy: "忙碌", Idle: "空占",
  "This run's GPUs are not known, so all are shown.": "无法确定该任务使用的 GPU，因此显示全部。",
  "Temperature": "温度", "Utilisation": "利用率", "Memory": "显存", "Power": "功耗", "Period": "时间范围", "lost": "无响应",
  "Progress": "进度", "Timeline": "时间线", "Samples": "样本", "Settings": "配置",
  "Step": "步数", "Time": "时间", "Epoch": "轮次", "Time left": "剩余时间", "Loss": "损失", "Eval loss": "验证损失",
  "Where the time went": "时间去向", "Goodput {}": "有效训练时间占比 {}", "{} GPU-hours lost": "浪费 {} 卡时", "Waits for data": "等待数据", "Waits for peers": "等待其他 rank",
  "Reward": "奖励", "Best {}": "最佳 {}", "Accuracy": "准确率", "Learning rate": "学习率", "Gradient norm": "梯度范数", "Steps/s": "步/秒", "Samples/s": "样本/秒", "Tokens/s": "token/秒",
  "attempt {}": "第 {} 次启动", "{} ranks": "{} 个 rank", "Axis": "横轴", "Smoothing": "平滑", "Log scale": "对数坐标",
  "from": "从", "to": "到", "Reset zoom": "重置缩放", "Drag over a chart to zoom.": "在图上拖动即可缩放。",
  "Other metrics": "其他指标", "Find a metric": "查找指标", "No metric matches.": "没有符合条件的指标。", "Show more ({} left)": "显示更多（还有 {} 个）",
  "Clip outliers": "忽略离群值", "Linear scale: these values are not all above 0.": "数值不全为正，因此使用线性坐标。",
  "{} is {} at step {}.": "{} 出现 {}（第 {} 步）。", "{} counts in another unit, and is placed by its times.": "{} 的步数单位不同，已按记录时间对齐。",
  "The log of {} has no times, so it is drawn only by step.": "{} 的日志没有记录时间，只能按步数绘制。",
  "Last progress": "最近进展", "{} ago": "{}前", "Eval accuracy": "验证准确率",
  "No points.": "暂无数据。", "Export CSV": "导出 CSV",
  "No run has this name.": "没有这个名称的任务。", "Summary": "总结", "Outcome": "结果", "Duration": "总时长",
  "Best eval loss": "最佳验证损失", "Best eval accuracy": "最佳验证准确率", "Lost to stalls": "卡住损失的时间", "GPU energy": "GPU 能耗",
  "It was stopped by a signal, such as Ctrl-C.": "任务已被信号停止，例如 Ctrl-C。", "Earlier run of this name": "同名的上一个任务",
  "It is over, but left no word of how.": "任务已结束，但无法得知结果。", "What to try": "建议",
  "Started": "开始训练", "Restarted: attempt {}": "重新启动（第 {} 次）", "ongoing": "持续中",
  "This run has logged no histogram, text or image.": "该任务没有记录直方图、文本或图像。",
  "Histograms": "直方图", "Text": "文本", "Images": "图像", "median": "中位数",
  "Display name": "显示名称", "Not saved yet.": "尚未保存。", "Tags, one on each line": "标签（每行一个）", "Description": "描述", "Save": "保存", "Saved.": "已保存。",
  "No settings are known.": "没有已知的配置。", "Run": "任务", "State": "状态",
  "Code and environment": "代码与环境",
  "d": "天", "h": "小时", "min": "分", "s": "秒",
};

/** Each `{}` takes the next value. */
export function t(text, ...values) {
  const own = language === "zh" && Object.hasOwn(CHINESE, text) ? CHINESE[text] : text;
  return own.replaceAll("{}", () => values.shift());
}

/** Return the name of a state or a phase. A user's own phase stays as it is. */
export const nameOf = (key) => (Object.hasOwn(NAMES, key) ? NAMES[key][+(language === "zh")] : key);
