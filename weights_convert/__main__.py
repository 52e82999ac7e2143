"""Converts weights between a PyTorch checkpoint and an Orbax directory, in either direction."""

import argparse
from pathlib import Path

from nerfool_jax.cli.errors import handle_user_errors

TORCH_SUFFIXES = (".pth", ".pt", ".tar")


def main() -> None:
    parser = argparse.ArgumentParser("python -m weights_convert", description=__doc__)
    parser.add_argument(
        "source", help="a PyTorch checkpoint, a directory of saved weights or a published name"
    )
    parser.add_argument(
        "destination",
        type=Path,
        help=f"output checkpoint if the suffix is {'/'.join(TORCH_SUFFIXES)}, otherwise directory",
    )
    arguments = parser.parse_args()
    with handle_user_errors():
        from nerfool_jax.models import serialization  # After --help, since JAX is slow to import.

        model = serialization.load_model(arguments.source)
        record, torch_flags = serialization.read_training_record(arguments.source), []
        if arguments.destination.suffix in TORCH_SUFFIXES:
            torch_flags = serialization.export_model(model, arguments.destination, record)
        else:
            serialization.save_model(model, arguments.destination, record)
    print(f"Saved {model.network} to {arguments.destination}")
    if torch_flags:
        print("Run the PyTorch code with", *torch_flags)


if __name__ == "__main__":
    main()
