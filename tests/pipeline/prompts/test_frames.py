import random

import pytest

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.prompts.chat import ModelChat
from tests.tiny import CHATML, TURN_END, build_tokenizer

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast"}}]
ODD = ["", " ", " padded\n", "stop", "a</think>b", "<tool>x", 'say "é"\n', "ab", "<b>", "%s", "{}", "x" * 80, TURN_END]
TRACED = [
    "{{ m.content }}",
    "{{ bos_token + m['content'] | trim + eos_token }}",
    "{{ m.get('content').strip() or 'nothing' }}",
    "{% if m.content %}[{{ m.content }}]{% endif %}",
    "{% if m.content is string and 'tool_calls' not in m %}{{ m.role ~ m.content }}{% endif %}",
    "{{ m.content.split('</think>')[-1].lstrip('\\n') }}",
    "{{ 'thought' if '</think>' in m.role ~ m.content else m.content }}",
    "{{ 'tool' if m.content.startswith('<tool>') else m.content }}",
    "{{ raise_exception('no') if m.content == 'stop' }}{{ m.content }}",
    "{{ m.content | tojson }}{{ m | tojson }}{{ m.content | upper }}{{ '<%s>' % m.content }}",
    "{{ '({})'.format(m.content) }}{{ messages | map(attribute='content') | list | join('/') }}",
    "{{ messages | selectattr('content', 'eq', 'stop') | list | length }}{{ m.content }}",
    "{% macro say(text) %}<{{ text }}>{% endmacro %}{{ say(m.content) | trim }}",
    "{% set ns = namespace(text=m.content) %}{% set ns.text = ns.text + '!' %}{{ ns.text }}",
    "{% generation %}{{ m.content }}{% endgeneration %}{{ strftime_now is defined }}",
]
UNTRACED = [
    "{{ m.content[:2] }}",
    "{{ m.content[0] }}",
    "{{ m }}",
    "{{ [m.content] ~ '' }}",
    "{{ m.content | length > 50 }}",
    "{{ 'a' < m.content < 'c' }}",
    "{% for letter in m.content %}{{ letter }}.{% endfor %}",
    "{{ {'stop': 'halt'}[m.content] }}{{ m.content }}",
    "{{ {'stop': 'halt'}.get(m.content, '') }}",
    "{{ {m.content: 1}['stop'] }}",
    "{{ '<i>' | safe + m.content }}",
    "{{ m.content | e }}",
    "{% autoescape true %}{{ m.content }}{% endautoescape %}",
    "{{ messages | map(attribute='content.1') | first }}",
    "{{ messages | sort(attribute='content') | map(attribute='role') | first }}",
]


@pytest.fixture(scope="module")
def source():
    return build_tokenizer()


def conversation(example, question):
    turns = [("system", f" Be brief.{TURN_END}"), ("user", example), ("assistant", "Yes"), ("user", question)]
    return [{"role": role, "content": text} for role, text in turns]


def each_message(body):
    return f"{{% for m in messages %}}{body}|{{% endfor %}}"


@pytest.mark.parametrize(
    "template", [CHATML, *map(each_message, TRACED + [body + "{{ m.content }}" for body in UNTRACED])]
)
def test_every_prompt_is_the_templates_own(source, template):
    source.chat_template = template
    chat, draw = ModelChat(source, {}, raw=False), random.Random(0)
    plain = [f"Question {number}?" for number in range(8)]
    pairs = [("Why?", text) for text in plain + ODD] + [(text, "How?") for text in plain + ODD]
    for pair in pairs + [draw.choices(ODD, k=2) for _ in range(20)]:
        messages = conversation(*pair)
        try:
            expected = source.apply_chat_template(
                chat.tokenizer.escape(messages), tokenize=False, add_generation_prompt=True
            )
        except Exception:
            with pytest.raises(RowError):
                chat.render(messages)
        else:
            assert chat.render(messages) == expected


@pytest.mark.parametrize("template", [CHATML, *map(each_message, TRACED)])
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_the_template_runs_only_for_the_first_rows(source, template, tools, monkeypatch):
    source.chat_template = template
    chat = ModelChat(source, {}, raw=False)
    first = [chat.render(conversation("Why?", f"Question {number}?"), tools) for number in range(8)]
    monkeypatch.setattr(source, "apply_chat_template", None)
    assert chat.render(conversation("Why?", "Question 0?"), tools) == first[0]
