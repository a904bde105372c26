"""Overview: is anything wrong?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from trainmon.model.runbooks import RUNBOOKS

from . import promql, style
from .board import board
from .gpu_panels import NO_GPU, gpu_charts, gpu_columns
from .panels import (
    GPU_COLUMN,
    HOST_COLUMN,
    METRIC,
    RUN_COLUMN,
    RUN_CURVE_LINK,
    Column,
    Panel,
    chart,
    figure,
    listing,
)
from .promql import ANY_RUN, BY_GPU, gpu, unclaimed

# The hidden ones exist only to silence other alerts, or to prove that alerts get through.
FIRING = 'alertstate="firing",alertname!~"Heartbeat|GpuMemoryOnlyCache|TrainingCutOff"'
NO_RUN = "No run is reporting: give trainmon a log directory, or push to it"
IDLE = f"max {BY_GPU} (max_over_time(DCGM_FI_DEV_GPU_UTIL[5m]) and DCGM_FI_DEV_GPU_UTIL)"  # a lost GPU is not idle

PROBLEMS = style.words({name: (each.title.en, style.PLAIN) for name, each in RUNBOOKS.items()})
# The column beside it says the rest.
FINDINGS = style.words(dict.fromkeys(style.GRAVITIES, ("-", style.PLAIN)) | style.PROBLEMS)
HELD_MIB = ((None, style.PLAIN), (1024, style.WARNING))


def per_run(metric: str, how: str = "avg") -> str:
    return unclaimed(promql.per_run(metric, ANY_RUN, how))


def alerts() -> str:
    """Each alert's place in SEVERITIES. One with no severity is sent, so it counts as critical."""
    matchers = ('severity=~"info|notice"', 'severity="warning"', 'severity!~"info|notice|warning"')
    numbered = " or ".join(f"{number} * ALERTS{{{FIRING},{each}}}" for number, each in enumerate(matchers, 1))
    return f"max by (alertname, run, Hostname, instance, gpu) ({promql.on_host(numbered)} or ignoring (Hostname) ({numbered}))"


def build() -> Dashboard:
    state = promql.state(ANY_RUN)
    verdict, running = promql.verdict(ANY_RUN), list(style.STATES).index("running") + 1
    # An alert's own series has its start as the value.
    since = f"1000 * min by (alertname, run, instance, gpu) (ALERTS_FOR_STATE and ignoring (alertstate) ALERTS{{{FIRING}}})"
    since = f"({alerts()}) * 0 + on (alertname, run, instance, gpu) group_left () {since}"
    # fmt: off
    headline: list[Panel] = [
        figure(
            "Worst run", "The health of the run that is worst off. The table below names it.", f"topk(1, {verdict})",
            "string", label="verdict", words=style.VERDICT_WORDS, width=6, empty="No runs",
        ),
        figure(
            "Critical alerts", "Alerts that are firing and call for someone now.",
            f'count(ALERTS{{{FIRING},severity!~"info|notice|warning"}}) or 0 * group(trainmon_build_info)',
            "none", levels=style.NONE_IS_GOOD, width=3, empty="No exporter is reporting",
        ),
        figure(
            "Runs in trouble", "Runs that have failed, stalled or have a critical finding, such as a NaN loss.",
            f"sum({verdict} >= bool {style.GRAVITY['critical']})", "none", levels=style.NONE_IS_GOOD, width=3, empty="No runs",
        ),
        figure("Running", "Runs that are making progress.", f"sum({state} == bool {running})", "none", width=3, empty="No runs"),
        figure(
            "Idle GPUs", "GPUs that have run no kernel for five minutes. docs/running.md says how compose gets the GPUs.",
            f"sum({IDLE} == bool 0) or -group(trainmon_gpu_out_of_reach)", "none", width=5, empty="No GPUs",
            words=style.words({"-1": ("GPUs are off: set COMPOSE_FILE in .env", style.WARNING)}),
        ),
        figure(
            "Chats", "Chats that get alerts. Set TRAINMON_FEISHU_URL or another address; docs/alerts.md lists them.",
            "max(trainmon_chats_configured)", "none", width=4,
            words=style.words({"0": ("None: nobody will be told", style.WARNING)}),
            empty="Unknown: the relay is not reporting",
        ),
        listing(
            "Firing alerts", "Warnings are only shown. The others are sent, unless Alertmanager silences them.",
            {
                "Severity": Column(alerts(), "none", words=style.SEVERITY_WORDS),
                "Problem": Column("alertname", words=PROBLEMS, width=260),
                "Since": Column(since, "dateTimeFromNow"),
                "Run": RUN_COLUMN,
                "Host": HOST_COLUMN,
                "GPU": GPU_COLUMN,
                "Exporter": Column("instance", width=150),
            },
            sort="-Severity", height=6, empty="No alert is firing",
        ),
    ]
    runs: list[Panel] = [
        listing(
            "Runs", "Live and lately ended runs, the gravest first. The loss is the mean of the ranks.",
            {
                "Run": RUN_COLUMN,
                "User": Column("user"),
                "Health": Column(verdict, "none", words=style.GRAVITY_WORDS, width=120),
                "Finding": Column("verdict", words=FINDINGS, width=150),
                "State": Column(state, "none", words=style.STATE_WORDS),
                "Progress": Column(per_run("progress_ratio", "max"), "percentunit", ((None, style.TRAIN),), bar=True),
                "Step": Column(per_run("step", "max"), "locale"),
                "Time left": Column(per_run("eta_seconds", "max"), "dtdurations"),
                "Loss": Column(per_run("loss"), METRIC, words=style.NOT_FINITE),
                "Score": Column(unclaimed(f"avg by (run) (training_score{{{ANY_RUN}}})"), METRIC, words=style.NOT_FINITE),
                "GPUs": Column(unclaimed(promql.gpu_count(ANY_RUN)), "none"),
            },
            labels_from=[unclaimed('group by (run, user) (training_run_info{user!=""})')],
            sort="-Health", empty=NO_RUN,
        ),
        chart(
            "Loss", "One curve a run. A loss pushed with no `run` label goes by its job.",
            {"{{run}}": per_run("loss"), "job {{job}}": 'avg by (job) (training_loss{run=""})'},
            METRIC, width=12, link=RUN_CURVE_LINK, empty=NO_RUN,
        ),
        chart(
            "Score", "Each run's headline metric, such as its reward or its evaluation loss.",
            {"{{run}} {{tag}}": unclaimed(f"avg by (run, tag) (training_score{{{ANY_RUN}}})")},
            METRIC, width=12, link=RUN_CURVE_LINK, empty="No run has a score",
        ),
    ]
    gpus: list[Panel] = [
        listing(
            "Every GPU", "Each GPU now, and the run that uses it.", {**gpu_columns(), "Run": RUN_COLUMN},
            labels_from=["group by (run, UUID) (training_run_gpu_info and on (UUID) DCGM_FI_DEV_FB_USED)"],
            sort="Host", width=17, height=11, empty=NO_GPU,
        ),
        listing(
            "Idle for five minutes", "An idle GPU that holds memory may have a hung or forgotten job.",
            {
                "Host": HOST_COLUMN,
                "GPU": GPU_COLUMN,
                "Memory held": Column(f"{gpu('DEV_FB_USED')} and {IDLE} == 0", "mbytes", HELD_MIB),
            },
            sort="-Memory held", width=7, height=11, empty="No GPU is idle",
        ),
        *gpu_charts(),
    ]
    # fmt: on
    return board("Overview", "Is anything wrong?", {"": headline, "Runs": runs, "GPUs": gpus})
