"""What users type is parsed or refused, and what we print for them to paste gives the value back."""

import ast
import json
import os
import re
import shutil
import subprocess

import pytest
import yaml
from packaging.version import Version
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.cli import flags
from megatron_ext.core import quoting
from megatron_ext.models import given_settings
from megatron_ext.options import ReshapeOptions
from megatron_ext.transforms import rename
from support import corpus, reference, synthetic
from support.command import cli, refusal, script
from support.reference import assert_same

BLOOM = corpus.BLOOM.path


@pytest.fixture(scope="module")
def bare_neox(tmp_path_factory):
    save, folder = corpus.NEOX.copy(tmp_path_factory.mktemp("neox") / "save")
    shutil.rmtree(folder / "configs")
    return save


def row_bias(folder):
    return load_file(folder / "model.safetensors")["2.attention.dense.bias"]


@pytest.mark.parametrize(
    ("value", "summed"),
    [("FALSE", False), ("no", False), (" Off", False), (0, False), (False, False), ("Yes", True), (True, True)],
)
def test_a_boolean_setting_means_what_it_says(value, summed, bare_neox, tmp_path):
    megatron_ext.export(bare_neox, tmp_path / "out", replicas="first", args={"gpt_j_residual": value})
    shards = [corpus.NEOX.truth[f"tp{rank}/2.attention.dense.bias/fp32"] for rank in range(2)]
    assert reference.same(row_bias(tmp_path / "out"), sum(shards) if summed else shards[0])


def test_the_flag_and_the_rules_file_read_it_alike(bare_neox, tmp_path):
    (tmp_path / "rules.toml").write_text('[args]\ngpt-j-residual = "False"\n')
    megatron_ext.export(bare_neox, tmp_path / "a", replicas="first", args={"gpt_j_residual": False})
    megatron_ext.export(bare_neox, tmp_path / "b", replicas="first", rules=tmp_path / "rules.toml")
    cli("export", bare_neox, tmp_path / "c", "--replicas", "first", "--arg", "gpt_j_residual=FALSE")
    assert corpus.contents(tmp_path / "a") == corpus.contents(tmp_path / "b") == corpus.contents(tmp_path / "c")
    assert "true or false, not 'flase'" in refusal("inspect", bare_neox, "--arg", "gpt_j_residual=flase")


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ({"num_atention_heads": 4}, "'num_atention_heads'.*nearest is num_attention_heads"),
        ({"gpt_j_residual": None}, "true or false"),
        ({"gpt_j_residual": 2}, "true or false"),
        ({"num_attention_heads": "four"}, "whole number"),
        ({"num_attention_heads": True}, "whole number"),
        ({"num_attention_heads": 0}, "1 or more"),
        ({"rotary_pct": 25}, "from 0 to 1"),
        ({"layernorm_epsilon": "1,5e-5"}, "a number"),
        ({"layernorm_epsilon": "nan"}, "a number"),
        ({"output_layer_parallelism": "rows"}, "column or row"),
        ({"qkv_layout": "block"}, "grouped, blocked or interleaved"),
        ({"num-layers": 4, "num_layers": 5}, "Give it once"),
    ],
)
def test_a_wrong_setting_is_refused(args, told):
    with pytest.raises(CheckpointError, match=told):
        megatron_ext.inspect(BLOOM, args=args)


def test_every_setting_that_a_message_asks_for_can_be_given():
    code = "".join(path.read_text() for path in (corpus.REPOSITORY / "megatron_ext").rglob("*.py"))
    asked = re.findall(r'--arg ([a-z_]+)=|_needed\(args, "(\w+)"', code)
    assert asked and {first or second for first, second in asked} <= set(given_settings.TYPES)


@pytest.mark.parametrize(
    "options",
    [
        {"overwrite": "no"},
        {"dry_run": "false"},
        {"check_crc": None},
        {"fsync": "off"},
        {"zero_stage": True},
        {"padded_vocab_size": True},
        {"for_deepspeed": 0.20},
        {"pp_partition_method": ""},
        {"pipeline_parts": "059"},
        {"memory": "1GB"},
        {"args": ["swiglu"]},
    ],
    ids=str,
)
def test_a_keyword_of_the_wrong_type_is_named(options, tmp_path):
    with pytest.raises(CheckpointError, match=f"^{next(iter(options))} takes"):
        megatron_ext.reshape(BLOOM, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({"arg": ["swiglu=true", "swiglu=false"]}, "Give it once"),
        ({"arg": ["activation=gelu,swiglu=false"]}, "Repeat the flag"),
        ({"memory": "1.5"}, "a size"),
        ({"memory": "1,5GB"}, "a size"),
        ({"padded_vocab_size": "null"}, "number of rows"),
        ({"group_settings": '[{"lr": 1, "lr": 2}]'}, "twice"),
    ],
)
def test_a_flag_that_could_be_read_in_two_ways_is_refused(given, told):
    with pytest.raises(CheckpointError, match=told):
        flags.keywords(given, ReshapeOptions)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(" V0.18.2 ", "0.18.2"), ("0.18", "0.18.0"), ("Current", "0.20.3"), ("0.18.2+ab12cd", "0.18.2+ab12cd")],
)
def test_a_release_is_recorded_as_deepspeed_parses_it(typed, meant, tmp_path):
    megatron_ext.reshape(corpus.STAGE_2.path, tmp_path / "out", for_deepspeed=typed)
    recorded = reference.load(next(tmp_path.glob("out/*/*optim_states.pt")))["ds_version"]
    assert recorded == str(Version(recorded)) == meant


@pytest.mark.parametrize("typed", ["0.18.2,", "0.18.2.1", "0.18.x", "0.18.2 or so", "18.2", ">=0.18.2"])
def test_any_other_release_is_refused(typed, tmp_path):
    with pytest.raises(CheckpointError, match="Give a release from"):
        megatron_ext.reshape(corpus.STAGE_2.path, tmp_path / "out", for_deepspeed=typed)


def test_a_prefix_without_its_dot_gives_the_inner_models_names(tmp_path):
    megatron_ext.export(corpus.TRAINER.path, tmp_path / "out", strip_prefix="model")
    expected = {name.removeprefix("model."): t for name, t in reference.true_model(corpus.TRAINER).items()}
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"net": ""}, "1.w 10.w net_ema.w"),
        ({"net": "body."}, "body.1.w body.10.w net_ema.w"),
        ({"net.1": "first"}, "first.w net.10.w net_ema.w"),
        ({"net.1.w": "w"}, "w net.10.w net_ema.w"),
        ({"net_": ""}, "net.1.w net.10.w ema.w"),
        ({"": "a."}, "a.net.1.w a.net.10.w a.net_ema.w"),
    ],
)
def test_a_prefix_that_names_a_module_stands_for_that_module(changes, expected):
    names = ["net.1.w", "net.10.w", "net_ema.w"]
    assert list(map(rename.by_prefix(changes, names), names)) == expected.split()


def test_a_wildcard_after_a_layer_number_does_not_take_other_layers(tmp_path):
    synthetic.stage_2(tmp_path / "save", [[(2,)] * 3], 1, ["h.0.w", "h.1.w", "h.10.w"])
    with pytest.raises(CheckpointError, match=re.escape(r"also matches h.10.w. Write 'h.1\..*' to leave that out")):
        megatron_ext.edit(tmp_path / "save", tmp_path / "out", drop="h.1.*")
    megatron_ext.edit(tmp_path / "save", tmp_path / "out", drop=["h.0.*", r"h.1\..*"])
    assert list(reference.load(next(tmp_path.glob("out/*/mp_rank_*")))["module"]) == ["h.10.w"]


def rule(pattern, more=""):
    return f"[[rule]]\nmatch = '{pattern}'\nsplit = 'column'\n{more}\n"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (rule("dense_h_to_4h", "parts = 2"), r"whole name matches.*3\.mlp\.dense_h_to_4h\.weight"),
        (rule(".*h_to_4h.*") + rule("3.mlp.dense_h_to_4h.weight", "parts = 2"), "never applies"),
        (rule("*.h_to_4h.weight"), r"write \.\* in place of \*"),
        (rule(".*h_to_4h.*", 'groups = [["a"]]'), "must come before"),
        ('[args]\ngroups = [["a"]]', "must come before"),
        ("[args]\nnum_atention_heads = 4", r"rules\.toml.*num_attention_heads"),
        ("", "it is empty"),
        ("[[rule]]\nmatch:'x'", "line 2.*match:'x'"),
        (rule(".*h_to_4h.*", 'parts = "2"'), "without quotes"),
        ("version = true", "version must be a whole number"),
    ],
)
def test_a_rules_file_that_would_not_do_what_it_says_is_refused(text, told, tmp_path):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(CheckpointError, match=told):
        megatron_ext.reshape(BLOOM, tmp_path / "out", tp=4, rules=tmp_path / "rules.toml")
    assert not (tmp_path / "out").exists()


def through_shell(line):
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in printed.split(b"\0")[:-1]]


ODD_NAMES = [
    "a\u3000b",
    "10\u202fAM",
    "a\u200cb",
    "it's $HOME",
    "a\\u3000",
    "red\x1b[31m",
    "two\nlines\n",
    "\U0001f680",
]


def test_quoted_names_come_back_from_a_shell_python_and_yaml():
    names = [*ODD_NAMES, "", os.fsdecode(b"caf\xe9")]
    assert through_shell(quoting.shell_line(names)) == names
    assert [ast.literal_eval(quoting.python_string(name)) for name in names] == names
    assert json.loads(quoting.json_line(names)) == yaml.safe_load(quoting.json_line(names)) == names
    assert "\x1b" not in quoting.shell_line(names) + quoting.json_line(names)


def test_the_printed_load_flag_names_the_target(tmp_path):
    target = tmp_path / "a\u3000b\u202fc\u200ed"
    assert through_shell(cli("reshape", BLOOM, target).stdout.splitlines()[-1])[-2:] == ["--load", str(target)]


@pytest.mark.parametrize(
    "name",
    ["deepspeed_to_deepspeed", "ds_to_universal", "deepspeed_to_transformers", "hf_to_deepspeed", "zero_to_fp32"],
)
def test_each_script_passes_accepted_losses_on(name, tmp_path):
    source = corpus.LLAMA.path
    if name == "hf_to_deepspeed":
        source = megatron_ext.export(source, tmp_path / "model", format="hf").path
    folders = (source, tmp_path / "out")
    if name != "zero_to_fp32":
        folders = ("--input_folder", source, "--output_folder", tmp_path / "out")
    done = script(name, "--accept-loss", "first-mistake", *folders, "--accept_loss=rank-state", status=2)
    assert re.search("--accept-loss takes .* not 'first-mistake'", done.stderr)
    script(name, "--accept-loss", "frozen-weights", *folders, "--accept_loss=rank-state", "--dry-run")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("export", "allow_missing"),
        ("export", "max_shard_size"),
        ("edit", "reset_step"),
        ("to_universal", "trim_vocab"),
        ("import_model", "add_zero_biases"),
    ],
)
def test_a_commands_own_keyword_of_the_wrong_type_is_named(command, name, tmp_path):
    with pytest.raises(CheckpointError, match=f"^{name} takes"):
        getattr(megatron_ext, command)(BLOOM, tmp_path / "out", **{name: "no"})


def test_a_rule_may_serve_one_side_of_a_diff(tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text(rule("blocks.0.fc1.weight"))
    megatron_ext.edit(corpus.STAGE_2.path, tmp_path / "out", drop="blocks.0.fc1.weight")
    assert not megatron_ext.diff(corpus.STAGE_2.path, tmp_path / "out", rules=rules).same
    with pytest.raises(CheckpointError, match="whole name matches"):
        megatron_ext.diff(tmp_path / "out", tmp_path / "out", rules=rules)


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda out: megatron_ext.edit(corpus.STAGE_2.path, out, freeze=3), "freeze takes a string or a list"),
        (lambda out: megatron_ext.edit(corpus.STAGE_2.path, out, reset_moments=1), "reset_moments takes True, False"),
        (
            lambda out: megatron_ext.export(corpus.STAGE_2.path, out, dtype=[]),
            "dtype takes float32, bfloat16 or float16",
        ),
        (lambda out: megatron_ext.inspect(corpus.STAGE_2.path, gpus="no"), "gpus takes a whole number"),
        (lambda out: megatron_ext.verify(corpus.STAGE_2.path, tag=0), "tag takes a string"),
        (lambda out: megatron_ext.diff(out, out, progress="no"), "progress takes a function"),
        (lambda out: megatron_ext.reshape(None, out), "given by its path, not as None"),
    ],
)
def test_no_argument_of_the_wrong_type_ends_in_a_traceback(call, told, tmp_path):
    with pytest.raises(CheckpointError, match=told):
        call(tmp_path / "out")


def test_a_broken_config_does_not_bar_the_way_to_the_weights(tmp_path):
    megatron_ext.export(corpus.LLAMA.path, tmp_path / "model", format="hf")
    with pytest.raises(CheckpointError, match="--trainer takes"):
        megatron_ext.import_model(tmp_path / "model", tmp_path / "out", trainer="")
    (tmp_path / "model/config.json").write_text('{"a":')
    assert megatron_ext.inspect(tmp_path / "model").sizes["files"] == 1
    with pytest.raises(CheckpointError, match=r"config\.json is damaged"):
        megatron_ext.import_model(tmp_path / "model", tmp_path / "out")
