"""`python -m nerfool_jax.inspect SCENE`: entry point of `commands/inspect.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("inspect")
