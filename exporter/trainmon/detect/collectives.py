"""Which collective hangs, from the Flight Recorder entries of the ranks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from trainmon.model.finding import Localized, join
from trainmon.model.push_protocol import SENDS, Collective

# The ranks may rightly pass different sizes to these.
UNEVEN = ("all_to_all", "alltoall", "scatter", "gather")
MAX_NAMED = 8
DEFAULT_GROUP = "0"

EVERY_RANK = Localized(
    "Make every rank call the same collectives: look for an `if rank == 0`, an early `continue`, or unequal numbers of batches.",
    "确保每个 rank 调用相同的集合通信：检查是否有 `if rank == 0`、提前 `continue`，或各 rank 的批次数不同。",
)
SAME_SHAPE = Localized(
    "Pad or cut that tensor to one shape and type on all ranks.",
    "在所有 rank 上把该张量补齐或截断为相同的形状和类型。",
)
PAIR_UP = Localized(
    "Give each send a matching receive, in an order in which no two ranks wait for each other.",
    "确保每个 send 都有对应的 recv，且调用顺序不会让两个 rank 互相等待。",
)
NETWORK = Localized(
    "Check the links with `ibstat`, and run again with NCCL_DEBUG=INFO.",
    "用 `ibstat` 检查链路，并设置 NCCL_DEBUG=INFO 重跑。",
)


class Verdict(NamedTuple):
    message: Localized
    advice: Localized | None = None
    suspects: tuple[int, ...] = ()


def judge_collectives(
    called: Mapping[int, Sequence[Collective]], lines: Mapping[int, str], world: int
) -> Verdict | None:
    """`called` has the ranks that have answered, and `lines` where each rank is."""
    if not called:
        return None
    # The parts of a coalesced collective share its number and never retire, so the last entry has its state.
    latest = ({(each.group, each.number): each.pending for each in own} for own in called.values())
    pending = sorted({key for own in latest for key, is_pending in own.items() if is_pending})
    sends = {(group, number) for group, number in pending if group.startswith(SENDS)}
    if sends and len(sends) == len(pending):
        return _judge_sends(called, lines)
    if not (pending := [each for each in pending if each not in sends]):
        everyone = len(called) >= world
        nothing = Localized("No rank is in a collective.", "没有任何 rank 处于集合通信中。")
        return Verdict(nothing) if everyone else None
    first = dict(reversed(pending))
    verdicts = [_judge_one(group, number, called, lines, world) for group, number in first.items()]
    return max(verdicts, key=lambda each: bool(each.suspects))


def _judge_sends(called: Mapping[int, Sequence[Collective]], lines: Mapping[int, str]) -> Verdict:
    firsts = {rank: next((each for each in own if each.pending), None) for rank, own in called.items()}
    waits = _split({rank: each.operation for rank, each in firsts.items() if each})
    lead = Localized("A send or a receive does not finish:", "有点对点收发一直未完成：")
    return Verdict(join(lead, _listed(waits, lines)), PAIR_UP)


def _judge_one(
    group: str, number: int, called: Mapping[int, Sequence[Collective]], lines: Mapping[int, str], world: int
) -> Verdict:
    own = {
        rank: {each.number: each for each in found if each.group == group} for rank, found in called.items()
    }
    members = {
        rank: found for rank, found in own.items() if found or group.rpartition(":")[2] == DEFAULT_GROUP
    }
    # The ranks may have parted a little before the one that hangs.
    for earlier in sorted({each for found in members.values() for each in found if each <= number}):
        at = {rank: found[earlier] for rank, found in members.items() if earlier in found}
        if len(odd := _split({rank: each.operation for rank, each in at.items()})) > 1:
            lead = Localized(
                f"The ranks called different operations as collective {earlier}:",
                f"各 rank 的第 {earlier} 次集合通信操作不同：",
            )
            return Verdict(join(lead, _listed(odd, lines)), EVERY_RANK, tuple(next(iter(odd.values()))))
        operation = next(iter(odd))
        even = operation.startswith(("all_gather", "allgather", "reduce_scatter")) or not any(
            map(operation.__contains__, UNEVEN)
        )
        if even and len(odd := _split({rank: each.shape for rank, each in at.items()})) > 1:
            lead = Localized(
                f"The shapes differ in collective {earlier} ({operation}):",
                f"第 {earlier} 次集合通信（{operation}）的张量形状不一致：",
            )
            return Verdict(join(lead, _listed(odd, lines)), SAME_SHAPE, tuple(next(iter(odd.values()))))
    waiting = [rank for rank, found in members.items() if number in found and found[number].pending]
    name = f"{number} ({members[waiting[0]][number].operation})"
    if missing := [rank for rank, found in members.items() if max(found, default=0) < number]:
        (odd_en, odd_zh), (en, zh) = _at(missing, lines), _at(waiting, lines)
        message = Localized(
            f"Rank {rank_list(missing)} never called collective {name}{odd_en and f', and is{odd_en}'}. "
            f"Rank {rank_list(waiting)} waits in it{en}.",
            f"rank {rank_list(missing)} 从未调用第 {number} 次集合通信{odd_zh}；rank {rank_list(waiting)} 正在等待{zh}。",
        )
        return Verdict(message, EVERY_RANK, tuple(missing))
    en, zh = _at(waiting, lines)
    if len(called) < world:
        return Verdict(
            Localized(
                f"Rank {rank_list(waiting)} waits in collective {name}{en}.",
                f"rank {rank_list(waiting)} 正在等待第 {number} 次集合通信{zh}。",
            )
        )
    message = Localized(
        f"All ranks called collective {name} alike{en}, and it does not finish: suspect the network or a GPU.",
        f"所有 rank 都以相同方式调用了第 {number} 次集合通信{zh}，但一直未完成：可能是网络或 GPU 故障。",
    )
    return Verdict(message, NETWORK)


def _split(by_rank: Mapping[int, str]) -> dict[str, list[int]]:
    """Group the ranks by their value, the rarest first. Of two as rare, rank 0's is taken for the usual one."""
    groups = defaultdict(list)
    for rank, value in sorted(by_rank.items()):
        groups[value].append(rank)
    return dict(sorted(groups.items(), key=lambda each: (len(each[1]), -each[1][0])))


def _listed(groups: Mapping[str, list[int]], lines: Mapping[int, str]) -> Localized:
    parts = [
        (f"rank {rank_list(ranks)}", value, _at(ranks, lines)) for value, ranks in list(groups.items())[:3]
    ]
    return Localized(
        "; ".join(f"{who} has {value}{at.en}" for who, value, at in parts) + ".",
        "；".join(f"{who} 为 {value}{at.zh}" for who, value, at in parts) + "。",
    )


def _at(ranks: Iterable[int], lines: Mapping[int, str]) -> Localized:
    line = next(filter(None, map(lines.get, ranks)), "")
    return Localized(line and f" at {line}", line and f"，位于 {line}")


def rank_list(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks[:MAX_NAMED])) + (" …" if len(ranks) > MAX_NAMED else "")
