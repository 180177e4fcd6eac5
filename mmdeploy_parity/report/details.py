"""What the terminal says under ``--verbose``: every stage, with all its figures, evidence and notes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mmdeploy_parity.report import wording
from mmdeploy_parity.report.advice import next_step
from mmdeploy_parity.report.answer import Block, Rows
from mmdeploy_parity.report.headlines import repair_title, run_headline, stage_title
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import RepairResult, Report, StageResult


def full_answer(report: Report, page: Path) -> list[Block]:
    repair = report.repair
    superseded = {item.title for item in repair.attachments} if repair else set()
    blocks = []
    for stage in report.stages:
        block = Block(
            stage.verdict,
            stage_title(stage),
            rows=_stage_rows(stage, None if repair else next_step(stage, report.stages)),
        )
        blocks.append(_with_attachments(block, [item for item in stage.attachments if item.title not in superseded]))
    if repair:
        block = Block(repair.verdict, repair_title(repair), wording.build_table(repair), _repair_rows(repair))
        blocks.append(_with_attachments(block, repair.attachments))
    closing = [('Not run', f'the stages after {", ".join(report.pending)}')] if report.pending else []
    closing += wording.assumed_facts(report)
    scope = ''.join(dict.fromkeys(f' {stage.scope}' for stage in report.stages if stage.scope))
    return [
        *blocks,
        Block(report.final_verdict, f'{run_headline(report)}.{scope}', rows=[*closing, ('Report', str(page))]),
    ]


def _stage_rows(stage: StageResult, advice: str | None) -> Rows:
    rows = [('Result', stage.reason), *wording.not_checked_facts(stage), *wording.stage_facts(stage)]
    rows += [('Step', step) for step in wording.blame(stage)]
    for cause in stage.causes:
        details = '' if cause.status == 'accepted' else f'. {cause.description} {cause.evidence}'.rstrip()
        rows.append((cause.status.capitalize(), f'{wording.describe_cause(cause)}{details}'))
    if advice:
        rows.append(('Next', advice))
    return rows + [('Note', note) for note in stage.notes]


def _repair_rows(repair: RepairResult) -> Rows:
    compared = (stage for stage in repair.stages if stage.summary.samples)
    gaps = [(f'After {stage.after}', wording.describe_gap(stage.shipped_summary)) for stage in compared]
    return [*wording.repair_facts(repair), *gaps, *wording.repair_files(repair)]


def _with_attachments(block: Block, attachments: Sequence[Attachment]) -> Block:
    block.rows += [(item.title, item.path) for item in attachments if item.path and not item.text]
    block.texts += [item for item in attachments if item.text]
    return block
