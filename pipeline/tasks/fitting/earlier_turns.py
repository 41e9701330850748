"""Divides the window between a row's earlier turns and its document."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.fitting.conversations import fit_conversation
from prefixflow.pipeline.tasks.fitting.documents import DocumentFitter
from prefixflow.pipeline.tasks.fitting.window import JOIN_TOKENS
from prefixflow.pipeline.tasks.prompt import Prompts


def fit_earlier_turns(fitter: DocumentFitter, policy: str) -> Generator[Prompts, list[Answer], DocumentFitter]:
    """The fitter, with only the turns that fit. `policy` is the job's `long_conversations`."""
    parts = fitter.parts
    without: dict[str, Any] = dict.fromkeys(_cuttable(fitter), "")
    fitted = yield from fit_conversation(
        parts.earlier,
        lambda turns: fitter.final(replace(parts, earlier=turns, **without)),
        policy,
        fitter.window,
        keep_last=False,
        reserved=reserved_tokens(fitter),
    )
    return replace(
        fitter,
        parts=replace(parts, earlier=fitted.messages),
        final=lambda parts: fitted.mark(fitter.final(parts)),
        note=lambda decoding, parts: fitted.mark_note(fitter.note(decoding, parts)),
    )


def reserved_tokens(fitter: DocumentFitter) -> int:
    """A document or context that can be cut keeps up to half of the window, and the turns get the rest."""
    window = fitter.window
    return min(sum(window.count(text) + JOIN_TOKENS for text in _cuttable(fitter).values()), window.size // 2)


def _cuttable(fitter: DocumentFitter) -> dict[str, str]:
    names = {"error": (), "retrieve": ("document", "context")}.get(fitter.settings.long_documents, ("document",))
    return {name: text for name in names if (text := getattr(fitter.parts, name))}
