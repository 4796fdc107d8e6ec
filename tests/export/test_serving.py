"""The configs and the tokenizer that go beside a decoder's exported weights."""

import json
from pathlib import Path

import pytest

import raytrain as rt
from raytrain.data.text_format import formats_in_config, formats_of
from raytrain.data.tokenizer import Tokenizer
from raytrain.export.command import export_checkpoint
from raytrain.models.serving import serving_files
from tests.data.corpora import CHATML, json_lines, tokenize, write_tokenizer
from tests.models.helpers import abstract_llama, save_safetensors, tiny_llama

END, END_OF_TURN = 2, 4
PAIR = {"prompt": "Hi", "completion": "Yo"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_CACHE", str(tmp_path / "cache"))
    save_safetensors(tiny_llama(), folder := write_tokenizer(tmp_path / "base"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": END, "mine": [1]}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 11], "top_p": 0.9}')
    (folder / "tokenizer.model").write_bytes(b"pieces")
    return folder


def source(base, record, tokenizer, **options):
    (path := base.parent / "data.jsonl").write_bytes(json_lines([record] * 3))
    return rt.RecordSource(path, 64, tokenizer, **options)


def served(model, formats, folder):
    """The config, the generation config and the tokenizer."""
    files = serving_files(model, formats)
    assert not files.warnings
    (out := folder.parent / "out").mkdir(exist_ok=True)
    for name, content in files.contents.items():
        (out / name).write_bytes(content)
    configs = (json.loads(files.contents[f"{kind}config.json"]) for kind in ("", "generation_"))
    return *configs, Tokenizer(out)


@pytest.mark.parametrize("record", [None, PAIR])
def test_what_training_did_not_change_is_kept(base, record):
    formats = formats_of(source(base, record, base)) if record else []
    config, generation, _ = served(abstract_llama(pretrained=str(base)), formats, base)
    assert config == json.loads((base / "config.json").read_text())
    assert generation == {"eos_token_id": [2, 11], "top_p": 0.9}
    for name in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"):
        assert (base.parent / "out" / name).read_bytes() == (base / name).read_bytes()


def test_a_stored_decoder_exports_without_the_folder_that_it_began_from(tmp_path):
    export_checkpoint(Path(__file__).parents[1] / "fixtures/model-files-1/1", tmp_path / "out")
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation == {"eos_token_id": [2, 11], "top_p": 0.9}
    assert Tokenizer(tmp_path / "out").vocab_size and (tmp_path / "out/model.safetensors").exists()


def test_what_the_job_changed_is_changed_in_both_forms(base):
    stored = json.loads((base / "config.json").read_text())
    stored["rope_parameters"] = {"rope_type": "default", "rope_theta": stored.pop("rope_theta")}
    (base / "config.json").write_text(json.dumps(stored))
    config, *_ = served(abstract_llama(pretrained=str(base), rope_theta=5e5), [], base)
    assert (config["rope_theta"], config["mine"]) == (5e5, [1]) and "rope_parameters" not in config


@pytest.mark.parametrize(
    ("pretrained", "record", "stops"),
    [(False, PAIR, END), (False, CHAT, END_OF_TURN), (True, CHAT, [2, 11, END_OF_TURN])],
)
def test_it_stops_on_the_token_that_ended_its_examples(base, pretrained, record, stops):
    model = abstract_llama(**{"pretrained": str(base)} if pretrained else {})
    mixed = rt.Mixture({"only": source(base, record, base)})
    assert served(model, formats_of(mixed), base)[1]["eos_token_id"] == stops


def test_ids_follow_another_tokenizer_and_bytes_have_none(base):
    other = write_tokenizer(base.parent / "other", reverse=True, eos_token="<unk>")
    formats = formats_of(source(base, PAIR, other))
    config, generation, _ = served(abstract_llama(pretrained=str(base)), formats, base)
    assert (config["eos_token_id"], generation["eos_token_id"], generation["top_p"]) == (0, 0, 0.9)
    assert not (base.parent / "out" / "tokenizer.model").exists()
    config, *_ = served(abstract_llama(), formats_of(source(base, PAIR, None)), base)
    assert config["eos_token_id"] is config["bos_token_id"] is None


def test_the_users_template_wins_and_else_the_pretrained_models_stays(base):
    model, template = abstract_llama(pretrained=str(base)), "Mine: " + CHATML
    records = source(base, CHAT, base, chat_template=template)
    tokenize(
        base.parent / "data.jsonl", tokens := base.parent / "tokens", base, chat_template=template
    )
    stored = {"source": {"_target_": "raytrain.TokenSource", "paths": [str(tokens)]}}
    for formats in (
        formats_of(records),
        formats_of(rt.TokenSource(tokens, 4)),
        formats_in_config(stored),
    ):
        _, generation, tokenizer = served(model, formats, base)
        assert tokenizer.chat_templates() == {"default": template}
        assert generation["eos_token_id"][-1] == END_OF_TURN
    plain = write_tokenizer(base.parent / "plain", chat_template=None)
    *_, tokenizer = served(model, formats_of(source(base, PAIR, plain)), base)
    assert tokenizer.chat_templates() == {"default": CHATML}


def test_an_unknown_tokenizer_is_said_to_be_missing():
    assert "No tokenizer is known" in serving_files(abstract_llama(), []).warnings[0]
