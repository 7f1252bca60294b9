"""A folder that PEFT saved, as a model."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.formats.stored import LazyTensors, Loader
from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.peft.changes import Changes
from wenxin_appzoo.checkpoints.peft.config import CONFIG_FILE, PeftConfig
from wenxin_appzoo.checkpoints.saved_model import SavedModel
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.tokenizers import Tokenizer, TokenizerChoice, has_tokenizer
from wenxin_appzoo.models_hub.layout import ADAPTER_WEIGHTS, MODULES
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.families import read_network_config
from wenxin_appzoo.networks.vocabulary import Vocabulary

_TOKENIZER_SETTINGS = "chat_template.jinja", "tokenizer_config.json"
_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_OUR_FACTORS = {"a": "lora_a", "b": "lora_b", "magnitude": "magnitude"}


@dataclass(frozen=True, kw_only=True)
class PeftAdapter(SavedModel):
    """Its `changes` merge it into its base. To be trained on, it poses as a checkpoint of ours."""

    peft: PeftConfig
    on: SavedModel

    @cached_property
    def changes(self) -> Changes:
        files = map(self.folder.joinpath, ADAPTER_WEIGHTS)
        if not (file := next(filter(Path.is_file, files), None)):
            names = " or ".join(ADAPTER_WEIGHTS)
            raise UserError(f"{self.folder} has no {names}. Copy it there too.")
        if self.peft.task_type in _HEADS and self._base_network.can_generate:
            raise UserError(
                f"{self.folder / CONFIG_FILE}: task_type = '{self.peft.task_type}' is supported "
                "only on an encoder, since no built-in Model classifies with a decoder."
            )
        return Changes(file, self.peft, self._base_network)

    @property
    def network(self) -> Network:
        return self.changes.network

    @property
    def config_path(self) -> Path | None:
        return self.stated_config or self.on.config_path

    @property
    def base(self) -> dict[str, Any]:
        """PEFT records no fingerprint."""
        return {"places": self.on.places, **Vocabulary.of(self._base_network).note(self.network)}

    @property
    def described(self) -> Manifest:
        usual = super().described
        lora = None if self.why_not_continued else self._lora()
        return replace(usual, model=usual.model | {"lora": lora}, base=self.base)

    @property
    def has_our_names(self) -> bool:
        return True

    @cached_property
    def why_not_continued(self) -> str | None:
        for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
            if getattr(self.peft, key):
                return f"it has {key}"
        specs, naming = self.network.configured({}).params, self.network.namings[0]
        for name in self.changes:
            spec, changes = specs.get(name), self.changes.of(name)
            usual = (naming.find(name, prefix) for prefix in naming.prefixes)
            modules = {it.rpartition(".")[0] for stored in usual if stored for it in stored.names}
            for change in filter(None, changes):
                if spec and not spec.trainable:
                    return f"it changes {change.module}, which is frozen here"
                if spec and change.module not in modules:
                    return f"model.lora has another name for its {change.module}"
                if change.has_factors and not (spec and spec.adaptable and len(spec.shape) == 2):
                    return f"it adapts {change.module}"
                if "copy" not in change.parts and change.whole:
                    return f"it holds {change.module} outside modules_to_save"
                if change.whole and not all(it and it.whole for it in changes):
                    return f"it trains {change.module} whole, but not the layers fused with that"
        return None if self.tensors() else "it has no LoRA factors"

    def tokenizer(self, choice: TokenizerChoice = TokenizerChoice()) -> Tokenizer:  # noqa: B008
        if has_tokenizer(self.folder):
            return super().tokenizer(choice)
        if unused := [name for name in _TOKENIZER_SETTINGS if (self.folder / name).is_file()]:
            log.warning(
                f"{self.folder} has no vocabulary, so its {unused[0]} is ignored, and the base's "
                "tokenizer and chat template are used. To use its own, copy the tokenizer.json or "
                "other vocabulary that it was trained with there."
            )
        return self.on.tokenizer(choice)

    @property
    def assets_folder(self) -> Path:
        """A trainer saves the tokenizer beside an adapter, but not always the image processor."""
        theirs, processor = self.on.assets_folder, "preprocessor_config.json"
        lacks = (theirs / processor).is_file() and not (self.folder / processor).is_file()
        return self.folder if has_tokenizer(self.folder) and not lacks else theirs

    @property
    def modules_folder(self) -> Path:
        if next(self.folder.glob("*_Dense"), None):
            raise UserError(f"{self.folder} has Dense modules beside its adapter. Merge it first.")
        return self.folder if (self.folder / MODULES).is_file() else self.on.modules_folder

    def tensors(self) -> LazyTensors:
        """Those of its LoRA factors. `changes` has the layers that were trained whole."""
        loaders: dict[str, Loader] = {}
        for name in self.changes:
            adapted = (it for it in self.changes.of(name) if it and it.has_factors)
            for index, change in enumerate(adapted):
                for role in change.parts.keys() & _OUR_FACTORS:
                    ours = f"{name.removesuffix('.weight')}.{_OUR_FACTORS[role]}.{index}"
                    loaders[ours] = partial(_transposed, change.parts[role])
        return LazyTensors(self.folder, loaders)

    def _lora(self) -> dict[str, Any]:
        """As `model.lora`, which takes no patterns, and no name that matches nothing."""
        peft, prefixes = self.peft, self.network.namings[0].prefixes
        changes = [it for name in self.changes for it in self.changes.of(name) if it]

        def among(names: list[str]) -> list[str]:
            used = (
                name for name in names if any(f".{name}." in f".{it.module}." for it in changes)
            )
            # A family may have several prefixes, such as `bert.` and `ernie.`.
            return [it.removeprefix(next(filter(it.startswith, prefixes), "")) for it in used]

        targets = [it.module for it in changes if it.has_factors]
        if isinstance(stated := peft.target_modules, list) and peft.adapts_by_name_alone:
            endings = (it for it in stated if any(f".{own}".endswith(f".{it}") for own in targets))
            targets = sorted(endings)
        return {
            "type": "Lora",
            "rank": peft.r,
            "alpha": peft.lora_alpha,
            "dropout": peft.lora_dropout,
            "rslora": peft.use_rslora,
            "dora": peft.use_dora,
            "targets": among(targets),
            "modules_to_save": among(peft.modules_to_save) or None,
        }

    @cached_property
    def _base_network(self) -> Network:
        return read_network_config(self.stated_config) if self.stated_config else self.on.network

    @cached_property
    def stated(self) -> dict[str, Any]:
        """With the classes of its head. PEFT saves no names, but a `config.json` may have them."""
        if not (count := self.changes.rows_of("classifier.weight")):
            return self.on.stated
        if count == 1 and not self.on.has_head("SequenceClassification"):
            raise UserError(
                f"{self.folder} has a head for regression or reranking that its base lacks, and "
                "does not say which. Merge it with `peft`, and name the merged model."
            )
        own = self.folder / "config.json"
        config = self.on.stated | (read_json(own) if own.is_file() else {})
        names = config.get("id2label") or {}
        if len(names) != count:
            names = {str(index): str(index) for index in range(count)}
        head = _HEADS.get(self.peft.task_type, _HEADS["SEQ_CLS"])
        return config | {"architectures": [head], "id2label": names}


def _transposed(read: Loader) -> np.ndarray:
    return read().T
