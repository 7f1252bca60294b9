"""A model on disk: a checkpoint, an export, or pretrained weights in anyone's layout."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.formats import open_tensors, read_graph_weights
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors
from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.pieces import INDEX_SUFFIX, open_saved
from wenxin_appzoo.checkpoints.quantized import QuantizedFiles
from wenxin_appzoo.checkpoints.sentence_transformers import dense_tensors
from wenxin_appzoo.checkpoints.weights import WEIGHTS_FILE, read_tensor
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS, require_user_types
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.data.tokenizers import Tokenizer, TokenizerChoice, has_tokenizer, read_tokenizer
from wenxin_appzoo.models_hub.fetch import fetch
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.families import read_network_config

GRAPH_PREFIX = "model"
UNTRACED_FILE = "untraced.safetensors"  # Beside a graph, any tensors that it does not read.
ADAPTER_FILE = "adapter_model.safetensors"
_ADDED_TOKENS = "added_tokens.json"
_GENERATION_CONFIG = "generation_config.json"
_WITH_OUR_NAMES = ("checkpoint", "paddle", "peft", "quantized")
_CONFIG_FILES = ("config.json", "ernie_config.json", "model_config.json", "ernie_*_config.json")


@dataclass(frozen=True)
class SavedModel:
    """`weights` is None for a network that starts from random values."""

    folder: Path
    weights: Path | None
    manifest: Manifest | None = None
    stated_config: Path | None = None
    hub_name: str | None = None  # With the hub and the commit that it resolved to.
    stated_base: "SavedModel | None" = None  # Of an adapter that was named as `BASE+ADAPTER`.

    @property
    def described(self) -> Manifest:
        """Its manifest, or for another tool's model the one that its network suggests."""
        if known := self._known:
            return known
        model, reader, inference = self.network.usual_task(self.stated)
        return Manifest(
            format="pretrained",
            model={"type": model},
            reader={"type": reader},
            inference={"type": inference},
            labels=list(self.labels.names),
        )

    @cached_property
    def recognized(self) -> Manifest | None:
        """Of another tool's model, if a Model's options know it for one of their own.

        Raises UserError if it cannot be run as it was trained.
        """
        if self.manifest or not self.weights or (self.stated_config and not self._own_config):
            return None
        kinds = [it for it in map(MODELS.options_of, MODELS.names) if "recognize" in vars(it)]
        kinds = [it for it in kinds if not (self.stated_config and it.pretrains)]
        found = next(filter(None, (options.recognize(self) for options in kinds)), None)
        return found and replace(found, format="pretrained", generates=False)

    @property
    def generates(self) -> bool:
        stated = self._known.generates if self._known else None
        return self.network.can_generate if stated is None else stated

    @property
    def base(self) -> dict[str, Any] | None:
        """Set if the weights are only an adapter."""
        base = self.manifest.base if self.manifest else None
        return base | {"places": self.stated_base.places} if base and self.stated_base else base

    @property
    def why_not_continued(self) -> str | None:
        """Why its adapter can only be merged, if `model.lora` cannot describe it."""
        return None

    @property
    def places(self) -> list[str]:
        """Where an adapter will look for these weights: also after its project has moved."""
        path = self.weights or self.folder
        hub = self.hub_name
        own = [hub] if hub else [str(path.absolute()), os.path.relpath(path)]
        if self.stated_base is None:
            return own
        below = self.stated_base.places
        return [f"{below[end]}+{own[end]}" for end in (0, -1)]

    @property
    def assets_folder(self) -> Path:
        return self.folder

    @property
    def modules_folder(self) -> Path:
        """Where the files of sentence-transformers would be."""
        return self.folder

    @property
    def has_our_names(self) -> bool:
        return self.manifest is not None and self.manifest.format in _WITH_OUR_NAMES

    @property
    def stated_dtype(self) -> str | None:
        """What its config says of its weights."""
        return self.stated.get("dtype") or self.stated.get("torch_dtype")

    @cached_property
    def config_path(self) -> Path | None:
        return self.stated_config or self._own_config

    @cached_property
    def network(self) -> Network:
        if self.config_path is None:
            raise UserError(
                f"{self.folder} has no config.json or ernie_config.json. Check the path, or name "
                "the network's config in model.config_path."
            )
        require_user_types(self.manifest.user_types if self.manifest else (), self.folder)
        return read_network_config(self.config_path)

    @cached_property
    def labels(self) -> Labels:
        """The classes that the weights were trained for, if any."""
        if known := self._known:
            return Labels(tuple(known.labels))
        if not self.has_head("SequenceClassification", "TokenClassification"):
            return Labels(())
        # `transformers` leaves out the names of two unnamed classes.
        names = self.stated.get("id2label") or {"0": "0", "1": "1"}
        return Labels(
            tuple(str(names[key]).removeprefix("LABEL_") for key in sorted(names, key=int))
        )

    @property
    def sampling(self) -> dict[str, Any]:
        """Its `generation_config.json`, but for the token ids and the notes of its writer."""
        folders = [self.folder, *([self.config_path.parent] if self.config_path else [])]
        path = next(filter(Path.is_file, (it / _GENERATION_CONFIG for it in folders)), None)
        stated = read_json(path) if path and self.network.can_generate else {}
        return {
            key: value
            for key, value in stated.items()
            if not (key.startswith("_") or key.endswith(("_token_id", "_version")))
        }

    def has_head(self, *heads: str) -> bool:
        """Whether its class in `transformers` ends in one of these."""
        return any(str(name).endswith(heads) for name in self.stated.get("architectures") or [])

    def tokenizer(self, choice: TokenizerChoice = TokenizerChoice()) -> Tokenizer:  # noqa: B008
        """The model's own, unless one is chosen. A model that we trained refuses another."""
        if self.manifest:
            choice.require_same(own := read_tokenizer(self.folder), self.folder)
            return own
        if choice.split_char:
            raise UserError(
                "config.split_char is for models of words, such as BagOfWords. A pretrained "
                "model splits text as it was trained to. Remove the key."
            )
        if choice.vocab_path:
            return choice.read(fetch(choice.vocab_path, weights=False))
        folders = [self.folder, *([self.config_path.parent] if self.config_path else [])]
        if source := next(filter(has_tokenizer, folders), None):
            return choice.read(source)
        raise UserError(f"{self.folder} has no tokenizer. Name one in config.vocab_path.")

    def assets(self, config: ReaderConfig | None = None, add_tokens: Sequence[str] = ()) -> Assets:
        """What a reader with these settings needs, to encode for this model."""
        vocab_path = config.vocab_path if config else None
        network = self.network
        tokenizer = self.tokenizer(TokenizerChoice.of(config))
        ids = {token: tokenizer.token_id(token) or 0 for token in network.unembedded_tokens}
        if beyond := [token for token, i in ids.items() if i >= network.vocab_size]:
            tokenizer = tokenizer.without(beyond)
        if tokenizer.vocab_size > network.vocab_size:
            raise UserError(
                f"The vocabulary in {vocab_path or self.folder} has {tokenizer.vocab_size} ids, "
                f"but {self.config_path} gives the model {network.vocab_size}. Use the vocabulary "
                "that came with the weights."
            )
        tokenizer = tokenizer.with_tokens(add_tokens) if add_tokens else tokenizer
        own = tokenizer.settings.get("chat_template")
        positions = network.max_position_embeddings
        assets = Assets(tokenizer, positions, self.labels, sampling=self.sampling)
        assets = network.complete_assets(assets, self.assets_folder, config)
        if tokenizer.spellings and assets.companions:  # Other tools' tokenizers must grow too.
            added = json.loads(assets.companions.get(_ADDED_TOKENS, b"{}"))
            new = {token: tokenizer.token_id(token) for token in add_tokens}
            added |= {token: i for token, i in new.items() if i in tokenizer.spellings}
            assets.companions[_ADDED_TOKENS] = json.dumps(added).encode()
        if self.manifest and tokenizer.settings.get("chat_template") != own:
            log.warning(
                f"Prompts are not written as when {self.folder} was trained: the reader's "
                "config.chat_template, enable_thinking or default_system differs."
            )
        return assets

    @cached_property
    def quantized(self) -> QuantizedFiles | None:
        if self.manifest and self.manifest.format == "quantized":
            return QuantizedFiles(self.folder, self.manifest.coded_layers)
        return None

    def tensors(self) -> LazyTensors:
        """In fp32, or from `.as_stored()` in the type that each has in its file."""
        if self.quantized:
            return self.quantized.as_floats()
        if self.manifest and self.manifest.format == "paddle":
            weights = self.folder / f"{GRAPH_PREFIX}.pdiparams"
            traced = read_graph_weights(weights, self.manifest.graph_weights)
            rest = self.folder / UNTRACED_FILE
            return traced | open_tensors(rest) if rest.exists() else traced
        if self.manifest and self.manifest.format == "onnx":
            raise UserError(f"{self.folder} is an ONNX export, which can only predict.")
        if self.manifest and self.manifest.format == "peft":
            return open_tensors(self.folder / ADAPTER_FILE)
        if (self.folder / f"model{INDEX_SUFFIX}").is_file():
            return open_saved(self.folder / WEIGHTS_FILE)
        tensors = open_tensors(self.weights or self.folder)
        with suppress(UserError):  # A Model that needs these has refused the folder before.
            tensors |= dense_tensors(self.folder)
        return tensors

    def read(self, name: str, network: Network) -> np.ndarray:
        """One of the network's tensors, in the type that it is stored in."""
        shape, tensors = network.params[name].shape, self.tensors().as_stored()
        return read_tensor(name, shape, tensors, network.namings, self.weights or self.folder)

    def described_by(self, config_path: Path | None) -> "SavedModel":
        return replace(self, stated_config=config_path) if config_path else self

    @cached_property
    def _own_config(self) -> Path | None:
        found = (path for name in _CONFIG_FILES for path in sorted(self.folder.glob(name)))
        return next(found, None)

    @cached_property
    def _known(self) -> Manifest | None:
        try:
            return self.manifest or self.recognized
        except UserError:  # Its network may still be the start of another task.
            return None

    @cached_property
    def stated(self) -> dict[str, Any]:
        """Its `config.json`."""
        return read_json(self.config_path) if self.config_path else {}
