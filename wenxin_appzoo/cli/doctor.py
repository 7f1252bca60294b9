"""Check the installation, the device, and each fast path against its plain reference.

With a config, on its device and in its precision. With a config under `fleetrun`, check its layout
instead: a shrunken copy of the model must train as in one process. The output is fit for a bug
report. The exit status is 1 if a check failed.
"""

import argparse
import math
import shlex
import sys
from collections.abc import Iterable, Iterator

from wenxin_appzoo.cli.arguments import add_config_arguments, config_and_overrides
from wenxin_appzoo.common.launch import is_first_rank, launched_processes
from wenxin_appzoo.config import load_config
from wenxin_appzoo.doctor import examine
from wenxin_appzoo.doctor.findings import Finding, anonymous
from wenxin_appzoo.doctor.installation import describe_system


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if not (arguments.words or arguments.param_path):
        return _report(examine())
    path, overrides = config_and_overrides(arguments)
    config = load_config(path, overrides, "doctor")
    if launched_processes() > 1:
        from wenxin_appzoo.doctor.layout import examine_layout

        return _report(examine_layout(config), shown=is_first_rank())
    if config.only_predicts:  # Its precision may be that of the model's file.
        return _report(examine(config.get("inference.PADDLE_PLACE_TYPE")))

    def with_launch_line() -> Iterator[Finding | str]:
        yield from examine(config.trainer.PADDLE_PLACE_TYPE, config.trainer.precision)
        layout = config.trainer.parallel
        least = math.lcm(layout.replica_size, layout.ep_size * layout.pp_size)
        ranks = max(2, (layout.dp_size or 0) * layout.replica_size or least)
        command = (
            f"fleetrun --nproc_per_node {ranks} wenxin doctor {shlex.join([path, *overrides])}"
        )
        yield anonymous(f"\nTo check a run on several ranks against one process:\n  {command}")

    return _report(with_launch_line())


def _report(findings: Iterable[Finding | str], shown: bool = True) -> None:
    def show(line: object) -> None:
        if shown:
            print(line, flush=True)

    show(f"{describe_system()}\n")
    failed = []
    for finding in findings:
        show(finding)
        if isinstance(finding, Finding) and finding.status == "failed":
            failed.append(finding.name)
    show(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    if failed:
        sys.exit(1)
