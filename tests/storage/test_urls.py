"""URLs as SRC and DST, against a real S3 server on loopback, and the hub."""

import subprocess
import time
import traceback
import uuid

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError
from support import command, core, corpus, reference, s3
from support.damage import flip_a_bit

MB = 1 << 20


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    if s3.WEED is None:
        pytest.skip("needs SeaweedFS's weed, which .ci/run installs")
    with s3.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


class Bucket:
    """A prefix of its own for each test. Our commands reach it through the proxy."""

    def __init__(self, port):
        self.files = s3.client(port)
        self.proxy = s3.Proxy(port)
        self.url = f"s3://runs/{uuid.uuid4().hex}"
        self.options = {"storage_options": {"endpoint_url": self.proxy.url}}
        self.flags = ("--storage-option", f"endpoint_url={self.proxy.url}")

    def put(self, folder, name="source"):
        self.files.pipe({f"{self.url}/{name}/{path}": content for path, content in corpus.contents(folder).items()})
        return f"{self.url}/{name}"

    def contents(self, name):
        prefix = f"{self.url}/{name}/".removeprefix("s3://")
        return {
            path.removeprefix(prefix): self.files.cat_file(path)
            for path in self.files.find(prefix)
            if path.startswith(prefix)
        }


@pytest.fixture
def bucket(port):
    made = Bucket(port)
    yield made
    made.proxy.shutdown()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A stage 2 save of 128 MB on four ranks, whose files take several parts each."""
    folder = tmp_path_factory.mktemp("large")
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 2048) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    (folder / "plain").mkdir()
    torch.save(model.state_dict(), folder / "plain/pytorch_model.bin")
    torch.save(optimizer.state_dict(), folder / "plain/optimizer.pt")
    return megatron_ext.convert(
        folder / "plain", folder / "save", to="deepspeed", zero_stage=2, dp=4, dtype="bfloat16"
    ).path


COMMANDS = {
    "reshape": (corpus.BLOOM, megatron_ext.reshape, {"tp": 4, "pp": 1}),
    "universal": (corpus.LLAMA, megatron_ext.to_universal, {}),
    "trainer to fsdp": (corpus.TRAINER, megatron_ext.convert, {"to": "dcp"}),
    "megatron-core to hf": (core.MOE, megatron_ext.convert, {"to": "hf"}),
    "neox": (corpus.NEOX, megatron_ext.export, {"format": "hf"}),
    "edit": (core.OLDEST, megatron_ext.edit, {"function": lambda name, array: -array}),
}


@pytest.mark.parametrize("kind", COMMANDS)
def test_from_bucket_to_bucket_gives_the_bytes_that_folders_do(kind, bucket, tmp_path):
    case, write, options = COMMANDS[kind]
    source = bucket.put(case.path)
    result = write(source, f"{bucket.url}/out", **options, **bucket.options)
    write(case.path, tmp_path / "out", **options)
    assert str(result.path) == f"{bucket.url}/out"
    assert bucket.contents("out") == corpus.contents(tmp_path / "out") != {}
    assert megatron_ext.diff(result.path, tmp_path / "out", **bucket.options).same
    if kind == "universal":
        assert bucket.files.cat_file(f"{bucket.url}/latest_universal") == b"out"


def test_the_commands_that_only_read(bucket, tmp_path):
    source = bucket.put(corpus.STAGE_2.path, "my run")
    assert command.cli("list", source, "--last-good", *bucket.flags).stdout.startswith(f"{source}/")
    assert f"Checkpoint {source}/" in command.cli("inspect", f"{source}/", *bucket.flags).stdout
    found, expected = megatron_ext.stats(source, **bucket.options), megatron_ext.stats(corpus.STAGE_2.path)
    assert found.checkpoints[0]["tensors"] == expected.checkpoints[0]["tensors"]
    megatron_ext.average([source, corpus.STAGE_2.path], tmp_path / "mean", **bucket.options)
    assert megatron_ext.diff(tmp_path / "mean", corpus.STAGE_2.path).same


def test_only_what_is_needed_is_fetched(bucket, large, tmp_path):
    source = bucket.put(large)
    megatron_ext.inspect(source, **bucket.options)
    assert bucket.proxy.nbytes["down"] < 6 * MB
    bucket.proxy.nbytes["down"] = 0
    megatron_ext.export(source, tmp_path / "out", **bucket.options)
    assert bucket.proxy.nbytes["down"] < (32 + 16 + 8) * MB  # masters, and the weights that they are checked against
    reference.assert_same(
        load_file(tmp_path / "out/model.safetensors"), torch.load(large.parent / "plain/pytorch_model.bin")
    )


def test_dropped_connections_are_retried(bucket, large, tmp_path):
    source = bucket.put(large)
    bucket.proxy.drops_every = 37 * MB
    megatron_ext.reshape(source, f"{bucket.url}/out", dp=3, **bucket.options)
    megatron_ext.reshape(large, tmp_path / "out", dp=3)
    assert bucket.proxy.drops >= 6
    assert bucket.contents("out") == corpus.contents(tmp_path / "out")


def test_a_killed_run_is_no_checkpoint_and_continues(bucket, large, tmp_path):
    words = ("reshape", large, f"{bucket.url}/out", "--workers", 1, *bucket.flags)
    bucket.proxy.stalls_after = 100 * MB
    with subprocess.Popen(list(map(str, [command.BIN / "megatron-ckpt", *words, "--dp", 5]))) as process:
        while not bucket.proxy.is_stalled:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    bucket.proxy.stalls_after = None
    bucket.proxy.nbytes["up"] = 0

    assert "latest" not in bucket.contents("out")
    with pytest.raises(CheckpointError, match="still being written"):
        megatron_ext.inspect(f"{bucket.url}/out", **bucket.options)
    assert "--restart" in command.refusal(*words, "--dp", 2)
    command.cli(*words, "--dp", 5)
    assert bucket.proxy.nbytes["up"] < 50 * MB
    megatron_ext.reshape(large, tmp_path / "out", dp=5)
    assert bucket.contents("out") == corpus.contents(tmp_path / "out")
    open_uploads = bucket.files.call_s3("list_multipart_uploads", Bucket="runs").get("Uploads", [])
    assert [each for each in open_uploads if f"s3://runs/{each['Key']}".startswith(bucket.url)] == []


def test_a_damaged_source_leaves_nothing_in_the_bucket(bucket, tmp_path):
    save, tag = corpus.STAGE_3.copy(tmp_path / "save")
    flip_a_bit(next(tag.glob("*optim_states.pt")))
    with pytest.raises(CheckpointError, match="wrong CRC"):
        megatron_ext.reshape(save, f"{bucket.url}/out", dp=2, **bucket.options)
    assert bucket.contents("out") == {}


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_source_that_changes_meanwhile_is_refused(is_remote, bucket, tmp_path):
    source = bucket.put(corpus.TRAINER.path)

    def change(done, total):
        path = f"{source}/checkpoint-3/config.json"
        bucket.files.pipe_file(path, bucket.files.cat_file(path).replace(b"llama", b"LLAMA"))

    with pytest.raises(CheckpointError, match="source changed"):
        megatron_ext.reshape(
            source, f"{bucket.url}/out" if is_remote else tmp_path / "out", progress=change, **bucket.options
        )


def test_what_is_in_dst_stays(bucket):
    source = bucket.put(corpus.STAGE_2.path)
    other = bucket.put(corpus.STAGE_3.path, "other")
    with pytest.raises(CheckpointError, match="not even --overwrite"):
        megatron_ext.reshape(source, other, overwrite=True, **bucket.options)
    with pytest.raises(CheckpointError, match="is or holds the source"):
        megatron_ext.reshape(source, bucket.url, **bucket.options)
    assert bucket.contents("other") == corpus.contents(corpus.STAGE_3.path)


def test_credentials_reach_no_message_and_no_file(bucket):
    source = bucket.put(corpus.LLAMA.path)
    wrong = "another-made-up-secret"
    with pytest.raises(CheckpointError, match="Check the URL, your credentials") as refusal:
        megatron_ext.verify(source, storage_options={"endpoint_url": bucket.proxy.url, "key": s3.KEY, "secret": wrong})
    assert wrong not in "".join(traceback.format_exception(refusal.value))
    for words in [
        (f"s3://key:{wrong}@runs/x",),
        (f"{source}?X-Amz-Signature={wrong}",),
        (source, "--storage-option", wrong),
        (source, "--storage-option", f"client_kwargs={{{wrong}"),
    ]:
        assert wrong not in command.refusal("inspect", *words, *bucket.flags)

    credentials = ("--storage-option", f"key={s3.KEY}", "--storage-option", f"s3.secret={s3.SECRET}")
    done = command.cli("to-universal", source, f"{bucket.url}/out", *bucket.flags, *credentials)
    assert s3.SECRET.encode() not in b"".join([*bucket.contents("out").values(), (done.stdout + done.stderr).encode()])


def test_what_is_not_there_is_named(bucket):
    with pytest.raises(CheckpointError, match=f"{bucket.url}/nothing does not exist"):
        megatron_ext.inspect(f"{bucket.url}/nothing", **bucket.options)
    with pytest.raises(CheckpointError, match="must begin with s3://, gs:// or hf://"):
        megatron_ext.inspect("ftp://host/run")


@pytest.mark.hub
def test_a_published_model_is_read_where_it_lies():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert megatron_ext.inspect(f"hf://{name}").sizes["parameters"] == 134_515_008
    key = "model.layers.7.self_attn.k_proj.weight"
    found = megatron_ext.open_checkpoint(f"hf://{name}")[key]
    expected = load_file(hf_hub_download(name, "model.safetensors"))[key]
    assert torch.equal(torch.from_numpy(found.astype("float32")), expected.float())
