"""The trainer's API.

with trainmon.init(run="qwen-sft", total_steps=10_000) as run:
    run.log({"loss": loss, "lr": lr}, step=step, samples=32)
"""

from trainmon.client.api import finish, init, log
from trainmon.client.guard.escalation import Memory
from trainmon.client.guard.guard import GuardStop, MemoryGuard
from trainmon.client.run import Run
from trainmon.model.push_protocol import GUARD_EXIT_STATUS

__all__ = ["GUARD_EXIT_STATUS", "GuardStop", "Memory", "MemoryGuard", "Run", "finish", "init", "log"]
