"""The last collectives of this rank, from PyTorch's Flight Recorder. It is private API, so any fault gives nothing."""

import json
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

from trainmon.client.identity import distributed
from trainmon.model.push_protocol import MAX_COLLECTIVES, Collective

DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # gloo and NCCL each have a recorder.
AROUND = 4  # Of each group, so many are kept before the first that is pending, and from it on.


class Reading:
    """It is made on a thread of its own, since a recorder may wait for a lock."""

    def __init__(self) -> None:
        self.collectives: list[Collective] | None = None
        threading.Thread(target=self._read, name="trainmon-recorder", daemon=True).start()

    def _read(self) -> None:
        found: list[Collective] = []
        for name in DUMPS if distributed() else ():
            with suppress(Exception):
                dump = getattr(sys.modules["torch"]._C._distributed_c10d, name)
                found += last_collectives(json.loads(dump()).get("entries", ()))
        self.collectives = sorted(found, key=lambda each: not each.pending)[:MAX_COLLECTIVES] or None


def last_collectives(entries: list[dict[str, Any]]) -> list[Collective]:
    by_group = defaultdict(list)
    for entry in entries:
        if not entry["is_p2p"]:
            by_group[str(entry["process_group"][0])[:40]].append(entry)
    found = []
    for group, own in by_group.items():
        # Under gloo the state stays "scheduled", so only `retired` tells.
        pending = [not each["retired"] and each["state"] != "completed" for each in own]
        first = pending.index(True) if any(pending) else len(own)
        for index in range(max(0, first - AROUND), min(len(own), first + AROUND)):
            each = own[index]
            sizes = zip(each["input_dtypes"], each["input_sizes"], strict=False)
            shape = ", ".join(f"{kind}{size}" for kind, size in sizes)[:80]
            operation = each["profiling_name"].rpartition(":")[2][:40]
            found.append(Collective(group, int(each["collective_seq_id"]), operation, shape, pending[index]))
    return found
