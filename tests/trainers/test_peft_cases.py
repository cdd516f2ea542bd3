"""The larger corpus's LoRA runs, each with what PEFT wrote and computed in the running job."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_ext
from support import corpus, reference, transformers4
from support.corpus import Case

CASES = [Case(root) for root in corpus.folders("cases").values() if (root / "expected/adapter_config.json").exists()]
each_case = pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
pytestmark = pytest.mark.slow


def class_name(case):
    return json.loads((case.root / "base/config.json").read_text())["architectures"][0]


def inputs(case):
    return {key: case.truth[f"probe/{key}"] for key in ("input_ids", "pixel_values") if f"probe/{key}" in case.truth}


def loaded(case, folder):
    model_class = getattr(transformers, class_name(case))
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_probe_logits(logits, case):
    torch.testing.assert_close(logits, case.truth["probe/logits"], atol=2e-5, rtol=0)


@each_case
@torch.no_grad()
def test_the_adapter_is_pefts_own(case, tmp_path):
    megatron_ext.export(case.path / "checkpoint-3", tmp_path / "out", format="peft")
    written, expected = (
        load_file(path / "adapter_model.safetensors") for path in (tmp_path / "out", case.root / "expected")
    )
    reference.assert_same(written, expected)
    model = peft.PeftModel.from_pretrained(loaded(case, case.root / "base"), tmp_path / "out")
    assert_probe_logits(model.eval()(**inputs(case)).logits, case)


@each_case
@torch.no_grad()
def test_the_base_fills_in_every_frozen_weight(case, tmp_path):
    megatron_ext.export(case.path / "checkpoint-3", tmp_path / "out", base=case.root / "base")
    model = peft.PeftModel.from_pretrained(loaded(case, case.root / "base"), case.root / "expected")
    reference.assert_same(load_file(tmp_path / "out/model.safetensors"), model.state_dict())


@pytest.mark.skipif(not CASES, reason="needs the larger corpus")
@torch.no_grad()
def test_merged_models_give_the_runs_logits_in_transformers_5_and_4(tmp_path):
    for case in CASES:
        megatron_ext.export(
            case.path / "checkpoint-3", tmp_path / case.name, format="hf", base=case.root / "base", merge_lora=True
        )
        assert_probe_logits(loaded(case, tmp_path / case.name)(**inputs(case)).logits, case)
    # Version 5 made that LLaVA, so its vision tower lacks the level that version 4 needs. The export follows the base.
    portable = [case for case in CASES if "llava" not in case.name]
    models = [(tmp_path / case.name, class_name(case), inputs(case)) for case in portable]
    for case, logits in zip(portable, transformers4.outputs(*models)):
        assert_probe_logits(logits, case)
