"""`python -m nerfool_jax.audit --config ...`: entry point of `commands/audit.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("audit")
