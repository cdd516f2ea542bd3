"""A notebook shows the repr of a cell's value."""

import megatron_ext
from support.command import cli
from support.corpus import BLOOM, TRAINER


def test_a_report_and_a_verdict_show_what_the_command_line_prints():
    assert f"{megatron_ext.inspect(TRAINER.path)!r}\n" == cli("inspect", TRAINER.path).stdout
    assert repr(megatron_ext.verify(TRAINER.path)).endswith("no problem found.")


def test_a_result_shows_where_it_lies_and_how_to_launch(tmp_path):
    shown = repr(megatron_ext.reshape(BLOOM.path, tmp_path / "out", tp=1))
    assert shown.startswith("Wrote ") and f"{tmp_path / 'out'} (TP1 PP2" in shown
    assert "--tensor-model-parallel-size 1" in shown


def test_tensors_show_their_names_dtypes_and_shapes():
    tensors = megatron_ext.open_checkpoint(TRAINER.path)
    shape = list(TRAINER.truth["module/model.norm.weight"].shape)
    rows = [line.split(maxsplit=2) for line in repr(tensors).splitlines()]
    assert ["model.norm.weight", "float32", str(shape)] in rows
    assert "bfloat16" in repr(tensors.state("weight"))
    assert len(repr(megatron_ext.open_checkpoint(BLOOM.path)).splitlines()) < 50
