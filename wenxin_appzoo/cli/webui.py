"""Train, compare, export and try models in a browser, within one workspace folder."""

import argparse
import os
from pathlib import Path

from wenxin_appzoo.cli.arguments import add_address_arguments, require_extra
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.runtime import uncollected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workspace", type=Path, default="workspace", metavar="DIR", help="default: %(default)s"
    )
    add_address_arguments(parser, port=7860)
    parser.add_argument(
        "--auth", metavar="USER:PASSWORD", help="default: $WENXIN_WEBUI_AUTH, else no login"
    )


def run(arguments: argparse.Namespace) -> None:
    require_extra("webui", "gradio", "psutil", "prometheus_client")
    from wenxin_appzoo.serving.hosting import Host
    from wenxin_appzoo.webui.workspace import Workspace

    login = arguments.auth or os.environ.get("WENXIN_WEBUI_AUTH")
    if login and not all(login.partition(":")):
        raise UserError("Write the login as USER:PASSWORD.")
    host, workspace = Host(arguments.host, arguments.port), Workspace(arguments.workspace)
    if host.is_exposed and not login:
        log.warning(
            f"*** {host.url} is open to the network with no login: anyone who reaches it can read "
            "the workspace and start runs. Set --auth, or leave out --host. ***"
        )
    with workspace.claimed():
        # Gradio reads these as it loads. Any other of its variables could open a way out.
        for name in [name for name in os.environ if name.startswith("GRADIO_")]:
            del os.environ[name]
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=str(workspace.incoming))
        with uncollected("gradio"):
            from wenxin_appzoo.webui.app import create_app

        app = create_app(workspace, login, host.is_exposed)
        log.info(f"The workspace is {workspace.root}. Open this in a browser:")
        host.start(app, finish_requests=False).join()  # An open page's request never ends.
