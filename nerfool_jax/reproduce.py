"""`python -m nerfool_jax.reproduce ...`: entry point of `commands/reproduce.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("reproduce")
