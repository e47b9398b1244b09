"""Each case gets its verdict, and stock transformers reads the repaired folder rightly."""

import pytest
from transformers import PreTrainedTokenizerFast

from launcher.errors import LaunchError
from launcher.preflight import inspect, rows_to_train, write_repaired
from tests.preflight.cases import BUILDERS
from tests.preflight.helpers import contents, repaired, stock_model, stock_tokenizer, written
from tests.preflight.vocabularies import DIALOGUE, EMBEDDING, VOCABULARY_FILES


def assert_tokenizer(out, folder):
    truth = folder.truth
    overruled = folder.files["config.json"]["model_type"] == "qwen2"
    tokenizer = PreTrainedTokenizerFast.from_pretrained(out) if overruled else stock_tokenizer(out)
    for text, ids in truth.probes.items():
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (truth.bos_id, truth.eos_id)
    assert tokenizer.encode("river").count(truth.bos_id) == truth.adds_bos
    assert tokenizer.pad_token_id not in truth.pad_must_not_be
    for token, id_ in truth.token_ids.items():
        assert id_ in tokenizer.encode(f"river{token}river", add_special_tokens=False)
    if truth.chat_ids:
        assert tokenizer.apply_chat_template(DIALOGUE, return_dict=False) == truth.chat_ids
    for name in truth.vocabulary_files or set(VOCABULARY_FILES) & folder.files.keys():
        assert (out / name).exists()


def assert_model(out, folder):
    truth, model = folder.truth, stock_model(out)
    rows = model.get_input_embeddings().weight.detach().numpy()
    head = model.get_output_embeddings().weight.detach().numpy()
    assert len(rows) == truth.embedding_rows
    if EMBEDDING in folder.tensors:
        before = folder.tensors[EMBEDDING]
        changed = (rows[: len(before)] != before).any(axis=1).nonzero()[0]
        assert set(changed) <= set(truth.rows_to_initialise)
    assert all(rows[row].any() and head[row].any() for row in truth.rows_to_initialise)
    assert set(rows_to_train(out)) <= set(truth.rows_to_initialise)
    stops = model.generation_config.eos_token_id
    assert set(stops if isinstance(stops, list) else [stops]) == set(truth.stop_ids)
    assert model.config.pad_token_id not in truth.pad_must_not_be
    model.generation_config.validate(strict=True)


@pytest.mark.parametrize("builder", BUILDERS, ids=lambda builder: builder.__name__)
def test_case(builder, tmp_path):
    case = builder()
    source, out = written(case.folder, tmp_path / "source"), tmp_path / "out"
    before = contents(source)
    diagnosis = inspect(source)
    assert diagnosis.verdict == case.verdict.replace("usable", "healthy")
    if case.verdict == "refuse":
        assert diagnosis.findings[-1].file == case.must_name or (
            case.must_name in diagnosis.findings[-1].message
        )
        with pytest.raises(LaunchError, match=case.must_name):
            write_repaired(diagnosis, out)
        assert not out.exists()
        return
    if case.verdict == "healthy":
        assert diagnosis.findings == ()

    write_repaired(diagnosis, out)
    assert contents(source) == before
    assert_tokenizer(out, case.folder)
    assert_model(out, case.folder)
    assert inspect(out).verdict == "healthy"
    assert contents(repaired(out, tmp_path / "again")) == contents(out)
