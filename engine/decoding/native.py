"""Picks tokens on a CPU with `native/pick.c`."""

import ctypes
import logging

import numpy as np
import torch
from torch import Tensor

from prefixflow.engine.decoding.choices import GREEDY_CHOICE, GROUP, Choices, Picker
from prefixflow.engine.decoding.picking import pick
from prefixflow.engine.native.layers import floats
from prefixflow.engine.native.library import kernels

logger = logging.getLogger(__name__)


class _Picking(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "choices", "histories", "masks")),
        *((name, ctypes.c_void_p) for name in ("scratch", "picks", "normalizers")),
        *((name, ctypes.c_int64) for name in ("rows", "stride", "vocabulary", "mask_words", "scratch_stride")),
    )


def pick_natively(logits: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
    (rows, vocabulary), threads = logits.shape, torch.get_num_threads()
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    masks = np.ascontiguousarray(choices.masks, np.int32)
    scratch = floats(threads, 2 * GROUP * -(-vocabulary // GROUP))
    picks, normalizers = np.empty(rows, np.int64), np.zeros(rows, np.float32)
    call = _Picking(
        *(logits.data_ptr(), choices.table.ctypes.data, choices.histories.data_ptr(), masks.ctypes.data),
        *(scratch.data_ptr(), picks.ctypes.data, normalizers.ctypes.data),
        *(rows, logits.stride(0), vocabulary, masks.shape[1], scratch.stride(0)),
    )
    kernels().pick(ctypes.byref(call), threads)
    return torch.from_numpy(picks), torch.from_numpy(normalizers)


def checked_native_picker() -> Picker:
    """The kernel if it agrees with its twin on a row of each kind, or else the twin."""
    draws, rows, vocabulary = np.random.default_rng(0), 8, 3 * GROUP + 5
    table = GREEDY_CHOICE.repeat(rows)
    table["temperature"][2:], table["top_p"][4:], table["top_k"][3::3], table["is_scored"] = 0.8, 0.7, 40, 1
    table["history"][1::2], table["repetition"], table["frequency"], table["mask"][1::3] = 0, 1.5, 0.5, 0
    table["draw"] = draws.integers(2**63, size=rows)
    histories = torch.from_numpy(draws.integers(4, size=(1, vocabulary), dtype=np.int16))
    choices = Choices(table, histories, draws.integers(2**31, size=(1, vocabulary // 32), dtype=np.int32))
    logits = torch.from_numpy(2 * draws.standard_normal((rows, vocabulary), np.float32))
    (tokens, normalizers), expected = pick_natively(logits, choices), pick(logits, choices)
    if tokens.equal(expected[0]) and normalizers.allclose(expected[1]):
        return pick_natively
    logger.warning("The CPU kernel for sampling differs from PyTorch. Going on without it, which is slower.")
    return pick
