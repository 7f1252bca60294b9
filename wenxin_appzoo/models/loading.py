"""Building a Model and filling it with weights, through any adapters on top of them."""

import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.adapters.adapter import attach_adapters
from wenxin_appzoo.checkpoints.fingerprint import Fingerprint
from wenxin_appzoo.checkpoints.param_state import set_source, source_of, state_of
from wenxin_appzoo.checkpoints.relocation import sample_of
from wenxin_appzoo.checkpoints.saved import SavedModel, find_base
from wenxin_appzoo.common.config.options import build
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS, TRAINERS
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.kernels.native import start_kernels
from wenxin_appzoo.models.embeddings import Spellings, fit_vocabulary
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.model_options import ModelOptions, weights_dtype
from wenxin_appzoo.models.precision import (
    choose_trained_types,
    choose_weight_types,
    inference_precision,
)
from wenxin_appzoo.models.sources import Sources, is_quantized_alike
from wenxin_appzoo.networks.vocabulary import Vocabulary
from wenxin_appzoo.parallel.model import ParallelModel
from wenxin_appzoo.parallel.ranks import ONE_PROCESS, Ranks
from wenxin_appzoo.quantization.layers import linear_layers


def build_model(
    options: ModelOptions,
    saved: SavedModel,
    assets: Assets,
    ranks: Ranks,
    *,
    new_head: bool,
    precision: str | None = None,
    trainer: str = TRAINERS.default,
    has_callbacks: bool = False,
    to_run: bool = False,
    to_save: bool = False,
    filled: bool = True,
) -> tuple[Model, ParallelModel]:
    """In one order: build without memory, find each tensor's source, adapt, split, quantize, fill.

    With `new_head`, layers outside the network that the file lacks start from random values. A
    saved adapter is merged, unless it is being continued. `model.base` then says what the model's
    own adapters, if any, are for. A model that is only `to_run` needs no master weights.
    With no `precision`, it computes in that of its weights. If it is not `filled`, its tensors
    keep their sources, and it runs only `streamed`.
    """
    start_kernels()
    config, lora = options.configure_network(saved.network), options.effective_lora
    stored, spellings = Vocabulary.of(saved.network), _new_spellings(assets, saved)
    if spellings:
        config = config.resized(max(stored.size, assets.tokenizer.vocab_size))
    with paddle.LazyGuard():
        model = MODELS.find(options.type)(options, config, assets)
    model.dev_fit = saved.manifest.dev_fit if saved.manifest and not new_head else {}
    fingerprint, own = Fingerprint(), dict(model.network.named_parameters("network"))
    sources = Sources(model, fingerprint, new_head)
    continued = bool(lora and saved.base and not new_head)
    if saved.weights is None:
        if lora:
            raise UserError("model.lora needs weights to adapt. Name them in model.pretrained.")
        if options.needs_weights:
            log.warning("No pretrained weights are named: the whole network starts at random.")
        _start_at_random(model)
    elif lora and continued:
        sources.read_adapted(saved, stored, lora, new_head=False)
    else:
        sources.read(saved, stored, new_head=new_head)
        if lora:
            attach_adapters(model, config, lora)
    if saved.weights:
        fit_vocabulary(model, stored, Vocabulary.of(config), spellings)
    for name in own.keys() - lora.saved_params(config) if lora else ():
        own[name].stop_gradient = True
    base = find_base(saved) if continued and options.quantization else saved
    if (lora or not new_head) and is_quantized_alike(options.quantization, base):
        _continue_quantized(model, base, to_run)
    elif base.quantized:
        log.info(f"{base.folder} is quantized. Its rounded weights are read as floats.")
    device = paddle.get_device().partition(":")[0]
    model.weights_dtype = weights_dtype(options, trainer)
    model.compute_precision = precision or inference_precision(model, device, sources.typical)
    choose_weight_types(model, device, to_run)
    if not to_run:
        choose_trained_types(model, device, ranks.layout.sharding_stage > 0, has_callbacks)
    parallel = ParallelModel(model, ranks, to_save=to_save, filled=filled)
    if saved.base and not filled:
        fingerprint.read_rest()
    digest = fingerprint.settle(ranks.gather)
    if lora:
        below = saved.base if continued else None
        on = find_base(saved) if below else saved  # Where it is now, since it may have moved.
        places = {"places": on.places, "sample": sample_of(on.weights or on.folder)}
        note = (stored.of_base(below) if below else stored).note(config)
        model.base = {"fingerprint": digest, **(below or {}), **places, **note}
    return model, parallel


def load_trained(
    saved: SavedModel,
    assets: Assets,
    ranks: Ranks = ONE_PROCESS,
    *,
    merged: bool = True,
    to_save: bool = False,
    filled: bool = True,
    **changes: Any,
) -> Model:
    """A model as it was saved, or this rank's part of it, ready to predict."""
    options = build(ModelOptions, saved.described.model)
    if merged and options.lora:
        options = replace(options, lora=None, quantization=None)
    options = replace(options, **changes)
    model, _ = build_model(
        options, saved, assets, ranks, new_head=False, to_run=True, to_save=to_save, filled=filled
    )
    model.eval()
    return model


def without_weights(saved: SavedModel, assets: Assets) -> Model:
    """A saved model that can score outputs, but not make them."""
    options = build(ModelOptions, saved.described.model)
    with paddle.LazyGuard():
        model = MODELS.find(options.type)(options, options.configure_network(saved.network), assets)
    model.dev_fit = saved.described.dev_fit
    return model


def _new_spellings(assets: Assets, saved: SavedModel) -> Spellings:
    """A run's assets also open its own checkpoints, in which the added tokens have learned."""
    added = assets.tokenizer.spellings
    known = saved.tokenizer().vocab_size if added and saved.manifest else 0
    return {token: pieces for token, pieces in added.items() if token >= known}


def _start_at_random(model: Model) -> None:
    """Each tensor has a seed of its own, so that every layout starts alike."""
    seed = paddle.randint(0, 2**31 - 1, [1]).item()

    def draw(name: str, parameter: Tensor) -> np.ndarray:
        paddle.seed(zlib.crc32(name.encode(), seed))
        parameter.initialize()
        values = parameter.numpy()
        parameter._clear_data()
        return values

    for name, parameter in model.named_parameters():
        set_source(parameter, partial(draw, name, parameter))


def _continue_quantized(model: Model, saved: SavedModel, to_run: bool) -> None:
    """With the saved scales and codes, and not with ones that are found again."""
    if model.ranges:
        model.ranges.values |= saved.described.ranges
    if saved.quantized and (to_run or not model.ranges):
        for name, layer in linear_layers(model.network):
            state_of(layer.weight).stored_codes = partial(saved.quantized.codes, name)
            if model.options.lora:  # The base's fingerprint is taken as its floats are read.
                source_of(layer.weight)()
