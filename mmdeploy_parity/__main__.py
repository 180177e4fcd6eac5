from mmdeploy_parity.cli.main import run_program

run_program()
