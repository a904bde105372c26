"""A diagnosis in words."""

from collections.abc import Mapping

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Text
from trainmon.model.run import Setting


def failure_finding(
    diagnosis: Diagnosis, step: int | None, settings: Mapping[str, Setting], times_before: int
) -> Finding:
    """`times_before` counts the run's earlier attempts that failed of the same cause."""
    message = Text(f"The run failed ({diagnosis.cause}).", f"训练失败（{diagnosis.cause}）。")
    return Finding("failure", "critical", step, message, evidence=diagnosis.evidence)
