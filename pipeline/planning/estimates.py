"""What a row's waiting tasks are likely to ask, and whether its KV is worth holding for them."""

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.planning.row_state import Move, Waiting
from prefixflow.pipeline.prompts.encoding import shared_length
from prefixflow.pipeline.tasks.task import Ask, with_stand_ins
from prefixflow.pipeline.run.checked_job import Workload


class Outlook:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._openings = {task: task.opening(workload.chat) for task in workload.tasks if task.references}

    def of(self, moves: list[Move]) -> tuple[list[Move], int]:
        """The moves with their estimates, and the KV slots that the largest follow-up takes: 0 if none would share."""
        window, needed = self._workload.window, self._workload.needed
        asks = (ask for task, _, own in moves if task.name in needed for ask in own if isinstance(ask, Ask))
        first = next((ask for ask in asks if ask.stage == "answer"), None)
        previous, hold, estimated = first.text if first else "", 0, []
        for move in moves:
            if not (isinstance(move.asks[0], Waiting) and (likely := self._likely(move))):
                estimated.append(move)
                continue
            opening, tokens = self._openings[move.task], 0
            for ask in likely:
                shared = max(shared_length(opening, ask.text), shared_length(previous, ask.text))
                previous, tokens = ask.text, tokens + window.chat.tokenizer.count(ask.text[shared:])
            estimated.append(move._replace(asks=[Waiting(likely[0], len(likely), tokens)]))
            if first and likely[0].stage == "answer" and shared_length(first.text, likely[0].text) > len(opening):
                hold = max(
                    hold, tokens + window.answer_tokens(first.decoding) + window.answer_tokens(likely[0].decoding)
                )
        return estimated, 0 if self._workload.options.cache == "off" else hold

    def _likely(self, move: Move) -> list[Ask]:
        try:
            return list(next(move.task.program(with_stand_ins(move.row, move.task), self._workload.window))())
        except RowError:  # The true answers may do better.
            return []
