"""The figures, as text and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from benchmarks.contenders.vllm_peer import MODES
from benchmarks.race import Race, Standing
from prefixflow.engine.measure.ceiling import Ceiling

_LINE = "{:<14}{:>9}{:>17}{:>11}{:>8}{:>9}{:>14}  {}"
_LEGEND = """\
seconds: the median, without loading or tokenising. computed: prompt tokens run through the model.
ratio: seconds over prefixflow's. ceiling: the time that the needed arithmetic takes at the ceiling, over seconds.
A sample decodes in smaller batches than the whole would, so extrapolation overstates the time of long answers."""


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    """With its dtype."""
    hardware: str
    versions: dict[str, str]
    repeats: int
    ceiling: Ceiling
    races: list[Race]

    def as_text(self) -> str:
        lines = [
            f"Model     {self.model}, greedy",
            f"Hardware  {self.hardware}",
            f"Software  {', '.join(f'{name} {version}' for name, version in self.versions.items())}",
            f"Ceiling   {self.ceiling.flops_per_second / 1e9:,.0f} GFLOP/s ({self.ceiling.kernel})",
            f"Rounds    {self.repeats}",
        ]
        for race in self.races:
            lines += ["", *self._race_lines(race)]
        return "\n".join([*lines, "", _LEGEND])

    def as_json(self) -> str:
        races = [
            asdict(race)
            | {
                "standings": [asdict(s) | {"share_of_ceiling": self._floor(race) / s.seconds} for s in race.standings],
                "ratio_to_best_vllm": best.ratio if (best := _best_vllm(race)) else None,
            }
            for race in self.races
        ]
        return json.dumps(asdict(self) | {"ceiling": self.ceiling._asdict(), "races": races}, indent=2)

    def _floor(self, race: Race) -> float:
        """The seconds that the needed arithmetic takes at the ceiling."""
        return race.flops / self.ceiling.flops_per_second

    def _race_lines(self, race: Race) -> Iterator[str]:
        yield (
            f"{race.workload}: {race.rows:,} rows, {race.prompt_tokens:,} prompt tokens, {race.tree_tokens:,} in their "
            f"tree, {race.answer_tokens:,} answered; {self._floor(race):,.2f} s at the ceiling"
        )
        yield _LINE.format("", "seconds", "range", "computed", "ratio", "ceiling", "same answers", "").rstrip()
        for standing in race.standings:
            times = standing.timed_seconds
            yield _LINE.format(
                standing.contender,
                f"{standing.seconds:,.2f}",
                "" if standing.extrapolated or len(times) == 1 else f"{min(times):,.2f}-{max(times):,.2f}",
                f"{standing.computed_tokens:,}",
                f"{standing.ratio:,.2f}",
                f"{self._floor(race) / standing.seconds:.1%}",
                f"{standing.same_answers:.1%}",
                f"extrapolated from {standing.timed_rows:,} of the rows" if standing.extrapolated else "",
            ).rstrip()
        if best := _best_vllm(race):
            yield f"prefixflow ran at {best.ratio:.2f} times the speed of {best.contender}, the best vLLM mode timed."


def _best_vllm(race: Race) -> Standing | None:
    peers = [standing for standing in race.standings if standing.contender in MODES]
    return min(peers, key=lambda standing: standing.seconds, default=None)
