"""What the terminal says by default: the verdict, the causes, the next step, what to ship and where the report is."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmdeploy_parity.report import wording
from mmdeploy_parity.report.advice import after_repair, next_step
from mmdeploy_parity.report.headlines import lies_in_program, repair_headline, stage_headline, subject
from mmdeploy_parity.report.text import percent
from mmdeploy_parity.results.base import Verdict
from mmdeploy_parity.results.explanation import PROGRAM_CODE, SCRIPT_ENDING, Attachment, Finding
from mmdeploy_parity.results.report import RepairResult, Report, StageResult

Rows = list[tuple[str, str]]
Table = list[Sequence[str]]

_MOST_CAUSES = 6
_MOST_NOTES = 2
_PLACE_WIDTH = 60
# A sentence of ``not_checked`` names its subject first, and gives the reason after one of these.
_END_OF_SUBJECT = re.compile(r': |\. |, which ')


@dataclass
class Block:
    """A verdict with its headline, and what is printed beneath it.

    Attributes:
        table: Its first row is the heading.
        texts: Attachments that are printed as they are, such as code.
    """

    verdict: Verdict
    headline: str
    table: Table = field(default_factory=list)
    rows: Rows = field(default_factory=list)
    texts: list[Attachment] = field(default_factory=list)


def short_answer(report: Report, page: Path) -> list[Block]:
    """Return the blocks to print. The last one has the verdict of the exit code."""
    stages, listed = _stages_to_show(report), set[tuple[str, str]]()
    blocks: list[Block] = []
    for stage in stages:
        causes = [cause for cause in stage.causes if (cause.id, cause.status) not in listed]
        if blocks and _is_superseded(stage, report) and not causes:
            continue
        listed.update((cause.id, cause.status) for cause in causes)
        blocks.append(Block(stage.verdict, stage_headline(stage), _cause_table(causes), _loose_ends(stage)))
    repair = report.repair
    if repair and (repair.stages or repair.verdict != 'pass'):
        blocks.append(_repair_block(repair))
    if not blocks or (report.final_verdict not in {block.verdict for block in blocks}):
        blocks.append(Block(report.final_verdict, report.error or 'The run has not finished.'))
    last = blocks[-1]
    last.rows += _closing_rows(report, stages, page)
    last.texts += [*_program_code(report), *_script_ending(report)]
    return blocks


def _stages_to_show(report: Report) -> list[StageResult]:
    """Show what did not pass. If all did, an export that a later model was made from needs no line."""
    if open_stages := [stage for stage in report.stages if stage.verdict != 'pass']:
        return open_stages
    has_later_model = any(stage.after != 'torch2onnx' and stage.model_files for stage in report.stages)
    return [stage for stage in report.stages if not (has_later_model and stage.after == 'torch2onnx')]


def _is_superseded(stage: StageResult, report: Report) -> bool:
    """Whether the repair has checked its own model in that stage's place."""
    rechecked = report.repair.stages if report.repair else []
    return any((other.after, other.runtime) == (stage.after, stage.runtime) for other in rechecked)


def _cause_table(causes: Sequence[Finding]) -> Table:
    if not causes:
        return []
    table: Table = [('Cause', 'Harms', 'What happens')]
    for cause in causes[:_MOST_CAUSES]:
        status = '' if cause.status == 'proven' else f' ({cause.status})'
        place = textwrap.shorten(cause.where, _PLACE_WIDTH, placeholder=' ...')
        happens = cause.summary or cause.description.rstrip('.')
        table.append((f'{cause.id}{status}', '' if cause.loss is None else percent(cause.loss), f'{happens}: {place}'))
    if more := causes[_MOST_CAUSES:]:
        table.append((f'and {len(more)} more', '', 'See the report'))
    return table


def _loose_ends(stage: StageResult) -> Rows:
    """Where no cause accounts for a gap, what is known of it is all that the user has to go on."""
    if not (stage.unexplained or stage.error):
        return []
    notes = wording.other_notes(stage)
    return [('Departs in', step) for step in wording.blame(stage)] + [('Note', note) for note in notes[-_MOST_NOTES:]]


def _repair_block(repair: RepairResult) -> Block:
    block = Block(repair.verdict, repair_headline(repair), wording.build_table(repair))
    if latency := wording.shipped_latency(repair):
        block.headline += f' It takes {latency[1] / latency[0]:.1f} times as long.'
    if repair.choice:
        block.rows.append(('Chosen', repair.choice))
    if repair.applied and (repair.remaining or repair.verdict != 'pass'):
        block.rows.append(('Repaired', ', '.join(repair.applied)))
    block.rows += [('Remains', f'{cause}: {repair.reasons.get(cause, "")}') for cause in repair.remaining]
    return block


def _closing_rows(report: Report, shown: Sequence[StageResult], page: Path) -> Rows:
    rows = [('Next', advice) for advice in _next_steps(report)]
    if report.final_verdict == 'pass':
        rows += _what_to_ship(report)
    elif passed := [subject(stage) for stage in report.stages if stage.verdict == 'pass' and stage not in shown]:
        rows.append(('Passed', ', '.join(passed)))
    files = (item for item in _attachments(report) if item.path and not item.is_script)
    rows += [(item.title, _near(page.parent / str(item.path))) for item in files]
    if report.pending:
        rows.append(('Not run', f'the stages after {", ".join(report.pending)}'))
    return [*rows, *wording.assumed_facts(report), *_not_checked(report), ('Report', _near(page))]


def _not_checked(report: Report) -> Rows:
    """Name, without the reasons, what the last verdict says nothing about."""
    final = report.repair or (report.stages[-1] if report.stages else None)
    if not (final and final.not_checked):
        return []
    subjects = [_END_OF_SUBJECT.split(sentence)[0].rstrip('.') for sentence in final.not_checked]
    return [('Not checked', f'{". ".join(dict.fromkeys(subjects))}.')]


def _next_steps(report: Report) -> list[str]:
    """The first stage with a gap hands it on to the later ones, so it is the one to mend first."""
    repair = report.repair
    if repair and (advice := after_repair(repair)):
        return [advice]
    if repair and repair.changes_model and repair.verdict == 'pass' and _program_code(report):
        return ['Your program must change too. Feed the model as the code below does.']
    if repair and (repair.stages or repair.verdict != 'fail'):
        return []
    return _steps_of_stages(report.stages, may_fix=repair is None)


def _steps_of_stages(stages: Sequence[StageResult], *, may_fix: bool) -> list[str]:
    """A fault that lies in the user's program is mended apart from the model, so it has a step of its own."""
    steps: list[str] = []
    for stage in stages:
        step = next_step(stage, stages, may_fix=may_fix)
        if step and (not steps or lies_in_program(stage)):
            steps.append(step)
    return steps


def _what_to_ship(report: Report) -> Rows:
    repair = report.repair if report.repair and report.repair.stages else None
    files = repair.model_files if repair else [file for stage in report.stages[::-1] for file in stage.model_files]
    if not files or (repair and not repair.changes_model):
        return []
    scripts = [_near(Path(str(item.path))) for item in _attachments(report) if item.is_script]
    rows = [('Ship', ', called as in '.join([_near(Path(files[0])), *scripts[:1]]))]
    return [*rows, *_about_the_repaired_model(repair)] if repair else rows


def _about_the_repaired_model(repair: RepairResult) -> Rows:
    rows = []
    if any(build.chosen and not build.same_outputs for build in repair.builds):
        rows.append(('Outputs', 'They have changed. The report has the code that reads them.'))
    sources = [repair.convert_script or repair.rknn_settings, repair.deploy_cfg, repair.model_cfg]
    if made_from := [Path(file).name for file in sources if file]:
        rows.append(('Made from', f'{", ".join(made_from)} in the same folder'))
    return rows


def _attachments(report: Report) -> list[Attachment]:
    """Those of the model that the exit code is about."""
    if report.repair and report.repair.stages:
        return report.repair.attachments
    return [item for stage in report.stages for item in stage.attachments]


def _program_code(report: Report) -> list[Attachment]:
    if not any(cause.in_program for stage in report.stages for cause in stage.causes_with('proven')):
        return []
    by_title = {item.title: item for item in _attachments(report)}
    return [by_title[title] for title in PROGRAM_CODE if title in by_title][:1]


def _script_ending(report: Report) -> list[Attachment]:
    return [item for stage in report.stages for item in stage.attachments if item.title == SCRIPT_ENDING]


def _near(path: Path) -> str:
    """Return a path as the user would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
