"""From the entries of PyTorch's Flight Recorder to the verdict on a hang. NCCL's are made from one that an H100 wrote."""

import json

from support.cluster import Job
from support.h100 import DATA
from trainmon.client.stack_location import last_collectives
from trainmon.detect.collectives import judge_collectives

REAL = json.loads((DATA / "nccl-recorder.json").read_text())[0]


def entry(number, name="nccl:all_reduce", *, pending=False, p2p=False):
    state = {"retired": not pending, "state": "scheduled" if pending else "completed", "is_p2p": p2p}
    return REAL | state | {"profiling_name": name, "p2p_seq_id" if p2p else "collective_seq_id": number}


def called(*dumps):
    return [each for entries in dumps for each in last_collectives({"entries": entries})]


def verdict(*ranks):
    return judge_collectives(dict(enumerate(ranks)), {}, len(ranks)).message.en


def test_the_parts_of_a_coalesced_collective_hide_no_later_hang():
    early = [entry(1, "nccl:_broadcast_oop", pending=True)] * 2 + [entry(1, "nccl:coalesced")]
    done = [*early, *map(entry, range(2, 20))]
    assert verdict(called(done), called(done)) == "No rank is in a collective."
    assert verdict(called([*done, entry(20, pending=True)]), called(done)).startswith(
        "Rank 1 never called collective 20"
    )


def test_two_backends_of_one_group_count_apart():
    gloo, nccl = [entry(number, "gloo:barrier") for number in range(1, 7)], [*map(entry, range(1, 9))]
    waiting = called([*gloo, entry(7, "gloo:barrier", pending=True)], nccl)
    assert verdict(waiting, called(gloo, nccl)).startswith("Rank 1 never called collective 7 (barrier)")


def test_a_deadlock_of_receives_is_named():
    ranks = [
        called([entry(1), entry(1, f"nccl:recv {rank}<-{1 - rank}", pending=True, p2p=True)])
        for rank in (0, 1)
    ]
    assert (
        verdict(*ranks) == "A send or a receive does not finish: rank 1 has recv 1<-0; rank 0 has recv 0<-1."
    )


def stall_of_waiting_ranks(collectives):
    job = Job(ranks=2)
    job.train(20)
    for details in job.details:
        details |= {"where": "train.py:9 in step", "waiting": True, "collectives": collectives}
    job.wait(130)
    return job.finding("stall")


def test_ranks_that_wait_in_what_gloo_does_not_record_are_not_sent_to_the_data_loader():
    stall = stall_of_waiting_ranks(called([entry(1, "gloo:all_reduce")]))
    assert "No rank is in" not in stall["message"] and "data loader" not in str(stall["advice"])
    assert "BUFFER_SIZE" not in str(stall["advice"])


def test_an_empty_recorder_names_its_setting():
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE=2000" in str(stall_of_waiting_ranks(None)["advice"])
