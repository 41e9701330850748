import numpy as np
import pytest
import torch

from prefixflow.engine import Engine, Request, Sampling
from prefixflow.engine.decoding.constrained import ConstrainedDecoder
from prefixflow.engine.errors import RequestError
from prefixflow.engine.models.plain import PlainRunner
from tests.engine.oracle import drain, own_logprobs

END, PROMPT = 0, [1, 2, 3]
FORM = [[5], [6], [10, 11, 12], [7], [8], [9], [20, 21], [30, 31, 32], [4]]


class FormMatcher:
    """A grammar that lists the choices for each place."""

    def __init__(self, form):
        self._left, self._has_failed = list(form), False

    def forced(self):
        run = next((at for at, choices in enumerate(self._left) if len(choices) != 1), len(self._left))
        return [token for (token,) in self._left[:run]]

    def masks(self, matchers):
        for matcher in matchers:
            matcher._has_failed = not matcher._left[0]
        allowed = [sum(1 << token for token in matcher._left[0] or [END]) for matcher in matchers]
        return np.array(allowed, "<u8").view(np.int32).reshape(-1, 2)

    def accept(self, tokens):
        del self._left[: len(tokens)]

    def withheld(self):
        return ()

    def is_finished(self):
        if self._has_failed:
            raise RequestError("grammar_error", "no way on")
        return not self._left


class JoiningMatcher(FormMatcher):
    """It takes the model's pick at the second place for forbidden, and the first two tokens for token 40."""

    def withheld(self):
        return [END] if len(self._left) == 3 else ()

    def allows(self, token):
        return False

    def joined(self, first, second):
        return 40


def complete(model, *forms, max_tokens=20):
    def decoder(form):
        return ConstrainedDecoder(Sampling(max_tokens=max_tokens), [END], new_matcher=lambda: FormMatcher(form))

    requests = [Request(id, np.int32(PROMPT), decoder(form)) for id, form in enumerate(forms)]
    return drain(Engine(model, kv_memory=2**20, step_tokens=4), requests)


def token_by_token(model, form):
    answer = []
    for choices in form:
        answer.append(choices[own_logprobs(model, PROMPT + answer)[0, choices].argmax()])
    return answer


def test_only_choices_take_a_step(llama):
    (completion,) = complete(llama, FORM)
    assert completion.tokens == [*token_by_token(llama, FORM), END]
    assert (completion.finish_reason, completion.decode_steps, completion.decode_tokens) == ("stop", 2, 7)


@pytest.mark.parametrize("plain", [False, True])
def test_the_model_goes_on_from_a_joined_token_as_if_it_had_written_that(llama, plain):
    form = [[5, 6], [7, 8], range(10, 60), range(10, 60)]
    decoder = ConstrainedDecoder(Sampling(max_tokens=9, logprobs=0), [END], new_matcher=lambda: JoiningMatcher(form))
    request = Request(0, np.int32(PROMPT), decoder)
    run_alone = torch.inference_mode(PlainRunner(llama).run)
    (completion,) = [run_alone(request, 0)] if plain else drain(Engine(llama, kv_memory=2**20), [request])
    assert completion.tokens[2:4] == token_by_token(llama, [[40], *form[2:]])[1:]
    (token, logprob), *_ = completion.rankings[2]
    assert logprob == pytest.approx(own_logprobs(llama, [*PROMPT, 40])[0, token].item(), abs=1e-4)
    assert plain or completion.decode_tokens == 3


@pytest.mark.parametrize("max_tokens", range(1, len(FORM) + 1))
def test_an_answer_is_whole_only_if_it_fits(llama, max_tokens):
    (completion,) = complete(llama, FORM, max_tokens=max_tokens)
    assert completion.tokens == token_by_token(llama, FORM)[:max_tokens]
    assert completion.finish_reason == ("stop" if max_tokens == len(FORM) else "length")


def test_a_failing_grammar_fails_its_request_alone(llama):
    at_once, later, forced = complete(llama, [[]], [[5, 6], []], [[5], [6]])
    assert (at_once.error.code, later.error.code) == ("grammar_error", "grammar_error")
    assert (forced.tokens, forced.decode_tokens) == ([5, 6, END], 0)
