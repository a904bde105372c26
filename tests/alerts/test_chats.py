"""The senders and their queues, against stand-in bots."""

import asyncio
import logging
import random
import re

import pytest

from support.bots import BOTS, Bots
from support.exporter import free_port, trainmon
from trainmon.notify import outbox, text
from trainmon.notify.alert import Alert
from trainmon.notify.bots import dingtalk_signature, feishu_signature
from trainmon.notify.chat import Rate
from trainmon.notify.chat_settings import read_chats
from trainmon.notify.message import Item, Message
from trainmon.notify.outbox import Outbox

EVERY_CHAT = (*BOTS, "apprise", "webhook")
LINK = "http://box:9400/monitor"


def message(*items, title="Trouble", language="en"):
    return Message(title, "bad", language, list(items or [Item(0, "It broke.")]), LINK, [Alert({"a": "b"})])


def deliver(chats, *messages):
    async def run():
        outboxes = [Outbox(chat) for chat in chats]
        for box in outboxes:
            for each in messages:
                box.add(each)
        await asyncio.gather(*(each.drain(30) for each in outboxes))
        return outboxes

    return asyncio.run(run())


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_BACKOFF", 0.01)
    monkeypatch.setattr(outbox, "MAX_BACKOFF", 0.02)


def test_signatures_match_known_vectors():
    assert feishu_signature("demo", 1700000000) == "8oT2n3SMKFfEnDoiwer8BUM/SjKLwe9SqoEIHlhDTKo="
    assert dingtalk_signature("demo", 1700000000000) == "xfnlAuOK5y01v9a1lNRpnLkBRS0dfla0aOWLQMANQuE="


def test_a_burst_keeps_to_each_bots_rate_and_arrives_in_order():
    with Bots(minute=1.5) as bots:
        chats = read_chats(bots.env()).chats
        for chat in chats:
            chat.rates = tuple(Rate(rate.messages, rate.seconds * 1.5 / 60) for rate in chat.rates)
        deliver(chats, *(message(Item(0, f"Number {number}.")) for number in range(30)))
    assert not bots.refusals
    for chat in BOTS:
        assert re.findall(r"Number (\d+)", "".join(bots.texts[chat])) == list(map(str, range(30)))


@pytest.mark.parametrize(
    ("chat", "answer"),
    [
        ("feishu", (200, {"code": 11232})),
        ("feishu", (400, {"code": 9499, "msg": "too many request"})),
        ("dingtalk", (200, {"errcode": 410100})),
        ("dingtalk", (200, {"errcode": 660026, "errmsg": "sending too many messages per minute"})),
        ("wecom", (200, {"errcode": 123456, "errmsg": "something new"})),
        ("wecom", (200, {"errcode": 45009})),
        ("wecom", (200, "<html>Log in to this network</html>")),
        ("feishu", (502, "Bad gateway")),
        ("webhook", (429, "")),
        ("apprise", (500, "")),
    ],
)
def test_a_passing_failure_is_tried_again_in_that_chat_alone(bots, chat, answer):
    bots.script[chat] += [answer] * 2
    deliver(read_chats(bots.env(*EVERY_CHAT)).chats, message())
    assert {name: len(bots.texts[name]) for name in EVERY_CHAT} == dict.fromkeys(EVERY_CHAT, 1)
    assert len(bots.times[chat]) == 3


def test_throttling_outlasts_the_few_tries_that_an_unknown_code_gets(bots):
    bots.script["feishu"] += [(400, {"code": 9499, "msg": "too many request"})] * 12
    bots.script["wecom"] += [(200, {"errcode": 123456})] * outbox.MAX_DOUBTFUL_TRIES
    chats, bots.minute = read_chats(bots.env("feishu", "wecom")).chats, 0
    for chat in chats:
        chat.rates = ()
    feishu, wecom = deliver(chats, message(), message())
    assert (feishu.outcomes, wecom.outcomes) == ({"sent": 2, "dropped": 0}, {"sent": 1, "dropped": 1})


def test_a_refusal_is_logged_without_the_address_and_holds_nothing_up(bots, caplog):
    caplog.set_level(logging.DEBUG)
    bots.script["wecom"].append((200, {"errcode": 93000, "errmsg": f"invalid {bots.url('wecom')} hush-3"}))
    bots.script["apprise"].append((404, ""))
    wecom, _ = deliver(read_chats(bots.env("wecom", "apprise")).chats, message(), message())
    assert (wecom.outcomes, len(bots.times["wecom"])) == ({"sent": 1, "dropped": 1}, 2)
    ours = "".join(each.getMessage() for each in caplog.records if not each.name.startswith("urllib3"))
    assert ("code 93000" in ours, "hush" in ours) == (True, False)


def test_a_chat_that_is_away_keeps_the_newest_messages_and_does_not_delay_the_exit(bots):
    bots.script["wecom"] += [(503, "")] * 1000

    async def run():
        box = Outbox(*read_chats(bots.env("wecom")).chats)
        for number in range(outbox.MAX_WAITING + 5):
            box.add(message(title=str(number)))
        await box.drain(0.2)
        return box

    box = asyncio.run(run())
    assert (len(box.waiting), box.outcomes["dropped"], box.waiting[-1].title) == (200, 5, "204")


def test_what_a_job_wrote_mentions_nobody_links_nowhere_and_shows_no_secret(bots):
    typed = '<at user_id="all"></at> <@all> <!channel> @everyone [x](http://a.example) www.a.example &#60; token=abc123'
    item = Item(0, typed, typed, typed, typed, typed, (typed,), typed)
    deliver(read_chats(bots.env(*EVERY_CHAT)).chats, message(item, item, title=typed))
    for chat in EVERY_CHAT:
        (seen,) = bots.texts[chat]
        assert "everyone" in seen
        assert not re.search(r"<|@|://|\]\(|www\.|&#|abc123", seen.replace(LINK, "")), seen


def test_any_message_fits_every_bot_and_keeps_its_link():
    generator = random.Random(7)

    def words(most):
        return "".join(generator.choices('显存a \n"\\<@😀\x00', k=generator.choice([1, most // 10, most])))

    with Bots(minute=0) as bots:
        chats = read_chats(bots.env()).chats
        for chat in chats:
            chat.rates = ()
        for _ in range(12):
            items = [
                Item(0, words(900), words(512), words(60), "", words(5000), (words(300),) * 6, words(90))
                for _ in range(generator.choice([1, 2, 40]))
            ]
            deliver(chats, message(*items, title=words(600), language=generator.choice(["en", "zh"])))
    assert not bots.refusals
    assert [seen.endswith(LINK) for seen in bots.texts["wecom"]] == [True] * 12


def test_long_evidence_gives_way_to_the_advice():
    item = Item(
        0, "显存不足。", "job", "box", evidence="栈" * 5000, advice=("减小批大小。", "最后一条建议。")
    )
    said = text.whole_text(message(item, language="zh"), 2048)
    assert said.splitlines()[1] == "显存不足。建议：减小批大小。" and len(said) < text.PHONE_LENGTH


def test_the_test_message_reports_each_chats_answer(bots):
    env = bots.env(*EVERY_CHAT)
    done = trainmon("relay", "--test", "--exporter=box:9400", env=env)
    assert (done.returncode, done.stdout.count(": delivered")) == (0, 5), done
    assert bots.bodies["feishu"][0]["card"]["elements"][1]["actions"][0]["url"].endswith(":9400/monitor")

    env |= {"TRAINMON_FEISHU_SECRET": "hush-wrong", "TRAINMON_WECOM_URL": "qyapi.example/hush"}
    done = trainmon(
        "relay", "--test", env=env | {"TRAINMON_WEBHOOK_URL": f"http://127.0.0.1:{free_port()}/hush"}
    )
    assert (done.returncode, "hush" in done.stdout + done.stderr) == (1, False)
    for said in (
        "code 19021",
        "check the secret",
        "dingtalk: delivered",
        "WECOM_URL: it must",
        "Connection refused",
    ):
        assert said in done.stdout


@pytest.mark.parametrize("between", [",", " ", ", ", "\n", ";", "，"])
def test_apprise_addresses_are_split_however_they_are_typed(between):
    urls = ["json://127.0.0.1/a", "mailto://me:pw@example.com?to=a@example.com,b@example.com"]
    found = read_chats({"TRAINMON_APPRISE_URLS": between.join(urls) + between})
    assert ([chat.name for chat in found.chats], found.faults) == (["apprise-1-json", "apprise-2-mailto"], [])
