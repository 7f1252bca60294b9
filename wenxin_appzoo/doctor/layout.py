"""Under `fleetrun`: a shrunken copy is trained under a config's layout, and in one process."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.api.preparing import layout_of, load_data
from wenxin_appzoo.api.training import build_trainer
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.config import Config, load_config
from wenxin_appzoo.doctor.findings import Finding, Status
from wenxin_appzoo.doctor.shrinking import UPDATES, write_copy
from wenxin_appzoo.parallel.watchdog import watched

if TYPE_CHECKING:
    from wenxin_appzoo.parallel.ranks import Ranks
    from wenxin_appzoo.training.trainer import Trainer

# Relative. Ranks round their parts of a sum, which now and then gives a token another expert.
TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "8-bit activations": 5e-2}
_BY_TENSOR = (
    10  # So many times that is allowed for one tensor, whose gradient may be of few tokens.
)
_SIZES = ("tp_size", "cp_size", "pp_size", "ep_size")
_MEASURES = ("Loss", "Gradient norm")


def examine_layout(config: Config) -> Iterator[Finding | str]:
    """Every rank must take all of it, and gets the same."""
    timeout = config.trainer.parallel.timeout
    with watched(timeout, resumable=False), tempfile.TemporaryDirectory() as folder:
        stated = write_copy(config, Path(folder))
        with _of_the_copy():
            copy = load_config(stated, (), "doctor")
            inputs = find_inputs(copy, resume=False)
            data = load_data(copy, inputs)
            inputs = replace(inputs, model=inputs.model.fit_to_data(copy, data))
        layout_of(config, inputs)  # Which reports the user's keys that have no effect.

        def build(ranks: "Ranks | None", **changes: Any) -> "Trainer":
            with _of_the_copy():
                own = load_config(stated | {"trainer": stated["trainer"] | changes}, (), "doctor")
            return build_trainer(own, inputs, dict(data), {}, ranks)

        trainer = build(None)
        yield _describe(trainer)
        yield from _against_one_process(trainer, build)
        if trainer.precision != "fp32" and not trainer.model.ranges:
            # Rounding to 16 bits would hide a wrong gradient of a norm or a router.
            in_fp32 = partial(build, precision="fp32")
            yield from _against_one_process(in_fp32(None), in_fp32)
        from wenxin_appzoo.doctor.bandwidth import measure_bandwidth

        yield from measure_bandwidth(trainer.ranks)


@contextmanager
def _of_the_copy() -> Iterator[None]:
    """What the log would say of its keys and its rows is not about the user's."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    except UserError as error:
        raise UserError(f"The shrunken copy of this model cannot be made: {error}") from None
    finally:
        log.setLevel(level)


def _against_one_process(
    trainer: "Trainer", build: Callable[..., "Trainer"]
) -> Iterator[Finding | str]:
    """Each rank also runs that, so that none waits, and a faulty device shows."""
    from wenxin_appzoo.inference.runtimes import coarsest_type
    from wenxin_appzoo.parallel.ranks import Ranks

    ranks, curve = trainer.ranks, _curve(trainer)
    unsplit: Any = dict.fromkeys(_SIZES, 1) | {"sharding_stage": 0, "sequence_parallel": False}
    micro_batches = trainer.options.gradient_accumulation_steps * ranks.dp_size
    whole = replace(ranks.layout, **unsplit)
    single = build(Ranks(whole), gradient_accumulation_steps=micro_batches)
    curves, alones = ranks.stacked(curve), ranks.stacked(_curve(single))
    yield _table(curves[0], alones[0])
    precision = "8-bit activations" if trainer.model.ranges else coarsest_type(trainer.model)
    yield from _compare(curves, alones, trainer.precision, precision)
    yield _compare_tensors(trainer, single, _BY_TENSOR * TOLERANCES[precision])


def _curve(trainer: "Trainer") -> np.ndarray:
    """`[updates, measures]`. Nothing is evaluated or saved."""
    from wenxin_appzoo.training.accumulator import MetricAccumulator

    trainer.prepare(None)
    tally, curve = MetricAccumulator(trainer.model, trainer.ranks), []
    for _, update in trainer.plan.updates(0, UPDATES):
        norm = trainer.update(update, tally)["grad_norm"]
        trainer.state.step += 1
        curve.append((tally.take()["loss"], norm))
    return np.array(curve)


def _compare(curves: np.ndarray, alones: np.ndarray, run: str, precision: str) -> Iterator[Finding]:
    """Both have a curve for each rank. The first rank's own is the reference."""
    allowed = TOLERANCES[precision]
    errors, apart = (np.abs(it / alones[0] - 1) for it in (curves, alones))
    for index, name in enumerate(f"{it} in {run}" for it in _MEASURES):
        worst = errors[..., index].max(axis=0)
        detail = f"{worst.max():.1e} from one process; {allowed:g} is allowed with {precision}"
        if not len(wrong := np.flatnonzero(~(worst <= allowed))):
            yield Finding(name, "passed", detail)
            continue
        remedy = "Check any classes of your own, try one key of trainer.parallel at a time"
        if odd := np.flatnonzero(~(apart[..., index] <= allowed).all(axis=1)).tolist():
            remedy = f"Even alone, rank(s) {odd} differ from rank 0. Check their devices and code"
        yield Finding(name, "failed", f"{detail}. It begins at update {wrong[0] + 1}.\n{remedy}.")


def _compare_tensors(trainer: "Trainer", single: "Trainer", allowed: float) -> Finding:
    """The norm of all hides a small tensor. AdamW's first moment is a mean of its gradients."""
    ours: Any = Counter()
    for of_rank in trainer.ranks.gather(_squared_moments(trainer)):
        ours.update(of_rank)
    theirs = trainer.ranks.gather(_squared_moments(single))[0]
    names = list(theirs)
    norms, expected = (np.sqrt([it[name] for name in names]) for it in (ours, theirs))
    errors = np.abs(norms - expected) / (expected + 1e-4 * expected.max())  # Some are only noise.
    worst = errors.argmax()  # Or the first NaN.
    detail = f"{errors[worst]:.1e} from one process in {names[worst]}; {allowed:g} is allowed"
    status: Status = "passed" if errors[worst] <= allowed else "failed"
    return Finding(f"Each tensor's gradient in {trainer.precision}", status, detail)


def _squared_moments(trainer: "Trainer") -> dict[str, float]:
    """Of the parts that this rank would save."""
    return {
        name.removesuffix(".moment1"): float(np.square(read(), dtype=float).sum())
        for name, (read, _) in trainer.optimizer.state().items()
        if name.endswith(".moment1")
    }


def _describe(trainer: "Trainer") -> str:
    ranks, model, layout = trainer.ranks, trainer.model, trainer.ranks.layout
    keys = [f"dp_size {ranks.dp_size}"]
    keys += [f"{key} {size}" for key in _SIZES if (size := getattr(layout, key)) > 1]
    keys += ["sequence_parallel"] * layout.sequence_parallel
    keys += [f"sharding_stage {layout.sharding_stage}"] * bool(layout.sharding_stage)
    size = sum(spec.size for spec in model.config.params.values())
    return (
        f"Layout: {', '.join(keys)}, on {ranks.size} ranks\n"
        f"Copy:   {model.options.type}, with {model.config.num_hidden_layers} blocks and {size:,} "
        "random parameters"
    )


def _table(curve: np.ndarray, alone: np.ndarray) -> str:
    lines = ["\nUpdate" + "".join(f"{name:>15}{'One process':>13}" for name in _MEASURES)]
    for number, pairs in enumerate(np.stack([curve, alone], axis=2), start=1):
        lines.append(f"{number:>6}" + "".join(f"{a:>15.6g}{b:>13.6g}" for a, b in pairs))
    return "\n".join(lines) + "\n"
