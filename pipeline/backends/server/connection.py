"""What a server's dispatchers share, and what outlives a round."""

import json
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from prefixflow.pipeline.backends.backend import Work
from prefixflow.pipeline.backends.server.branches import Branches, Pending
from prefixflow.pipeline.backends.server.clients import Response
from prefixflow.pipeline.backends.server.dialect import Body, Reply
from prefixflow.pipeline.backends.server.spending import Spending
from prefixflow.pipeline.backends.server.translator import Translator
from prefixflow.pipeline.backends.server.verdicts import Verdict, is_constraint, refused_field
from prefixflow.pipeline.planning.front_coding import with_shared
from prefixflow.pipeline.planning.shards import add_branch_points
from prefixflow.pipeline.records import Answer, Request

logger = logging.getLogger(__name__)


@dataclass
class Connection:
    attempt: str
    translator: Translator
    branches: Branches
    spending: Spending
    refused: set[tuple[str, str | None]] = field(default_factory=set)
    """Fields of ours that the server does not take, and for a constraint the decoding that it was made from."""
    has_answered: bool = False

    def body(self, pending: Pending) -> tuple[Body, Collection[str]]:
        """With those of its fields that may go if the server refuses them."""
        request = pending.request
        refused = {name for name, decoding in self.refused if decoding in (None, request.decoding)}
        key = list(pending.branch.path())[-1].name if pending.branch else None
        places, constrains = self.branches.breakpoints(pending), not any(map(is_constraint, refused))
        body, optional = self.translator.body(request, places, key, constrains)
        left_out = (refused & set(optional)) | pending.without
        return {name: value for name, value in body.items() if name not in left_out}, set(optional) - left_out

    def reply(self, response: Response) -> Reply | None:
        try:
            return self.translator.dialect.reply(json.loads(response.content)) if response.status == 200 else None
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            return None

    def after_refusal(
        self, pending: Pending, optional: Collection[str], response: Response, found: Verdict
    ) -> Answer | None:
        """The request's error, or None if it is worth sending again without a field of ours."""
        if found is Verdict.TOO_LONG:
            if pending.request.must_end and not (pending.without or self.translator.tiers):
                pending.without = {"max_tokens"}  # Our own limit may be what does not fit. Without it, the window is.
                return None
            return self.error(pending, "too_long", f"the server has no room for it ({response}). Set max_context.")
        if not (name := refused_field(response, optional)):
            return self.error(pending, "server_rejected", f"the server rejects it ({response})")
        if all(name != known for known, _ in self.refused):
            instead = "Answers are only checked here" if is_constraint(name) else "It is left out"
            logger.warning("The server does not take '%s'. %s.", name, instead)
        self.refused.add((name, pending.request.decoding if is_constraint(name) else None))
        return None

    def error(self, pending: Pending, code: str, cause: str) -> Answer:
        request = pending.request
        error = request.blame(f"row {request.row}", cause)
        return Answer(*request.origin(), error_code=code, error=error, attempt=self.attempt, counted_by="server")


def in_order(work: Work) -> Iterator[tuple[Request, int]]:
    """Each request with what it shares with the one before. A shard is read only when its turn comes."""

    def requests() -> Iterator[Request]:
        for shard in work.pending:
            add_branch_points(taken := work.take(shard), work.shards[shard + 1 :])
            yield from taken

    return with_shared(requests())
