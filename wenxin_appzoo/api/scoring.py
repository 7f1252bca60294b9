"""What a run's Scorers need: a layout that can generate, and the prompts of its rows."""

from collections.abc import Mapping
from itertools import compress

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import Config
from wenxin_appzoo.data.conversations.prompts import is_scored, records_in
from wenxin_appzoo.data.conversations.readers import ConversationReader
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.scorer import Scorers
from wenxin_appzoo.models.model_options import Inputs, ModelOptions
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.parallel.layout import key_against_generating, settled
from wenxin_appzoo.training.options import TrainerOptions

_LOGGED = """loss perplexity acc reward reward_chosen reward_rejected reward_margin kl clip_ratio
truncated unscored completion_length frac_reward_zero_std samples step phase epoch grad_norm
learning_rate"""


def load_prompts(
    config: Config, inputs: Inputs, data: Mapping[str, Examples]
) -> dict[str, Examples]:
    """Those of the dev and test rows, by phase. Every Scorer must be able to score its rows."""
    trainer, model = config.trainer, inputs.model
    if not (data and (trainer.scorers or model.on_policy)):
        keys = "generation", "generation_batch_size"
        changed = (it for it in keys if getattr(trainer, it) != getattr(TrainerOptions(), it))
        config.note_unused({f"trainer.{it}": "nothing is generated in this run" for it in changed})
        return {}
    if trainer.generation.top_p < 1 and not trainer.generation.temperature:
        config.note_unused({"trainer.generation.top_p": "temperature 0 is greedy"})
    _check_settings(config, inputs)
    rewards = Scorers(model.reward_scorers, "model.rewards")
    scorers = Scorers([*model.reward_scorers, *trainer.scorers], "trainer.scorers")
    if taken := sorted(scorers.by_name.keys() & _LOGGED.split()):
        raise UserError(f"The log already has a '{taken[0]}'. Give that scorer another `name`.")
    prompts = {}
    for phase, examples in data.items():
        if phase != "train":
            reader = inputs.readers[phase]
            assert isinstance(reader, ConversationReader)
            prompts[phase] = examples if model.on_policy else reader.prompts(inputs.assets)
            _check_rows(scorers, prompts[phase])
        elif model.on_policy:
            _check_rows(rewards, examples)
    if trainer.scorers and not prompts:
        message = "these score dev rows. Add a dev_reader, or a validation_split to train_reader."
        raise config.error("trainer.scorers", message)
    return prompts


def _check_settings(config: Config, inputs: Inputs) -> None:
    if not (inputs.model.generates and isinstance(inputs.first_reader, ConversationReader)):
        message = (
            f"these score replies to conversations, which a {inputs.model.type} does not give."
        )
        raise config.error("trainer.scorers", f"{message} Remove them.")
    require_generating_layout(config, inputs.model, inputs.saved.network)


def require_generating_layout(config: Config, model: ModelOptions, network: Network) -> None:
    layout, remedy = settled(config.trainer.parallel, network)[0], "a sharding_stage of at most 2"
    if model.on_policy:
        why = f"{model.type} generates, for which each rank needs the whole model"
    elif config.trainer.scorers:
        why = "trainer.scorers generates, for which only TP ranks may split the model"
        remedy += ", or tp_size, with any ep_size that divides it"
    else:
        return
    if key := key_against_generating(layout, model.on_policy):
        raise config.error(f"trainer.parallel.{key}", f"{why}. Use data parallelism with {remedy}.")


def _check_rows(scorers: Scorers, prompts: Examples) -> None:
    for record in compress(records_in(prompts), is_scored(prompts)):
        scorers.check(Completion(text="", **record))
