"""Choose among the builds that were tried, and say why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mmdeploy_parity.results.loss import harmed_share
from mmdeploy_parity.results.report import BuildOption
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import Trial

# A build that costs this share of plain fp16 saves too little to be worth its loss.
_AS_COSTLY = 0.9
_MOST_LISTED = 4


@dataclass(frozen=True)
class Choice:
    """The builds that are worth having, cheapest first, and the one to ship."""

    trials: Sequence[Trial]
    chosen: Trial
    reason: str


def choose(trials: Sequence[Trial], notes: Sequence[str] = ()) -> Choice:
    """Take the cheapest build that passes and keeps the outputs. Failing that, the one that loses least."""
    fp16 = next(filter(_is_fp16, trials), None)
    by_cost = sorted(trials, key=lambda trial: _AS_COSTLY if trial is fp16 else _cost(trial, fp16))
    passing = [trial for trial in by_cost if trial.judgement.passes]
    unrefuted = sorted(filter(_is_unrefuted, by_cost), key=lambda trial: harmed_share(trial.judgement.summary) or 0)
    nearest = min(by_cost, key=lambda trial: trial.judgement.gap)
    chosen = min(passing or unrefuted or [nearest], key=_is_cut)
    sentences = [_why(chosen, passing), *_open_question(by_cost[: by_cost.index(chosen)]), *notes]
    return Choice(_worth_having(by_cost, chosen), chosen, ' '.join(sentences))


def as_option(trial: Trial) -> BuildOption:
    return BuildOption(
        name=trial.candidate.name,
        verdict=trial.judgement.verdict,
        loss=harmed_share(trial.judgement.summary),
        fp16_layers=None if _is_fp16(trial) else len(trial.edits.fp16),
        fp16_share=trial.candidate.fp16_share,
        traffic_bytes=trial.traffic_bytes,
        size_bytes=trial.file.stat().st_size,
        same_outputs=not _is_cut(trial),
    )


def _is_fp16(trial: Trial) -> bool:
    return not trial.candidate.edited.build.quantises


def _is_unrefuted(trial: Trial) -> bool:
    """fp16 is held to tighter limits, so it can be over them and still be closer than any int8 build."""
    return not trial.judgement.fails and (_is_fp16(trial) or not trial.judgement.leans_to_fail)


def _is_cut(trial: Trial) -> bool:
    return trial.candidate.edited.build.host_tail


def _cost(trial: Trial, fp16: Trial | None) -> float:
    """Return the mean of the arithmetic and the traffic, as shares of plain fp16's. int8 arithmetic costs half."""
    arithmetic = (1 + trial.candidate.fp16_share) / 2
    if not (fp16 and fp16.traffic_bytes and trial.traffic_bytes):
        return arithmetic
    return (arithmetic + trial.traffic_bytes / fp16.traffic_bytes) / 2


def _worth_having(by_cost: Sequence[Trial], chosen: Trial) -> list[Trial]:
    """Beside the chosen build, fp16 and the cut: the cheapest one, and the closest of those that cost less."""
    cheaper = [trial for trial in by_cost[: by_cost.index(chosen)] if not _is_cut(trial)]
    closest = sorted(cheaper, key=lambda trial: trial.judgement.gap)[:1]
    wanted = [chosen, *filter(_is_fp16, by_cost), *filter(_is_cut, by_cost), *closest, *cheaper[:1]]
    wanted += [trial for trial in by_cost if trial.judgement.passes]
    listed = list(dict.fromkeys(wanted))[:_MOST_LISTED]
    return [trial for trial in by_cost if trial in listed]


def _why(chosen: Trial, passing: Sequence[Trial]) -> str:
    if not passing:
        return f'No build passes, and "{chosen.candidate.name}" comes nearest.'
    if _is_cut(chosen):
        return 'Only the cut at the heads passes, so the program on the board must run the rest of the model.'
    if not _is_fp16(chosen):
        return f'"{chosen.candidate.name}" is the cheapest build that passes and keeps the inputs and outputs.'
    if any(trial is not chosen and not _is_cut(trial) for trial in passing):
        return 'Plain fp16 was chosen, since it is as cheap as the int8 build that passes.'
    return 'Plain fp16 was chosen, since no cheaper build with the same outputs passes.'


def _open_question(cheaper: Sequence[Trial]) -> list[str]:
    for trial in cheaper:
        judgement = trial.judgement
        if judgement.lacks_only_samples and not (judgement.leans_to_fail or _is_cut(trial)):
            return [f'The cheaper "{trial.candidate.name}" may pass on more samples: {judgement.reason}']
    return []
