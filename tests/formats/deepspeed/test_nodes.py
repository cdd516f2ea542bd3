"""A save that each node wrote to its own disk, with the nodes' folders gathered under one parent."""

import json
import re
import shutil

import pytest

import megatron_ext
from support import corpus, reference
from support.corpus import BLOOM, STAGE_2, STAGE_3, TRAINER, Case
from support.damage import changing
from support.variants import assert_true_states, exported, refused, update_model_files

MODEL = "global_step3/mp_rank_00_model_states.pt"
TWO_ENGINES = [Case(root) for name, root in corpus.folders("cases").items() if name == "two-engines"]


def spread(case, parent):
    """DP rank 0 is on the node 'west', and all others on 'east'. Both have what belongs to no one DP rank."""
    for node in ("west", "east"):
        case.copy(parent / node)
        for path in list((parent / node).rglob("*")):
            rank = re.search(r"(?:zero_pp_rank|rng_state|random_states)_(\d+)", path.name)
            is_wests = path.name == "latest" or (rank and rank[1] == "0")
            if (rank or is_wests) and bool(is_wests) != (node == "west"):
                path.unlink()
    return parent


@pytest.mark.parametrize("case", [STAGE_2, STAGE_3, TRAINER, BLOOM], ids=lambda case: case.name)
def test_the_result_is_that_of_the_save_in_one_folder(case, tmp_path):
    nodes = spread(case, tmp_path / "nodes")
    assert megatron_ext.verify(nodes).problems == []
    assert megatron_ext.diff(nodes, case.path).differences == []
    megatron_ext.reshape(nodes, tmp_path / "gathered", dp=1 if case is TRAINER else 2)
    megatron_ext.reshape(case.path, tmp_path / "whole", dp=1 if case is TRAINER else 2)
    assert corpus.contents(tmp_path / "gathered") == corpus.contents(tmp_path / "whole")


def test_each_rank_keeps_the_generators_that_its_node_saved(tmp_path):
    nodes = spread(TRAINER, tmp_path / "nodes")
    megatron_ext.reshape(nodes, tmp_path / "out", zero_stage=2, tag="global_step3")
    assert_true_states(TRAINER, tmp_path / "out")
    for name in ("rng_state_0.pth", "rng_state_1.pth"):
        assert (tmp_path / "out" / name).read_bytes() == (TRAINER.path / "checkpoint-3" / name).read_bytes()


@pytest.mark.parametrize("case", TWO_ENGINES, ids=lambda case: case.name)
def test_every_engine_is_gathered(case, tmp_path):
    nodes = spread(case, tmp_path / "nodes")
    assert megatron_ext.verify(nodes).problems == []
    megatron_ext.reshape(nodes, tmp_path / "out", dp=3)
    assert megatron_ext.diff(case.path, tmp_path / "out").differences == []


@pytest.mark.parametrize("node", ["west", "east"])
@pytest.mark.parametrize("case", [STAGE_2, STAGE_3], ids=lambda case: case.name)
def test_one_node_alone_is_refused_with_the_way_on(case, node, tmp_path):
    with refused("missing.*put the nodes' folders side by side"):
        megatron_ext.export(spread(case, tmp_path / "nodes") / node, tmp_path / "out")


def test_at_stage_0_every_node_has_the_whole_save(tmp_path):
    case = corpus.CASES["zero0-bf16-dp2-ds0.20.3"]
    nodes = spread(case, tmp_path / "nodes")
    for folder in nodes.glob("*/global_step3"):
        update_model_files(folder, config={"checkpoint": {"use_node_local_storage": True}})
    megatron_ext.reshape(nodes, tmp_path / "out", zero_stage=2)
    assert_true_states(case, tmp_path / "out")


def test_a_file_that_no_node_has_is_missing(tmp_path):
    nodes = spread(STAGE_2, tmp_path / "nodes")
    next(nodes.glob("east/*/zero_pp_rank_2_*")).unlink()
    with refused("zero_pp_rank_2_mp_rank_00_optim_states.pt is missing"):
        megatron_ext.export(nodes, tmp_path / "out")


def test_copies_of_the_weights_must_agree(tmp_path):
    nodes = spread(STAGE_2, tmp_path / "nodes")
    with changing(nodes / "east" / MODEL) as saved:
        saved["module"]["blocks.1.fc1.weight"][3, 3] += 1
    with refused(r"must agree.*blocks\.1\.fc1\.weight"):
        megatron_ext.export(nodes, tmp_path / "out")
    assert "must agree" in megatron_ext.verify(nodes).problems[0].message


def test_what_a_later_node_has_of_its_own_is_a_loss(tmp_path):
    nodes = spread(STAGE_2, tmp_path / "nodes")
    with changing(nodes / "east" / MODEL) as saved:
        saved["module"]["gate.table"] += 1
        saved.update(note="another", shared_params={})
    with refused(r"nodes differ in note, gate\.table,.*--accept-loss rank-state"):
        megatron_ext.reshape(nodes, tmp_path / "out")
    reference.assert_same(exported(nodes, tmp_path / "out"), reference.true_model(STAGE_2))


def test_trainers_files_must_be_of_one_step(tmp_path):
    nodes = spread(TRAINER, tmp_path / "nodes")
    path = nodes / "east/checkpoint-3/trainer_state.json"
    state = json.loads(path.read_text())
    path.write_text(json.dumps(state | {"is_world_process_zero": False}))
    megatron_ext.reshape(nodes, tmp_path / "out", dry_run=True)
    path.with_name("config.json").write_text("{}")
    with refused(r"nodes differ in config\.json"):
        megatron_ext.reshape(nodes, tmp_path / "out")
    path.write_text(json.dumps(state | {"global_step": 4}))
    with refused("must agree.*global_step: 3 against 4"):
        megatron_ext.reshape(nodes, tmp_path / "out")


def test_whole_saves_side_by_side_are_no_nodes(tmp_path):
    for name, case in (("a", STAGE_2), ("b", STAGE_3)):
        shutil.copytree(case.path, tmp_path / "runs" / name)
    with refused("holds a, b. Give one of them"):
        megatron_ext.inspect(tmp_path / "runs")


def test_no_result_is_written_into_a_later_node(tmp_path):
    nodes = spread(STAGE_2, tmp_path / "nodes")
    with refused("lies inside the source"):
        megatron_ext.export(nodes, nodes / "east/global_step3/out")
