"""The copy that `trainmon up` makes of files that a user has edited."""

import pytest
import yaml

from trainmon.up import bundle
from trainmon.up.supervisor import LaunchError

TARGETS = "# café\ntargets: [exporter:9400, dcgm-exporter:9400]\n"


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "BUNDLE", tmp_path)
    (tmp_path / "prometheus").mkdir()

    def copy(content):
        (tmp_path / "prometheus/prometheus.yml").write_bytes(content)
        bundle.copy_bundle(tmp_path / "copy", {"exporter:9400": "127.0.0.1:1"})
        with bundle.editing(tmp_path / "copy/prometheus/prometheus.yml"):
            pass
        return yaml.safe_load((tmp_path / "copy/prometheus/prometheus.yml").read_bytes())

    return copy


@pytest.mark.parametrize("content", [TARGETS.encode(), TARGETS.replace("\n", "\r\n").encode("utf-8-sig")])
def test_only_our_own_address_changes(copy_of, content):
    assert copy_of(content) == {"targets": ["127.0.0.1:1", "dcgm-exporter:9400"]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(TARGETS.encode("utf-16"), "not UTF-8"), (b"a:\n\tb: 1\n", "line 2"), (b"", "key: value")],
)
def test_a_bad_file_is_named_with_the_cause(copy_of, tmp_path, content, cause):
    with pytest.raises(LaunchError, match=cause) as error:
        copy_of(content)
    assert str(tmp_path / "prometheus/prometheus.yml") in str(error.value)


def test_a_file_removed_from_the_bundle_leaves_the_copy(copy_of, tmp_path):
    (tmp_path / "prometheus/old.bin").write_bytes(b"\xff")
    copy_of(TARGETS.encode())
    assert (tmp_path / "copy/prometheus/old.bin").read_bytes() == b"\xff"
    (tmp_path / "prometheus/old.bin").unlink()
    copy_of(TARGETS.encode())
    assert not (tmp_path / "copy/prometheus/old.bin").exists()
