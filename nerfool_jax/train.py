"""`python -m nerfool_jax.train --config ...`: entry point of `commands/train.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("train")
