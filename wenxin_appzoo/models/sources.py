"""Telling each tensor of a Model where its values are: in a file, and under any adapters on it."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from wenxin_appzoo.adapters.adapter import attach_adapters, merge_adapters, peft_names
from wenxin_appzoo.adapters.options import AdapterOptions
from wenxin_appzoo.checkpoints.fingerprint import SAMPLED_VALUES, Fingerprint
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors, Loader, transposed
from wenxin_appzoo.checkpoints.param_state import (
    Source,
    set_source,
    source_of,
    state_of,
    stored_source_of,
)
from wenxin_appzoo.checkpoints.peft.adapter import PeftAdapter
from wenxin_appzoo.checkpoints.peft.changes import PREFIX
from wenxin_appzoo.checkpoints.saved import SavedModel, find_base
from wenxin_appzoo.checkpoints.weights import find_tensors, read_tensor, trainable_state
from wenxin_appzoo.common.config.options import build
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.models.embeddings import fit_vocabulary
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.model_options import saved_adapter
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.decoder import EMBEDDING, HEAD
from wenxin_appzoo.networks.vocabulary import Vocabulary
from wenxin_appzoo.quantization.layers import round_sources
from wenxin_appzoo.quantization.options import Quantization


class Sources:
    """A file leaves the embeddings as its own `vocabulary` has them, for the caller to fit."""

    def __init__(self, model: Model, fingerprint: Fingerprint, new_head: bool) -> None:
        """A base below an adapter is read as for a new head, even where the model is trained."""
        self._model, self._fingerprint, self._is_new = model, fingerprint, new_head
        self.typical: Source | None = None  # The base's embedding, if an adapter has changed it.

    def read(self, saved: SavedModel, vocabulary: Vocabulary, *, new_head: bool) -> None:
        """Any adapter is merged."""
        model = self._model
        if isinstance(saved, PeftAdapter):
            self._read_base(saved, vocabulary)
            self._watch(self._change(saved, list(saved.changes), new_head))
        elif saved.base:
            self.read_adapted(saved, vocabulary, saved_adapter(saved)[0], new_head=new_head)
            quantization = _quantization_of(saved)
            if quantization and not is_quantized_alike(quantization, find_base(saved)):
                round_sources(model.network, quantization)
            merge_adapters(model)
        else:
            tensors = saved.tensors()
            state = self._connect(
                model.state_dict(), saved, vocabulary, tensors.as_stored(), new_head
            )
            if vocabulary.tied and model.config.output_weight and "lm_head.weight" in tensors:
                _require_tied_head(model, tensors, saved)
            self._watch(state)

    def read_adapted(
        self, saved: SavedModel, vocabulary: Vocabulary, lora: AdapterOptions, *, new_head: bool
    ) -> None:
        """Leaves the adapters attached."""
        model, (own, network) = self._model, saved_adapter(saved)
        self._read_base(saved, vocabulary)
        before = model.state_dict()
        whole = own.saved_params(network) & before.keys()
        attach_adapters(model, network, lora)
        tensors: Any = saved.tensors()
        if isinstance(saved, PeftAdapter):
            factors = {
                name: it for name, it in trainable_state(model).items() if name not in before
            }
            self._connect(factors, saved, vocabulary, tensors, new_head)
            heads = {name for name in saved.changes if not _in_network(name)}
            self._change(saved, whole | heads, new_head)
            return
        if saved.described.format == "peft":
            tensors = self._from_peft_export(saved, network, whole)
        learned = trainable_state(model).items()
        state = {name: it for name, it in learned if name not in before or not _in_network(name)}
        if new_head:  # What the adapter's own head cannot give stays as the base left it.
            lacking = {*self._fresh(saved), *_lacking(state, tensors)}
            state = {name: it for name, it in state.items() if _layer(name) not in lacking}
        self._replace(whole)
        state |= {name: before[name] for name in whole}
        self._watch(self._connect(state, saved, vocabulary, tensors, new_head))

    def _from_peft_export(
        self, saved: SavedModel, network: Network, whole: Collection[str]
    ) -> LazyTensors:
        tensors, folder = saved.tensors(), saved.folder
        bare = {name.removeprefix(PREFIX): partial(tensors.__getitem__, name) for name in tensors}
        names = ((ours, it.removeprefix(PREFIX)) for ours, it in peft_names(self._model).items())
        loaders: dict[str, Loader] = {
            ours: transposed(bare[it]) for ours, it in names if it in bare
        }
        place = LazyTensors(folder, bare), network.namings, folder
        for name in whole:
            loaders[name] = partial(read_tensor, name, network.params[name].shape, *place)
        return LazyTensors(folder, loaders)

    def _read_base(self, saved: SavedModel, vocabulary: Vocabulary) -> None:
        assert saved.base is not None
        base = saved.on if isinstance(saved, PeftAdapter) else find_base(saved)
        self.read(base, below := vocabulary.of_base(saved.base), new_head=True)
        if "fingerprint" in saved.base:
            had_head = saved.network.output_weight and not (below.tied or base.base)
            if had_head and HEAD in base.network.params and not self._model.config.output_weight:
                namings = () if base.has_our_names else base.network.namings
                place = base.network.params[HEAD].shape, base.tensors(), namings, base.folder
                self._fingerprint.add_unread(HEAD, partial(read_tensor, HEAD, *place))
            self._fingerprint.expect(
                saved.base["fingerprint"],
                f"{saved.folder} holds an adapter that was trained on other weights than those now "
                f"in {base.folder}. Restore them, or name them as in BASE+{saved.folder}.",
            )
        fit_vocabulary(self._model, below, vocabulary, {})

    def _replace(self, names: Collection[str]) -> None:
        """These are about to get other sources, and those that they have will not be read."""
        self._fingerprint.read_rest(names)
        if EMBEDDING in names:
            self.typical = self.typical or state_of(self._model.state_dict()[EMBEDDING]).source

    def _change(self, saved: PeftAdapter, names: Collection[str], new_head: bool) -> dict[str, Any]:
        state, relabeled = self._model.state_dict(), self._fresh(saved)
        names = [it for it in names if it in state and _layer(it) not in relabeled]
        self._replace({EMBEDDING} & set(names))
        for name in names:
            read: Source = source_of(tensor := state[name])
            if not state_of(tensor).source:  # A head that the base lacks.
                if not all(it and it.whole for it in saved.changes.of(name)):
                    continue
                read = partial(np.zeros, tensor.shape, np.float32)
            set_source(tensor, partial(_changed, saved, name, read))
        lacking = [name for name, it in state.items() if not state_of(it).source]
        if not new_head and (lacking := [name for name in lacking if not _in_network(name)]):
            raise UserError(
                f"Neither {saved.folder} nor its base has {lacking[0]}, which started at random "
                "when it was trained. To train a new head on it, name it in model.pretrained."
            )
        log.info(f"Loading {saved.folder}.")
        return {name: state[name] for name in names}

    def _fresh(self, saved: SavedModel) -> tuple[str, ...]:
        """The layers of the head that are not taken from it."""
        return (type(self._model) if self._is_new else Model).fresh_layers(
            self._model, saved.labels
        )

    def _watch(self, state: Mapping[str, Any]) -> None:
        self._fingerprint.watch({name: it for name, it in state.items() if _in_network(name)})

    def _connect(
        self,
        state: dict[str, Any],
        saved: SavedModel,
        vocabulary: Vocabulary,
        tensors: Any,
        new_head: bool,
    ) -> dict[str, Any]:
        """Returns `state`, without an LM head that the file has tied."""
        model = self._model
        head = {_layer(name) for name in state} - {"network"} if new_head else set()
        relabeled = self._fresh(saved) if new_head else ()
        if saved.has_our_names:  # Another task's run may have another layer under the same name.
            shared = {
                name: it for name, it in state.items() if _layer(name) in head and name in tensors
            }
            relabeled = (*relabeled, *_lacking(shared, tensors))
        place = saved.weights or saved.folder
        namings = () if saved.has_our_names else model.config.namings
        shapes = vocabulary.shapes({name: it.shape for name, it in state.items()}, model.config)
        state = {name: state[name] for name in shapes}
        sources = find_tensors(shapes, tensors, namings, place, optional=head, skipped=relabeled)
        layers = dict.fromkeys(_layer(name) for name in state if name not in sources)
        log.info(f"Loading {place}" + (f"; new layers: {', '.join(layers)}." if layers else "."))
        for name, tensor in state.items():
            if name in sources:
                set_source(tensor, sources[name])
            elif hasattr(tensor, "initialize"):  # A buffer has its values already.
                set_source(tensor, None)
                tensor.initialize()
        return state


def is_quantized_alike(options: Quantization | None, saved: SavedModel) -> bool:
    own = None if saved.base else _quantization_of(saved)
    if not (options and own):
        return False
    return (options.type, options.hadamard_block_size) == (own.type, own.hadamard_block_size)


def _quantization_of(saved: SavedModel) -> Quantization | None:
    return build(Quantization, saved.described.model.get("quantization"))


def _layer(name: str) -> str:
    return name.partition(".")[0]


def _lacking(state: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> set[str]:
    """The head's layers of which a file lacks a tensor, or has one of another shape."""
    head = ((name, it) for name, it in state.items() if not _in_network(name))
    return {_layer(n) for n, it in head if n not in tensors or list(tensors[n].shape) != it.shape}


def _in_network(name: str) -> bool:
    return name.startswith("network.")


def _changed(saved: PeftAdapter, name: str, read: Source) -> np.ndarray:
    return saved.changes.applied(name, read())


def _require_tied_head(model: Model, tensors: LazyTensors, saved: SavedModel) -> None:
    embedding = stored_source_of(model.state_dict()[EMBEDDING])()[:SAMPLED_VALUES].astype("float32")
    head = tensors.as_stored()["lm_head.weight"]
    if not any(np.array_equal(matrix[:SAMPLED_VALUES], embedding) for matrix in (head, head.T)):
        raise UserError(
            f"{saved.folder} has an lm_head.weight of its own, but its config ties the head to "
            "the embedding. Set tie_word_embeddings to false there."
        )
