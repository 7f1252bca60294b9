"""From one JSON file to a served model, on PaddlePaddle.

The names in `__all__` are the public API. They load on first use, so that importing this
package, and with it the command line, does not import Paddle.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wenxin_appzoo.adapters.adapter import Adapter, adapters_disabled
    from wenxin_appzoo.api import check, evaluate, export, infer, load, load_tokenizer, plan, train
    from wenxin_appzoo.api.mining import mine
    from wenxin_appzoo.auditing import audit
    from wenxin_appzoo.checkpoints.saved import SavedModel
    from wenxin_appzoo.common.allocator import tune_allocator
    from wenxin_appzoo.common.config.options import option
    from wenxin_appzoo.common.errors import UserError
    from wenxin_appzoo.common.registry import register
    from wenxin_appzoo.comparing import compare
    from wenxin_appzoo.config import Config
    from wenxin_appzoo.data.assets import Assets
    from wenxin_appzoo.data.batching import BatchPlan
    from wenxin_appzoo.data.examples import Examples
    from wenxin_appzoo.data.fields import Field
    from wenxin_appzoo.data.reader import Reader, Record
    from wenxin_appzoo.evaluation.completion import Completion
    from wenxin_appzoo.evaluation.scorer import Scorer
    from wenxin_appzoo.inference.inference import Inference
    from wenxin_appzoo.models.model import Model
    from wenxin_appzoo.models.model_options import Inputs
    from wenxin_appzoo.networks.base import Network, Step
    from wenxin_appzoo.networks.decoder import DecoderNetwork
    from wenxin_appzoo.networks.encoder import EncoderNetwork
    from wenxin_appzoo.networks.layers.basic import Layer, Linear
    from wenxin_appzoo.networks.layers.decoder import Context, DecoderBlock
    from wenxin_appzoo.networks.layers.tokens import Tokens
    from wenxin_appzoo.networks.params import INPUTS, OUTPUTS, LayerSpec, ParamSpec
    from wenxin_appzoo.networks.specs import (
        DecoderBlockSpec,
        ExpertsSpec,
        LinearSpec,
        MlpSpec,
        MoeSpec,
        NormSpec,
    )
    from wenxin_appzoo.training.accumulator import MetricAccumulator
    from wenxin_appzoo.training.callbacks.callback import Callback
    from wenxin_appzoo.training.job import Job
    from wenxin_appzoo.training.trainer import Trainer

__version__ = "0.1.0"
_NAMES = {
    "api": "train evaluate check plan infer export load load_tokenizer",
    "api.mining": "mine",
    "auditing": "audit",
    "models.model_options": "Inputs",
    "checkpoints.saved": "SavedModel",
    "common.allocator": "tune_allocator",
    "common.config.options": "option",
    "common.errors": "UserError",
    "common.registry": "register",
    "comparing": "compare",
    "config": "Config",
    "data.assets": "Assets",
    "data.batching": "BatchPlan",
    "data.examples": "Examples",
    "data.fields": "Field",
    "data.reader": "Reader Record",
    "evaluation.completion": "Completion",
    "evaluation.scorer": "Scorer",
    "networks.base": "Network Step",
    "networks.decoder": "DecoderNetwork",
    "networks.encoder": "EncoderNetwork",
    "networks.params": "INPUTS OUTPUTS LayerSpec ParamSpec",
    "networks.specs": "DecoderBlockSpec ExpertsSpec LinearSpec MlpSpec MoeSpec NormSpec",
}
_NAMES_WITH_PADDLE = {
    "adapters.adapter": "Adapter adapters_disabled",
    "inference.inference": "Inference",
    "models.model": "Model",
    "networks.layers.basic": "Layer Linear",
    "networks.layers.decoder": "Context DecoderBlock",
    "networks.layers.tokens": "Tokens",
    "training.accumulator": "MetricAccumulator",
    "training.callbacks.callback": "Callback",
    "training.job": "Job",
    "training.trainer": "Trainer",
}
_HOMES = {name: home for home, it in (_NAMES | _NAMES_WITH_PADDLE).items() for name in it.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] in _NAMES_WITH_PADDLE:
        importlib.import_module(f"{__name__}.common.runtime").load_paddle()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
