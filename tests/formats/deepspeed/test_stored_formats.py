"""What an earlier release stored still opens. Files of a later one are refused."""

import json
import shutil

import pytest

import megatron_ext
from support import corpus
from support.command import HALTING, run


@corpus.each(lambda case: case in (corpus.BLOOM, corpus.STAGE_3))
def test_a_manifest_of_version_1_is_read(case, tmp_path):
    megatron_ext.to_universal(case.path, tmp_path / "tag", accept_loss="frozen-weights")
    manifest = tmp_path / "tag/megatron_ext.json"
    shutil.copyfile(corpus.ROOTS[0] / f"manifests/1-{case.name}.json", manifest)
    megatron_ext.reshape(tmp_path / "tag", tmp_path / "back")
    assert megatron_ext.diff(case.path, tmp_path / "back").differences == []
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(megatron_ext.CheckpointError, match="version"):
        megatron_ext.inspect(tmp_path / "tag")


def test_a_journal_of_a_later_version_is_refused(tmp_path):
    command = (*HALTING, "reshape", corpus.BLOOM.path, tmp_path / "out")
    run(*command, env={"HALT_AT_BYTE": 100_000, "HALT_BY": "SIGKILL"}, status=-9)
    job = tmp_path / ".out.partial/job.json"
    assert json.loads(job.read_text())["version"] == 2
    job.write_text(json.dumps(json.loads(job.read_text()) | {"version": 3}))
    assert "--restart" in run(*command, status=2).stderr
