"""Writes report.html, a self-contained page, from stored results."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import imageio.v3 as iio
import jinja2
import numpy as np

from nerfool_jax.config import Config, iterate_fields
from nerfool_jax.config.command_line import format_command_line
from nerfool_jax.quantization import to_uint8
from nerfool_jax.runs.directory import RunDirectory
from nerfool_jax.runs.records import Record
from nerfool_jax.runs.result_store import ResultStore
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.visualization.audit_table import make_audit_table
from nerfool_jax.visualization.color_maps import RGBImage, amplify_perturbation, colorize_depth
from nerfool_jax.visualization.plots import get_line_color, plot_curves

JPEG_QUALITY = 88
# The prefixes of the config fields that no report lists, and that each command's report omits.
HIDDEN_PREFIXES = ("scene.splits", "train.", "video.")
UNUSED_PREFIXES = {
    "render": ("attack.", "audit.", "protect."),
    "attack": ("audit.", "protect."),
    "audit": ("protect.",),
    "protect": ("audit.",),
}


def write_report(
    store: ResultStore, scene: Scene, config: Config, metrics: Record, reproducible: bool
) -> None:
    """Writes the report of a `render` or `attack` run.

    Args:
        store: The run's result store, from which the renders are read.
        scene: Supplies the ground truth and the clean source views.
        config: The run's config.
        metrics: The contents of metrics.json. The report shows the views that it lists.
        reproducible: Whether a command line can repeat the run. If so, the report shows it.
    """
    kinds, indices = list(metrics["mean"]), [view["index"] for view in metrics["views"]]
    is_attack, is_shared = "attacked" in kinds, store.has_shared()

    def load_view(index: int) -> dict[str, Any]:
        attack = _load_attack(store, scene, index) if is_attack and not is_shared else None
        return _load_comparison(store, scene, index, kinds) | {"attack": attack}

    write_page(
        store,
        "attack" if is_attack else "render",
        config,
        "views.html",
        title=scene.name,
        reproducible=reproducible,
        metrics=metrics,
        warnings=metrics.get("warnings", ()),
        shared_attack=_load_attack(store, scene, indices[0]) if is_shared else None,
        views=map(load_view, indices),  # Lazy, so that one view's arrays are in memory at a time.
    )


def write_audit_report(
    directory: RunDirectory, scene: Scene, config: Config, audit: Record
) -> None:
    """Writes the report of an audit.

    Args:
        directory: The audit's directory, which contains the attack runs that `audit` names.
        scene: Supplies the ground truth.
        config: The audit's config.
        audit: The contents of audit.json.
    """

    def load_worst_views(model: Record) -> Iterator[dict[str, Any]]:
        (worst_case,) = (case for case in model["worst"] if case["epsilon"] == audit["epsilon"])
        for view in worst_case["views"]:
            store = ResultStore(directory.path / view["run"])
            yield _load_comparison(store, scene, view["index"], ["clean", "attacked"])

    def get_psnr_curve(cases: list[Record]) -> list[tuple[float, float]]:
        return [(case["epsilon"], case["mean"]["psnr"]) for case in cases]

    def get_attack_curves(model: Record) -> dict[str, list[tuple[float, float]]]:
        """An attack that runs at every budget starts from the clean PSNR at epsilon 0."""
        clean_case = model["worst"][0]
        return {
            name: get_psnr_curve(cases if name == "doubled" else [clean_case, *cases])
            for name, cases in model["attacks"].items()
        }

    models = audit["models"]
    write_page(
        directory,
        "audit",
        config,
        "audit.html",
        title=f"Audit on {scene.name}",
        audit=audit,
        warnings=audit.get("warnings", ()),
        reproducible=True,
        worst_curves={model["weights"]: get_psnr_curve(model["worst"]) for model in models},
        attack_curves=[get_attack_curves(model) for model in models],
        clean_psnrs=[model["worst"][0]["mean"]["psnr"] for model in models],
        table=make_audit_table(audit),
        worst_views=[load_worst_views(model) for model in models],
    )


def make_template_environment() -> jinja2.Environment:
    """Returns the Jinja environment of templates/, with the functions that they call."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,  # Scene and file names are user input.
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {
        "encode_image_uri": _encode_image_uri,
        "encode_chart_uri": _encode_chart_uri,
        "get_line_color": get_line_color,
        "list_changed_fields": _list_changed_fields,
    }
    return environment


def write_page(
    directory: RunDirectory, command: str, config: Config, template_name: str, **context: Any
) -> None:
    settings = [
        (name, _name_value(value))
        for name, _, value in iterate_fields(config)
        if not name.startswith(HIDDEN_PREFIXES + UNUSED_PREFIXES[command])
    ]
    template = make_template_environment().get_template(template_name)
    page = template.render(
        config=config, command=format_command_line(command, config), settings=settings, **context
    )
    directory.write_text("report.html", page)


def _encode_image_uri(image: RGBImage) -> str:
    jpeg = iio.imwrite("<bytes>", image, extension=".jpg", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def encode_svg_uri(svg: bytes) -> str:
    """Returns a data URI, in which the SVG can neither run scripts nor load other files."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _encode_chart_uri(
    curves: Mapping[str, Sequence[tuple[float, float]]],
    x_label: str,
    baselines: Sequence[float] = (),
) -> str:
    return encode_svg_uri(plot_curves(list(curves.values()), x_label, baselines))


def _list_changed_fields(section: Any) -> list[tuple[str, Any]]:
    fields = iterate_fields(section)
    return [(name, _name_value(value)) for name, field, value in fields if value != field.default]


def _name_value(value: Any) -> Any:
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else value


def _load_comparison(
    store: ResultStore, scene: Scene, index: int, kinds: list[str]
) -> dict[str, Any]:
    """Returns view `index`'s ground truth, its renders, and its clean and attacked depth maps."""
    renders = {kind: store.read_render(index, kind) for kind in kinds}
    depths = {kind: np.asarray(renders[kind].depth) for kind in kinds[:2]}
    return {
        "index": index,
        "ground_truth": scene.images_uint8[index],
        "renders": {kind: to_uint8(render.rgb) for kind, render in renders.items()},
        "depths": {kind: colorize_depth(depth, depths["clean"]) for kind, depth in depths.items()},
    }


def _load_attack(store: ResultStore, scene: Scene, index: int) -> dict[str, Any]:
    """Returns view `index`'s adversarial source images, their perturbations and the loss curve."""
    views = store.read_adversarial_views(index)
    record = store.read_shared() if store.has_shared() else store.read_view(index)
    images = dict(zip(views.sources, views.images, strict=True))
    return {
        "images": images,
        "perturbations": {
            source: amplify_perturbation(image, scene.images_uint8[source])
            for source, image in images.items()
        },
        "losses": list(enumerate(record.get("losses", ()))),
    }
