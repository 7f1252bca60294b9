"""`wenxin serve`. The model keeps the main thread, for which Paddle and malloc are set up."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.api.prediction import prepare_model
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.serving.adapters import prepare_adapters
from wenxin_appzoo.serving.hosting import Host
from wenxin_appzoo.serving.options import USUAL_CONTEXT, Limits

if TYPE_CHECKING:
    from wenxin_appzoo.serving.services import Service

_FOR_FILES = ("output_path", "output_server_path", "inference_model_path")


def serve(
    model: str,
    settings: dict[str, Any],
    *,
    address: tuple[str, int],
    name: str,
    api_key: str | None,
    limits: Limits,
    reader: dict[str, Any] | None = None,
    adapters: Mapping[str, str] | None = None,
    origins: Sequence[str] = (),
) -> None:
    """`settings` are keys of a config's `inference`, and of its `generation`.

    `reader` has keys of a reader's config, such as `chat_template`. `adapters` are paths by name.
    """
    host = Host(*address)
    if host.is_exposed and not api_key:
        log.warning(
            f"*** {host.url} is open to the network with no API key: anyone who reaches it can "
            "use the model. Set --api-key, or leave out --host. ***"
        )
    service = _open(model, settings, reader, name, limits, adapters or {})
    from wenxin_appzoo.serving.app import create_app

    log.info(f"Serving '{name}': POST {', '.join(service.handlers)}.")
    web = host.start(create_app(service, limits, api_key, origins), finish_requests=True)
    service.engine.run(web.is_alive)


def _open(
    model: str,
    settings: dict[str, Any],
    reader: dict[str, Any] | None,
    name: str,
    limits: Limits,
    paths: Mapping[str, str],
) -> "Service":
    if unusable := [key for key in (*_FOR_FILES, "generation") if key in settings]:
        raise UserError(f"{unusable[0]} is no setting of a server. See `wenxin serve --help`.")
    defaults = {k: v for k, v in settings.items() if k in Generation.__dataclass_fields__}
    options = {key: value for key, value in settings.items() if key not in defaults}
    options |= {"generation": defaults} if defaults else {}
    if taken := paths.keys() & {name, "default"}:
        raise UserError(f"--lora: '{min(taken)}' names the base. Choose another name.")
    prediction = prepare_model(model, 16, options, reader=reader)
    adapters = prepare_adapters(prediction, model, paths, options, reader)
    if not prediction.saved.generates:
        if limits.max_model_len:
            raise UserError("--max-model-len is for language models. This one keeps its own.")
        classifier = prediction.start()
        from wenxin_appzoo.serving.retrieval import SERVICES
        from wenxin_appzoo.serving.services import ClassificationService

        own = (SERVICES[kind] for kind in type(classifier).mro() if kind in SERVICES)
        return next(own, ClassificationService)(name, classifier, limits)

    positions = prediction.assets.max_positions
    if (context := limits.max_model_len or min(positions, USUAL_CONTEXT)) > positions:
        raise UserError(f"--max-model-len is {context}, but the model has {positions} positions.")
    if prediction.options.turn_on_trt or prediction.options.runtime == "graph":
        raise UserError(
            "Requests cannot join the running batch of a static graph. Leave out turn_on_trt and "
            "runtime: the server runs the same weights in the network itself."
        )
    generator: Any = replace(
        prediction, options=replace(prediction.options, runtime="eager")
    ).start()
    from wenxin_appzoo.serving.services import GenerationService

    defaults = {key: getattr(prediction.options.generation, key) for key in defaults}
    return GenerationService(name, generator, limits, context, defaults, adapters)
