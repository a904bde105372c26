"""Lines in the shapes that frameworks and people print. The values are made up."""
# ruff: noqa: E501

import io
import math
import random
import re

import pytest
from tqdm import tqdm

from trainmon.model.tags import TagRules
from trainmon.monitor.run.scalars import Scalars
from trainmon.sources.printed.metrics import PrintedMetrics


class Read:
    def __init__(self, text, cuts=()):
        data, parser = text.encode(), PrintedMetrics()
        self.points, self.scalars, self.finished = {}, Scalars(TagRules(), 1000), False
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            parser.feed(data[start:end], last=end == len(data))
            batch = parser.take(0.0, patient=end < len(data))
            self.finished |= batch.finished
            for series in batch.series:
                self.points.setdefault(series.tag, []).extend(zip(series.steps, series.values, strict=True))
                self.scalars.add(series)
        self.step, self.unit, self.total = batch.step, batch.unit, batch.plan and batch.plan.total_steps

    def role(self, role):
        return self.points.get(self.scalars.tag_of(role), [])


LOSSES = [2.5, 2.25, 1.75, 1.5, 1.25, 1.125]
# Each has the steps and the total. A line is given `n` (1 to 6), `s` (10 n), `e` (1, 1, 1, 2, 2, 2) and `i` (10, 20, 30, 10, ...).
TENS, ONES = [10, 20, 30, 40, 50, 60], [1, 2, 3, 4, 5, 6]
SHAPES = {
    "ms-swift": ("{{'loss': {x}, 'epoch': 0.{n}, 'global_step/max_steps': '{s}/900', 'elapsed_time': '1m 2s'}}", TENS, 900),
    "PaddleNLP": ("[2026-01-02 03:04:05,678] [    INFO] - loss: {x}, learning_rate: 1e-05, global_step: {s}, epoch: 0.{n}", TENS, None),
    "torchtitan": (
        "[rank0]:[titan] 2026-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: {s:2}  \x1b[32mloss:  {x}  grad_norm:  0.98"
        "  memory: 41.20GiB(52.10%)  tps: 6,543  mfu: N/A\x1b[39m", TENS, None),
    "Megatron": (
        " [2026-01-02 03:04:05.678901] iteration {s:8}/    5000 | consumed samples:  61440 | elapsed time per iteration (ms): 987.6"
        + " | lm loss: {x:E} | loss scale: 1.0 | number of nan iterations:   0 |", TENS, 5000),
    "nanoGPT": ("iter {s}: loss {x}, time 123.45ms, mfu 35.00%", TENS, None),
    "nanochat": ("step {s:05}/05000 (2.40%) | loss: {x} | lrm: 1.00 | tok/sec: 1,090,000 | epoch: 1 | total time: 0.96m", TENS, 5000),
    "verl": ("(TaskRunner pid=12) step:{s} - actor/pg_loss:np.float64({x}) - actor/kl_loss:0.1 - training/epoch:0", TENS, None),
    "OpenRLHF": ("INFO 01-02 03:04:05 ppo_trainer.py:12] ✨ Global step {s}: {{'policy_loss': {x}, 'reward': 0.5}}", TENS, None),
    "MMEngine": ("01/02 03:04:05 - mmengine - INFO - Epoch(train) [{e}][{i:3}/30]  lr: 1.0e-02  eta: 1:02:03  loss: {x}", TENS, None),
    "MMEngine by step": ("mmengine - INFO - Iter(train) [{s:4}/8000]  lr: 1.0e-02  loss: {x}  decode.loss_ce: 0.2", TENS, 8000),
    "Detectron2": ("[01/02 03:04:05 d2.utils.events]:  eta: 1:02:03  iter: {s}  total_loss: {x}  loss_cls: 0.4  max_mem: 4321M", TENS, None),
    "timm": ("Train: {e} [{i:4}/30 ( 4%)]  Loss: {x} (4.30)  Time: 0.250s, 1024.00/s  (0.260s,  984.00/s)  LR: 1.000e-03", TENS, None),
    "Keras 2": ("Epoch {n}/9\n 1/50 [>....] - ETA: 3s - loss: 9.0\r50/50 [=====] - 4s 12ms/step - loss: {x} - accuracy: 0.8", ONES, 9),
    "Keras 3": ("Epoch {n}/9\n50/50 ━━━ 0s 1ms/step - loss: 9.0\b\b\r50/50 ━━━━━━ 4s 12ms/step - loss: {x}", ONES, 9),
    "Keras, one line": ("Epoch {n}/9\n50/50 - 4s - 12ms/step - accuracy: 0.8 - loss: {x}", ONES, 9),
    "Ultralytics": (
        "   Epoch  GPU_mem  box_loss  cls_loss  Instances  Size\n\x1b[K   {n}/9   4.5G   {h}   {h}   57   640: 100% ━━━━━━━━ 8/8 2.1it/s 3.8s",
        ONES, 9),
    "Lightning": ("\rEpoch {e}:  50%|█████     | {i}/30 [00:01<00:01, 30.00it/s, v_num=0, train_loss={x}]", TENS, None),
    "fairseq": ("2026-01-02 03:04:05 | INFO | train_inner | epoch 001:  {s} / 900 loss={x}, ppl=3.1, num_updates={s}, lr=0.001", TENS, None),
    "brackets": ("Epoch [{e}/5], Step [{i}/30], Loss: {x}", TENS, 150),
    "the MNIST example": ("Train Epoch: {e} [{i}/30 (11%)]\tLoss: {x}", TENS, None),
    "the CIFAR tutorial": ("[{e}, {i:5}] loss: {x}", TENS, None),
    "two bare counters": ("[{e}/5][{i}/30]\tLoss {x}", TENS, 150),
    "under a heading": ("Epoch {e}\n------\nloss: {x}  [{i:5}/   30]", TENS, None),
    "no epoch": ("batch {i}/30 loss={x}", TENS, None),
    "a tensor": ("step {s} loss tensor({x}, device='cuda:0', grad_fn=<MseLossBackward0>)", TENS, None),
    "JSON": ('{{"step": {s}, "loss": {x}, "lr": 0.001}}', TENS, None),
    "by epoch": ("Epoch: {n:02} | Train Loss: {x} | Train Acc: 91.20% | Val. Loss: 0.5", ONES, None),
    "a sentence": ("Epoch {n} of 20 finished with loss {x}", ONES, 20),
    "phases": ("Epoch {n}/20\n-----\ntrain Loss: {x} Acc: 0.7\nval Loss: 0.5 Acc: 0.9\n", ONES, 20),
    "Chinese": ("第{n}轮，训练损失：{x}，验证损失：0.5，准确率：0.9", ONES, None),
    "Chinese steps": ("训练次数：{s}，Loss：{x}", TENS, None),
    "in brackets": ("Epoch: [{e}][{i}/30]\t Loss [ {x}] Avg Loss [ 0.1]", TENS, None),
    "beside its parts": ("epoch: {n}, loss: {x}, loss2: 0.3, loss data: -7.1", ONES, None),
    "no counter": ("loss = {x}", ONES, None),
    "columns": ("Step\tTraining Loss\n{s}\t{x}", TENS, None),
    "a ruled table": ("| epoch | train_loss | valid_loss |\n| {n:5} | {x:10} | 0.5 |", ONES, None),
}  # fmt: skip


def log_of(line):
    fields = ({"n": n, "s": 10 * n, "e": (n + 2) // 3, "i": (n - 1) % 3 * 10 + 10} for n in ONES)
    return "".join(line.format(x=x, h=x / 2, **each) + "\n" for x, each in zip(LOSSES, fields, strict=True))


@pytest.mark.parametrize("name", SHAPES)
def test_the_loss_its_steps_and_the_total(name):
    line, steps, total = SHAPES[name]
    read = Read(log_of(line))
    assert (read.role("loss"), read.total) == ([*zip(steps, LOSSES, strict=True)], total)


@pytest.mark.parametrize("name", SHAPES)
def test_pieces_and_line_ends_change_nothing(name):
    text, rng = log_of(SHAPES[name][0]), random.Random(name)
    whole = Read(text).role("loss")
    assert Read(text.replace("\n", "\r\n")).role("loss") == whole
    assert Read(text.replace(" ", "\xa0")).role("loss") == whole
    for _ in range(10):
        assert Read(text, [rng.randrange(1, len(text))]).role("loss") == whole


@pytest.mark.parametrize(
    "line",
    [
        "loss_scale: {s}\nloss_weight = 0.{n}\nmax_steps: {s}",
        "Namespace(loss=0.5, epochs=10, lr=0.1)",
        "model.safetensors:  {s}%|██  | {n}.0G/9.0G [00:01<00:02, 90.0MB/s]",
        "\rEvaluating:  {s}%|██  | {s}/100 [00:01<00:02, 9.0it/s, loss={x}]",
        "Test: [{s}/100]  Loss: {x} (1.0)  Acc@1: 70.0",
        "Step {n}: The shop had a loss of {x} dollars, so we subtract it from what was earned on each day that is left.",
        "Epoch {n}: val_loss improved from 2.0 to {x}, saving model",
        "{s} packets transmitted, {n}% packet loss, time {x}ms",
    ],
)
def test_what_is_no_training_log_makes_no_points(line):
    assert Read(log_of(line)).points == {}


def test_evaluations_stand_at_the_training_step_and_summaries_have_no_role():
    read = Read(log_of("Epoch {e}/2 batch {i}/30 loss {x}").replace(
        "Epoch 2/2 batch 10", "Val batch 1/2 loss 7.0\nVal batch 2/2 loss 8.0\nEpoch 1/2 train loss: 2.2 val loss: 0.9 acc: 0.5\nEpoch 2/2 batch 10"
    ))  # fmt: skip
    assert read.role("loss") == [*zip(TENS, LOSSES, strict=True)]
    assert (read.role("eval_loss"), read.role("eval_accuracy")) == ([(30, 0.9)], [(30, 0.5)])
    assert read.points["train loss (summary)"] == [(30, 2.2)]


@pytest.mark.parametrize("prefix", ["", "[rank{rank}]: "])
def test_each_ranks_copy_makes_no_point(prefix):
    lines = [(step, rank) for step in range(1, 9) for rank in range(4)]
    lines[7], lines[8] = lines[8], lines[7]
    text = "".join(f"{prefix.format(rank=rank)}step {step} loss {step}.{rank}\n" for step, rank in lines)
    assert Read(text).role("loss") == [(step, step) for step in range(1, 9)]


def test_running_means_are_marked_and_one_that_turns_nan_counts_at_once():
    read = Read(log_of(SHAPES["Keras 2"][0]) + "Epoch 7/9\n 3/50 [>....] - ETA: 3s - loss: nan\r")
    step, loss = read.points["loss (mean)"][-1]
    assert (step, math.isnan(loss)) == (7, True)
    assert Read(log_of(SHAPES["timm"][0])).points["Loss (mean)"][0] == (10, 4.3)


def test_keys_that_differ_in_a_digit_are_not_confused():
    read = Read(log_of("step {s} loss {x}\nval top1 acc: 0.{n}\nval top5 acc: 0.9"))
    assert (read.points["val top1 acc"][-1], read.points["val top5 acc"][-1]) == ((60, 0.6), (60, 0.9))


def test_other_output_may_run_into_a_line():
    text = log_of("iter {s} || Loss: {x} || timer: 0.2 sec.").replace(
        "1.5 || timer", "1.5 || Saving state, timer"
    )
    warning = "UserWarning: creating an array from ragged nested sequences is deprecated and will go in version 2.1 at the latest"
    assert Read(text.replace("1.25 || timer", f"1.25 || {warning}")).role("loss") == [
        *zip(TENS, LOSSES, strict=True)
    ]


def test_a_count_in_a_name_is_no_value():
    read = Read(log_of("Epoch {n} mean training loss: {x}.\nMean test loss of 63 batches: 1.08."))
    assert read.role("eval_loss")[-1] == (6, 1.08)


def test_a_later_stage_goes_on_with_the_curve():
    read = Read(
        log_of("step {s}/60 | loss: {x} | lrm: 1.0") + log_of("Step {n}/8 | Training loss: {h}| lrm: 0.1")
    )
    assert (read.role("loss")[6:], read.total) == (
        [(step, loss / 2) for step, loss in enumerate(LOSSES, 1)],
        8,
    )


@pytest.mark.parametrize(
    ("line", "total"), [("Early stopping.", None), ("EarlyStopping counter: 3 out of 7", 20)]
)
def test_after_an_early_stop_no_total_is_owed(line, total):
    assert Read(log_of("Epoch {n}/20 loss {x}") + line + "\n").total == total


def test_a_new_launch_starts_its_steps_again():
    assert [step for step, _ in Read(2 * log_of("step {s}/60 loss {x}")).role("loss")] == 2 * TENS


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


def test_a_trainer_with_no_bar_has_its_lines_counted_and_its_hidden_nan_shown():
    read = Read(
        "{'loss': '2.5', 'grad_norm': '1', 'epoch': '0.1'}\n{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.2'}\n"
    )
    assert (read.unit, read.total, str(read.role("loss"))) == ("line", None, "[(1, 2.5), (2, nan)]")


@pytest.mark.parametrize("seed", range(20))
def test_garbled_lines_raise_nothing_and_keep_each_series_whole(seed):
    rng = random.Random(seed)
    text = "".join(log_of(line) for line, *_ in rng.sample(list(SHAPES.values()), 4))
    for _ in range(60):
        start, source = rng.randrange(len(text)), rng.randrange(len(text))
        text = (
            text[:start]
            + rng.choice([text[source : source + 9], "9" * 30, "nan", "٣", "\r", ",", ""])
            + text[start + 2 :]
        )
    points = Read(text, sorted(rng.sample(range(1, len(text)), 5))).points
    assert all(
        0 <= step < 2**63 and type(value) in (int, float) for each in points.values() for step, value in each
    )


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


def interleaved(line, ranks, steps):
    """Each rank's buffer goes to the file when it is full."""
    text, buffers = "", [f"loading on {rank}\n" for rank in range(ranks)]
    for step in range(steps):
        for rank in range(ranks):
            loss = round(9 - step / 500 + rank / 10_000, 4)
            buffers[rank] += line.format(s=step, e=step // 100, i=step % 100, x=loss) + "\n"
            if len(buffers[rank]) > 8192:
                text, buffers[rank] = text + buffers[rank], ""
    return text + "".join(buffers)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    "line", ["step {s} loss {x}", "step {s}/1500 loss {x:.4f}", "epoch {e} batch {i}/100 loss {x}"]
)
def test_ranks_that_write_blocks_into_one_file_give_one_curve(line, ranks):
    text = interleaved(line, ranks, 1500)
    steps, losses = zip(*Read(text).role("loss"), strict=True)
    assert steps == tuple(range(1500))
    assert losses == pytest.approx([9 - step / 500 for step in steps], abs=0.001)
    parser, live = PrintedMetrics(), []
    for block in re.findall(r"(?s).{8192}.*?\n|.+", text):
        parser.feed(block.encode())
        live += [step for each in parser.take(0.0).series if each.tag == "loss" for step in each.steps]
    assert live == list(range(1500))


def test_a_resume_from_a_checkpoint_is_no_copy():
    text = (
        log_of("step {s} loss {x}")
        + "Killed\nloading the model\nloading the data\nstep 40 loss 1.6\nstep 50 loss 1.3\n"
    )
    assert [step for step, _ in Read(text).role("loss")] == [*TENS, 40, 50]


@pytest.mark.parametrize(
    ("second", "total"),
    [
        ("Stage 2\n" + log_of("step {s}/60 loss 1.1{n}"), 60),
        (log_of("step {s}/90 loss 1.1{n}"), 90),
        (log_of("step {s}/60 loss 9{n}"), 60),
    ],
    ids=["named", "another length", "another level"],
)
def test_a_second_training_is_no_next_epoch(second, total):
    read = Read(log_of("step {s}/60 loss {x}") + second)
    assert ([step for step, _ in read.role("loss")], read.total) == (2 * TENS, total)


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
