TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]
CALL = {"name": "sky", "arguments": {"at": "京"}}
TEMPLATE_WITH_TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for turn in messages %}<s>{{ turn.role[0] }}>{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}"
    "{{ '\n' }}<c>{{ call.function | tojson }}</c>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>a>{% endif %}"
)


def function(name, parameters=None, **keys):
    stated = {"parameters": parameters} if parameters else {}
    return {"type": "function", "function": {"name": name, **stated, **keys}}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
