"""Each family's marks, in small templates written for these tests."""

import copy
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.thoughts import ThoughtFitter
from prefixflow.pipeline.prompts.chat import ModelChat
from prefixflow.pipeline.prompts.end_tokens import missing_end_tokens
from tests.pipeline.answers.test_thoughts import play
from tests.pipeline.oracle import turns
from tests.tiny import TURN_END, build_tokenizer, save_model

QUESTION = turns(("user", "Who?"))
THINK = "<think> </think>"
TEXT = "{{ m.content }}"
CHATML = "<|im_start|>{{ m.role }}\n"
REPLY = "<|im_start|>assistant\n"
FINAL = "<|channel|>final<|message|>"


def template(turn, reply):
    """Jinja drops a line break behind a tag, so each is spelled out."""
    whole = "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + reply + "{% endif %}"
    return whole.replace("\n", "{{ '\\n' }}")


def when(condition, then, otherwise=""):
    return f"{{% if {condition} %}}{then}{{% else %}}{otherwise}{{% endif %}}"


def answers(text, otherwise=""):
    return when("m.role == 'assistant'", text, otherwise)


@dataclass
class Family:
    template: str
    tokens: str
    end: str
    off: str
    """What follows the question in a prompt without thinking."""
    on: str | None = None
    closing: str | None = None
    """From a thought that is cut short to its answer."""
    ending: str = ""

    def tokenizer(self, base):
        source = copy.deepcopy(base)
        source.chat_template = self.template
        for token in self.tokens.split():
            source.add_tokens([token], special_tokens=token not in THINK.split())
        return source


def plain(before, behind, end, tokens):
    reply = f"{before}assistant{behind}"
    turn = before + "{{ m.role }}" + behind + TEXT + end
    return Family(template(turn, reply), f"{tokens} {end}", end.strip(), end + reply)


def chatml(thought, reply, off, on, closing):
    turn = CHATML + answers(thought) + TEXT + "<|im_end|>\n"
    head = "<|im_end|>\n" + REPLY
    return Family(template(turn, REPLY + reply), THINK, TURN_END, head + off, head + on, closing)


def gemma_4(thought, reply, off):
    turn = "<|turn>{{ m.role }}\n" + thought + TEXT + "<turn|>\n"
    head, tokens = "<turn|>\n<|turn>assistant\n", "<|turn> <turn|> <|channel> <channel|>"
    source = template(turn, "<|turn>assistant\n" + reply)
    return Family(source, tokens, "<turn|>", head + off, head + "<|channel>thought\n", "\n<channel|>")


def mistral(system, off):
    parts = "{% for p in m.content %}" + when("p.thinking", "[THINK]{{ p.thinking }}[/THINK]", "{{ p.text }}")
    turn = answers(when("m.content is string", TEXT, parts + "{% endfor %}") + "</s>", f"[INST]{TEXT}[/INST]")
    tokens = "[INST] [/INST] [THINK] [/THINK] </s>"
    return Family(system + template(turn, ""), tokens, "</s>", "[/INST]" + off, "[/INST][THINK]", "[/THINK]")


def nemotron(switch, otherwise):
    turn = "<SPECIAL_11>{{ m.role }}\n" + TEXT + answers("\n<SPECIAL_12>") + "\n"
    head = "<SPECIAL_11>assistant\n"
    source = template(turn, head + when(f'"{switch}" in messages[0].content', "<think></think>", otherwise))
    off, on = f"\n{head}<think></think>", f"\n{head}<think>\n"
    return Family(source, "<SPECIAL_11> <SPECIAL_12>", "<SPECIAL_12>", off, on, "\n</think>\n\n", ending="\n")


EMPTY, SHORT = "<think>\n\n</think>\n\n", "<think>\n\n</think>\n"
QWEN = when("loop.last", "<think>\n{{ m.reasoning_content }}\n</think>\n\n")
QWEN_ENDS = (EMPTY, "<think>\n", "\n</think>\n\n")
BY_EFFORT = "{% set effort = reasoning_effort or 'high' %}" + when(
    "effort in ('none', 'high')", "effort: {{ effort }}", "{{ raise_exception('unknown') }}"
)
FAMILIES = {
    "Llama 3": plain("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "<|start_header_id|>"),
    "Llama 4": plain("<|header_start|>", "<|header_end|>\n\n", "<|eot|>", "<|header_start|> <|header_end|>"),
    "Gemma 3": plain("<start_of_turn>", "\n", "<end_of_turn>\n", "<start_of_turn>"),
    "Phi-4": plain("<|im_start|>", "<|im_sep|>", TURN_END, "<|im_sep|>"),
    "Phi-4-mini": plain("<|", "|>", "<|end|>", "<|user|> <|assistant|>"),
    "Granite 4": plain("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n", "<|start_of_role|>"),
    "LFM2 and Falcon-H1": plain("<|im_start|>", "\n", "<|im_end|>\n", ""),
    "texts in parts": Family(
        template("<turn>{% for p in m.content %}{{ p.text }}{% endfor %}<done>", "<turn>"),
        *("<turn> <done>", "<done>", "<done><turn>"),
    ),
    "Qwen3": chatml(QWEN, when("enable_thinking is false", EMPTY), *QWEN_ENDS),
    "Qwen3.5": chatml(QWEN, when("enable_thinking", "<think>\n", EMPTY), *QWEN_ENDS),
    "SmolLM3": chatml("", when("enable_thinking is false", SHORT), SHORT, "<think>\n", "\n</think>\n"),
    "LFM2.5": chatml(when("m.thinking", "<think>{{ m.thinking }}</think>"), "", "", "<think>", "</think>"),
    "Nemotron 3": chatml(
        when("m.reasoning_content", "<think>\n{{ m.reasoning_content }}\n</think>\n", "<think></think>"),
        when("enable_thinking", "<think>\n", "<think></think>"),
        *("<think></think>", "<think>\n", "\n</think>\n"),
    ),
    "Nemotron Nano 2": nemotron("/no_think", "<think>\n"),
    "Nemotron-H": nemotron("{'reasoning': False}", ""),
    "Gemma 4": gemma_4(
        "", when("not enable_thinking", "<|channel>thought\n<channel|>"), "<|channel>thought\n<channel|>"
    ),
    "Gemma 4, small": gemma_4(when("m.reasoning", "<|channel>thought\n{{ m.reasoning }}\n<channel|>"), "", ""),
    "Mistral 3": mistral("", ""),
    "Mistral 3, told to think": mistral("Think between [THINK] and [/THINK].", "[THINK][/THINK]"),
    "Mistral 3, by effort": mistral(BY_EFFORT, ""),
    "GLM-4.5": Family(
        template(
            "<|{{ m.role }}|>\n" + answers("<think>{{ m.reasoning_content }}</think>\n") + TEXT,
            "<|assistant|>" + when("enable_thinking is false", "\n<think></think>"),
        ),
        *(f"<|user|> <|assistant|> {THINK}", "<|user|>"),
        *("<|assistant|>\n<think></think>\n", "<|assistant|>\n<think>", "</think>\n"),
    ),
    "gpt-oss": Family(
        "Effort: {{ reasoning_effort or 'medium' }}"
        + template(
            when("m.thinking", "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>")
            + ("<|start|>{{ m.role }}" + answers(FINAL, "<|message|>") + TEXT)
            + when("loop.last and m.role == 'assistant'", "<|return|>", "<|end|>"),
            "<|start|>assistant",
        ),
        *("<|start|> <|channel|> <|message|> <|end|> <|return|>", "<|return|>"),
        *(f"<|end|><|start|>assistant{FINAL}", "<|end|><|start|>assistant<|channel|>analysis<|message|>"),
        f"<|end|><|start|>assistant{FINAL}",
    ),
}


@pytest.fixture(scope="module")
def base():
    return build_tokenizer()


@pytest.fixture
def chat_of(base):
    return lambda name, **options: ModelChat(FAMILIES[name].tokenizer(base), options, raw=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_begins_and_ends_where_the_model_has_it(base, name):
    family = FAMILIES[name]
    source = family.tokenizer(base)
    chat, end = ModelChat(source, {}, raw=False), source.convert_tokens_to_ids(family.end)
    assert missing_end_tokens([], source, {}) == {end, source.eos_token_id}
    assert chat.answer_ending == family.ending
    for _ in range(6):  # The later ones come from a trace of the template.
        assert chat.render(QUESTION).partition("Who?")[2] == family.off
    if family.on is None:
        assert chat.thought_marks is None
        return
    assert chat.render(QUESTION, thinks=True).partition("Who?")[2] == family.on

    encode, mark = chat.tokenizer.encode, chat.thought_marks.closing
    thought, answer = encode("The sea"), [*encode("No"), end]
    closed_itself = encode(family.closing.partition(mark)[0] + mark)
    for budget, picks in ((50, closed_itself), (50, [end]), (len(thought), [])):
        outcome, fed = play(chat, end, Decoding(thinking=budget), [*thought, *picks, *answer])
        assert (outcome.reasoning, outcome.text, fed) == ("The sea", "No", f"The sea{family.closing}No")

    fitted, _ = ThoughtFitter(chat, 512).fit(Decoding(labels=("The tenant", "No"), thinking=9), 1)
    for label, tokens in zip(fitted.labels, fitted.label_tokens, strict=True):
        assert [*thought, *fitted.thought.closings[0], *tokens] == encode(
            f"The sea{family.closing}{label}{family.ending}"
        )


def test_an_effort_is_a_switch_only_where_the_template_has_no_other_use_for_it(chat_of):
    def efforts(name, **options):
        chat = chat_of(name, **options)
        return [chat.render(QUESTION, thinks=thinks).split()[1][:3] for thinks in (False, True)]

    assert efforts("Mistral 3, by effort") == ["non", "hig"]
    assert efforts("Mistral 3, by effort", reasoning_effort="none") == ["non", "non"]
    assert efforts("gpt-oss") == ["med", "med"]
    assert efforts("gpt-oss", reasoning_effort="low") == ["low", "low"]


def test_a_switch_that_a_row_spells_leaves_one_thought(chat_of):
    chat, spelled = chat_of("Nemotron Nano 2"), turns(("user", "Who? /no_think"))
    assert chat.render(spelled).endswith("assistant\n<think></think>")
    assert chat.render(spelled, thinks=True).endswith("assistant\n<think>\n")


def test_a_begun_answer_is_not_left_inside_a_thought(base, chat_of):
    begun = [*QUESTION, *turns(("assistant", "It is"))]
    assert chat_of("gpt-oss").render(begun).endswith(f"assistant{FINAL}It is")
    source = copy.deepcopy(base)
    source.chat_template = template(CHATML + answers(when("loop.last", "<think>\n")) + TEXT, REPLY + "<think>\n")
    assert ModelChat(source, {}, raw=False).render(begun).endswith(f"{REPLY}{EMPTY}It is")


def test_a_label_is_scored_with_the_line_break_that_ends_it(base, make_job, run, tmp_path):
    family = FAMILIES["Nemotron Nano 2"]
    source = family.tokenizer(base)
    end = source.convert_tokens_to_ids(family.end)
    folder = save_model(tmp_path / "model", tokenizer=source, eos_token_id=end)
    result = run(make_job({"prompt": ["Who?"], "labels": [["yes", "no"]]}, model=folder)).results
    prompt = f"<SPECIAL_11>user\nWho?{family.off}"
    start, tokens = len(source.encode(prompt)), [*source.encode(f"{prompt}{result['output'][0]}\n"), end]
    with torch.no_grad():
        logprobs = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    expected = sum(logprobs[at - 1, tokens[at]] for at in range(start, len(tokens))).exp()
    assert result["output_probability"][0] == pytest.approx(float(expected), rel=1e-3, abs=0)


def test_a_job_thinks_and_answers_in_channels(base, make_job, run, tmp_path):
    source = FAMILIES["gpt-oss"].tokenizer(base)
    model = save_model(tmp_path / "model", tokenizer=source)
    tasks = {
        "label": {"prompt": "{{ text }}", "labels": ["rent", "refund"], "thinking": 3},
        "json": {"prompt": "{{ text }}", "schema": {"const": 1}, "thinking": 3},
        "quick": {"prompt": "{{ text }}", "labels": ["rent", "refund"]},
    }
    ledger = run(make_job({"text": ["Who?"]}, model=model, tasks=tasks)).ledger
    assert set(ledger["status"]) == {"ok"} and set(ledger["text"]) <= {"rent", "refund", "1"}
    assert ledger["reasoning"].count() == 2 and not ledger["reasoning"].str.contains("final").any()
