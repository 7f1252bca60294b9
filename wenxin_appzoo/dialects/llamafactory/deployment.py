"""LLaMA-Factory's configs for its commands `export`, `chat` and `api`."""

from wenxin_appzoo.common.config.block import Block, Findings
from wenxin_appzoo.dialects.keys import Keys
from wenxin_appzoo.dialects.llamafactory.catalog import CHAT_KEYS, close_keys, open_keys
from wenxin_appzoo.dialects.llamafactory.model import model_name, quantization_of
from wenxin_appzoo.dialects.llamafactory.templates import translate_template
from wenxin_appzoo.dialects.verbs import Export, LocalChat, Server, ignore_our_sections

_DTYPES = {"auto": "auto", "float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_SAMPLING = {"temperature": 0.95, "top_p": 0.7, "top_k": 50}
_QUANTIZE = "export without it, and give the result to `wenxin quantize`."
_FIXED_FOR_EXPORT = {
    "export_legacy_format": (False, "weights are written as safetensors. Set it to false."),
    "export_quantization_bit": (None, _QUANTIZE),
    "quantization_bit": (None, _QUANTIZE),
    "export_hub_model_id": (None, "nothing is uploaded. Remove it, and upload export_dir."),
}


def read_export(config: Block, findings: Findings) -> Export:
    keys = open_keys(config, findings)
    for key, (value, message) in _FIXED_FOR_EXPORT.items():
        keys.only(key, value, message)
    keys.ignore(CHAT_KEYS.split(), "an export keeps the chat template that its model has")
    keys.require("export_dir")
    export = Export(
        model=_model(keys),
        to=keys.take("export_dir", str),
        max_shard_size=keys.take("export_size", float, 5.0, exclusiveMinimum=0),
        dtype=keys.choose("infer_dtype", _DTYPES | {"auto": "half"}, "auto"),
    )
    _close(keys, config, findings, "an export does not read it")
    return export


def read_chat(config: Block, findings: Findings) -> LocalChat:
    keys = open_keys(config, findings)
    settings = config.detach("inference")
    reader = config.peek("dataset_reader").peek("predict_reader").detach("config")
    translate_template(keys, reader, learns=False)
    keys.give("infer_dtype", settings, "dtype", keys.choose("infer_dtype", _DTYPES, "auto"))
    if kind := quantization_of(keys):
        keys.give("quantization_bit", settings, "quantization", kind)
    _generation(keys, settings.open("generation"))
    chat = LocalChat(_model(keys), settings, reader)
    config.peek("dataset_reader").pop("predict_reader", None)
    _close(keys, config, findings, "generation does not read it")
    return chat


def read_server(config: Block, findings: Findings) -> Server:
    chat = read_chat(config, findings)
    chat.settings.fill_from(chat.settings.detach("generation"))
    limits = Block(config.origin)
    return Server(None, chat.model, "127.0.0.1", 8000, limits, chat.settings, chat.reader)


def _model(keys: Keys) -> str:
    saved = ("finetuning_type", "add_tokens", "add_special_tokens")
    keys.ignore(saved, "the saved model and its adapters describe themselves")
    if (stage := keys.take("stage", str)) == "rm":
        keys.refuse(
            "stage",
            "a reward model does not chat. Use `wenxin export` or `wenxin serve` on its folder.",
        )
    elif stage:
        keys.no_effect("stage", "every stage gives a language model")
    return model_name(keys)[0]


def _generation(keys: Keys, generation: Block) -> None:
    if not keys.take("do_sample", bool, True):
        keys.ignore(_SAMPLING, "do_sample is off")
        keys.give("do_sample", generation, "temperature", 0.0)
    else:
        for key, default in _SAMPLING.items():
            keys.move(key, generation, key, default)
    keys.move("max_new_tokens", generation, "max_new_tokens", 1024)
    keys.move("repetition_penalty", generation, "repetition_penalty")
    keys.only("num_beams", 1, "there is no beam search. Remove the key.")


def _close(keys: Keys, config: Block, findings: Findings, unread: str) -> None:
    close_keys(keys, unread)
    ignore_our_sections(config, findings, unread)
