"""Detection reads JSON and the model card alone, so it is tested without the libraries."""

import json

import pytest

from carpool.errors import StartupError
from carpool.pretrained.huggingface import repository as hf_repository
from carpool.pretrained.huggingface.tasks import class_for, detect_task


@pytest.fixture(autouse=True)
def as_if_installed(monkeypatch):
    monkeypatch.setattr(hf_repository, "find_spec", bool)


def folder(path, architecture, **config):
    (path / "config.json").write_text(
        json.dumps({"architectures": [architecture], "vocab_size": 9, **config})
    )
    return hf_repository.HubRepository(str(path))


@pytest.mark.parametrize(
    ("architecture", "config", "task"),
    [
        ("BertModel", {}, "feature-extraction"),
        ("BertForSequenceClassification", {}, "text-classification"),
        (
            "BartForSequenceClassification",
            {"id2label": {0: "no", 1: "ENTAILMENT"}},
            "zero-shot-classification",
        ),
        (
            "BertForSequenceClassification",
            {"id2label": {0: "x"}, "sentence_transformers": {}},
            "text-ranking",
        ),
        ("GPT2LMHeadModel", {}, "text-generation"),
        ("WhisperForConditionalGeneration", {"is_encoder_decoder": True}, "automatic-speech-recognition"),
        ("MarianMTModel", {"is_encoder_decoder": True, "model_type": "marian"}, "translation"),
        (
            "T5ForConditionalGeneration",
            {"is_encoder_decoder": True, "model_type": "t5"},
            "text2text-generation",
        ),
        ("SegformerForSemanticSegmentation", {}, None),
    ],
)
def test_by_architecture(tmp_path, architecture, config, task):
    assert detect_task(folder(tmp_path, architecture, **config)) == task


def test_pooling_and_the_card_outrank_the_architecture(tmp_path):
    repository = folder(tmp_path, "MPNetForMaskedLM")
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\npipeline_tag: translation\n")
    assert detect_task(repository) == "fill-mask"
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    assert detect_task(repository) == "feature-extraction"
    (tmp_path / "README.md").write_bytes(b"---\r\nlicense: mit\r\npipeline_tag: 'fill-mask'\r\n---\r\n")
    assert detect_task(repository) == "fill-mask"


def test_what_cannot_be_served_says_what_to_do(tmp_path):
    with pytest.raises(StartupError, match=r"cannot find config\.json"):
        class_for(str(tmp_path), {})
    with pytest.raises(StartupError, match="no folder"):
        class_for(str(tmp_path / "absent"), {})
    with pytest.raises(StartupError, match=r"'depth'; set init .* text-classification"):
        class_for(str(tmp_path), {"task": "depth"})
