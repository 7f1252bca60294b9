"""Our own server as a judge."""

import pytest

from tests.scoring import reply, scores
from wenxin_appzoo import UserError


def test_a_judge_asks_our_server(server, said):
    judge = {"type": "Judge", "url": server.url, "prompt": "{completion}"}
    assert scores(judge, [reply("sky"), reply("a" * 500)]) == [None, None]
    assert "no rating was found in the verdict 'blue'" in said() and "HTTP 400" in said()
    schema = {"name": "rating", "schema": {"enum": [7]}}
    forced = {"response_format": {"type": "json_schema", "json_schema": schema}}
    assert scores(judge | {"extra_body": forced}, [reply("sky")]) == [0.7]
    with pytest.raises(UserError, match=r"HTTP 404.* Check `url` and `model`"):
        scores(judge | {"model": "another"}, [reply("sky")])
