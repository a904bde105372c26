"""Lines in the shapes that frameworks and people print. The values are made up."""
# ruff: noqa: E501

import math
import random
import re

import pytest

from support.printed_lines import LOSSES, ONES, TENS, Read, log_of
from trainmon.sources.printed.metrics import PrintedMetrics

# Each has the steps and the total.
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
    "a counter inside the pair": ("Loss at step {s}: {x}", TENS, None),
    "an epoch inside the pair": ("Loss after epoch {n}: {x}", ONES, None),
    "an epoch in parentheses": ("Loss (epoch {n}): {x}", ONES, None),
    "a count before its word": ("Loss after {s} steps: {x}", TENS, None),
    "a count of epochs": ("Loss after {n} epochs: {x}", ONES, None),
    "a Unix time": ("17000{s:05} loss {x} lr 0.1", ONES, None),
    "a sentence with is": ("Loss at iteration {s} is {x}", TENS, None),
    "Keras's guide": ("Training loss (for one batch) at step {s}: {x}", TENS, None),
    "a bare counter": ("{s} loss {x} lr 0.1", TENS, None),
    "a bare counter after glog's prefix": ("I0102 03:04:05.100000 140001 writer.py:35] [{s}] loss={x}", TENS, None),
    "a bar with no room": ("loss {x}:  10% {s}/900 [00:01<00:01, 30.00it/s]", TENS, 900),
    "a bar with no total": ("Train Epoch: {e} [{i}/30 (11%)] Loss: {x}: : {i}it [02:34,  4.27it/s]", TENS, None),
    "Stable-Baselines3": (
        "---------------------\n| time/              |    |\n|    total_timesteps | {s} |\n| train/             |    |\n"
        "|    loss            | {x} |\n---------------------", TENS, None),
    "columns": ("Step\tTraining Loss\n{s}\t{x}", TENS, None),
    "a ruled table": ("| epoch | train_loss | valid_loss |\n| {n:5} | {x:10} | 0.5 |", ONES, None),
}  # fmt: skip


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


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ("max_steps: 400_000", 400_000),
        ("Namespace(max_steps=900, lr=0.1)", 900),
        ("INFO: trainer.max_steps = 900\nmax_steps: 900", 900),
        ("max_steps: 400k", None),
        ("scheduler.max_iters=900", None),
        ("optimizer: LBFGS(max_iter=900)", None),
        ("env: {'max_steps': 900}", None),
        ("env:\n  max_steps: 900\ntrain:\n  max_steps: 5000", None),
    ],
)
def test_a_setting_is_the_total_only_if_it_is_the_whole_trainings(settings, total):
    assert Read(settings + "\n" + log_of("step {s} loss {x}")).total == total


@pytest.mark.parametrize(
    ("line", "end"), [("epoch {} loss 0.{}", "planned"), ("epoch {}/5 loss 0.{}", "reached")]
)
def test_reaching_a_setting_proves_no_end(line, end):
    metrics = PrintedMetrics()
    metrics.feed(("epochs: 5\n" + "".join(line.format(n, 9 - n) + "\n" for n in range(1, 6))).encode())
    batch = metrics.take(0)
    assert (batch.plan.total_steps, batch.end) == (5, end)


def test_the_values_under_a_heading_of_the_test_are_evaluations():
    read = Read(
        log_of("Epoch {e}\nloss: {x}  [{i:5}/   30]\nTest Error: \n Accuracy: 7{n}.0%, Avg loss: 0.{n} \n")
    )
    assert [value for _, value in read.role("loss")] == [*LOSSES] and read.role("eval_loss")


def test_the_epochs_of_a_setting_times_a_printed_length_are_the_total():
    assert Read("epochs=5\n" + log_of("Epoch: [{e}][{i}/30] Loss {x}")).total == 150


@pytest.mark.parametrize("glyphs", ["", "|██|"])
def test_an_evaluations_bar_is_not_the_trainers_in_a_log_that_keeps_few_bars(glyphs):
    full = "".join(f"{100 * n // 7}%{glyphs} {n}/7 [00:08<00:00,  3.86it/s]\n" for n in (2, 7))

    def epoch(number):
        losses = "".join(f"{{'loss': 0.{9 - n}, 'epoch': {number - 1 + n / 4}}}\n" for n in range(1, 5))
        own = f"{50 * number}%{glyphs} {40 * number}/80 [02:58<09:37,  1.84it/s]\n"
        return f"{losses}{full}{{'eval_loss': 0.6, 'epoch': {number}.0}}\n{own}{full}"

    read = Read(full + epoch(1) + epoch(2))
    assert (len(read.role("loss")), read.unit, read.total) == (8, "line", None)
    read = Read(
        full
        + "".join(
            epoch(n).replace(full, f"50%{glyphs} {40 * n}/80 [00:08<00:00,  3.86it/s]\n{full}", 1)
            for n in (1, 2)
        )
    )
    assert ([step for step, _ in read.role("loss")], read.total) == ([*range(10, 81, 10)], 80)


@pytest.mark.parametrize(
    "end",
    [
        "Killed",
        "job.sh: line 3: 77 Killed  python train.py --epochs 4 --seed 1",
        "`Trainer.fit` stopped: `max_epochs=4` reached.",
    ],
)
def test_what_follows_an_end_is_no_other_ranks_copy_though_it_has_a_buffers_size(end):
    job = "".join(f"step {step}/900 loss {1 / step:.4f} lr 0.0001\n" for step in range(1, 151))
    parser = PrintedMetrics()
    parser.feed(f"{job}{end}\n{job[: job.index('step 140/')]}".encode())
    assert parser.take(0.0).step == 139
