"""Which layouts a network can take, and what each rank then holds. This needs no Paddle."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from wenxin_appzoo.adapters.options import AdapterOptions, run_params
from wenxin_appzoo.networks.base import Network, Step
from wenxin_appzoo.networks.params import EXPERTS, ParamSpec
from wenxin_appzoo.networks.specs import DecoderBlockSpec, LinearSpec, MoeSpec
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.parallel.partition import cut_points

_ENCODER = "an encoder takes only dp_size and sharding_stage."
_OWN_BLOCK = "a block of your own may mix tokens outside attention, so they cannot be split."


def settled(
    parallel: Parallel, network: Network, ranks: int | None = None
) -> tuple[Parallel, dict[str, str]]:
    """The layout as it takes effect on so many ranks, and the reason for each key that does not."""
    unused = {}
    if parallel.cp_size > 1 and not parallel.strict:
        unused["cp_size"] = _why_no_cp(parallel, network, ranks)
    if parallel.ep_size > 1 and not _expert_counts(network):
        unused["ep_size"] = "the model has no experts."
    elif parallel.ep_size > 1 and not parallel.strict:
        unused["ep_size"] = _why_no_ep(parallel, network, ranks)
    parallel = replace(parallel, **{key: 1 for key, why in unused.items() if why})  # type: ignore[arg-type]
    obstacle = "tp_size is 1." if parallel.tp_size == 1 else _why_tokens_stay(network)
    if parallel.sequence_parallel:
        unused["sequence_parallel"] = obstacle
    # Under EP, TP ranks would otherwise all send the same tokens.
    splits = not obstacle and (parallel.sequence_parallel or parallel.ep_size > 1)
    reasons = {key: why.removesuffix(".") for key, why in unused.items() if why}
    return replace(parallel, sequence_parallel=splits), reasons


def why_unsupported(
    parallel: Parallel, network: Network, adapter: AdapterOptions | None
) -> tuple[str, str] | None:
    """The key of a `settled` layout that cannot work, and why."""
    reasons = {
        "tp_size": lambda: _why_no_tp(parallel, network),
        "pp_size": lambda: None if network.tensor_parallel_sizes else _ENCODER,
        "cp_size": lambda: _why_no_cp(parallel, network),
        "ep_size": lambda: _why_no_ep(parallel, network),
    }
    for key, why_not in reasons.items():
        if getattr(parallel, key) > 1 and (why := why_not()):
            return key, why
    split = next((key for key in ("tp_size", "pp_size") if getattr(parallel, key) > 1), None)
    if split is None:
        return None
    if parallel.sharding_stage > 1:
        return "sharding_stage", f"stages 2 and 3 do not combine with {split}. Use stage 1."
    trainable = layer_sizes(network, adapter)
    try:
        cut_points(parallel.pp_partition_method, trainable, parallel.pp_size)
    except ValueError as error:
        if parallel.pp_size > len(trainable):
            return "pp_size", f"{error}. Use at most {len(trainable)}."
        return "pp_partition_method", f"{error}. `parameters` and `uniform` always work."
    return None


def key_against_generating(layout: Parallel, on_policy: bool) -> str | None:
    """Only TP ranks generate in step: replicas have other prompts. GRPO needs the whole model."""
    if on_policy:
        return layout.splitting_key
    ep_size = layout.ep_size if layout.tp_size % layout.ep_size else 1
    return replace(layout, tp_size=1, ep_size=ep_size).splitting_key


def split_params(
    network: Network, adapter: AdapterOptions | None, parallel: Parallel
) -> dict[str, ParamSpec]:
    """The parameters of a run under a `settled` layout. `Parallel.parts_of` says who has what."""
    params, specs = run_params(network, adapter, parallel.tp_size), network.specs.items()
    if parallel.ep_size > 1:
        stacks = [path for path, it in specs if isinstance(it, LinearSpec) and it.experts]
        for name in _below(stacks, params):
            params[name] = replace(
                params[name], by_expert=True, split=EXPERTS, widths=(), partial_grad=False
            )
    for name in on_own_tokens(network, parallel, params):
        params[name] = replace(params[name], partial_grad=params[name].split is None)
    return params


def on_own_tokens(network: Network, parallel: Parallel, names: Iterable[str]) -> set[str]:
    """Those of these layers or parameters that are given only a TP rank's tokens, under SP."""
    if not parallel.sequence_parallel:
        return set()
    names, (_, *steps, _) = list(names), pipeline_layers(network)
    inside = _below([layer for step in steps for layer in step.layers], names)
    gathering = [path for path, it in network.specs.items() if isinstance(it, MoeSpec)]
    return inside if parallel.ep_size > 1 else inside - _below(gathering, names)


def pipeline_layers(network: Network) -> list[Step]:
    """What a pipeline can cut between."""
    layers: list[Step] = []
    for step in network.steps:
        if step.joined:
            step = layers[-1]._replace(layers=layers.pop().layers + step.layers)
        layers.append(step)
    return layers


def layer_sizes(network: Network, adapter: AdapterOptions | None) -> list[int]:
    """How many trainable parameters each of the `pipeline_layers` has."""
    trainable = {name: it for name, it in run_params(network, adapter).items() if it.trainable}
    return [
        sum(spec.size for spec in layer.among(trainable).values())
        for layer in pipeline_layers(network)
    ]


def _why_no_tp(parallel: Parallel, network: Network) -> str | None:
    if not (sizes := network.tensor_parallel_sizes):
        return _ENCODER
    for key, size in sizes.items():
        if size % parallel.tp_size:
            fitting = _those_that(lambda n: not any(it % n for it in sizes.values()), size)
            return f"{parallel.tp_size} does not divide the model's {key}, {size}. {fitting}"
    return None


def _why_no_cp(parallel: Parallel, network: Network, ranks: int | None = None) -> str | None:
    if why := _why_tokens_stay(network):
        return why
    block, size = _blocks(network)[0], parallel.cp_size
    queries, keys, _ = (max(1, it // block.head_dim // parallel.tp_size) for it in block.qkv.widths)

    def fits(n: int) -> bool:
        return not (queries % n or (keys % n and n % keys))

    if not fits(size):
        heads = f"{queries} attention heads and {keys} KV heads"
        own = f"each TP rank's {heads}" if parallel.tp_size > 1 else f"the model's {heads}"
        return f"{size} ranks cannot share {own}. {_those_that(fits, queries)}"
    needed = parallel.replica_size * (parallel.dp_size or 1)
    if ranks and ranks % needed:
        return f"it needs a multiple of {needed} ranks, and there are {ranks}."
    return None


def _why_no_ep(parallel: Parallel, network: Network, ranks: int | None = None) -> str | None:
    size, counts = parallel.ep_size, _expert_counts(network)
    if any(count % size for count in counts):
        fitting = _those_that(lambda n: not any(it % n for it in counts), min(counts))
        return f"{size} does not divide the model's {min(counts)} experts. {fitting}"
    if parallel.tp_size > 1 and (why := _why_tokens_stay(network)):
        return f"{why} Use ep_size or tp_size."
    if ranks and ranks % (size * parallel.pp_size):
        return f"it does not divide the {max(1, ranks // parallel.pp_size)} ranks of a stage."
    return None


def _why_tokens_stay(network: Network) -> str | None:
    if not network.tensor_parallel_sizes:
        return _ENCODER
    blocks = _blocks(network)
    is_built_in = blocks and all(block.layer == DecoderBlockSpec.layer for block in blocks)
    return None if is_built_in else _OWN_BLOCK


def _blocks(network: Network) -> list[DecoderBlockSpec]:
    return [it for it in network.specs.values() if isinstance(it, DecoderBlockSpec)]


def _expert_counts(network: Network) -> set[int]:
    return {it.experts for it in network.specs.values() if isinstance(it, LinearSpec)} - {0}


def _below(paths: Iterable[str], names: Iterable[str]) -> set[str]:
    prefixes = tuple(f"{path}." for path in paths)
    return {name for name in names if name.startswith(prefixes)}


def _those_that(fits: Callable[[int], bool], most: int) -> str:
    return f"These do: {', '.join(str(n) for n in range(1, most + 1) if fits(n))}."
