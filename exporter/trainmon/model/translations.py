"""Chinese for what reaches a command as English text: the sources' faults, and the servers' first log lines."""

import re

from trainmon.model.finding import Localized

# Each {} stands for a name or for another of these texts. The first entry that fits is used.
# fmt: off
CHINESE = {
    # What the exporter and the relay log as they start
    "serving on {}; the page is at {}": "正在监听 {}；监控页面：{}",
    "relaying from {}": "正在转发来自 {} 的告警",
    "gpu: {}": "GPU：{}",
    "logdir {}: {}": "日志目录 {}：{}",
    "alertmanager: cannot ask Alertmanager: {}": "无法连接 Alertmanager：{}",
    "{}: working again": "{}：已恢复",
    # The driver and the GPUs
    "no NVIDIA driver was found (libnvidia-ml.so.1); install one, or give the container the GPUs":
        "未找到 NVIDIA 驱动（libnvidia-ml.so.1）；请安装驱动，或把 GPU 分配给容器",
    "the NVIDIA driver reports no GPU that this process may open": "NVIDIA 驱动没有报告任何本进程可以打开的 GPU",
    "the NVIDIA driver is not loaded; see what nvidia-smi says": "NVIDIA 驱动未加载；请查看 nvidia-smi 的输出",
    "this user may not open /dev/nvidiactl; check its owner and mode": "当前用户无权打开 /dev/nvidiactl；请检查它的属主和权限",
    "the NVIDIA library and the loaded driver differ in version; "
    "reboot to finish the driver's upgrade, or reload the driver and restart trainmon":
        "NVIDIA 库与已加载的驱动版本不一致；请重启主机以完成驱动升级，或重新加载驱动后重启 trainmon",
    "NVML fails with an unknown error; see dmesg; a container that has lost its GPUs must be restarted":
        "NVML 报告未知错误；请查看 dmesg；容器丢失 GPU 后必须重启",
    "NVML fails with error {}": "NVML 返回错误 {}",
    "no GPU can be read: {}": "所有 GPU 都无法读取：{}",
    "it has fallen off the bus; reboot, and check its power and cooling": "已掉卡；请重启主机，并检查供电和散热",
    "it needs a reset: stop its jobs and trainmon, and run nvidia-smi -r":
        "需要重置：请先停止卡上的任务和 trainmon，再运行 nvidia-smi -r",
    "the driver no longer finds it; reboot": "驱动已找不到这张卡；请重启主机",
    "the driver no longer lists it; see dmesg, or restart trainmon if it was removed":
        "驱动已不再列出这张卡；请查看 dmesg；如果卡是有意移除的，请重启 trainmon",
    "the card does not report it": "显卡不提供",
    "the driver or nvidia-ml-py is too old": "驱动或 nvidia-ml-py 版本太旧",
    "the driver does not know it": "驱动不支持",
    "the driver sends no events for it": "驱动不发送相关事件",
    "it needs privileges": "需要更高的权限",
    "NVML profiles only Hopper and newer cards": "NVML 只对 Hopper 及更新的显卡提供性能计数",
    # Files
    "{}: not served, so left out: {}": "{}：以下字段不受支持，已忽略：{}",
    "{} is over 1 MiB, too long for a counters file": "{} 超过 1 MiB，不像是 counters 文件",
    "{} is not CSV in UTF-8; save it as that": "{} 不是 UTF-8 编码的 CSV；请按这种格式另存",
    "{}, line {}: write `FIELD, type, help` with commas between them; the type is gauge, counter or label":
        "{} 第 {} 行：请写成 `FIELD, type, help`，用逗号分隔；type 为 gauge、counter 或 label",
    "{} lists no field that trainmon serves, such as {}": "{} 中没有 trainmon 支持的字段（例如 {}）",
    "cannot read the counters file {}: {}": "无法读取 counters 文件 {}：{}",
    "cannot read {}: {}": "无法读取 {}：{}",
    "{} must hold `key: value` lines, with a space after each colon": "{} 的内容应为 `key: value`，冒号后要有空格",
    "{} is not UTF-8 text, or holds a control character; save it as UTF-8": "{} 不是 UTF-8 文本，或含有控制字符；请另存为 UTF-8",
    "{}, line {}: write `key: value`, with a plain colon and a plain space":
        "{} 第 {} 行：请写成 `key: value`，冒号和空格都用半角",
    "indent with spaces, since YAML allows no tabs": "请用空格缩进，YAML 不允许制表符",
    "{}, line {}: {}": "{} 第 {} 行：{}",
    "No such file or directory": "文件或目录不存在",
    "Not a directory": "不是目录",
    "Permission denied": "没有权限",
    "Read-only file system": "文件系统只读",
    # Settings
    "no exporter is at {}": "{} 没有响应",
    "listening on {} means that other hosts can reach the exporter, so it refuses pushes; set TRAINMON_TOKEN":
        "监听 {} 意味着其他主机也能访问 exporter，因此它拒绝推送；请设置 TRAINMON_TOKEN",
    "{} means that other hosts can reach the exporter, so it refuses pushes; set TRAINMON_TOKEN":
        "{} 意味着其他主机也能访问 exporter，因此它拒绝推送；请设置 TRAINMON_TOKEN",
    "no chat is set, so none gets alerts; set one of {}": "没有配置任何通知渠道，告警不会发出；请设置以下变量之一：{}",
    "{}: a web address holds no space, quote or bracket": "{}：网址中不能有空格、引号或括号",
    "{}: it must start with http:// or https:// and a host": "{}：必须以 http:// 或 https:// 加主机名开头",
    "{} is not {}; copy the bot's whole address": "{} 不是 {} 的形式；请复制机器人的完整地址",
    "{} has no address to go with it; set {}": "设置了 {}，却没有对应的地址；请设置 {}",
    "{} must start with SEC; copy the bot's signing secret": "{} 必须以 SEC 开头；请复制机器人的加签密钥",
    "{}: apprise does not understand address {}; correct it": "{}：apprise 无法识别第 {} 个地址；请改正",
}
# fmt: on


def translated(text: str) -> Localized:
    """A text that is not listed stays English."""
    for english, chinese in CHINESE.items():
        if found := re.fullmatch("(.+?)".join(map(re.escape, english.split("{}"))), text):
            return Localized(text, chinese.format(*(translated(part).zh for part in found.groups())))
    return Localized(text, text)
