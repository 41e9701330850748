import polars as pl
import pytest

from prefixflow.pipeline import Job, JobError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Job.from_file(tmp_path / "job.yaml")

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("- model", "key: value"),
        ("modle: m", "unknown key 'modle'. Did you mean 'model'"),
        ("self: m", "unknown key 'self'"),
        ("tasks:\n  a:\n    promt: x", "tasks.a: unknown key 'promt'. Did you mean 'prompt'"),
        ("tasks:\n  a:\n    max_tokens: 3", "tasks.a.prompt: this key is required"),
        ("tasks:\n  a: x\n  a: y", "line 3: the key 'a' is repeated; it is also on line 2"),
        ("tasks:\n  a:\n    prompt: {{ text }}", "needs quotes"),
        ("tasks:\n  a:\n    prompt: {{ text }} Who?", "needs quotes"),
        ("tasks:\n\ta: x", "not valid YAML(.|\n)*line 2(.|\n)*spaces in place of tabs"),
        ("\ufeffmodel:m\r\nid: a", "colon needs a space"),
        ("tasks:\n\xa0\xa0a: x", "line 2: .*no-break space"),
        ("tasks:\n  a: Answer this: who?", "holds a colon needs quotes"),
        ("tasks:\n  a: 'What's new?'", "apostrophe twice"),
        (r'input: "C:\Users\rows.csv"', "use single quotes"),
        ("separator: ,", "starts with a sign needs quotes"),
        ("system: **Be** brief", "starts with a sign needs quotes"),
        ("tasks:\n  a: [INST] Who?", "starts with a sign needs quotes"),
        ("```yaml\nmodel: m\n```", "lines of backticks"),
        ("max_tokens: 1:30", "max_tokens: .*integer"),
        ("max_tokens: !!int ''", "not valid YAML"),
        ("tasks: [a, b]", "tasks"),
        ("max_tokens: 0", "max_tokens"),
        ("max_tokens: !!int many", "not valid YAML"),
        ("system: Be brief.", "'system' needs 'tasks'"),
        ("keep: [a, {a: b}]", "same name"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        (b"system: caf\xe9", "not valid YAML.*Save it as plain UTF-8"),
    ],
)
def test_mistake_is_named_with_the_file(read, text, message):
    with pytest.raises(JobError, match=message) as caught:
        read(text)
    assert "job.yaml" in str(caught.value)


def test_text_that_looks_like_another_type_stays_as_written(read):
    job = read(
        "revision: 1.10\nid: 007\nstop: [no, 1]\nkeep: {2024: on}\ntemperature: 1e-2\n"
        "input: 2024\nmessages: 1\ncontext: 1.0\n"
        "chat_template_options: {thinking: false, id: 3}\n"
        "tasks:\n  prompt: {prompt: 2024-01-01, max_tokens: 3, examples: [{user: true, assistant: 1.50}]}"
    )
    assert (job.revision, job.id, job.stop, job.keep) == ("1.10", "007", ["no", "1"], {"2024": "on"})
    assert (job.input, job.messages, job.context) == ("2024", "1", "1.0")
    assert read("sheet: 2026.10").sheet == "2026.10"
    assert (job.temperature, job.chat_template_options) == (0.01, {"thinking": False, "id": 3})
    task = job.tasks["prompt"]
    assert (task.prompt, task.max_tokens) == ("2024-01-01", 3)
    assert (task.examples[0].user, task.examples[0].assistant) == ("true", "1.50")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_any_editor_saves_the_same_job(read, encoding, line_end):
    job = read("seed: 010\ntasks:\n  a: |\n    Café?\n    \tWhy?\n".replace("\n", line_end).encode(encoding))
    assert (job.seed, job.tasks["a"].prompt) == (10, "Café?\n\tWhy?\n")


@pytest.mark.parametrize(
    "last",
    [
        "  id: What is item #3 about?",
        "system: You run shop #3.",
        "  c:\n    prompt: x\n    labels:\n    - Room #3",
        "  c:\n    prompt: x\n    for_each:\n    - Who is #3?",
    ],
)
def test_text_that_a_comment_would_cut_is_refused(read, last):
    text = "model: m #small\ntasks: #two\n  a: Who? # Short.\n  b: 'Is it #1?' #quoted\n"
    assert [task.prompt for task in read(text).tasks.values()] == ["Who?", "Is it #1?"]
    with pytest.raises(JobError, match=f"line {len((text + last).splitlines())}: the text ends at ' #'"):
        read(text + last)


def test_tasks_can_share_keys_through_an_anchor(read):
    job = read("tasks:\n  a: &short {prompt: x, max_tokens: 2}\n  b: {<<: *short, prompt: y}")
    assert (job.tasks["b"].prompt, job.tasks["b"].max_tokens) == ("y", 2)


def test_paths_are_relative_to_the_file(read, show, tmp_path, tiny_model):
    (tmp_path / "model").symlink_to(tiny_model)
    (tmp_path / "facts.txt").write_text("The sea is cold.")
    pl.DataFrame({"text": ["Who?"]}).write_parquet(tmp_path / "rows.parquet")
    text = show(read("model: model\ninput: rows.parquet\ncontext: facts.txt\ntasks: {a: '{{ text }}'}"))["text"]
    assert "system\nThe sea is cold." in text
    assert "user\nWho?" in text
