"""A plan in words and tables."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from wenxin_appzoo.adapters.options import LoraOptions
from wenxin_appzoo.quantization.options import Quantization
from wenxin_appzoo.reports.memory import search
from wenxin_appzoo.reports.memory.estimate import Estimator, Memory
from wenxin_appzoo.reports.memory.parameters import count
from wenxin_appzoo.reports.memory.workload import GB, GPUS_IN_A_NODE, Setup, Workload

_READER = "dataset_reader.train_reader.config"
_COLUMNS = ("weights", "gradients", "optimizer", "activations", "temporaries", "runtime", "total")


def describe(work: Workload, own: Setup, devices: int, memory: float) -> str:
    """`memory` is in bytes."""
    estimator = Estimator(work)
    parts = [
        _summary(work, own, devices, memory),
        ["As configured:", *_table(estimator, own)],
        _verdict(estimator, own, devices, memory),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def overrides(own: Setup, other: Setup) -> list[str]:
    """What turns the one into the other. The config may state another `dp_size`, or none."""
    before = _keys(replace(own, parallel=replace(own.stated or own.parallel, dp_size=None)))
    changed = {key: new for key, new in _keys(other).items() if new != before[key]}
    return [f"{key}={_as_word(new)}" for key, new in changed.items()]


def _as_word(value: Any) -> str:
    """A shell would take the quotes off a text, and the only one proposed needs none."""
    return value if isinstance(value, str) else json.dumps(value)


def _keys(setup: Setup) -> dict[str, Any]:
    names = ["dp_size", "tp_size", "pp_size", "pp_partition_method", "sequence_parallel"]
    names += ["cp_size", "ep_size", "sharding_stage", "offload_optimizer"]
    return {
        **{f"trainer.parallel.{name}": getattr(setup.parallel, name) for name in names},
        "trainer.is_recompute": setup.recompute,
        "trainer.gradient_accumulation_steps": setup.accumulation,
        f"{_READER}.batch_size": setup.batch_size,
    }


def _summary(work: Workload, own: Setup, devices: int, memory: float) -> list[str]:
    total, learning = count(work)
    unit = "token" if work.in_tokens else "pack" if work.packing else "row"
    return [
        f"Model:    {work.network.kind} of {total:,} parameters, {learning:,} of them trainable",
        *work.network.plan_notes(),
        *([f"Blocks:   in {work.quantization.type}"] if work.quantization else []),
        f"Batch:    {own.global_batch} {unit}(s) an update, max_seq_len {work.max_seq_len}",
        f"Devices:  {devices} x {memory / GB:g} GB, of which {search.USABLE:.0%} is counted on",
        f"Kind:     {work.device} (trainer.PADDLE_PLACE_TYPE), {work.precision}, "
        f"{work.kernels} kernels",
    ]


def _verdict(estimator: Estimator, own: Setup, devices: int, memory: float) -> list[str]:
    work, peak = estimator.work, _gb(estimator.peak(own))
    usable = _gb(search.USABLE * memory)
    if own.devices != devices:
        lines = [f"That layout takes {own.devices} device(s), not {devices}."]
    elif search.fits(estimator, own, memory):
        return [f"It fits: {peak} of {usable} GB."]
    else:
        lines = [f"It does not fit: {peak} of {usable} GB."]
    choices = search.setups(estimator, own, devices)
    if not (found := search.propose(estimator, choices, memory)):
        return [*lines, "", *_remedies(estimator, own, choices, devices, memory)]
    lines += ["", "This fits, with the same global batch:", *_table(estimator, found)]
    if found.batch_size != own.batch_size and (work.packing or work.in_tokens):
        lines.append("  Smaller batches of tokens fill differently, so an update's rows may shift.")
    return [*lines, "", "Add to the command:", "  " + " ".join(overrides(own, found))]


def _remedies(
    estimator: Estimator, own: Setup, choices: list[Setup], devices: int, memory: float
) -> list[str]:
    work, found = estimator.work, []

    def offer(what: str, setup: Setup, *more: str) -> None:
        found.extend([f"- {what}:", "  " + " ".join([*more, *overrides(own, setup)])])

    if choices:
        opening = f"No layout fits on {devices} x {memory / GB:g} GB."
        least = search.least(estimator, choices)
        needed = estimator.peak(least) / search.USABLE + GB / 200  # So that it rounds up.
        offer(f"{_gb(needed)} GB on each device", least)
    else:
        opening = f"No layout of {devices} devices keeps a global batch of {own.global_batch}."
    if more := search.on_more_devices(estimator, own, devices, memory):
        offer(f"{more.devices} devices", more)
    if shorter := search.with_shorter_rows(estimator, choices, memory):
        offer("Shorter rows", shorter[1], f"{_READER}.max_seq_len={shorter[0]}")
    for ways in (_with_bf16_state(work), _with_adapters(work)):
        for what, lighter, keys in ways:
            if setup := search.find(Estimator(lighter), own, devices, memory):
                offer(what, setup, *keys)
                break
    if not found:
        return [f"{opening} Make it a multiple of {devices}."]
    return [f"{opening} Any one of these would do:", *found]


def _with_bf16_state(work: Workload) -> Iterator[tuple[str, Workload, list[str]]]:
    """These change a run's results, so no proposal has them unasked."""
    moments, master = (f"model.optimization.{it}_dtype=bf16" for it in ("moments", "master"))
    keys = [moments] * (work.moments_dtype == "fp32")
    work = replace(work, moments_dtype="bf16")
    if keys:
        yield "Moments in bf16, which is less exact", work, keys
    if (
        work.trains_half
        and not work.lora
        and (work.precision, work.master_dtype) == ("bf16", "fp32")
    ):
        what = "Moments, master weights and gradients in bf16, which is less exact"
        yield what, replace(work, master_dtype="bf16"), [*keys, master]


def _with_adapters(work: Workload) -> Iterator[tuple[str, Workload, list[str]]]:
    """Ways to hold less, the most exact first, each with its name and its overrides."""
    if work.network.is_frozen("network.embeddings") or work.quantization:
        return
    adapted = replace(work, lora=work.lora or LoraOptions())
    keys = [] if work.lora else [f"model.lora.rank={LoraOptions.rank}"]
    if not work.lora:
        yield "LoRA", adapted, keys
    for base in (Quantization(type="wint8"), Quantization(type="wint4")):
        key = f"model.quantization.type={base.type}"
        yield f"LoRA on {base.type}", replace(adapted, quantization=base), [*keys, key]


def _table(estimator: Estimator, setup: Setup) -> list[str]:
    parallel, stages = setup.parallel, estimator.stages(setup)
    offloaded = any(stage.offloaded for stage in stages)
    context = f" x cp {parallel.cp_size}" * (parallel.cp_size > 1)
    features = [
        f"dp {setup.dp_size}{context} x tp {parallel.tp_size} x pp {parallel.pp_size}",
        *["sp"] * parallel.sequence_parallel,
        *[f"ep {parallel.ep_size}"] * (parallel.ep_size > 1),
        *[f"sharding stage {parallel.sharding_stage}"] * bool(parallel.sharding_stage),
        *["gradient checkpointing"] * setup.recompute,
        *["offload"] * offloaded,
    ]
    lines = [
        f"  {', '.join(features)}; {setup.accumulation} micro-batch(es) of up to "
        f"{estimator.work.tokens(setup.batch_size):,} tokens",
        f"  {'GB':<9}" + "".join(f"{name:>{max(len(name), 7) + 2}}" for name in _COLUMNS),
    ]
    for index, stage in enumerate(stages):
        cells = (f"{_gb(getattr(stage, name)):>{max(len(name), 7) + 2}}" for name in _COLUMNS)
        lines.append(f"  {f'stage {index}' if len(stages) > 1 else 'a device':<9}" + "".join(cells))
    if offloaded:
        lines.append(_on_hosts(stages, setup.devices))
    if parallel.ep_size > 1:
        lines.append("  Routing is taken to be even. A rank with busier experts needs more.")
    return lines


def _on_hosts(stages: list[Memory], devices: int) -> str:
    """Ranks are numbered by stage, and fill one node after another."""
    each = [stage.offloaded for stage in stages for _ in range(devices // len(stages))]
    node = max(sum(each[at : at + GPUS_IN_A_NODE]) for at in range(0, devices, GPUS_IN_A_NODE))
    parts = [f"up to {_gb(max(each))} GB for a device"]
    parts += [f"{_gb(node)} GB for a node of {GPUS_IN_A_NODE}"] * (devices > GPUS_IN_A_NODE)
    parts += [f"{_gb(sum(each))} GB in all"] * (devices > 1)
    return f"  Host memory: {', '.join(parts)}."


def _gb(size: float) -> str:
    return f"{size / GB:.2f}"
