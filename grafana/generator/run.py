"""Run: is this run healthy, and if not, why?"""

from grafana_foundation_sdk.builders import prometheus
from grafana_foundation_sdk.builders.dashboard import AnnotationQuery
from grafana_foundation_sdk.models import dashboard as model

from . import promql, style
from .board import board, choice, choices
from .gpu_panels import gpu_charts, gpu_columns
from .panels import DATASOURCE, Column, Panel, by_step, chart, figure, listing, properties, timeline
from .promql import latest, on_host, per_run

RUN = promql.chosen("run")
COLOURS = {"train": style.TRAIN, "eval": style.EVAL, "highest": style.BAND, "lowest": style.BAND}
NOT_LOGGED = "This run has not logged it in this time range"
# A stall that only a reader of the run's files sees is no stall.
FINDINGS = (
    f"(training_last_finding_timestamp_seconds{{{RUN}}} unless"
    f' (training_last_finding_timestamp_seconds{{{RUN},kind="stall"}} and on (instance) {promql.bystanders(RUN)}))'
)


def status() -> list[Panel]:
    signs = f"training_rank_sign{{{RUN}}}"
    rare = f'count by (sign) ({signs}) <= scalar(count(training_step{{{RUN},rank!=""}})) / 2'
    suspect = f'label_join(topk(1, {signs} and on (sign) {rare}), "suspect", ": ", "rank", "sign")'
    # A finding that came and went between two points still gets a bar.
    findings = (
        f"group by (kind, severity) (topk by (instance, kind) (1, {FINDINGS}) and on (instance, kind)"
        f" training_finding_active{{{RUN}}} == 1 or {FINDINGS} > time() - 15 - $__interval_ms / 1000)"
    )
    # fmt: off
    return [
        figure("State", "The gravest state of any of the run's nodes.", promql.state(RUN), "none",
               words=style.STATE_WORDS, empty="Not watched now"),
        figure("Step", "The last step logged.", latest("step", RUN, "max"), "locale", empty="No step logged"),
        figure("Epoch", "As the trainer counts it.", latest("epoch", RUN, "max"), "none", empty="No epoch logged"),
        figure("This epoch", "How much of the current epoch is done.", latest("epoch_progress", RUN, "max"),
               "percentunit", empty="No fractional epoch"),
        figure("Progress", "How much of the planned steps is done.", latest("progress_ratio", RUN, "max"),
               "percentunit", empty="Total unknown"),
        figure("Time left", "At the speed of the last half hour.", per_run("eta_seconds", RUN, "max"),
               "dtdurations", empty="Not running, or total unknown"),
        timeline("State over time", "When the run trained, paused, stalled and ended.", {"state": promql.state(RUN)},
                 words=style.STATE_WORDS, width=12, height=4, empty="The run was not watched in this time range"),
        figure("Cause of failure", "Of its last failure in this time range. The /monitor page has the evidence and advice.",
               promql.cause(RUN, past=True), "string", label="cause", width=4,
               words=style.words({"none": ("The job left no word", style.PLAIN)}), empty="No failure"),
        figure("Suspect rank", "While the run is silent: the rank that differs from most, and how.", suspect,
               "string", label="suspect", width=4, empty="No rank stands out"),
        figure("Throughput", "Samples a second, of all ranks together.", per_run("samples_per_second", RUN, "sum"),
               "short", empty="Not running, or not counted"),
        timeline("Findings", "What the detectors noticed, and for how long. The charts against time mark each one.",
                 {"{{kind}} ({{severity}})": findings}, width=24, height=5, empty="Nothing was found in this time range",
                 colours={rf".*\({name}\)": colour for name, colour in style.SEVERITIES.items()}),
    ]
    # fmt: on


def learning() -> list[Panel]:
    losses = {
        "train": per_run("loss", RUN),
        "eval": per_run("eval_loss", RUN),
        "highest": promql.extreme_loss("max", RUN),
        "lowest": promql.extreme_loss("min", RUN),
    }
    about = (
        "The mean of the ranks and the last evaluation. The band holds every loss, those between scrapes too."
    )
    step = per_run("step", RUN, "max")
    against_time = chart(
        "Loss against time", about, losses, "none", width=12, colours=COLOURS, empty=NOT_LOGGED
    ).height(9)
    against_step = by_step("Loss against step", about, step, losses, colours=COLOURS, empty=NOT_LOGGED)
    for panel in (against_time, against_step):
        band = {"custom.fillBelowTo": "lowest", "custom.fillOpacity": 25, "custom.lineWidth": 0}
        panel.override_by_name("highest", properties(band | {"custom.showPoints": "never"}))
        panel.override_by_name("lowest", properties({"custom.lineWidth": 0, "custom.showPoints": "never"}))
        panel.override_by_name("eval", properties({"custom.lineInterpolation": "stepAfter"}))

    def curve(title: str, description: str, query: str, unit: str, empty: str = NOT_LOGGED) -> Panel:
        return chart(title, description, {"train": query}, unit, colours=COLOURS, empty=empty)

    # fmt: off
    return [
        against_time,
        against_step,
        chart("Accuracy", "Train beside eval, on the scale that it was logged in.",
              {"train": per_run("accuracy", RUN), "eval": per_run("eval_accuracy", RUN)}, "none",
              colours=COLOURS, empty=NOT_LOGGED),
        chart("Reward", "An RL run's mean reward.", {"train": per_run("reward", RUN)}, "none", colours=COLOURS, empty=NOT_LOGGED),
        chart("Score", "The run's headline metric.", {"{{tag}}": f"avg by (tag) (training_score{{{RUN}}})"}, "none",
              empty=NOT_LOGGED),
        curve("MFU", "On the scale that it was logged in.", per_run("mfu", RUN), "none"),
        curve("Learning rate", "As last logged.", per_run("learning_rate", RUN, "max"), "sci"),
        curve("Gradient norm", "The highest of any rank.", per_run("grad_norm", RUN, "max"), "none"),
        curve("Steps a second", "The mean of the ranks, over the last half minute.", per_run("steps_per_second", RUN),
              "none", "The run was not seen running in this time range"),
        curve("Samples a second", "Of all ranks together.", per_run("samples_per_second", RUN, "sum"),
              "short", "This run counts no samples: pass samples= to log()"),
        curve("Tokens a second", "Of all ranks together.", per_run("tokens_per_second", RUN, "sum"),
              "short", "This run counts no tokens: pass tokens= to log()"),
        chart("Any scalar", "The tags chosen at the top, each as the mean of the ranks.",
              {"{{tag}}": promql.scalar(RUN, 'tag=~"$tag"')}, "none", width=24, empty="Choose a tag at the top"),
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
        chart("Goodput", "The share of the time that went into steps that were kept.",
              {"goodput": f"min(training_goodput_ratio{{{RUN}}})"}, "percentunit", width=6, empty="The run was not seen running"),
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
    no_process = "trainmon cannot see this run's processes, as from inside a container"
    parts = ("allocated", "peak", "reserved")
    # fmt: off
    return [
        listing("This run's GPUs", "The GPUs that it uses now.", {"Rank": Column("rank"), **gpu_columns(its_gpus)},
                labels_from=[f"group by (rank, UUID) (training_run_gpu_info{{{RUN}}})"], sort="Host", height=6, empty=no_gpu),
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
        "": status(),
        "Learning": learning(),
        "Time": time_spent(),
        "Weights and gradients": histograms(),
        "Resources": resources(),
    }
    variables = [
        # A run that fails before its first step has only a state, and a backfilled one has none.
        choice("run", "Run", '{__name__=~"training_run_state|training_step|training_loss"}, run'),
        choices("tag", "Scalar", f"training_scalar{{{RUN}}}, tag"),
        choices("layer", "Histogram", f"training_histogram{{{RUN}}}, tag", everything=".+"),
    ]
    dashboard = board("Run", "Is this run healthy, and if not, why?", rows, variables, since="now-3h")
    dashboard.annotations.list_val = [marks("critical"), marks("warning")]
    return dashboard
