"""Run: is this run healthy, and if not, why?"""

from grafana_foundation_sdk.builders import prometheus
from grafana_foundation_sdk.builders.dashboard import AnnotationQuery, DashboardLink
from grafana_foundation_sdk.models import dashboard as model

from . import promql, style
from .board import board, choice, choices, ranked_choice, top_link
from .gpu_panels import gpu_charts, gpu_columns
from .panels import DATASOURCE, METRIC, Column, Panel, by_step, chart, figure, listing, properties, timeline
from .promql import latest, on_host, per_run

RUN = promql.chosen("run")
COLOURS = {"train": style.TRAIN, "eval": style.EVAL, "highest": style.BAND, "lowest": style.BAND}
ABOUT_LOSS = (
    "The mean of the ranks and the last evaluation. The band holds every loss, those between scrapes too."
)
NOT_LOGGED = "This run has not logged it in this time range"
# A stall that only a reader of the run's files sees is no stall.
FINDINGS = (
    f"(training_last_finding_timestamp_seconds{{{RUN}}} unless"
    f' (training_last_finding_timestamp_seconds{{{RUN},kind="stall"}} and on (instance) {promql.bystanders(RUN)}))'
)


def page_link() -> DashboardLink:
    url = "${page:raw}/monitor#/run/${run:percentencode}"
    return (
        DashboardLink("Evidence, advice and whole curves").url(url).icon("external link").target_blank(True)
    )


def first_screen() -> list[Panel]:
    """This fits a laptop's screen."""
    step = promql.smoothed("step", RUN, "max")
    curves = {
        "train": f"max by (run) ({promql.reward_or_loss(RUN, promql.smoothed)})",
        **{
            name: f"({query}) unless on (run) training_reward{{{RUN}}}"
            for name, query in losses().items()
            if name != "train"
        },
    }
    about = f"An RL run shows its reward. {ABOUT_LOSS} It covers the time range; the page has every step."
    score = {"eval": f"avg by (run) (training_score{{{RUN}}})"}
    # fmt: off
    return [
        figure("Health", "The worst that is known of the run. Click it for the evidence and advice.",
               promql.verdict(RUN, past=True), "string", label="verdict", words=style.VERDICT_WORDS, width=8,
               links=[page_link()], empty="Not watched now"),
        figure("Loss or reward", "The last one logged, as the mean of the ranks.", promql.reward_or_loss(RUN, latest),
               METRIC, name="{{what}}", words=style.NOT_FINITE, empty="No loss seen"),
        figure("Score", "The last value of the run's headline metric.", promql.score(RUN), METRIC, name="{{tag}}",
               words=style.NOT_FINITE, empty="No score yet"),
        figure("Progress", "How much of the planned steps is done.", latest("progress_ratio", RUN, "max"),
               "percentunit", empty="Total unknown"),
        figure("Time left", "At the speed of the last half hour.", per_run("eta_seconds", RUN, "max"),
               "dtdurations", empty="Not running, or total unknown"),
        with_band(by_step("Loss or reward against step", about, step, curves, colours=COLOURS, empty=NOT_LOGGED)),
        by_step("Score against step", "The run's headline metric, as of each step.", step, score, colours=COLOURS,
                empty=NOT_LOGGED),
    ]
    # fmt: on


def losses() -> dict[str, str]:
    return {
        "train": per_run("loss", RUN),
        "eval": per_run("eval_loss", RUN),
        "highest": promql.extreme_loss("max", RUN),
        "lowest": promql.extreme_loss("min", RUN),
    }


def with_band(panel: Panel) -> Panel:
    band = {"custom.fillBelowTo": "lowest", "custom.fillOpacity": 25, "custom.lineWidth": 0}
    panel.override_by_name("highest", properties(band | {"custom.showPoints": "never"}))
    panel.override_by_name("lowest", properties({"custom.lineWidth": 0, "custom.showPoints": "never"}))
    return panel.override_by_name("eval", properties({"custom.lineInterpolation": "stepAfter"}))


def status() -> list[Panel]:
    signs = f"training_rank_sign{{{RUN}}}"
    rare = f'count by (sign) ({signs}) <= scalar(count(training_step{{{RUN},rank!=""}})) / 2'
    silent = f'label_join(topk(1, {signs} and on (sign) {rare}), "suspect", ": ", "rank", "sign")'
    straggling = f'training_finding_active{{{RUN},kind="straggler"}} == 1'
    # The others wait for the rank that waits least.
    slow = (
        f'label_replace(bottomk(1, training_peer_wait_ratio{{{RUN}}}), "suspect", "$1: slow", "rank", "(.*)")'
    )
    suspect = f"{silent} or on () ({slow} and on () {straggling})"
    # A finding that came and went between two points still gets a bar.
    findings = (
        f"group by (kind, severity) (topk by (instance, kind) (1, {FINDINGS}) and on (instance, kind)"
        f" training_finding_active{{{RUN}}} == 1 or {FINDINGS} > time() - 15 - $__interval_ms / 1000)"
    )
    # fmt: off
    return [
        figure("Step", "The last step logged.", latest("step", RUN, "max"), "locale", empty="No step logged", width=3),
        figure("Epoch", "As the trainer counts it.", latest("epoch", RUN, "max"), "none", empty="No epoch logged", width=3),
        figure("This epoch", "How much of the current epoch is done.", latest("epoch_progress", RUN, "max"),
               "percentunit", empty="No fractional epoch", width=3),
        figure("Best score", "The best value of its headline metric.", latest("best_score", RUN), METRIC,
               empty="No score yet", width=3),
        figure("Throughput", "Samples a second, of all ranks together.", per_run("samples_per_second", RUN, "sum"),
               "short", empty="Not running, or not counted", width=3),
        figure("Goodput", "The share of its time that went into steps that were kept.",
               f"min({promql.last_seen(f'training_goodput_ratio{{{RUN}}}')})", "percentunit", empty="Not timed", width=3),
        figure("Data wait", "The share of a step that the worst rank waits for its batch.",
               f"max(training_data_wait_ratio{{{RUN}}})", "percentunit", empty="Not timed", width=3),
        figure("Suspect rank", "The rank that differs in a hang, or that the others wait for.", suspect,
               "string", label="suspect", width=3, empty="No rank stands out"),
        timeline("Health over time", "When the run was well, in trouble, and over.",
                 {"health": f"max by (run) ({promql.verdict(RUN)})"},
                 words=style.GRAVITY_WORDS, width=24, height=4, empty="The run was not watched in this time range"),
        timeline("Findings", "What the detectors noticed, and for how long. The charts against time mark each one.",
                 {"{{kind}} ({{severity}})": findings}, width=24, height=5, empty="Nothing was found in this time range",
                 colours={rf".*\({name}\)": colour for name, colour in style.SEVERITIES.items()}),
    ]
    # fmt: on


def curve(title: str, description: str, query: str, unit: str, empty: str = NOT_LOGGED) -> Panel:
    return chart(title, description, {"train": query}, unit, colours=COLOURS, empty=empty)


def learning() -> list[Panel]:
    # fmt: off
    return [
        with_band(chart("Loss against time", ABOUT_LOSS, losses(), METRIC, colours=COLOURS, empty=NOT_LOGGED)),
        curve("Learning rate", "As last logged.", per_run("learning_rate", RUN, "max"), "sci"),
        curve("Gradient norm", "The highest of any rank.", per_run("grad_norm", RUN, "max"), METRIC),
        chart("Any scalar", "The tags chosen at the top, each as the mean of the ranks.",
              {"{{tag}}": promql.scalar(RUN, 'tag=~"$tag"')}, METRIC, width=16, empty="Choose a tag at the top"),
        curve("Steps a second", "The mean of the ranks, over the last half minute.", per_run("steps_per_second", RUN),
              "none", "The run was not seen running in this time range"),
    ]
    # fmt: on


def more_metrics() -> list[Panel]:
    # fmt: off
    return [
        chart("Accuracy", "Train beside eval, on the scale that it was logged in.",
              {"train": per_run("accuracy", RUN), "eval": per_run("eval_accuracy", RUN)}, METRIC,
              colours=COLOURS, empty=NOT_LOGGED),
        chart("Reward", "An RL run's mean reward.", {"train": per_run("reward", RUN)}, METRIC, colours=COLOURS, empty=NOT_LOGGED),
        curve("MFU", "On the scale that it was logged in.", per_run("mfu", RUN), "none"),
        curve("Samples a second", "Of all ranks together.", per_run("samples_per_second", RUN, "sum"),
              "short", "This run counts no samples: pass samples= to log()"),
        curve("Tokens a second", "Of all ranks together.", per_run("tokens_per_second", RUN, "sum"),
              "short", "This run counts no tokens: pass tokens= to log()"),
    ]
    # fmt: on


def time_spent() -> list[Panel]:
    untimed = "Use a callback or run.batches(loader), or log data_time"
    lost = f"max by (reason) (training_lost_seconds_total{{{RUN}}})"
    spent = f'max by (activity) (training_time_seconds_total{{{RUN},activity!="stalled"}})'
    # fmt: off
    return [
        chart("Waiting for data", "The share of each step that a rank waits for its batch.",
              {"rank {{rank}}": f"topk(8, max by (rank) (training_data_wait_ratio{{{RUN}}}))"}, "percentunit", width=6,
              empty=untimed),
        chart("Waiting for peers", "The ranks that wait least. The others wait for one that stands out below.",
              {"rank {{rank}}": f"bottomk(8, max by (rank) (training_peer_wait_ratio{{{RUN}}}))"}, "percentunit", width=6,
              empty="Only the client of a job with several ranks reports it"),
        chart("Where the time went", "Time that is lost to waiting or done twice is also part of training.",
              {"{{activity}}": spent, "lost: {{reason}}": lost}, "s", width=6, empty="The run was not seen running"),
        chart("Goodput over time", "The share of the time that went into steps that were kept.",
              {"goodput": f"min(training_goodput_ratio{{{RUN}}})"}, "percentunit", width=6, empty="It needs the client"),
    ]
    # fmt: on


def histograms() -> list[Panel]:
    def statistic(title: str, description: str, stats: str, unit: str, tags: str = "") -> Panel:
        query = f'max by (tag, stat) (training_histogram{{{RUN},tag=~"$layer",stat=~"{stats}"{tags}}})'
        empty = "This run writes no such histograms to its event files"
        return chart(title, description, {"{{tag}} {{stat}}": query}, unit, width=6, empty=empty)

    gradients = '"(?i).*grad.*"'
    # fmt: off
    return [
        statistic("Weights", "Mean and spread of each histogram without `grad` in its tag.",
                  "mean|std", "none", f",tag!~{gradients}"),
        statistic("Gradients", "Mean and spread of each histogram with `grad` in its tag.",
                  "mean|std", "sci", f",tag=~{gradients}"),
        statistic("Extremes", "The lowest and highest value of each histogram.", "min|max", "none"),
        statistic("Near zero", "The share of values within 1e-6 of 0: dead units, or vanishing gradients.",
                  "near_zero", "percentunit"),
    ]
    # fmt: on


def resources() -> list[Panel]:
    its_gpus = f" and on (UUID) training_run_gpu_info{{{RUN}}}"
    no_gpu = "No GPU is known to serve this run"
    no_process = "trainmon cannot see this run's processes"
    parts = ("allocated", "peak", "reserved")
    # fmt: off
    return [
        listing("This run's GPUs", "The GPUs that it uses now.", {"Rank": Column("rank"), **gpu_columns(its_gpus)},
                labels_from=[f"group by (rank, UUID) (training_run_gpu_info{{{RUN}}})"], sort="Host", height=10, empty=no_gpu),
        *gpu_charts(only=its_gpus, empty=no_gpu),
        chart("Allocator", "PyTorch's own counts, on the fullest rank. What is reserved above the peak is cache.",
              {part: f"max(training_gpu_memory_{part}_bytes{{{RUN}}})" for part in parts}, "bytes",
              colours=dict(zip(parts, (style.TRAIN, style.EVAL, style.NEUTRAL), strict=True)),
              empty="Only trainmon's client reports it, from PyTorch on CUDA"),
        chart("Host memory", "The run's whole process tree, and what it may still take.",
              {"{{Hostname}} used": on_host(f"training_host_memory_bytes{{{RUN}}}"),
               "{{Hostname}} available": on_host(f"training_host_memory_available_bytes{{{RUN}}}")},
              "bytes", empty=no_process),
        chart("Disk space", "Free on the disk of the run's logs.",
              {"{{Hostname}}": on_host(f"training_disk_free_bytes{{{RUN}}}")}, "bytes",
              empty="The run's disk is not known"),
    ]
    # fmt: on


def marks(severity: str) -> model.AnnotationQuery:
    """The value is the finding's time, so a mark stands where it was raised, whatever the zoom."""
    query = f'1000 * max by (kind) ({FINDINGS} and training_last_finding_timestamp_seconds{{{RUN},severity="{severity}"}})'
    annotation = (
        AnnotationQuery()
        .name(f"{severity.capitalize()} findings")
        .datasource(DATASOURCE)
        .target(prometheus.Dataquery().ref_id("Anno").expr(query).interval("5s"))
        .icon_color(style.SEVERITIES[severity])
        .title_format("{{kind}}")
        .text_format(f"A {severity} finding")
        .use_value_for_time(True)
        .build()
    )
    annotation.placement = None  # type: ignore[assignment]  # the SDK's default hides its switch in a menu
    return annotation


def build() -> model.Dashboard:
    rows = {
        "": [*first_screen(), *status()],
        "Learning": learning(),
        "Resources": resources(),
        "Waiting and lost time": time_spent(),
        "Accuracy, reward and throughput": more_metrics(),
        "Weights and gradients": histograms(),
    }
    # A run that fails before its first step has only a state, and a backfilled one has none.
    others = " or ".join(
        promql.last_seen(f'training_{each}{{run!=""}}') for each in ("run_state", "step", "loss")
    )
    ranked = f"max by (run) ({promql.verdict(promql.ANY_RUN)}) or 0 * group by (run) ({others})"
    variables = [
        ranked_choice("run", "Run", ranked),
        choices("tag", "Scalar", f"training_scalar{{{RUN}}}, tag"),
        choices("layer", "Histogram", f"training_histogram{{{RUN}}}, tag", everything=".+"),
        choice("page", "Page", f"training_page_info{{{RUN}}}, url").hide(model.VariableHide.HIDE_VARIABLE),
    ]
    about = "Is this run healthy, and if not, why?"
    dashboard = board("Run", about, rows, variables, since="now-3h", collapsed=[*rows][3:])
    dashboard.annotations.list_val = [marks("critical"), marks("warning")]
    whole = "/d/trainmon-run?var-datasource=${datasource}&var-run=${run:percentencode}&from=now-7d&to=now"
    dashboard.links = [
        top_link(page_link()),
        top_link(DashboardLink("Last 7 days").url(whole)),
        *(dashboard.links or ()),
    ]
    return dashboard
