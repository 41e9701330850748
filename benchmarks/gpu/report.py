"""The figures and the targets, as text."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from benchmarks.gpu.estimate import Estimate
from benchmarks.gpu.isolation import Failure
from benchmarks.gpu.kernel import KernelTimes
from benchmarks.gpu.labelling import LABELS, Labelling
from benchmarks.gpu.suite import FULL, LONG_PREFIX, SHORT_PREFIX, Case
from benchmarks.gpu.trials import BASELINE, OURS
from prefixflow.engine.measure.limits import Limits, Need
from prefixflow.engine.measure.llamas import LLAMA_8B

_LINE = "  {:<15}{:>15}{:>15}{:>14}{:>14}  {}"
_KERNEL_LINE = "  {:<28}{:>9}{:>10}{:>8}{:>12}{:>11}"
_LEGEND = """\
A workload is TOKENSxFANOUT for each level of its tree. Each time is one greedy run, without start-up.
ratio: its time over prefixflow's. arithmetic, bandwidth: what the work needs, as a share of the card's measured rate.
Extrapolation charges a measured step for each token not decoded. From fewer rows it gives a range: from one batch
that decodes as fast as the sample did, to one sample after another.
flash: PyTorch's FlashAttention-2, in decode steps. Its prefill is prefixflow's own.
Random weights favor no label, so a search tries more of them than it does on a trained model."""


@dataclass(frozen=True, slots=True)
class Report:
    device: str
    limits: Limits
    versions: dict[str, str]
    needs: dict[Case, Need]
    times: dict[tuple[Case, str], Estimate | Failure] = field(default_factory=dict)
    kernels: dict[Case, KernelTimes | Failure] = field(default_factory=dict)
    labelling: dict[Case, Labelling | Failure] = field(default_factory=dict)

    def as_text(self) -> str:
        flops, bandwidth = self.limits
        lines = [
            f"Device    {self.device}",
            f"Measured  {flops / 1e12:,.1f} TFLOP/s, {bandwidth / 1e12:,.2f} TB/s",
            f"Software  {', '.join(f'{name} {version}' for name, version in self.versions.items())}",
        ]
        for case in self.needs:
            lines += ["", *self._case_lines(case)]
        lines += ["", *self._kernel_lines(), "", *self._labelling_lines()]
        return "\n".join([*lines, "", _LEGEND, "", *self._target_lines()])

    def _case_lines(self, case: Case) -> Iterator[str]:
        yield f"{case.model.name}, {case.shape}, {case.suite.new_tokens} new tokens"
        yield _LINE.format("", "seconds", "ratio", "arithmetic", "bandwidth", "").rstrip()
        ours = self.times.get((case, OURS))
        for name, time in ((name, time) for (timed, name), time in self.times.items() if timed == case):
            if isinstance(time, Failure):
                yield f"  {name:<15}{time.cause}"
                continue
            slow, fast = (self.limits.shares(self.needs[case], seconds) for seconds in (time.most, time.least))
            ratio = _span(time.least / ours.most, time.most / ours.most, ",.2f") if isinstance(ours, Estimate) else ""
            shares = (_span(*pair, ".1%") for pair in zip(slow, fast, strict=True))
            yield _LINE.format(name, _span(time.least, time.most, ",.2f"), ratio, *shares, time.note)

    def _kernel_lines(self) -> Iterator[str]:
        yield "Attention alone, for one layer of one decode step. The shares are the tree kernel's."
        yield _KERNEL_LINE.format("", "tree ms", "flash ms", "ratio", "arithmetic", "bandwidth")
        for case, times in self.kernels.items():
            name = f"{case.model.name}, {case.shape}"
            if isinstance(times, Failure):
                yield f"  {name:<28}{times.cause}"
                continue
            tree, flash, need = times
            shares = (f"{share:.1%}" for share in self.limits.shares(need, tree))
            yield _KERNEL_LINE.format(name, f"{1000 * tree:.3f}", f"{1000 * flash:.3f}", f"{flash / tree:.2f}", *shares)

    def _labelling_lines(self) -> Iterator[str]:
        yield f"Label search among {LABELS} labels. busy: the share of the run in which a kernel or a copy was running."
        for case, run in self.labelling.items():
            name = f"{case.model.name}, {case.shape}"
            if isinstance(run, Failure):
                yield f"  {name:<28}{run.cause}"
                continue
            speed = f"{run.rows / run.seconds:,.0f} rows a second, {run.label_tokens / run.rows:.1f} label tokens a row"
            yield f"  {name:<28}busy {run.busy_share:.1%}, {speed}; {run.ran}"

    def _target_lines(self) -> Iterator[str]:
        short = Case(FULL, LLAMA_8B, SHORT_PREFIX)
        long = replace(short, shape=LONG_PREFIX)
        yield "Targets, on the 8B shape"
        yield _verdict("1.5 times flash per row (extrapolated) at a 1,000-token prefix", self._speed_up(short), 1.5)
        yield _verdict("8 times flash per row (extrapolated) at a 16,000-token prefix", self._speed_up(long), 8)
        yield _verdict("half the card's arithmetic at both of those prefixes", self._lowest_share(short, long), 0.5)
        run = self.labelling.get(replace(short, shape=FULL.labelled))
        busy = run.busy_share if isinstance(run, Labelling) else None
        yield _verdict("the card busy for 90% of a labelling run", busy, 0.9)

    def _speed_up(self, case: Case) -> float | None:
        ours, baseline = self.times.get((case, OURS)), self.times.get((case, BASELINE))
        return baseline.least / ours.most if isinstance(ours, Estimate) and isinstance(baseline, Estimate) else None

    def _lowest_share(self, *cases: Case) -> float | None:
        shares = []
        for case in cases:
            if not isinstance(ours := self.times.get((case, OURS)), Estimate):
                return None
            shares.append(self.limits.shares(self.needs[case], ours.most)[0])
        return min(shares)


def _span(low: float, high: float, spec: str) -> str:
    return "-".join(dict.fromkeys([format(low, spec), format(high, spec)]))


def _verdict(target: str, figure: float | None, needed: float) -> str:
    if figure is None:
        return f"  {target}: not measured"
    return f"  {target}: {'met' if figure >= needed else 'missed'} ({figure:.3f})"
