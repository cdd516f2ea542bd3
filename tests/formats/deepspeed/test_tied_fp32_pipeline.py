"""In fp32 at stage 0 a weight is its own master, and of a tied one only the first stage has a file."""

import megatron_ext
from support import corpus, models, reference


def test_the_tied_embedding_keeps_its_values_as_a_master(tmp_path):
    model = models.tiny("gpt2")
    model.save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "plain", pp=2, zero_stage=0, dtype="float32")
    megatron_ext.reshape(tmp_path / "plain", tmp_path / "zero", zero_stage=1)
    masters = reference.zero_shards(corpus.tag_folder(tmp_path / "zero"), tp=1)
    master = masters["tied_modules.embed.word_embeddings.weight", "fp32"][0]
    assert reference.same(master[: models.TOKENS], model.transformer.wte.weight)
