"""Several ranks on this machine."""

import os
import socket
import subprocess
import sys

import pytest

from tests.zoo import ROOT, ZOO, Case, Outcome

pytestmark = pytest.mark.slow

CASE = Case.of('retinanet')
COMMAND = 'from mmdeploy_parity.cli.main import run_program; run_program()'
DYING = 'import os; from mmdeploy_parity.drivers import serving; serving.measure = lambda *_: os._exit(9); '


def arguments(file, report_dir, launcher):
    flags = ['--test-img', ZOO / 'annotations.json', '--report-dir', report_dir, '--launcher', launcher]
    return ['check', *CASE.arguments, '--model', file, *flags]


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])


def same_results(first, second):
    keys = ('verdict', 'summary', 'causes', 'accuracy', 'worst_samples')
    return {key: first.stage[key] for key in keys} == {key: second.stage[key] for key in keys}


@pytest.fixture(scope='module')
def alone(exported, tmp_path_factory):
    return CASE.check([exported('retinanet')], tmp_path_factory.mktemp('alone'), images=[ZOO / 'annotations.json'])


def test_two_ranks_under_torchrun_give_the_report_of_one(exported, alone, tmp_path):
    torchrun = ['-m', 'torch.distributed.run', '--nproc-per-node=2', f'--master-port={free_port()}']
    command = ['-m', 'mmdeploy_parity', *arguments(exported('retinanet'), tmp_path, 'pytorch'), '--no-cache']
    code = subprocess.run([sys.executable, *torchrun, *command], cwd=ROOT, timeout=300).returncode
    assert code == 1
    assert same_results(Outcome(code, tmp_path), alone)


@pytest.mark.thorough
def test_a_rank_lost_under_slurm_ends_the_run_and_the_same_command_resumes(exported, alone, tmp_path):
    (tmp_path / 'scontrol').write_text('#!/bin/sh\necho 127.0.0.1\n')
    (tmp_path / 'scontrol').chmod(0o755)

    def launch(second_rank):
        shared = dict(
            os.environ,
            PATH=f'{tmp_path}{os.pathsep}{os.environ["PATH"]}',
            MMDEPLOY_PARITY_CACHE=str(tmp_path / 'cache'),
            MASTER_PORT=free_port(),
            SLURM_NTASKS='2',
            SLURM_NODELIST='node',
        )
        ranks = [
            subprocess.Popen(
                [sys.executable, '-c', program, *arguments(exported('retinanet'), tmp_path / 'report', 'slurm')],
                env=dict(shared, SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank)),
                cwd=ROOT,
            )
            for rank, program in enumerate([COMMAND, second_rank])
        ]
        codes = [rank.wait(timeout=300) for rank in ranks]
        return Outcome(codes[0], tmp_path / 'report')

    lost = launch(DYING + COMMAND)
    assert (lost.exit_code, lost.report['verdict']) == (3, 'inconclusive')
    assert 'A rank of this run was lost' in lost.report['error']
    resumed = launch(COMMAND)
    assert same_results(resumed, alone)
    assert 'Results taken from the cache: 24' in (tmp_path / 'report' / 'parity.log').read_text()


def test_a_launcher_that_did_not_start_the_run_is_bad_input(exported, tmp_path, capfd):
    assert CASE.check([exported('retinanet')], tmp_path, '--launcher', 'pytorch').exit_code == 2
    assert 'Start it with torchrun' in capfd.readouterr().err
