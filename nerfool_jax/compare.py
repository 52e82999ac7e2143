"""`python -m nerfool_jax.compare ...`: entry point of `commands/compare.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("compare")
