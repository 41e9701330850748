"""A value that changes early in the prompt, ahead of text that could have been shared."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import regex

from prefixflow.pipeline.advice.sample import Conversation, Finding, Sample, tree_size
from prefixflow.pipeline.prompts.encoding import shared_length
from prefixflow.pipeline.tasks.fitting.chunks import SENTENCE_END
from prefixflow.pipeline.tasks.task import RowTask

_SENTENCES_TRIED = 4
_STAMP = regex.compile(r".{0,24}\d")
"""A time or an id, as opposed to a question."""
_FIXED_TEXT, _FIXED_AFTER_STAMP = 100, 8
"""The characters from which text counts as fixed, though a document follows. Behind a question, fewer are a caption."""
_LINE_END, _PARAGRAPH_END = regex.compile(r"\n+"), regex.compile(r"\n\s*\n")


def ordering_findings(sample: Sample) -> Iterator[Finding]:
    """For each task, move what follows the prompts' common beginning to their end, and see what that shares."""
    by_place: dict[tuple[str, str], dict[int, Conversation]] = {}
    for task in {task.name: task for task in sample.builder.drafter.tasks}.values():
        members = [i for i, (name, _) in enumerate(sample.origins) if name == task.name and not sample.prompts[i].span]
        if len(members) > 1 and (found := _best_move(sample, task, members)):
            by_place.setdefault(found[:2], {}).update(found[2])
    for (code, place), moved in by_place.items():
        if saved := sample.saving(sample.with_changes(moved), len(moved)):
            if code == "variable_before_static":
                cause = "a value that changes from row to row comes before text that every row has."
                fix = "Move it, with its sentence or line, to the end of the prompt, or put the fixed text ahead of it."
            else:
                cause = "a value that differs in most rows comes before one that many rows share."
                fix = "Put the shared text first, and this at the end of the prompt."
            yield Finding(code, place, cause, fix, saved)


def _best_move(sample: Sample, task: RowTask, members: list[int]) -> tuple[str, str, dict[int, Conversation]] | None:
    conversations = [sample.prompts[index].messages for index in members]
    turns = zip(*conversations, strict=False)
    turn = next((index for index, same in enumerate(turns) if len({m["content"] for m in same}) > 1), None)
    if turn is None:
        return None
    contents = [messages[turn]["content"] for messages in conversations]
    fork = _common_length(contents)
    start = max((end.end() for end in SENTENCE_END.finditer(contents[0], 0, fork)), default=0)
    fixed_end = _common_length([content[fork:][::-1] for content in contents])
    cuts = [_end(SENTENCE_END, fork, count) for count in range(_SENTENCES_TRIED)]
    cuts += [_end(_LINE_END, fork), _end(_PARAGRAPH_END, fork)]
    cuts.append(lambda content: _end(SENTENCE_END, len(content) - fixed_end - 1)(content))

    moves = ([_moved(m, turn, start, cut(m[turn]["content"])) for m in conversations] for cut in cuts)
    moved = min(moves, key=lambda moved: tree_size(_flat(moved)))
    before, after = _flat(conversations), _flat(moved)
    if (saved := tree_size(before) - tree_size(after)) <= 0:
        return None
    fixed = _common_length(after) - _common_length(before) + fork - start
    is_stamp = all(_STAMP.match(content, fork) for content in contents)
    is_static = fixed >= (_FIXED_AFTER_STAMP if is_stamp else _FIXED_TEXT) or fixed * (len(members) - 1) >= saved / 2

    column = sample.column_at(members, turn, fork)
    job = sample.job
    if column and column == job.document and job.chosen_layout == "document_first":
        return None  # Whether the tasks' text should come first is a question of the layout.
    role = conversations[0][turn]["role"]
    place = task.places[column] if column else f"task '{task.name}', message {turn} ({role}), character {fork}"
    code = "variable_before_static" if is_static else "question_before_document"
    return code, place, dict(zip(members, moved, strict=True))


def _end(pattern: regex.Pattern[str], after: int, skipped: int = 0) -> Callable[[str], int]:
    def find(content: str) -> int:
        found = next(islice(pattern.finditer(content, max(0, after)), skipped, None), None)
        return found.end() if found else len(content)

    return find


def _moved(messages: Conversation, turn: int, start: int, end: int) -> Conversation:
    changed, content = [dict(message) for message in messages], messages[turn]["content"]
    changed[turn]["content"] = content[:start] + content[end:].lstrip("\n" if start else None)
    changed[-1]["content"] = f"{changed[-1]['content']}\n{content[start:end].strip()}".lstrip("\n")
    return changed


def _flat(conversations: Sequence[Conversation]) -> list[str]:
    return ["\0".join(message["content"] for message in messages) for messages in conversations]


def _common_length(texts: list[str]) -> int:
    return shared_length(min(texts), max(texts))
