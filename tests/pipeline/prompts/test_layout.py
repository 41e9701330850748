import pytest

from prefixflow.pipeline import plan_job
from tests.pipeline.oracle import chat_ids, turns

ROW = {"text": "The lease.", "tone": "brief", "chat": turns(("user", "Hello."), ("assistant", "Yes?"))}
TASK = {"prompt": "Who?", "examples": [{"user": "A sale.", "assistant": "Ann"}]}
SYSTEM = ("system", "Be brief.\n\nRent is {{ due }}.")
EARLIER = [("user", "The lease.\n\nHello."), ("assistant", "Yes?")]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("task_first", [SYSTEM, ("user", "A sale.\n\nWho?"), ("assistant", "Ann"), *EARLIER, ("user", "Who?")]),
        ("document_first", [SYSTEM, *EARLIER, ("user", "Example input: A sale.\n\nWho?\nExample answer: Ann\n\nWho?")]),
    ],
)
def test_parts_go_from_most_shared_to_least(make_job, show, tokenizer, tmp_path, layout, expected):
    (tmp_path / "facts.txt").write_text("Rent is {{ due }}.")
    parts = {"system": "Be {{ tone }}.", "context": tmp_path / "facts.txt", "document": "text", "messages": "chat"}
    job = make_job([ROW], layout=layout, tasks={"a": TASK}, **parts)
    assert show(job)["token_ids"] == chat_ids(tokenizer, turns(*expected))


@pytest.mark.parametrize(
    ("document", "tasks", "layout"),
    [("text", "a", "task_first"), ("text", "ab", "document_first"), (None, "ab", "task_first")],
)
def test_document_with_several_tasks_comes_first(make_job, document, tasks, layout):
    assert plan_job(make_job([ROW], document=document, tasks=dict.fromkeys(tasks, TASK))).layout == layout


def test_document_opens_each_tasks_user_turn(make_job, tokenizer):
    prompts = plan_job(make_job([ROW], document="text", tasks={"a": "Who?", "b": "When?"}), show=0).prompts
    assert [(prompt["task"], prompt["token_ids"]) for prompt in prompts] == [
        ("a", chat_ids(tokenizer, "The lease.\n\nWho?")),
        ("b", chat_ids(tokenizer, "The lease.\n\nWhen?")),
    ]


def test_conversations_own_system_turn_joins_the_jobs(make_job, show, tokenizer):
    job = make_job([{"chat": turns(("system", "Two."))}], system="One.", messages="chat", tasks={"a": "Who?"})
    assert show(job)["token_ids"] == chat_ids(tokenizer, turns(("system", "One.\n\nTwo."), ("user", "Who?")))
