"""`python -m nerfool_jax.render --config ...`: entry point of `commands/attack.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("render")
