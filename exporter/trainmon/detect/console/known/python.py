"""Known errors of Python itself."""

# ruff: noqa: E501

from trainmon.detect.console.known.entry import Known

# fmt: off
ERRORS = (
    Known("unexpected_argument", r"got an unexpected keyword argument",
          "The caller and the callee are of different versions: install the versions that the project pins, or upgrade both (often transformers with accelerate, peft or trl). Otherwise remove the argument.",
          "调用方与被调用方的版本不一致：安装项目指定的版本，或同时升级两者（常见于 transformers 与 accelerate、peft、trl）。否则请去掉该参数。"),
    Known("old_python", r"unsupported operand type\(s\) for \|: '(type|types\.genericalias|_genericalias) | 'type' object is not subscriptable",
          "The code needs a newer Python: use 3.10 or later.",
          "这段代码需要更新的 Python：请使用 3.10 及以上版本。"),
    Known("text_encoding", r"codec can't (de|en)code",
          'Open the file with its real encoding, usually encoding="utf-8", or set PYTHONUTF8=1.',
          '按文件的实际编码打开（通常是 encoding="utf-8"），或设置 PYTHONUTF8=1。'),
    Known("permission", r"permissionerror: \[errno 13\] | read-only file system",
          "Write where this user may: move the output directory, or HF_HOME and TRITON_CACHE_DIR for caches, or correct the path's owner.",
          "请写到当前用户有权限的位置：更换输出目录，缓存则修改 HF_HOME 和 TRITON_CACHE_DIR，或修正该路径的属主。"),
    Known("not_serializable", r"object of type \w+ is not json serializable",
          "Convert tensors and NumPy values with .item() or .tolist(), and other objects with str(), before they are logged or saved.",
          "记录或保存之前，用 .item() 或 .tolist() 转换张量和 NumPy 数值，其他对象用 str() 转换。"),
    Known("model_attribute", r"'\w+(model|forcausallm|forconditionalgeneration|tokenizer(fast)?|config|processor)' object has no attribute",
          "If this class comes from transformers or from the model's repository, their versions differ: update the model's code files and install the transformers that its card names. Otherwise check the name.",
          "若该类来自 transformers 或模型仓库，说明两者版本不一致：更新模型的代码文件，并安装模型卡要求的 transformers 版本。否则请检查属性名。"),
    Known("library_mismatch", r"attributeerror: | typeerror:",
          "This was raised inside a library, often because its version does not fit its neighbours': install the versions that the project pins, or upgrade it together with transformers and accelerate. If they fit, check what your own code passes to it.",
          "错误发生在库的内部，常见原因是它与相关库的版本不匹配：安装项目指定的版本，或把它与 transformers、accelerate 一起升级。若版本无误，请检查自己的代码传给它的参数。",
          near=r'-packages/(transformers|trl|peft|accelerate|unsloth\w*|vllm|deepspeed|bitsandbytes|verl|swift|ultralytics|diffusers)/[^"]{1,200}",line(?!.*file")'),
)
# fmt: on
