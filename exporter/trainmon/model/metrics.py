"""Every metric of our own. Those under dcgm-exporter's names are in `gpu_fields`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

MetricType = Literal["gauge", "counter", "histogram", "summary", "untyped"]


@dataclass(frozen=True)
class Metric:
    name: str
    type: MetricType
    help: str


class Sample(NamedTuple):
    metric: Metric
    labels: Mapping[str, str]
    value: float
    suffix: str = ""  # A pushed histogram or summary uses "_bucket", "_sum" or "_count".


DECLARED: dict[str, Metric] = {}
# Those that a Pushgateway client may send too. The rest are the exporter's own judgement.
MEASUREMENTS: dict[str, Metric] = {}


def _own(name: str, help: str, type: MetricType = "gauge") -> Metric:
    DECLARED[name] = Metric(name, type, help)
    return DECLARED[name]


def _measured(name: str, help: str, type: MetricType = "gauge") -> Metric:
    MEASUREMENTS[name] = _own(name, help, type)
    return MEASUREMENTS[name]


# fmt: off
_measured("training_loss", "Last training loss.")
_measured("training_eval_loss", "Last evaluation loss.")
_measured("training_accuracy", "Last training accuracy, on the scale it was logged in.")
_measured("training_eval_accuracy", "Last evaluation accuracy, on the scale it was logged in.")
_measured("training_reward", "Last mean reward of an RL run.")
_measured("training_mfu", "Last model FLOPs utilisation, on the scale it was logged in.")
_measured("training_learning_rate", "Last learning rate.")
_measured("training_grad_norm", "Last gradient norm.")
_measured("training_step", "Last step logged. A resume takes it back.")
_measured("training_planned_steps", "Steps that the run is to take.")
_measured("training_epoch", "Epoch, as the trainer counts it.")
_measured("training_epoch_progress", "Share of the current epoch that is done, 0 to 1.")
_measured("training_progress_ratio", "Share of the planned steps that is done, 0 to 1.")
_measured("training_eta_seconds", "Time left, at the speed of the last half hour.")
_measured("training_steps_per_second", "Steps a second, over the last half minute or two logged steps.")
_measured("training_samples_total", "Samples trained on, over all attempts.", "counter")
_measured("training_samples_per_second", "Samples a second.")
_measured("training_tokens_total", "Tokens trained on, over all attempts.", "counter")
_measured("training_tokens_per_second", "Tokens a second.")
_own("training_loss_min", "Lowest training loss of the last 15 to 30 seconds in which any was logged.")
_own("training_loss_max", "Highest training loss of that time, so that no spike falls between scrapes.")
_own("training_best_eval_loss", "Lowest evaluation loss so far.")
_own("training_best_eval_step", "The step of that loss.")
_own("training_best_eval_accuracy", "Highest evaluation accuracy so far.")
SCORE = _own("training_score", "Last value of the run's headline metric, whose tag is a label.")
_own("training_best_score", "Its best value so far.")
_own("training_best_score_step", "The step of that value.")
SCALAR = _measured("training_scalar", "Last value of any logged tag.")
HISTOGRAM = _own("training_histogram", "min, max, mean, std and near_zero of a tag's last histogram.")

LAST_PROGRESS = _own("training_last_progress_timestamp_seconds", "When the run last made progress.")
RUN_STATE = _own("training_run_state", "1 for the state that the run is in, 0 for the others.")
RUN_HEALTH = _own("training_run_health", "0 well, 1 warning, 2 critical. It keeps the verdict after the end.")
RUN_INFO = _own("training_run_info", "1, with those of a few settings that are known.")
RUN_PAGE = _own("training_page_info", "1, with the address of the exporter whose page shows the run.")
CLAIMED = _own("training_claimed_run_info", "1 for the name that a pushed run's files have elsewhere.")
PHASE = _own("training_phase_info", "1, with the phase that a live run has announced.")
TIME_SPENT = _own("training_time_seconds_total", "Time seen starting, training, stalled or in a phase.", "counter")
LOST_TIME = _own("training_lost_seconds_total", "Time lost to data_wait, stalled, redone or between_attempts.", "counter")
GOODPUT = _own("training_goodput_ratio", "Share of the time seen that went into steps that were kept.")
DATA_WAIT = _own("training_data_wait_ratio", "Share of the recent step time spent waiting for a batch.")
PEER_WAIT = _own("training_peer_wait_ratio", "Share of it spent in collectives, the backward pass or waiting for the GPU.")
END_TIME = _own("training_end_timestamp_seconds", "When a run that trainmon saw training came to its end.")
EARLIER_FINISH = _own("training_earlier_finish_timestamp_seconds", "When a run finished before it was relaunched.")
FINDINGS = _own("training_findings_total", "Episodes of each kind of finding.", "counter")
FINDING_ACTIVE = _own("training_finding_active", "1 while an episode lasts.")
FINDING_HEALTH = _own("training_finding_health", "What a kind of finding adds to the run's health: 0, 1 or 2.")
FINDING_EPISODE = _own("training_finding_episode", "Episodes under this name, where an earlier run had some too.")
STOP = _own("training_stop_info", "1, with the signal by which the user stopped a run.")
FAILURE = _own("training_failure_info", "1, with the cause of a failed run.")
LAST_FINDING = _own("training_last_finding_timestamp_seconds", "When a kind of finding was last raised.")
RANK_SIGN = _own("training_rank_sign", "While a run is silent, what marks a rank out; higher is more telling.")

RUN_GPU = _own("training_run_gpu_info", "1 for each GPU that a run is known to use.")
ALLOCATED = _own("training_gpu_memory_allocated_bytes", "GPU memory in a rank's tensors, by PyTorch's count.")
ALLOCATED_PEAK = _own("training_gpu_memory_peak_bytes", "The most that it has been since the count was last reset.")
RESERVED = _own("training_gpu_memory_reserved_bytes", "What PyTorch holds of the GPU, with its cache.")
PRESSURE = _own("training_gpu_memory_pressure_ratio", "That peak, over what the rank holds and the GPU has free.")
ALLOC_RETRIES = _own("training_gpu_alloc_retries_total", "Allocations that had to empty the cache.", "counter")
ALLOC_FAILURES = _own("training_gpu_alloc_failures_total", "Out-of-memory errors, caught or not.", "counter")
RUN_MEMORY = _own("training_host_memory_bytes", "Memory of the run's process tree; shared pages count once.")
RUN_HEADROOM = _own("training_host_memory_available_bytes", "Memory that the run may still take.")
RUN_READ = _own("training_read_bytes_total", "Bytes read by the run's process tree.", "counter")
RUN_WRITTEN = _own("training_written_bytes_total", "Bytes written by the run's process tree.", "counter")
RUN_DISK_FREE = _own("training_disk_free_bytes", "Free space on the fullest disk that the run writes to.")
RUN_DISK_SIZE = _own("training_disk_size_bytes", "Size of that disk.")
HOST_AVAILABLE = _own("trainmon_host_memory_available_bytes", "Available memory, within the cgroup's limit.")
HOST_LIMIT = _own("trainmon_host_memory_limit_bytes", "The host's memory, or the cgroup's limit if lower.")
SHM_FREE = _own("trainmon_shm_free_bytes", "Free space in /dev/shm, which DataLoader workers need.")
SHM_SIZE = _own("trainmon_shm_size_bytes", "Size of /dev/shm.")

GPU_EXPECTED = _own("trainmon_gpu_expected", "0 if the host shows no sign of ever having had a GPU, else 1.")
GPU_OUT_OF_REACH = _own("trainmon_gpu_out_of_reach", "1 if the host has a GPU, and the exporter no driver library.")
GPU_UP = _own("trainmon_gpu_up", "1 if the GPU answered the last poll, and that is recent.")
GPU_RECOVERY = _own("trainmon_gpu_recovery_action", "What the driver says the GPU needs; 0 is nothing.")
GPU_THROTTLED = _own("trainmon_gpu_throttled", "1 while this reason holds the GPU's clocks down.")
GPU_XIDS = _own("trainmon_gpu_xid_errors_total", "XIDs since the exporter started, by code.", "counter")
GPU_LAST_XID = _own("trainmon_gpu_last_xid_timestamp_seconds", "When an XID was last heard.")
GPU_USER_SECONDS = _own("trainmon_gpu_user_seconds_total", "Time for which a user held the GPU. Sharers split it.", "counter")
GPU_PROCESSES = _own("trainmon_gpu_processes", "Processes that hold memory on the GPU.")
GPU_PROCESS_MEMORY = _own("trainmon_gpu_process_memory_bytes", "GPU memory that those processes hold.")

BUILD_INFO = _own("trainmon_build_info", "The exporter's version and host.")
SOURCE_UP = _own("trainmon_source_up", "1 if the source's last poll worked and is recent.")
SOURCE_AGE = _own("trainmon_source_age_seconds", "Time since the source was last read.")
SOURCE_DURATION = _own("trainmon_source_duration_seconds", "How long the source's last poll took.")
SOURCE_DROPPED = _own("trainmon_source_dropped_total", "Records or points lost, by reason.", "counter")
SOURCE_UNREADABLE = _own("trainmon_source_unreadable_paths", "Files and folders that cannot be read.")
SERIES_DROPPED = _own("trainmon_series_dropped", "Series left out of this scrape by the overall cap.")

CHATS = _own("trainmon_chats_configured", "Chats that this process sends to.")
CHAT_FAILING = _own("trainmon_chat_failing", "1 if the last try to send to the chat failed.")
CHAT_WAITING = _own("trainmon_chat_waiting_messages", "Messages that the chat has yet to take.")
CHAT_MESSAGES = _own("trainmon_chat_messages_total", "Messages sent, and dropped for good.", "counter")
HEARTBEAT_FAILING = _own("trainmon_heartbeat_failing", "1 if the last heartbeat was not taken; absent with no URL.")
# fmt: on
