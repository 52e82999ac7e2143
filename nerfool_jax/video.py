"""`python -m nerfool_jax.video --config ...`: entry point of `commands/video.py`."""

from nerfool_jax.cli.main import run_command

if __name__ == "__main__":
    run_command("video")
