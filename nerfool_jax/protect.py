"""`python -m nerfool_jax.protect`: entry point of `commands/protect.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("protect")
