"""Progress bars, and the lines whose steps only a bar has. The values are made up."""

import io
import math
import random
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from support.printed_lines import LOSSES, TENS, Read, log_of
from trainmon.sources.printed.metrics import PrintedMetrics


def test_with_no_counter_the_step_is_the_bars():
    read = Read(log_of("\r {s}%|██  | {s}/100 [00:01<00:02, 9.0it/s]loss: {x}"))
    assert (read.role("loss"), read.total) == ([*zip(TENS, LOSSES, strict=True)], 100)


def trainer_log(rng, every, total, buffer):
    """Draw with the real tqdm, with the dictionaries held back as a redirected stdout holds them."""
    log, held, logged = io.StringIO(), [], {"loss": [], "eval_loss": []}

    def write(step, key, value):
        logged[key].append((step, value))
        with tqdm.external_write_mode(file=log):
            held.append(
                str({key: f"{value:.4g}", "grad_norm": 1.0, "epoch": round(3 * step / total, 2)}) + "\n"
            )
            if len(held) >= buffer:
                log.write("".join(held))
                held.clear()

    with tqdm(total=total, file=log, mininterval=0, miniters=rng.choice([1, 7])) as bar:
        for step in range(1, total + 1):
            bar.update()
            if step % every == 0:
                write(step, "loss", rng.randrange(1, 999) / 100)
            if step % (total // 3) == 0:
                for _ in tqdm(range(3), file=log, leave=False, mininterval=0):
                    pass
                write(step, "eval_loss", rng.randrange(1, 999) / 100)
        held.append("{'train_runtime': '9.1', 'train_loss': '77.0', 'epoch': '3'}\n")
    return log.getvalue() + "".join(held), logged


@pytest.mark.parametrize("seed", range(30))
def test_the_trainers_lines_get_their_own_steps_however_late_they_come(seed):
    rng = random.Random(seed)
    every, total, buffer = (
        rng.choice([1, 10, 50, 130]),
        rng.choice([150, 300]),
        rng.choice([1, 1, 4, 80, 9999]),
    )
    text, logged = trainer_log(rng, every, total, buffer)
    read = Read(text, sorted(rng.sample(range(1, len(text)), 2)))
    assert {role: read.role(role) for role in logged} == logged
    assert (read.step, read.total, read.finished) == (total, total, True)


def test_the_trainers_lines_may_overtake_its_bar():
    text, logged = trainer_log(random.Random(0), 10, 150, 9999)
    parser = PrintedMetrics(ordered=False)
    for part in (text[text.index("{") :], text[: text.index("{")]):
        parser.feed(part.encode())
    (losses,) = (each for each in parser.take(0.0).series if each.tag == "train/loss")
    assert [*zip(losses.steps, losses.values, strict=True)] == logged["loss"]


def trainer_writes(epoch_at, *, evaluations=(), message=None, order=1, miniters=1):
    """Return each write of the real tqdm and of `print`, with its stream. The loss is the step."""
    writes = []
    out, err = (
        SimpleNamespace(write=lambda text, n=n: writes.append((n, text.encode())), flush=lambda: None)
        for n in range(2)
    )

    def write(line, *bars):
        """`tqdm.write` does this, in an order that changes from run to run."""
        for each in bars[::order]:
            each.clear()
        print(line, file=out)
        for each in bars[::order]:
            each.refresh()

    with tqdm(total=60, file=err, mininterval=0, miniters=miniters) as bar:
        for step in range(61):
            bar.update(int(step > 0))
            if message and step % 3 == 1:
                write(message, bar)
            if step and step % 2 == 0:
                write({"loss": str(step), "epoch": f"{epoch_at(step):.4g}"}, bar)
            if step in evaluations:
                with tqdm(total=3, file=err, leave=False, mininterval=0) as batches:
                    batches.update(3)
                    line = {"eval_loss": str(step), "eval_runtime": "0.1", "epoch": f"{epoch_at(step):.4g}"}
                    write(line, bar, batches)
        write({"train_runtime": "9.1", "train_loss": "7.0", "epoch": f"{epoch_at(60):.4g}"}, bar)
    return writes


@pytest.mark.parametrize("seed", range(30))
def test_two_streams_may_be_read_at_any_moment(seed):
    rng = random.Random(seed)
    writes = trainer_writes(lambda step: step / 8, evaluations=range(5, 61, 5), order=rng.choice([1, -1]))
    parser, batches = PrintedMetrics(ordered=False), []
    cuts = sorted(rng.sample(range(10, len(writes)), rng.choice([3, 40])))
    for start, end in zip([0, *cuts], [*cuts, len(writes)], strict=True):
        for stream in range(2):
            parser.feed(b"".join(data for n, data in writes[start:end] if n == stream), stream=stream)
            # On a busy machine, the points may be asked for twice before the other stream is read.
            batches += [parser.take(0.0, patient=True) for _ in range(rng.choice([0, 1, 2]) * bool(start))]
    parser.feed(b"", last=True)
    losses = [
        each for batch in [*batches, parser.take(0.0)] for each in batch.series if each.tag == "train/loss"
    ]
    points = [point for each in losses for point in zip(each.steps, each.values, strict=True)]
    assert points == [(step, step) for step in range(2, 61, 2)]


@pytest.mark.parametrize("length", [3, 7, 25])
def test_the_epoch_of_a_dataset_with_no_length_leaps_and_moves_no_step(length):
    writes = trainer_writes(lambda step: (step - 1) // length + ((step - 1) % length + 1) / 60)
    read = Read(b"".join(data for _, data in writes).decode())
    assert read.role("loss") == [(step, step) for step in range(2, 61, 2)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("message", [None, "sampled a text", "step 7: test accuracy 0.5"])
@pytest.mark.parametrize("evaluations", [range(10, 61, 10), range(0, 61, 5)], ids=["later", "on start"])
def test_an_evaluations_bar_and_a_callbacks_message_move_no_step(evaluations, message, order):
    writes = trainer_writes(lambda step: step / 5000, evaluations=evaluations, message=message, order=order)
    read = Read(b"".join(data for _, data in writes).decode())
    assert read.role("loss") == [(step, step) for step in range(2, 61, 2)]
    assert read.role("eval_loss") == [(step, step) for step in evaluations]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("buffered_lines", range(1, 13))
def test_a_buffer_may_fill_at_any_line_of_a_trainer_that_evaluates(buffered_lines, order):
    text, held = b"", b""
    for stream, data in trainer_writes(lambda step: step / 5000, evaluations=range(0, 61, 5), order=order):
        text, held = (text + data, held) if stream else (text, held + data)
        if held.count(b"\n") == buffered_lines:
            text, held = text + held, b""
    read = Read((text + held).decode())
    assert read.role("loss") == [(step, step) for step in range(2, 61, 2)]
    assert read.role("eval_loss") == [(step, step) for step in range(0, 61, 5)]


@pytest.mark.parametrize("order", [1, -1])
def test_the_first_loss_may_follow_an_evaluation_before_the_bar_has_moved(order):
    writes = trainer_writes(lambda step: step / 8, evaluations=[1], order=order, miniters=7)
    read = Read(b"".join(data for _, data in writes).decode())
    assert read.role("loss") == [(step, step) for step in range(2, 61, 2)]


@pytest.mark.parametrize("buffered", [False, True])
def test_each_fold_of_the_same_length_has_its_own_steps(buffered):
    writes = 3 * trainer_writes(lambda step: step / 8)
    text = b"".join(data for _, data in sorted(writes, key=lambda write: buffered and not write[0]))
    assert Read(text.decode()).role("loss") == 3 * [(step, step) for step in range(2, 61, 2)]


def test_a_spinners_wipes_leave_no_marks():
    text = b"".join(data for _, data in trainer_writes(lambda step: step / 8)).decode()
    read = Read(9 * "\rwaiting for the server\r      \r" + text)
    assert read.role("loss") == [(step, step) for step in range(2, 61, 2)]


def test_a_trainer_with_no_bar_has_its_lines_counted_and_its_hidden_nan_shown():
    read = Read(
        "{'loss': '2.5', 'grad_norm': '1', 'epoch': '0.1'}\n{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.2'}\n"
    )
    assert (read.unit, read.total, str(read.role("loss"))) == ("line", None, "[(1, 2.5), (2, nan)]")


def drawn(title, count, total, postfix=""):
    return f"\r{title}{': ' * bool(title)}{100 * count // total:3}%|██  | {count}/{total} [00:01<00:01, 9.00it/s{postfix}]"


def lightning_log(epochs, length, nan_from=math.inf):
    """Lightning draws each step with the old values and then with the new, and resets its bar under the old title."""
    text, loss, val = "", "", ""
    for epoch in range(epochs):
        text += drawn(f"Epoch {max(0, epoch - 1)}", 0, length, loss + val) + drawn(
            f"Epoch {epoch}", 0, length, loss + val
        )
        for count in range(1, length + 1):
            text += drawn(f"Epoch {epoch}", count, length, loss + val)
            step = epoch * length + count
            loss = f", v_num=0, train_loss={'nan.0' if step >= nan_from else 100 - step}"
            text += drawn(f"Epoch {epoch}", count, length, loss + val)
        val = f", val_loss=0.{epoch + 1}"
        text += (
            "\n"
            + drawn("Validation DataLoader 0", 2, 2)
            + "\x1b[A"
            + drawn(f"Epoch {epoch}", length, length, loss + val)
        )
    return text + "\n"


def test_lightnings_bar_gives_each_step_once():
    read = Read(lightning_log(3, 10, nan_from=25))
    assert str(read.role("loss")) == str(
        [(step, 100.0 - step if step < 25 else math.nan) for step in range(1, 31)]
    )
    assert read.role("eval_loss") == [(10, 0.1), (20, 0.2), (30, 0.3)]


@pytest.mark.parametrize("title", ["Epoch 1 loss {x}", "Loss: {x}", "epoch=1, loss={x}", "训练损失 {x}"])
def test_a_loss_in_a_bars_description_is_read(title):
    assert Read(log_of("\r" + title + ":  {s}%|██  | {s}/100 [00:01<00:02, 9.0it/s]")).role("loss") == [
        *zip(TENS, LOSSES, strict=True)
    ]


@pytest.mark.parametrize(
    ("training", "evaluation", "batches"),
    [
        ("", "", 4),
        ("Epoch {}", "Epoch {}", 4),
        ("Epoch {}", "Epoch {}", 10),
        ("Epoch {}", "", 4),
        ("Train", "Valid", 4),
    ],
)
def test_an_evaluations_bar_gives_no_training_loss(training, evaluation, batches):
    text = ""
    for epoch in range(3):
        for count in range(1, 11):
            text += drawn(training.format(epoch), count, 10, f", loss={50 - 10 * epoch - count}")
        text += "\n" + "".join(
            drawn(evaluation.format(epoch), n, batches, f", loss=7{n}") for n in range(1, batches + 1)
        )
    assert Read(text + "\n").role("loss") == [(step, 50 - step) for step in range(1, 31)]


def test_the_only_bar_with_a_loss_may_be_the_evaluations():
    text = drawn("Training", 10, 10) + "\n" + "".join(drawn("", n, 4, f", loss=7{n}") for n in range(1, 5))
    assert Read(3 * (text + "\n")).role("loss") == []


@pytest.mark.parametrize("cut", [0, 1])
def test_the_trainers_last_step_is_that_of_its_bars_last_drawing(cut):
    wipe = "\r" + " " * 40 + "\r"
    text = (
        drawn("", 10, 25) + wipe + "{'loss': '2.5', 'epoch': '0.4'}\n" + drawn("", 10, 25) + drawn("", 23, 25)
    )
    text += wipe + "{'train_runtime': '9.1', 'train_loss': '2.0', 'epoch': '1'}\n"
    read = Read(text + drawn("", 25, 25) + "\n", [len(text.encode())] * cut)
    assert (read.step, read.total, read.finished) == (25, 25, True)


def test_a_log_with_few_of_each_bars_drawings_counts_every_epoch():
    kept = [(0, "inf"), (97, 1.9), (100, 1.8), (0, "inf"), (95, 1.7), (100, 1.6), (96, 1.5), (100, 1.4)]
    text = "".join(drawn("", count, 100, f", loss={x}")[1:] + "\n" for count, x in kept)
    assert [step for step, _ in Read(text).role("loss")] == [97, 100, 195, 200, 296, 300]


def test_the_bar_of_a_rank_that_is_behind_makes_no_points():
    counts = [each for count in range(20, 101) for each in (count, count - 3)][2:]
    text = "".join(drawn("", count, 100, f", loss={200 - count}") for count in [*range(1, 21), *counts])
    assert Read(text + "\n").role("loss") == [(step, 200 - step) for step in range(1, 101)]
