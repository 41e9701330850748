import re

import pytest

from prefixflow.pipeline import JobError
from prefixflow.pipeline.prompts.chat import ModelChat
from prefixflow.pipeline.prompts.messages import check_messages
from tests.pipeline.oracle import turns
from tests.tiny import CHATML, build_tokenizer


def template(check="", over="messages", content="m.content"):
    turn = f"[{{{{ m.role }}}}]{{{{ {content} }}}}"
    return f"{{% for m in {over} %}}{check}{turn}{{% endfor %}}{{{{ '[assistant]' if add_generation_prompt }}}}"


def unless(condition):
    return f"{{{{ raise_exception('no') if not ({condition}) }}}}"


def call(id, name, city):
    return {"id": id, "function": {"name": name, "arguments": {"city": city}}}


TEMPLATES = {
    "drops system": template(over="messages if m.role != 'system'"),
    "alternates": template(unless("m.role == loop.cycle('user', 'assistant')")),
    "system only first": template(unless("m.role != 'system' or loop.first")),
    "last turn only": template(over="messages[-1:]"),
    "parts only": template(content="m.content[0].text"),
    "nine-digit ids": "{% for m in messages if m.role == 'tool' %}"
    + unless("m.tool_call_id | length == 9")
    + "{% endfor %}"
    + CHATML,
    "one call": "{% for m in messages %}" + unless("m.tool_calls | length < 2") + "{% endfor %}" + CHATML,
}
TOOLS = [{"type": "function", "function": {"name": "T0"}}]
CONVERSATIONS = [
    turns(("system", "T1"), ("user", "T2")),
    turns(("system", "T1")),
    turns(("assistant", "T1"), ("user", "T2"), ("user", "T3"), ("system", "T4"), ("user", "T5")),
    [
        *turns(("system", "T1"), ("user", "T2")),
        {"role": "assistant", "content": "T3", "tool_calls": [call("a", "T4", "T5"), call("b", "T6", "T7")]},
        {"role": "tool", "content": "T8", "tool_call_id": "a"},
        {"role": "tool", "content": "T9", "tool_call_id": "b"},
    ],
]


@pytest.fixture(scope="module")
def chat_with():
    source = build_tokenizer(chat_template=None)
    return lambda template: ModelChat(source, {"chat_template": template}, raw=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_reaches_the_prompt_once(chat_with, name):
    chat = chat_with(TEMPLATES[name])
    for conversation in CONVERSATIONS:
        for tools in ([], TOOLS):
            prompt = chat.render(check_messages(conversation, "messages"), tools)
            assert sorted(re.findall(r"T\d", prompt)) == sorted(re.findall(r"T\d", repr([conversation, tools])))


def test_a_template_that_shows_everything_gets_the_conversation_as_it_is(chat_with, tokenizer):
    for conversation in CONVERSATIONS:
        messages = check_messages(conversation, "messages")
        expected = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False)
        assert chat_with(CHATML).render(messages, TOOLS) == expected


@pytest.mark.parametrize("name", ["drops system", "alternates"])
def test_the_system_text_opens_the_first_user_turn_in_traced_prompts_too(chat_with, name):
    chat = chat_with(TEMPLATES[name])
    for row in map(str, range(8)):
        messages = turns(("system", "Sort."), ("user", "Hi."), ("assistant", "Yes?"), ("user", row))
        expected = f"[user]Sort.\n\nHi.[assistant]Yes?[user]{row}[assistant]"
        assert chat.render(messages) == expected
        assert chat.render([*messages, *turns(("assistant", f"No {row}"))]) == f"{expected}No {row}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Give a mood') }}", "Give a mood"),
        (template(content="m.content[:2]"), "leaves a user's text out"),
    ],
)
def test_a_template_that_cannot_show_a_question_is_refused(chat_with, source, cause):
    with pytest.raises(JobError, match=cause):
        chat_with(source)
