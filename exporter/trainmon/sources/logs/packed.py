"""Compressed files. Read as text, each would look like a healthy log."""

# The first bytes of each format, with the command that unpacks it.
UNPACKERS = {
    b"\x1f\x8b": "zcat",
    b"\xfd7zXZ": "xzcat",
    b"\x5d\x00\x00": "lzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"\x04\x22\x4d\x18": "lz4cat",
    b"PK\x03\x04": "unzip -p",
    b"7z\xbc\xaf": "7z e -so",
    b"Rar!\x1a": "unrar p",
    **{b"BZh%d1AY" % level: "bzcat" for level in range(1, 10)},
}


def unpacker_of(head: bytes) -> str | None:
    return next((command for magic, command in UNPACKERS.items() if head.startswith(magic)), None)
