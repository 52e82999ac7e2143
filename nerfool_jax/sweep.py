"""`python -m nerfool_jax.sweep ...`: entry point of `commands/sweep.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("sweep")
