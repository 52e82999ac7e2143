"""`python -m nerfool_jax.pack --config ...`: entry point of `commands/pack.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("pack")
