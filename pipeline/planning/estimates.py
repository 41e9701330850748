"""What a row's waiting tasks are likely to ask, and whether its KV is worth holding for them."""

from collections.abc import Mapping

from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.planning.row_state import Move, Waiting
from prefixflow.pipeline.prompts.encoding import shared_length
from prefixflow.pipeline.tasks.fitting.window import Window
from prefixflow.pipeline.tasks.graph import TaskGraph
from prefixflow.pipeline.tasks.prompt import Prompt
from prefixflow.pipeline.tasks.task import with_stand_ins


class FollowUpEstimator:
    def __init__(self, tasks: TaskGraph, windows: Mapping[str, Window], own: Window) -> None:
        self._needed, self._windows, self._own = tasks.needed, windows, own
        may_wait = [task for task in tasks if task.references or task.escalates or windows[task.name] is not own]
        self._openings = {task: task.opening(windows[task.name].chat) for task in may_wait}

    def of(self, moves: list[Move]) -> tuple[list[Move], int]:
        """The moves with their estimates, and the KV slots that the largest follow-up takes: 0 if none would share."""
        needed = (prompt for task, _, own in moves if task.name in self._needed for prompt in own)
        first = next((prompt for prompt in needed if isinstance(prompt, Prompt) and prompt.stage == "answer"), None)
        previous, hold, estimated = first.text if first else "", 0, []
        for move in moves:
            if not (isinstance(move.prompts[0], Waiting) and (likely := self._likely(move))):
                estimated.append(move)
                continue
            window, opening, tokens = self._windows[move.task.name], self._openings[move.task], 0
            inherited = shared_length(previous, likely[0].text) - shared_length(opening, previous)
            inherits = max(0, inherited) / len(previous) if first and previous is first.text else 0
            for prompt in likely:
                shared = max(shared_length(opening, prompt.text), shared_length(previous, prompt.text))
                previous, tokens = prompt.text, tokens + window.chat.tokenizer.count(prompt.text[shared:])
            estimated.append(move._replace(prompts=[Waiting(likely[0], len(likely), tokens, inherits)]))
            can_follow = window is self._own and likely[0].stage == "answer"
            if first and can_follow and shared_length(first.text, likely[0].text) > len(opening):
                hold = max(hold, tokens + sum(window.answer_tokens(each.decoding) for each in (first, likely[0])))
        return estimated, hold

    def _likely(self, move: Move) -> list[Prompt]:
        try:
            return list(next(move.task.program(with_stand_ins(move.row, move.task), self._windows[move.task.name]))())
        except RowError:  # The true answers may do better.
            return []
