"""Print what each cause is, and what to do about it."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import textwrap

from mmdeploy_parity.errors import suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('ids', nargs='*', metavar='ID', help='the causes to print (default: all)')
    parser.epilog = 'Without mmdeploy, only the causes of any model are known.'


def run(options: argparse.Namespace) -> int:
    from mmdeploy_parity.explain.causes.catalogue import all_causes
    from mmdeploy_parity.results.base import EXIT_BAD_INPUT

    if importlib.util.find_spec('mmdeploy'):
        importlib.import_module('mmdeploy_parity.tasks.table')
    causes = {cause.id: cause for cause in all_causes()}
    for cause_id in options.ids or sorted(causes):
        if cause_id not in causes:
            print(f'Error: There is no cause {cause_id!r}. {suggest(cause_id, causes)}', file=sys.stderr)
            return EXIT_BAD_INPUT
        text = f'{causes[cause_id].description} {causes[cause_id].advice}'
        print(cause_id, textwrap.indent(textwrap.fill(text, 76), '    '), sep='\n')
    return 0
