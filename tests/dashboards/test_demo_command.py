"""The demo's troubles are simulated, so they stay out of what a user has set up for real runs."""

import os

import pytest
from click.testing import CliRunner

from trainmon.cli.demo import demo
from trainmon.notify.chat_settings import read_chats
from trainmon.up.services import Stack

REAL = {
    "TRAINMON_FEISHU_URL": "http://127.0.0.1:1/bot/v2/hook/real",
    "TRAINMON_FEISHU_SECRET": "real",
    "TRAINMON_HEARTBEAT_URL": "http://127.0.0.1:1/real",
    "TRAINMON_REMOTE_WRITE_URL": "http://127.0.0.1:1/real",
}


@pytest.mark.parametrize(("flags", "chats"), [([], []), (["--to-chats"], ["feishu", "webhook"])])
def test_the_demo_reaches_chats_only_when_asked(monkeypatch, tmp_path, flags, chats):
    stacks, config = [], tmp_path / "trainmon.yml"
    config.write_text("webhook_url: http://127.0.0.1:1/real")
    monkeypatch.setattr(Stack, "run", lambda stack: stacks.append(stack))
    monkeypatch.setattr(os, "environ", os.environ | REAL)
    assert CliRunner().invoke(demo, [f"--config={config}", *flags]).exit_code == 0
    (stack,) = stacks
    assert stack.remote_write_url is None
    for server in (stack.exporter, stack.relay):
        found = read_chats(server.env)
        assert ([chat.name for chat in found.chats], found.faults) == (chats, [])
        assert "TRAINMON_HEARTBEAT_URL" not in server.env
