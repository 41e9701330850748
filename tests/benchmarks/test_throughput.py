import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from benchmarks.throughput import main
from prefixflow.engine.measure import ceiling


@pytest.fixture
def command(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Arguments for a tiny random model whose words are the numbers below 32, a quarter of them end tokens."""
    monkeypatch.setattr(ceiling, "SIZES", [(8, 8, 8)])
    monkeypatch.setattr(ceiling, "SECONDS_EACH", 0)
    LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        initializer_range=0.3,
        eos_token_id=list(range(24, 32)),
    ).save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}1 {{ message.content }} {% endfor %}2"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    return ["--model", str(tmp_path), "--random-weights", "--kv-gib", "1", "--json", str(tmp_path / "figures.json")]


def test_every_contender_gives_the_same_answers_from_a_cold_cache(command: list[str], tmp_path: Path) -> None:
    main([*command, "--shape", "12x1,5x2,3x3", "--new-tokens", "6", "--repeats", "2"])

    (race,) = json.loads((tmp_path / "figures.json").read_text())["races"]
    assert (race["tree_tokens"], race["answer_tokens"]) == (40, 36)
    assert [(s["contender"], s["computed_tokens"], s["same_answers"]) for s in race["standings"]] == [
        ("prefixflow", 40, 1),
        ("cache-off", 120, 1),
        ("transformers", 120, 1),
    ]


def test_a_tables_rows_stop_at_their_own_limits_and_at_end_tokens(command: list[str], tmp_path: Path) -> None:
    rows = {
        "prompt": ["3 4 5 6", None, "7"],
        "messages": [None, [{"role": "user", "content": "3 4 9"}], None],
        "max_tokens": [1, 50, None],
    }
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet")

    main([*command, str(tmp_path / "rows.parquet"), "--skip", "cache-off"])

    (race,) = json.loads((tmp_path / "figures.json").read_text())["races"]
    assert (race["prompt_tokens"], race["tree_tokens"]) == (14, 10)
    assert race["answer_tokens"] < 50
    assert [(s["contender"], s["same_answers"]) for s in race["standings"]] == [("prefixflow", 1), ("transformers", 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.parquet"], "cannot read missing.parquet"),
        (["--shape", "300x1"], "the window is 256"),
        (["--shape", "4x1", "--vllm", "missing/python"], "cannot start missing/python"),
        (["--shape", "4x1", "--vllm", "false"], "vllm-eager ended with status 1"),
    ],
)
def test_what_cannot_be_timed_ends_with_its_cause(command: list[str], arguments: list[str], message: str) -> None:
    with pytest.raises(SystemExit, match=message):
        main([*command, *arguments])
