"""Finding the adapters of `--lora NAME=PATH`. What cannot work is refused before Paddle loads."""

from collections.abc import Mapping
from typing import Any

from wenxin_appzoo.api.prediction import Prediction, prepare_model
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.inference.generation.options import only_merged


def prepare_adapters(
    base: Prediction,
    model: str,
    paths: Mapping[str, str],
    options: dict[str, Any],
    reader: Mapping[str, Any] | None,
) -> dict[str, Prediction]:
    """`model` names the `base`. Each adapter has the chat template that it was trained with."""
    if paths and not base.saved.generates:
        raise UserError(f"--lora is for language models, and {model} is none. Leave it out.")
    found = {}
    for name, path in paths.items():
        own = found[name] = prepare_model(f"{model}+{path}", 1, options, reader=reader)
        saved, trained = own.saved, own.saved.described.model
        if why := saved.why_not_continued:
            raise only_merged(saved.folder, why)
        if not saved.generates:
            raise only_merged(saved.folder, "it has a head of its own")
        if modules := trained["lora"].get("modules_to_save"):
            raise only_merged(saved.folder, f"it trains {modules[0]} whole")
        if saved.network.vocab_size != base.saved.network.vocab_size:
            raise only_merged(saved.folder, "it has another vocabulary")
        held = base.options.quantization or _method(base.saved.described.model)
        if _method(trained) != held:
            log.warning(
                f"'{name}' was trained on {_method(trained) or 'float'} weights, and runs here on "
                f"{held or 'float'} ones. Its replies may differ from those that it gives alone."
            )
    return found


def _method(model: Mapping[str, Any]) -> str | None:
    return (model.get("quantization") or {}).get("type")
