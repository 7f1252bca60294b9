"""From a chat request's messages and tools to a conversation."""

from wenxin_appzoo.data.conversations.content import REASONING_KEYS
from wenxin_appzoo.data.conversations.keys import Reading
from wenxin_appzoo.data.conversations.tools import read_tools
from wenxin_appzoo.data.conversations.turns import Conversation, read_turns
from wenxin_appzoo.serving.images import require_plain_images
from wenxin_appzoo.serving.requests import ChatBody

_COPIES = ("parsed",)  # OpenAI's client adds this to a reply, from its content.
_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", *REASONING_KEYS}


def conversation_of(body: ChatBody, shows_tools: bool) -> Conversation:
    messages = [{k: v for k, v in it.items() if k not in _COPIES} for it in body.messages]
    for index, message in enumerate(messages):
        if unknown := [key for key, value in message.items() if value and key not in _KEYS]:
            raise ValueError(f"message {index} has '{unknown[0]:.40}', which is not supported")
        if all(message.get(key) is None for key in ("content", "tool_calls", "function_call")):
            raise ValueError(f"message {index} has no 'content'")
        require_plain_images(message.get("content"))
    tools = read_tools(body.tools)
    turns = read_turns(messages, Reading(tools=tools))
    turns = [each for each in turns if each.role != "system" or not each.blank]
    if not turns:
        raise ValueError("there is nothing to reply to")
    # A template may write earlier calls only when it is given the tools.
    shown = shows_tools or any("tool_calls" in each.message for each in turns)
    return Conversation(turns, tools if shown else [])
