"""`python -m nerfool_jax.reconstruct INPUT`: entry point of `commands/reconstruct.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("reconstruct")
