"""A run's settings are read wherever its logger keeps them."""

import struct
import time

from support.events import EventFile
from support.watch import Watch
from trainmon.jobs.command import settings_of

# VisualDL wrote this for `add_hparams({"lr": 0.01, "bs": 8, "opt": "sgd"}, ["x"])`.
VISUALDL = bytes.fromhex(
    "0a390801120668706172616d1880d095ffbc316a260a0d117b14ae47e17a843f22026c720a060808220262730a0a1a0373676422036f70741a0178"
)


def trained(folder):
    EventFile(folder, now := time.time()).log(1, now, {"loss": 1.0})
    return folder


def test_lightnings_file_beside_an_event_file_and_nothing_in_it_is_run(tmp_path):
    text = f"lr: 0.01\nnet: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n"
    (trained(tmp_path / "r") / "hparams.yaml").write_text(text)
    assert Watch(tmp_path).details["config"]["lr"] == 0.01 and not (tmp_path / "ran").exists()


def test_hydras_config_above_the_logs(tmp_path):
    trained(tmp_path / "0/lightning_logs/version_0")
    (tmp_path / "0/.hydra").mkdir()
    (tmp_path / "0/.hydra/config.yaml").write_text("optim:\n  lr: 0.01\n")
    assert Watch(tmp_path).details["config"] == {"optim.lr": 0.01}


def test_pytorchs_hparams(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "r") as writer:
        writer.add_scalar("loss", 1.0, 1)
        writer.add_hparams({"lr": 0.01, "opt": "sgd", "amp": True}, {"hparam/accuracy": 0.9})
    assert Watch(tmp_path).details["config"] == {"lr": 0.01, "opt": "sgd", "amp": True}


def test_visualdls_hparams(tmp_path):
    (trained(tmp_path / "r") / "vdlrecords.1.log").write_bytes(struct.pack("<Q", len(VISUALDL)) + VISUALDL)
    assert Watch(tmp_path).details["config"] == {"lr": 0.01, "bs": 8, "opt": "sgd"}


def test_a_bare_flag_is_a_setting():
    assert settings_of(["python", "train.py", "--use-amp", "--epochs", "3", "--ema"]).items() >= {
        ("use_amp", True),
        ("epochs", 3),
        ("ema", True),
    }
