"""`python -m nerfool_jax.attack --config ...`, the same as `nerfool attack`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("attack")
