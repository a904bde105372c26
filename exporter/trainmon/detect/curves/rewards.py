"""A reward that has fallen far below what the policy had reached."""

import math
from collections import deque
from statistics import median
from typing import Any, NamedTuple

from trainmon.detect.curves.context import Context, CurveDetector, resume_before
from trainmon.detect.curves.stretches import after, leading
from trainmon.model.finding import Finding, Localized, Severity, join
from trainmon.model.lazy import Array, numpy

MAX_POINTS = 2000
MIN_BASELINE, OPENING_POINTS, RECOVERY_POINTS = 4, 10, 20
RECENT_WINDOWS = (8, 12, 20, 40, 80)  # A noisier reward takes more points to show a fall.
STANDARD_ERRORS = 6
CHANCE = 1e-8  # A fall counts if a healthy run would stay as low with at most this probability.
DEVIATIONS = 3  # A fall that stops above the floor must be this far outside the noise of single points.
MOST, GAIN_LOST, MUCH = 0.75, 0.6, 0.35  # These are shares of the best level, or of the gain up to it.
SHRUNK = 0.2
FLOOR_POINTS, NEAR_FLOOR = 20, 0.1
LEAST_FALL = 0.05  # A language model's reward is about 1 for a right answer.
LARGEST = 1e30


class Fall(NamedTuple):
    best: float
    now: float
    start: int  # The best stretch begins at this index.


class RewardCollapse(CurveDetector):
    kind = "reward_collapse"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.of_language_model = False  # In games and control, a reward often falls and comes back.
        self._steps: deque[int] = deque(maxlen=MAX_POINTS)
        self._rewards: deque[float] = deque(maxlen=MAX_POINTS)
        self._opening: list[float] = []
        self._lengths: deque[float] = deque(maxlen=200)
        self._count = self._raised_at = 0
        self._recovered_above = 0.0

    def add_length(self, length: float) -> None:
        self._lengths.append(length)

    def add(self, step: int, reward: float) -> None:
        if abs(reward) > LARGEST:
            return
        self._steps.append(step)
        self._rewards.append(reward)
        self._count += 1
        if self._count <= OPENING_POINTS:
            self._opening.append(reward)
        if not _is_judged(self._count):
            return
        rewards = numpy.array(self._rewards)
        if self.finding:
            since = self._count - self._raised_at
            if since >= RECOVERY_POINTS and rewards[-RECOVERY_POINTS:].mean() > self._recovered_above:
                self.finding = None
        elif fall := next(
            filter(None, (self._fall(rewards, size) for size in RECENT_WINDOWS)), self._early_fall(rewards)
        ):
            self._recovered_above = fall.best - (fall.best - fall.now) / 3
            self.finding, self._raised_at = self._finding(rewards, fall), self._count

    def calm(self, rewards: Array) -> int:
        if self.finding or len(self._rewards) < MAX_POINTS or abs(rewards).max() > LARGEST:
            return 0
        sums = numpy.cumsum(after([0, *self._rewards], rewards))
        judged = numpy.flatnonzero(_is_judged(self._count + 1 + numpy.arange(len(rewards))))
        ends, safe = judged + MAX_POINTS + 1, numpy.ones(len(judged), bool)
        for points in RECENT_WINDOWS:
            size = (MAX_POINTS - points) // 3
            best = (sums[size:] - sums[:-size]).max() / size
            safe &= (sums[ends] - sums[ends - points]) / points > best - MUCH * abs(best)
        return len(rewards) if safe.all() else int(judged[leading(safe)])

    def skim(self, steps: Array, rewards: Array) -> None:
        self._steps.extend(steps[-MAX_POINTS:].tolist())
        self._rewards.extend(rewards[-MAX_POINTS:].tolist())
        self._count += len(rewards)

    def _fall(self, rewards: Array, points: int) -> Fall | None:
        earlier, recent = rewards[:-points], rewards[-points:]
        if len(earlier) < MIN_BASELINE:
            return None
        # The best stretch is a long one, since the best of many short ones is only lucky.
        size = max(MIN_BASELINE, len(earlier) // 3)
        sums = after([0], earlier).cumsum()
        start = int((sums[size:] - sums[:-size]).argmax())
        stretch = earlier[start : start + size]
        best, half = float(stretch.sum()) / size, points // 2
        now = float(max(recent[:half].sum(), recent[half:].sum())) / half
        if best - now <= MUCH * abs(best):  # Every kind of fall loses more.
            return None
        noise, signed = max(stretch.std(), numpy.diff(earlier).std() / math.sqrt(2)), bool(rewards.min() < 0)
        to_the_floor = best - now > MOST * best and not signed
        if not (
            to_the_floor or (self._is_large(best, now, signed=signed) and best - now > DEVIATIONS * noise)
        ):
            return None
        certain = best - now > STANDARD_ERRORS * noise * math.sqrt(1 / points + 1 / size)
        as_low = (int((earlier <= recent.max()).sum()) + 1) / (len(earlier) + 2)
        return Fall(best, now, start) if certain or as_low**points < CHANCE else None

    def _early_fall(self, rewards: Array) -> Fall | None:
        """A policy may collapse before it has shown a level to fall from, and then sit at the reward's floor."""
        if not (self.of_language_model and FLOOR_POINTS < self._count <= FLOOR_POINTS + OPENING_POINTS):
            return None
        opening, recent = rewards[:-FLOOR_POINTS], rewards[-FLOOR_POINTS:]
        best, floor = float(opening[:MIN_BASELINE].max()), float(rewards.min())
        is_flat = recent.max() - floor < NEAR_FLOOR * (best - floor)
        # A hard task gives one lucky reward now and then, so it must have begun above the floor.
        began_above = (rewards[:2] - floor > SHRUNK * (best - floor)).all() and len(opening) > 1
        is_large = best - floor > max(LEAST_FALL, MUCH * abs(best))
        return Fall(best, float(recent.mean()), 0) if is_flat and began_above and is_large else None

    def _is_large(self, best: float, now: float, *, signed: bool) -> bool:
        lost, opening = best - now, median(self._opening)
        if signed:  # Its floor is unknown, and a share of a level near 0 would mean nothing.
            scale = max(abs(best), abs(opening), 1.0)
            return lost > MUCH * scale and (lost > GAIN_LOST * (best - opening) or bool(self._shrunk()))
        gave_back = best - opening > MUCH * best and lost > GAIN_LOST * (best - opening)
        return lost > best / 2 or (lost > MUCH * best and (gave_back or bool(self._shrunk())))

    def _shrunk(self) -> tuple[float, float] | None:
        """Return the answers' earlier and present length, if they have become far shorter."""
        lengths = list(self._lengths)
        if len(lengths) < 2 * MIN_BASELINE:
            return None
        before, now = median(lengths[: len(lengths) // 2]), median(lengths[-3:])
        return (before, now) if now < SHRUNK * before else None

    def _finding(self, rewards: Array, fall: Fall) -> Finding:
        # The onset is the point that best splits the curve into its two levels.
        below = numpy.cumsum((rewards[fall.start :] - (fall.best + fall.now) / 2)[::-1])
        start = len(rewards) - 1 - int(below.argmin())
        onset, fall = self._steps[start], fall._replace(now=float(numpy.median(rewards[start:])))
        message = Localized(
            f"The reward has fallen from {fall.best:.3g} to {fall.now:.3g} since step {onset}.",
            f"奖励自第 {onset} 步起从 {fall.best:.3g} 跌至 {fall.now:.3g}。",
        )
        if shrunk := self._shrunk():
            before, now = shrunk
            shorter = Localized(
                f"Answers have shrunk from {before:.0f} tokens to {now:.0f}.",
                f"回答长度从 {before:.0f} 个 token 缩短到 {now:.0f} 个。",
            )
            message = join(message, shorter)
        for_language_models = (
            Localized(
                "Read some answers from after that step, and check that the reward function still parses them.",
                "查看该步之后的一些回答，并确认奖励函数仍能正确解析它们。",
            ),
            Localized(
                "Add or raise the KL penalty (`beta` in TRL, `kl_loss_coef` in verl).",
                "加入或加大 KL 惩罚（TRL 的 `beta`，verl 的 `kl_loss_coef`）。",
            ),
        )
        advice = (
            resume_before(onset),
            self._context.lower_the_rate(),
            *(for_language_models if self.of_language_model else ()),
        )
        severity: Severity = "critical" if self.of_language_model else "warning"
        return Finding("reward_collapse", severity, onset, message, advice, checkpoint=("before", onset))


def _is_judged(count: int | Array) -> Any:
    """A long run is judged only at every so many points."""
    return count % numpy.minimum(200, 1 + count // 500) == 0
