"""Do what the product prints, as a user would."""

import re
from dataclasses import dataclass

NOTHING_CAN = 'No option of this command can'


def printed_advice(capfd):
    """Return the last "Next" row that was printed, on one line."""
    rows = re.findall(r'^ +Next +(.*(?:\n {7,}\S.*)*)', capfd.readouterr().out, re.M)
    return ' '.join(rows[-1].split()) if rows else ''


def offered_flags(advice):
    """Return the way out that a piece of advice offers."""
    if advice.startswith('Add --fix'):
        return ['--fix']
    offer = re.search(r'add: (--.*)$', advice)
    return offer[1].split() if offer else []


@dataclass
class Followed:
    advice: list
    flags: list
    outcome: object


def follow_advice(first, run_again, capfd):
    """Add the offered flags until a run passes or none are offered. ``run_again(number, *flags)`` makes a run."""
    followed = Followed([], [], first)
    while followed.outcome.exit_code:
        followed.advice.append(printed_advice(capfd))
        assert followed.advice[-1], 'A failure comes with a next step.'
        flags = offered_flags(followed.advice[-1])
        if not flags:
            break
        assert not set(flags) <= set(followed.flags), f'This was tried, and is offered again: {flags}'
        followed.flags += flags
        followed.outcome = run_again(len(followed.advice), *followed.flags)
    return followed


def deploy_and_follow(case, folder, capfd, *flags, **options):
    """Return the stock run's outcome, and where its advice leads. The stock export is made once."""
    first = case.deploy(folder / 'work', *flags, **options)

    def run_again(number, *more):
        return case.check([folder / 'work' / 'end2end.onnx'], folder / f'again_{number}', *flags, *more, **options)

    return first, follow_advice(first, run_again, capfd)
