"""Plans every round of random jobs, with random notes in place of a model's."""

import json
import random

import pytest

from prefixflow.pipeline import Job
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.records import Answer, Request
from prefixflow.pipeline.run.checked_job import check_job, models_of
from tests.pipeline.tasks.fitting.texts import PIECES, assert_covers, chat, text_of
from tests.tiny import TURN_START, build_tokenizer, save_model

STRATEGIES = {
    "auto": {"long_documents": "map_reduce"},
    "placed notes": {"long_documents": "map_reduce", "reduce_prompt": "Notes:{{ notes }}{{ prompt }}"},
    "best": {"long_documents": "map_reduce", "reduce": "best"},
    "retrieve": {"long_documents": "retrieve"},
    "truncate": {"long_documents": "truncate"},
}


@pytest.fixture(scope="module", params=["byte_level", "metaspace"])
def folder(request, tmp_path_factory):
    tokenizer = build_tokenizer(request.param, adds_start_token=True)
    return save_model(tmp_path_factory.mktemp("model") / request.param, tokenizer=tokenizer, window=1024)


def plan_rounds(job, write, **options):
    checked, history, rounds = check_job(job, Options(**options)), [], []
    [builder] = checked.builders(models_of(backends := checked.backends()))
    while not rounds or any(request.stage != "answer" for request in rounds[-1]):
        assert len(rounds) < 16
        rounds.append([record for batch in builder.encoder.batches(builder.drafts(history)) for record in batch])
        assert [record.error for record in rounds[-1] if not isinstance(record, Request)] == []
        history.append([Answer(*request.origin(), text=write(request)) for request in rounds[-1]])
    return rounds, next(iter(backends.values())).checkpoint.tokenizer


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", PIECES)
def test_spans_cover_the_text_and_every_request_fits(folder, strategy, kind):
    draw = random.Random(f"{folder.name} {strategy} {kind}")
    window, overlap, raw = draw.randint(300, 600), draw.choice([0, 7, 20]), draw.random() < 0.4
    text = text_of(kind, 1500 if kind in ("spaces", "chinese") else 700, window)
    job = Job(
        model=folder,
        input={"text": [text] * 2, "question": ["Is the river cold?", "Is the old mill under the bridge, or not?"]},
        document="text",
        max_context=window,
        max_tokens=draw.randint(1, 30),
        chunk_tokens=draw.choice([None, None, 90]),
        chunk_overlap=overlap,
        truncate_keep=draw.choice(["both", "head", "tail"]),
        retrieve_order=draw.choice(["ends", "document"]),
        layout=draw.choice(["task_first", "document_first"]),
        tasks={"free": "{{ question }}", "label": {"prompt": "Cold?", "labels": ["yes", "不"]}},
        **STRATEGIES[strategy],
    )

    def write(request):
        return text[request.chunk_start or 0 :][: draw.choice([0, 5, 40, 400])]

    rounds, tokenizer = plan_rounds(job, write, raw=raw)

    turn_start = tokenizer.convert_tokens_to_ids(TURN_START)
    for request in (request for requests in rounds for request in requests):
        assert len(request.tokens()) + request.max_tokens <= window
        assert request.tokens().tolist().count(turn_start) <= (0 if raw else 3)
    if job.long_documents != "map_reduce":
        assert [request.truncated_tokens > 0 for request in rounds[0]] == [True] * 4
        return
    for index, requests in enumerate(rounds):
        spans = {}
        for request in requests:
            if request.stage != "answer":
                spans.setdefault((request.row, request.task), []).append((request.chunk_start, request.chunk_end))
        for own in spans.values():
            assert_covers(own, text, overlaps=overlap > 0)
        assert index or (len(spans), len(set(map(tuple, spans.values())))) == (4, 1)


def test_a_raw_job_s_spans_and_notes_treat_control_tokens_as_text(folder):
    text = text_of("control tokens", 300)
    job = Job(model=folder, input={"text": [text]}, document="text", tasks={"a": "Why?"}, **STRATEGIES["placed notes"])
    (maps, [answer]), tokenizer = plan_rounds(job, lambda request: TURN_START, raw=True)
    assert_covers([(request.chunk_start, request.chunk_end) for request in maps], text)
    assert tokenizer.convert_tokens_to_ids(TURN_START) not in answer.tokens()


def test_neighboring_chunks_fit_with_the_white_space_between_them(folder):
    keys = {"document": "text", "long_documents": "retrieve", "retrieve_order": "document", "chunk_tokens": 100}
    job = Job(model=folder, input={"text": [("a" + "\t" * 90) * 60]}, tasks={"a": "Why?"}, max_tokens=4, **keys)
    [[answer]], _ = plan_rounds(job, lambda request: "")
    assert len(answer.tokens()) + 4 <= 1024


@pytest.mark.parametrize("strategy", ["auto", "retrieve", "truncate"])
@pytest.mark.parametrize("policy", ["recent", "summarize"])
def test_a_long_document_and_a_long_conversation_fit_together(folder, strategy, policy):
    text = text_of("prose", 900)
    job = Job(
        model=folder,
        input={"text": [text] * 3, "turns": [json.dumps(chat(turns)) for turns in (0, 5, 30)]},
        document="text",
        messages="turns",
        long_conversations=policy,
        max_context=600,
        max_tokens=20,
        tasks={"short": "Why?", "long": "Is the old mill under the bridge, or is it in the sea?"},
        **STRATEGIES[strategy],
    )
    rounds, tokenizer = plan_rounds(job, lambda request: text_of("prose", 60))
    answers = [request for requests in rounds for request in requests if request.stage == "answer"]
    assert len(answers) == 6
    assert all(len(request.tokens()) + 20 <= 600 for request in answers)
    if strategy == "truncate":
        heads = {tokenizer.decode(request.tokens()).split("user\n")[1].split("[...]")[0] for request in answers}
        assert len(heads) == 1
        assert len(tokenizer.encode(heads.pop())) > 600 // 4 - 20
