"""Small chat templates, each with one habit of a published family."""

from tests.models import CHATML

_TURN = "{{ m.content }}"
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} ARGUMENTS</call>{% endfor %}"
_OPENING = "<|im_start|>assistant\n{% endif %}"

TRIMS = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}<|message|>\n\n"
    "{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|message|>\n\n{% endif %}"
)
DEFAULT_SYSTEM = CHATML.replace(
    "{% for",
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe an assistant<|im_end|>\n"
    "{% endif %}{% for",
)
THREE_ROLES = CHATML.replace(
    "in messages", "in messages if m.role in ('user', 'assistant', 'tool')"
)
SPACED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def with_calls(arguments="{{ c.function.arguments | tojson }}", reasoning="reasoning_content"):
    thinking = "{% if m.FIELD %}<think>{{ m.FIELD }}</think>{% endif %}".replace("FIELD", reasoning)
    tools = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m"
    turn = thinking + _TURN + _CALLS.replace("ARGUMENTS", arguments)
    return CHATML.replace("{% for m", tools).replace(_TURN, turn)


CALLS = with_calls()
CUTS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1].lstrip()")
OPENS_THINKING = CUTS_THINKING.replace(_OPENING, "<|im_start|>assistant\n<think>\n{% endif %}")
THINKING_SWITCH = CHATML.replace(
    _OPENING,
    "<|im_start|>assistant\n"
    "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}",
)
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SPECIAL_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
