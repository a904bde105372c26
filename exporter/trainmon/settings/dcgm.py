"""dcgm-exporter's flags and variables, so that its command line starts trainmon. Our own names win a tie."""

import csv
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from trainmon.model.address import Address
from trainmon.model.errors import SourceError
from trainmon.model.gpu import Container
from trainmon.model.gpu_fields import DCGM_FIELDS
from trainmon.model.gpu_layout import DIALECTS, DRIVER_LABELS, Devices, GpuLayout, choose_series
from trainmon.model.metrics import Metric, MetricType

MAX_BYTES = 2**20
SERVED = {name.metric.name for field in DCGM_FIELDS for name in (field.classic, field.current)}
TYPES: dict[str, MetricType] = {"gauge": "gauge", "counter": "counter"}


class Counters(NamedTuple):
    metrics: list[Metric]
    driver_labels: list[str]
    unserved: list[str]


def read_counters(path: Path) -> Counters:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SourceError(f"{path} is over 1 MiB, too long for a counters file")
        return parse_counters(content.decode("utf-8-sig"), str(path))
    except OSError as error:
        raise SourceError(f"cannot read the counters file {path}: {error.strerror}") from None
    except (UnicodeError, csv.Error):
        raise SourceError(f"{path} is not CSV in UTF-8; save it as that") from None


def _cells(line: str) -> list[str]:
    """Split a row at the separator after the field's name. Spreadsheets also save semicolons or tabs."""
    separator = re.match(r'\w*[\s"]*([,;])', line.strip().lstrip('"'))
    rows = csv.reader([line.strip()], delimiter=separator[1] if separator else "\t", skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def parse_counters(text: str, where: str) -> Counters:
    counters = Counters([], [], [])
    for number, line in enumerate(text.splitlines(), 1):
        cells = _cells(line)
        if not any(cells) or cells[0].startswith("#"):
            continue
        name, kind = cells[0].upper(), "".join(cells[1:2]).lower()
        if not name.isidentifier() or kind not in (*TYPES, "label"):
            raise SourceError(
                f"{where}, line {number}: write `FIELD, type, help` with commas between them;"
                " the type is gauge, counter or label"
            )
        if kind == "label" and name in DRIVER_LABELS.values():
            counters.driver_labels.append(name)
        elif kind != "label" and name in SERVED:
            counters.metrics.append(Metric(name, TYPES[kind], ", ".join(filter(None, cells[2:]))))
        elif name not in counters.unserved:
            counters.unserved.append(name)
    if not counters.metrics:
        raise SourceError(f"{where} lists no field that trainmon serves, such as DCGM_FI_DEV_GPU_TEMP")
    return counters


OLD_POD_LABELS = ("pod_name", "pod_namespace", "container_name")


@dataclass(frozen=True)
class DcgmSettings:
    dcgm_names: str
    collectors: Path | None
    devices: Devices
    hpc_job_mapping_dir: Path | None
    no_hostname: bool
    use_old_namespace: bool
    replace_blanks_in_model_name: bool
    kubernetes: bool
    pod_resources_kubelet_socket: Path

    def gpu_layout(self, hostname: str) -> tuple[GpuLayout, list[str]]:
        """Return the layout, and warnings about unserved fields. A bad counters file raises SourceError."""
        counters = read_counters(self.collectors) if self.collectors else None
        warnings = []
        if counters and counters.unserved:
            warnings.append(f"{self.collectors}: not served, so left out: {', '.join(counters.unserved)}")
        layout = GpuLayout(
            series=choose_series(self.dcgm_names, counters.metrics if counters else None),
            driver_labels={
                dialect: tuple(counters.driver_labels) if counters else (label,)
                for dialect, label in DRIVER_LABELS.items()
            },
            devices=self.devices,
            hostname=None if self.no_hostname else hostname,
            uuid_label="uuid" if self.use_old_namespace else "UUID",
            pod_labels=OLD_POD_LABELS if self.use_old_namespace else Container._fields,
            dashed_model_name=self.replace_blanks_in_model_name,
        )
        return layout, warnings


def _option(flags: str, variable: str = "", **details: Any) -> Callable[[Any], Any]:
    own = "TRAINMON_" + flags.split()[0][2:].upper().replace("-", "_")
    variables = [own, variable] if variable else [own]
    return click.option(*flags.split(), envvar=variables, show_envvar=True, show_default=True, **details)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


# fmt: off
DCGM_OPTIONS = [
    _option("--dcgm-names", type=click.Choice(list(DIALECTS)), default="classic",
            help="GPU metric names: dcgm-exporter's before its 4.9.0, or since."),
    _option("--address -a", "DCGM_EXPORTER_LISTEN", type=Address.parse, metavar="HOST:PORT",
            help="dcgm-exporter's name for --listen."),
    _option("--collect-interval -c", "DCGM_EXPORTER_INTERVAL", type=click.IntRange(min=1), metavar="MS",
            help="dcgm-exporter's name for --interval, in milliseconds."),
    _option("--collectors -f", "DCGM_EXPORTER_COLLECTORS", type=_path, metavar="FILE",
            help="dcgm-exporter's counters file, which chooses the GPU fields."),
    _option("--devices -d", "DCGM_EXPORTER_DEVICES_STR", type=Devices.parse, default="f", metavar="CHOICE",
            help="g for GPUs, i for MIG instances, as in g:0,2-3; f for instances where there are any."),
    _option("--hpc-job-mapping-dir", "DCGM_HPC_JOB_MAPPING_DIR", type=_path, metavar="DIR",
            help="Files that name each GPU's jobs, for the hpc_job label."),
    _option("--no-hostname -n", "DCGM_EXPORTER_NO_HOSTNAME", is_flag=True,
            help="Leave the host label off the DCGM series."),
    _option("--use-old-namespace -o", "DCGM_EXPORTER_USE_OLD_NAMESPACE", is_flag=True,
            help="Spell their labels uuid, pod_name and so on."),
    _option("--replace-blanks-in-model-name -rbmn", "DCGM_EXPORTER_REPLACE_BLANKS_IN_MODEL_NAME",
            is_flag=True, help="Put dashes for the spaces in modelName."),
    _option("--kubernetes -k", "DCGM_EXPORTER_KUBERNETES", is_flag=True,
            help="Label GPU series with the pod, namespace and container that hold them."),
    _option("--pod-resources-kubelet-socket", "DCGM_POD_RESOURCES_KUBELET_SOCKET", type=_path, metavar="PATH",
            default="/var/lib/kubelet/pod-resources/kubelet.sock", help="Where --kubernetes asks."),
]
# fmt: on


STRONGEST_FIRST = (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT, ParameterSource.DEFAULT_MAP)


def resolve_aliases(command: Callable[..., Any]) -> Any:
    """Let `-a` and `-c` stand in for `--listen` and `--interval`."""

    @functools.wraps(command)
    def resolved(address: Address | None, collect_interval: int | None, **options: Any) -> Any:
        if address and _outranks("address", "listen"):
            options["listen"] = address
        if collect_interval and _outranks("collect_interval", "interval"):
            options["interval"] = collect_interval / 1000
        return command(**options)

    return resolved


def _outranks(alias: str, own: str) -> bool:
    source = click.get_current_context().get_parameter_source
    return source(own) not in STRONGEST_FIRST[: STRONGEST_FIRST.index(source(alias)) + 1]
