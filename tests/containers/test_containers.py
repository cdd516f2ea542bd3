"""Files as real machines write them: from GPUs, over 4 GiB, and with objects that we do not know."""

import os
import zipfile

import pytest
import torch

import megatron_ext
from megatron_ext.containers import torch_read, torch_write
from megatron_ext.core.dtypes import UINT8
from megatron_ext.core.views import Storage, View
from megatron_ext.storage.descriptors import transfer
from support import corpus, reference, synthetic
from support.damage import changing
from support.reference import assert_same


def test_storages_tagged_cuda_are_read_and_load_without_a_gpu(tmp_path, monkeypatch):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    for number, path in enumerate(folder.iterdir()):
        monkeypatch.setattr(torch.serialization, "location_tag", lambda storage, n=number: f"cuda:{n % 8}")
        with changing(path):
            pass
        assert b"cuda:" in path.read_bytes()
    megatron_ext.reshape(save, tmp_path / "out", tp=4, pp=3, padded_vocab_size="keep")
    shards = reference.zero_shards(corpus.tag_folder(tmp_path / "out"), 4)
    assert_same(reference.merged(corpus.BLOOM, shards), reference.true_states(corpus.BLOOM))
    assert all(torch.load(path, weights_only=False) for path in tmp_path.glob("out/*/*.pt"))


@pytest.mark.slow
def test_a_file_and_a_tensor_over_4_gib_are_read_and_written(large_folder):
    synthetic.stage_2(large_folder / "save", [[(3,)]], 1)
    path = large_folder / "save/global_step3/mp_rank_00_model_states.pt"
    large = torch.from_file(str(large_folder / "sparse"), shared=True, size=2**30 + 1000, dtype=torch.int32)
    marks = torch.tensor([0, 2**29, 2**30 - 1, 2**30 + 999])
    large[marks] = torch.tensor([1, 2, 3, 4], dtype=torch.int32)
    with changing(path) as saved:
        saved["module"] = {"large": large, **saved["module"], "after": torch.arange(5)}
        saved["buffer_names"] = ["large", "after"]
    megatron_ext.reshape(large_folder / "save", large_folder / "out", dp=2, fsync=False)
    os.unlink(path)
    written = large_folder / "out/global_step3" / path.name
    with zipfile.ZipFile(written) as archive:
        assert archive.testzip() is None
    module = reference.load(written, mmap=True)["module"]
    assert module["large"][marks].tolist() == [1, 2, 3, 4] and module["large"].count_nonzero() == 4
    assert module["after"].tolist() == [0, 1, 2, 3, 4]


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_run_and_is_handed_on_as_it_was(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    with changing(folder / "mp_rank_00_model_states.pt") as saved:
        saved["client"] = {"trap": Trap(tmp_path / "sprung"), "tensor": torch.arange(6.0).view(2, 3).T, "set": {1}}
    assert any("mkdir" in warning for warning in megatron_ext.inspect(save).warnings)
    megatron_ext.reshape(save, tmp_path / "out", dp=2)
    assert megatron_ext.verify(save).ok and megatron_ext.diff(save, tmp_path / "out").same
    assert not (tmp_path / "sprung").exists()
    client = reference.load(corpus.tag_folder(tmp_path / "out") / "mp_rank_00_model_states.pt")["client"]
    assert (tmp_path / "sprung").exists()
    assert client["set"] == {1} and reference.same(client["tensor"], saved["client"]["tensor"])


@pytest.mark.parametrize("most", [1, 3, 4, 100])
def test_short_transfers_are_continued(most, tmp_path):
    def short(descriptor, buffers, byte_offset):
        return os.preadv(descriptor, [buffers[0][:most], *buffers[1:] * (len(buffers[0]) < most)], byte_offset)

    (tmp_path / "file").write_bytes(content := bytes(range(12)))
    buffers = [memoryview(bytearray(nbytes)) for nbytes in (4, 1, 5)]
    with open(tmp_path / "file", "rb") as file:
        assert transfer(short, file.fileno(), buffers, 2, 10) and b"".join(buffers) == content[2:]
        assert not transfer(short, file.fileno(), buffers, 3, 10)


@pytest.mark.parametrize("nbytes", [8, 5 << 30])
def test_torch_loads_empty_tensors_around_a_storage_of_any_size(nbytes, tmp_path):
    tensors = {f"p{number}": View.of(Storage(UINT8, 0), (0,)) for number in range(120)}
    tensors["p7"] = View.of(Storage(UINT8, nbytes), (nbytes,))
    output = torch_write.archive(tensors)
    with open(tmp_path / "sparse.pt", "wb") as file:
        file.writelines(output.head)
        file.seek(nbytes, 1)
        file.write(output.trailers.after(0, 0) + output.trailers.tail([0]))
        assert file.tell() == output.nbytes
    shapes = {name: view.shape for name, view in tensors.items()}
    for loaded in (torch.load(file.name, mmap=True), torch_read.load(tmp_path / "sparse.pt")):
        assert {name: tuple(tensor.shape) for name, tensor in loaded.items()} == shapes
