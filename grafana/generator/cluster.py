"""Cluster: which host or rank stands out, and where does GPU time go?"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from . import style
from .board import board
from .gpu_panels import NO_GPU
from .panels import HEAT_MAP_ROWS, HOST_COLUMN, RUN_COLUMN, Column, Panel, chart, figure, heat_map, listing
from .promql import ANY_RUN, gpu, last_seen, unclaimed

NO_RANKS = "No rank has named its GPU: that needs trainmon's client"
NO_RUNS = "No run was watched"


def of_ranks(readings: str) -> str:
    """Each rank's GPU's reading, with the rank's name as the label `row`."""
    ranks = 'group by (run, rank, UUID) (training_run_gpu_info{rank!=""})'
    joined = f"{ranks} * on (UUID) group_left (Hostname, modelName) topk by (UUID) (1, {readings})"
    return (
        f'label_join(label_join({joined}, "row", " rank ", "run", "rank"), "row", " on ", "row", "Hostname")'
    )


def outliers() -> list[Panel]:
    clocks = of_ranks("DCGM_FI_DEV_SM_CLOCK and on (UUID) DCGM_FI_DEV_GPU_UTIL > 50")
    relative = f"min by (row) ({clocks} / on (run, modelName) group_left () quantile by (run, modelName) (0.5, {clocks}))"
    # fmt: off
    return [
        heat_map("Hosts by utilisation", f"The mean of each host's GPUs. The {HEAT_MAP_ROWS} least busy, in that order.",
                 f"avg by (Hostname) ({gpu('DEV_GPU_UTIL')})", "percent", style.UTILISATION,
                 row="Hostname", highest_first=False, empty=NO_GPU, height=7),
        heat_map("Hosts by temperature", f"Each host's hottest GPU. The {HEAT_MAP_ROWS} hottest, in that order.",
                 "max by (Hostname) (DCGM_FI_DEV_GPU_TEMP)", "celsius", style.TEMPERATURE,
                 row="Hostname", highest_first=True, empty=NO_GPU, height=7),
        heat_map("Ranks by utilisation",
                 f"The {HEAT_MAP_ROWS} least busy, in that order. In a hang, the idle rank is the suspect.",
                 f"avg by (row) ({of_ranks('DCGM_FI_DEV_GPU_UTIL')})", "percent", style.UTILISATION,
                 row="row", highest_first=False, empty=NO_RANKS),
        heat_map("Ranks by clock",
                 f"A busy GPU's clock against its run's median. The {HEAT_MAP_ROWS} slowest, for which the others wait.",
                 relative, "percentunit", ((None, style.NEUTRAL), (0, style.WARNING), (0.8, "light-green"), (0.95, style.GOOD)),
                 row="row", highest_first=False, empty=NO_RANKS),
    ]
    # fmt: on


def time_spent() -> list[Panel]:
    # Totals, not `increase()`: a stall's series starts with the whole silence, which that would miss.
    def seconds(matcher: str) -> str:
        return f"sum by (instance, run) ({last_seen(f'training_time_seconds_total{{{matcher}}}')})"

    def of_run(of_nodes: str) -> str:
        """The nodes that ranks push to, or else all that read the run's files."""
        ranks = last_seen('training_step{rank!=""}')
        return unclaimed(
            f"avg by (run) (({of_nodes}) and on (instance, run) {ranks}) or avg by (run) ({of_nodes})"
        )

    def spent(activity: str) -> str:
        return of_run(seconds(f'activity="{activity}"') + f" or 0 * {seconds(ANY_RUN)}")

    watched, training, stalled = of_run(seconds(ANY_RUN)), spent("training"), spent("stalled")
    gpus = unclaimed(f"count by (run) (group by (run, UUID) ({last_seen('training_run_gpu_info')}))")
    lost = f"{stalled} * {gpus} / 3600"
    points = "[$__range:$__interval]"
    idle = (
        f"sum(sum_over_time(({gpu('DEV_GPU_UTIL')} == bool 0){points}))"
        f" / scalar(count_over_time(vector(1){points})) * $__range_s / 3600"
    )
    whole_life = "Over the whole life of each run that was seen in this time range."
    # fmt: off
    return [
        figure("Time spent training", f"The rest is starting, evaluating, saving and stalling. {whole_life}",
               f"sum({training}) / (sum({watched}) > 0)", "percentunit", width=8, empty=NO_RUNS),
        figure("GPU-hours lost to stalls", f"Time stalled, times the run's GPUs. {whole_life}",
               f"sum({lost})", "none", width=8, empty="No run's GPUs are known"),
        figure("GPU-hours idle", "Time at 0% utilisation in this time range, summed over all GPUs, stalled runs' too.",
               idle, "none", width=8, empty="No GPUs").max_data_points(500),
        listing(
            "Where each run's time went", whole_life,
            {
                "Run": RUN_COLUMN,
                "Training": Column(f"{training} / ({watched} > 0)", "percentunit", ((None, style.TRAIN),), bar=True),
                "Watched for": Column(watched, "dtdurations"),
                "Stalled for": Column(stalled, "dtdurations", style.ANY_IS_WARNING),
                "GPUs": Column(gpus, "none"),
                "GPU-hours lost": Column(lost, "none"),
            },
            sort="-GPU-hours lost", empty=NO_RUNS,
        ),
    ]
    # fmt: on


def exporters() -> list[Panel]:
    # A host with no GPU has no GPU source to miss.
    failing = (
        "(1 - trainmon_source_up)"
        ' unless (trainmon_source_up{source=~"gpu|xid"} and on (instance) trainmon_gpu_expected == 0)'
    )

    def of_target(metric: str) -> str:
        return f'max by (instance) ({metric}{{job="trainmon"}})'

    names = " or on (instance) ".join(
        f"topk by (instance) (1, {each})"
        for each in ("trainmon_build_info", last_seen("trainmon_build_info"))
    )
    dropped = "sum by (instance) (trainmon_source_dropped_total or trainmon_series_dropped)"
    no_exporter = "No exporter is reporting"
    # fmt: off
    return [
        listing(
            "Exporters", "Each target of the scrape job `trainmon`, those that are down first.",
            {
                "Exporter": Column("instance", width=180),
                "Host": HOST_COLUMN,
                "Version": Column("version"),
                "Status": Column(of_target("up"), "none", words=style.UP_WORDS),
                "Sources down": Column(f"sum by (instance) ({failing})", "none", style.ANY_IS_WARNING),
                "Dropped": Column(dropped, "short", style.ANY_IS_WARNING),
                "Series": Column(of_target("scrape_samples_scraped"), "locale"),
                "Scrape time": Column(of_target("scrape_duration_seconds"), "s"),
            },
            labels_from=[f"group by (instance, Hostname, version) ({names})"], sort="Status", empty=no_exporter,
        ),
        chart("Age of each source", "Time since a source was last read, on the host where that is longest.",
              {"{{source}}": "max by (source) (trainmon_source_age_seconds)"}, "s", width=12, empty=no_exporter),
        chart("Time to read each source", "How long one poll took, on the slowest host.",
              {"{{source}}": "max by (source) (trainmon_source_duration_seconds)"}, "s", width=12, empty=no_exporter),
    ]
    # fmt: on


def build() -> Dashboard:
    rows = {"Outliers": outliers(), "Where the time goes": time_spent(), "The exporters": exporters()}
    return board("Cluster", "Which host or rank stands out, and where does GPU time go?", rows)
