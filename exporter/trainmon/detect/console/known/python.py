"""Known errors of Python itself."""

# ruff: noqa: E501

from trainmon.detect.console.known.entry import Known
from trainmon.model.finding import Localized

# fmt: off
ERRORS = (
    Known("unexpected_argument", r"got an unexpected keyword argument",
          "The caller and the callee are of different versions: install the versions that the project pins, or upgrade both (often transformers with accelerate, peft or trl). Otherwise remove the argument.",
          "调用方与被调用方的版本不一致：安装项目指定的版本，或同时升级两者（常见于 transformers 与 accelerate、peft、trl）。否则请去掉该参数。",
          near=r"-packages/(?!torch/nn/) | (arguments|config|trainer|accelerator|tokenizer\w*|adamw?|lr\w*|scheduler|model|lm|dataset|loader|plugin)\.\w+\(\) got | typeerror: __init__\(\) got"),
    Known("command_not_found", r": command not found$ | 不是内部或外部命令 | 未找到命令 | is not recognized as an internal",
          "The command is not on this job's PATH: activate the environment that it is installed in, or install its package there.",
          "该命令不在任务的 PATH 中：请激活安装了它的环境，或在当前环境中安装对应的包。", cause="missing_file",
          summary=Localized("A command was not found", "找不到命令")),
    Known("old_python", r"unsupported operand type\(s\) for \|: '(type|types\.genericalias|_genericalias) | 'type' object is not subscriptable",
          "The code needs a newer Python: use 3.10 or later.",
          "这段代码需要更新的 Python：请使用 3.10 及以上版本。"),
    Known("text_encoding", r"codec can't (de|en)code",
          'Open the file with its real encoding, usually encoding="utf-8", or set PYTHONUTF8=1.',
          '按文件的实际编码打开（通常是 encoding="utf-8"），或设置 PYTHONUTF8=1。'),
    Known("permission", r"permissionerror: \[errno 13\] | read-only file system",
          "Write where this user may: move the output directory, or HF_HOME and TRITON_CACHE_DIR for caches, or correct the path's owner.",
          "请写到当前用户有权限的位置：更换输出目录，缓存则修改 HF_HOME 和 TRITON_CACHE_DIR，或修正该路径的属主。"),
    Known("label_file", r"indexerror: list index out of range",
          "A line of the label file cannot be split: put one tab between the image's path and its label.",
          "标注文件中有一行无法拆分：图片路径和标注之间请用一个制表符（Tab）分隔。", near=r"when parsing line"),
    Known("not_serializable", r"object of type \w+ is not json serializable",
          "Convert tensors and NumPy values with .item() or .tolist(), and other objects with str(), before they are logged or saved.",
          "记录或保存之前，用 .item() 或 .tolist() 转换张量和 NumPy 数值，其他对象用 str() 转换。"),
    Known("model_attribute", r"'\w+(model|forcausallm|forconditionalgeneration|tokenizer(fast)?|config|processor)' object has no attribute",
          "If this class comes from transformers or from the model's repository, their versions differ: update the model's code files and install the transformers that its card names. Otherwise check the name.",
          "若该类来自 transformers 或模型仓库，说明两者版本不一致：更新模型的代码文件，并安装模型卡要求的 transformers 版本。否则请检查属性名。"),
)
# fmt: on
