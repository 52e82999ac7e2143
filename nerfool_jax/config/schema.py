"""The config schema: each field's type, default, help text and bounds."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ml_collections import ConfigDict

from nerfool_jax.config import rules
from nerfool_jax.config.consistency import check_consistency
from nerfool_jax.config.ineffective import find_ineffective_fields, reject_ineffective_fields
from nerfool_jax.config.traversal import (
    build_section,
    clear_size_for_factor,
    flatten_section,
    normalize_settings,
    replace_fields,
)

MAX_STEPS = 1_000_000
MAX_TRAIN_STEPS = 100_000_000
MAX_RAYS = 1_000_000


def define_field(default: Any, meaning: str, **bounds: float) -> Any:
    """Returns a field with the help text `meaning` and the inclusive bounds `ge` and `le`."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "bounds": bounds})


def define_option(default: Any, meaning: str, **bounds: float) -> Any:
    """Like `define_field`, but run fingerprints omit the field while it has its default.

    The default must therefore never change. Use this for every new field, so that stored runs keep
    their fingerprints.
    """
    metadata = {"meaning": meaning, "bounds": bounds, "optional": True}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class SceneConfig:
    """The scene, its resolution, and the choice of target and source views."""

    path: rules.RequiredPath = define_field(
        "", "Scene directory, or a published name such as llff/fern."
    )
    format: str = define_field(
        "", "Format to read if the directory holds several; empty for the first detected."
    )
    factor: float = define_field(
        4.0, "Downscale factor, relative to the resolution stored with the poses.", ge=1
    )
    size: rules.WorkingSize = define_field(
        (), "Resolution as (height, width), or (maximum longer side,); overrides scene.factor."
    )
    targets: rules.ViewIndices = define_field(
        (), "Indices of the target views; () for the test views."
    )
    num_sources: int = define_field(4, "Number of source views per target view.", ge=2)
    sources: rules.ViewIndices = define_option(
        (), "Fixed source view indices for all targets; () for each target's nearest."
    )
    source_norm: int = define_field(
        2, "Norm (1 or 2) of the distance that selects the nearest source views.", ge=1, le=2
    )
    depth_range: rules.NearFar = define_field(
        (), "(near, far) in the units of the scene files; () for the stored bounds."
    )
    view_margins: rules.NearFar = define_field(
        (), "Multipliers of each view's (near, far); () for one range per scene."
    )
    splits: rules.Splits = define_field(
        (), "Per-scene splits: (scene name, view count, test views, source views)."
    )


@dataclass(frozen=True)
class ModelConfig:
    """The victim model and its rendering settings."""

    weights: str = define_field("", "PyTorch checkpoint, saved model directory or published name.")
    network: str = define_field(
        "", "Architecture to initialize randomly if model.weights is empty."
    )
    options: rules.NetworkOptions = define_field(
        (), "(name, value) hyperparameters of the built-in network."
    )
    samples: rules.SampleCount = define_field(
        -1, "Samples per ray in the coarse pass; -1 for the model's value."
    )
    trained_samples: rules.SampleCount = define_option(
        -1, "Samples per ray that a PyTorch checkpoint was trained with; -1 for the default."
    )
    pad: int = define_field(
        -1, "Padding of the cost volume; -1 for the model's value.", ge=-1, le=256
    )
    background: int = define_field(
        -1, "Background color: 0 black, 1 white, -1 for the model's value.", ge=-1, le=1
    )
    bfloat16: bool = define_option(
        False, "Render rays in mixed precision, with bfloat16 matmul inputs."
    )
    loader: rules.OptionalFunction = define_field(
        None, "Custom model: a function from model.weights to a Model."
    )


@dataclass(frozen=True)
class AttackConfig:
    """The threat model, objective, target sampler and optimizer of an attack."""

    epsilon: rules.Epsilon = define_field(
        8.0, "Perturbation budget in 8-bit levels: 8 means 8/255."
    )
    surface: Literal["images", "features"] = define_field(
        "images", "Attack surface: images (the 8-bit files) or features (encoder input only)."
    )
    scope: Literal["view", "universal", "central"] = define_field(
        "view",
        "view: one perturbation per target. universal, central: one for all targets, "
        "optimized for novel poses or for one central pose.",
    )
    steps: int = define_field(
        64, "Number of optimizer steps; for protect, per image.", ge=0, le=MAX_STEPS
    )
    rays: int = define_field(
        0,
        "Rays per step; 0 for max(512, height * width // 750), or an image model's whole image.",
        ge=0,
        le=MAX_RAYS,
    )
    step_size: float = define_field(1.0, "Initial step size (learning rate) of the attack.", ge=0)
    relative_step: bool = define_field(
        True, "attack.step_size is a multiple of epsilon, not in [0, 1] color units."
    )
    final_step: float = define_field(
        0.15, "Fraction of attack.step_size at the end of the cosine decay.", ge=0, le=1
    )
    beta1: rules.DecayRate = define_field(0.7, "Decay rate of Adam's first moment.")
    beta2: rules.DecayRate = define_field(0.99, "Decay rate of Adam's second moment.")
    adam_epsilon: float = define_field(
        1e-15, "Constant added to Adam's denominator.", ge=1e-18, le=1
    )
    transparency: float = define_field(
        0.05, "Initial weight of the loss term that lowers the rays' opacity.", ge=0
    )
    smoothing: float = define_option(
        0.0, "Gaussian blur, in pixels, of the sampled source colors' gradient.", ge=0, le=20
    )
    jitter: bool = define_option(False, "Use stratified random depth samples during the attack.")
    optimizer: Literal["adam", "sign", "apgd", "fgsm", "noise", "search", "dct"] = define_option(
        "adam", "adam, sign (PGD), apgd (Auto-PGD), fgsm, noise; search or dct (black-box)."
    )
    restarts: int = define_option(
        1, "Number of random restarts; the strongest result is kept.", ge=1, le=1000
    )
    poses: int = define_option(
        0, "Novel poses per step of a universal attack; 0 for one per ray.", ge=0, le=MAX_RAYS
    )
    margin: float = define_option(
        0.0, "Fraction of each image side excluded from ray sampling.", ge=0, le=0.45
    )
    threat: Literal["linf", "l2", "pose"] = define_option(
        "linf", "Threat model: linf, l2 (epsilon bounds the root mean square) or pose."
    )
    rotation: float = define_option(
        1.0, "Pose attack: maximum source camera rotation, in degrees.", ge=0, le=90
    )
    translation: float = define_option(
        0.01, "Pose attack: maximum translation, as a fraction of the near depth.", ge=0, le=1
    )
    views: int = define_option(0, "Number of nearest source views to perturb; 0 for all.", ge=0)
    mask: str = define_option(
        "", "Path of a mask image, white where the source views may be perturbed."
    )
    patch: rules.Box = define_option(
        (), "Adversarial patch: (top, left, bottom, right) as fractions from 0 to 1."
    )
    loss: Literal["mse", "ssim", "lpips", "features"] = define_option(
        "mse", "Error against the clean render: mse, ssim or lpips; or the encoder's features."
    )
    ground_truth: bool = define_option(
        False, "Worst case for audits: maximize the error against the target's ground truth."
    )
    custom_threat: rules.OptionalFunction = define_option(
        None, "Custom threat model: a function from the attack's settings to one."
    )
    custom_optimizer: rules.OptionalFunction = define_option(
        None, "Custom optimizer: a function from the attack's settings to an Optax one or a Recipe."
    )
    objective: rules.OptionalFunction = define_option(
        None, "Custom objective: a function that replaces the color loss."
    )
    color_weight: float = define_option(1.0, "Weight of the color loss in the objective.", ge=0)
    depth_weight: float = define_option(0.0, "Weight of the depth loss in the objective.", ge=0)
    depth_prior: Literal["render", "maps", "monocular"] = define_option(
        "render", "Reference of the depth loss: render (the clean depth), maps or monocular."
    )
    depth_maps: str = define_option(
        "", "Directory with one .npy depth map per view, for depth_prior=maps."
    )
    depth_model: str = define_option(
        "Intel/dpt-large", "Hugging Face model or its directory, for depth_prior=monocular."
    )
    goal: str = define_option(
        "", "Path of the target image of a targeted attack; empty for untargeted."
    )
    goal_mask: str = define_option("", "Path of a mask image, white where attack.goal applies.")
    ensemble: rules.WeightNames = define_option((), "Additional model weights to attack jointly.")
    adaptive: bool = define_option(
        True, "Adaptive attack: differentiate through the defense (BPDA, EOT)."
    )
    load: str = define_option(
        "", "Run or view directory whose saved perturbation is evaluated without attacking."
    )
    export: bool = define_option(
        False, "Also write the perturbed sources with their original names, formats and sizes."
    )
    components: bool = define_option(
        False, "Also render with only the density, and only the color, perturbed."
    )


@dataclass(frozen=True)
class DefenseConfig:
    """Input transformations that the victim applies to its source views, in field order."""

    noise: float = define_option(
        0.0, "Standard deviation of Gaussian noise, in 8-bit levels.", ge=0, le=255
    )
    blur: float = define_option(
        0.0, "Standard deviation of a Gaussian blur, in pixels.", ge=0, le=10
    )
    resize: float = define_option(
        1.0, "Scale to which the images are reduced, and then enlarged again.", ge=0.05, le=1
    )
    wavelet: float = define_option(
        0.0, "Soft threshold of the Haar wavelet coefficients, in 8-bit levels.", ge=0, le=255
    )
    bits: int = define_option(8, "Bit depth per color channel.", ge=1, le=8)
    jpeg: int = define_option(0, "JPEG compression quality; 0 disables it.", ge=0, le=100)
    custom: rules.OptionalFunction = define_option(
        None, "Custom defense: a Defense, or a differentiable function of (images, key)."
    )


@dataclass(frozen=True)
class AuditConfig:
    """The models and budgets of a robustness audit."""

    weights: rules.WeightNames = define_option(
        (), "Model weights to compare; () for model.weights."
    )
    epsilons: rules.Epsilons = define_option(
        (0, 1, 2, 4, 8, 16), "Budgets to evaluate, in addition to attack.epsilon."
    )
    steps: int = define_option(
        512, "Steps of the two long attacks at attack.epsilon; 0 skips them.", ge=0, le=MAX_STEPS
    )
    surrogates: rules.WeightNames = define_option(
        (), "Weights whose attacks are transferred to the audited ones, such as undefended weights."
    )


@dataclass(frozen=True)
class ProtectConfig:
    """The victims that the `protect` command optimizes for, and those that it scores."""

    scales: rules.ScaleRange = define_option(
        (1.0, 1.0), "Range of the victim's resolutions, relative to the working resolution."
    )
    jpeg: int = define_option(
        90, "JPEG quality at which the victim saves its resized images; 0 for none.", ge=0, le=100
    )
    score_scales: rules.Scales = define_option(
        (1.0, 1.5), "Resolutions at which the result is scored, relative to the working resolution."
    )
    transfer: rules.WeightNames = define_option(
        (), "Additional model weights that are scored, but not optimized for."
    )


@dataclass(frozen=True)
class VideoConfig:
    """The output of the `video` command."""

    frames: int = define_option(48, "Number of frames in the camera orbit.", ge=2, le=10_000)
    rate: int = define_option(12, "Frame rate, in frames per second.", ge=1, le=50)
    format: Literal["gif", "mp4"] = define_option("gif", "File format: gif or mp4.")


@dataclass(frozen=True)
class TrainConfig:
    """Pretraining, fine-tuning and adversarial training."""

    steps: int = define_field(60_000, "Number of training steps.", ge=1, le=MAX_TRAIN_STEPS)
    data: rules.Collections = define_field(
        (), "Datasets as (path, sampling weight, downscale factor); () for scene.path."
    )
    batch: int = define_field(
        0,
        "Global batch size in target views; 0 for one per accelerator or CPU host.",
        ge=0,
        le=65_536,
    )
    rays: int = define_field(512, "Number of rays per target view.", ge=1, le=MAX_RAYS)
    crop: rules.ImageSize = define_field(
        (400, 600), "Random crop size (height, width); () for whole images."
    )
    flip: bool = define_field(False, "Flip each example horizontally with probability 0.5.")
    learning_rate: float = define_field(
        2e-4, "Adam learning rate for all parameters except the encoder's.", ge=0, le=1
    )
    encoder_learning_rate: float = define_field(
        5e-4, "Adam learning rate for the encoder's parameters.", ge=0, le=1
    )
    halve_every: int = define_field(
        20_000,
        "Steps between learning rate halvings; 0 for cosine decay.",
        ge=0,
        le=MAX_TRAIN_STEPS,
    )
    warmup_steps: int = define_option(
        0,
        "Steps over which the learning rates rise linearly; 0 disables the warm-up.",
        ge=0,
        le=MAX_TRAIN_STEPS,
    )
    clip_norm: float = define_option(
        0.0, "Maximum L2 norm of the batch's gradient; 0 disables clipping.", ge=0
    )
    adversarial_steps: int = define_field(
        0,
        "Adversarial training: PGD steps per example within attack.epsilon; 0 disables it.",
        ge=0,
        le=1000,
    )
    adversarial_step_size: float = define_field(
        1.25, "PGD step size in adversarial training, as a multiple of epsilon.", ge=0
    )
    bfloat16: bool = define_field(
        False, "Train in mixed precision, with bfloat16 matmul and convolution inputs."
    )
    log_every: int = define_field(100, "Steps between log entries.", ge=1)
    save_every: int = define_field(1000, "Steps between checkpoints.", ge=1)
    validate_every: int = define_field(
        5000, "Steps between validations; 0 disables validation.", ge=0
    )


@dataclass(frozen=True)
class Config:
    """All settings of a run. Construction raises a `UserError` if any is invalid."""

    output_dir: str = define_field(
        "", "Output directory, or for train a storage URL; empty for one per run under results/."
    )
    seed: int = define_field(0, "Seed of all random number generators.", ge=0, le=2**32 - 1)
    metrics: rules.MetricNames = define_field(
        ("psnr", "ssim"), "Metrics against the ground truth: any of psnr, ssim, lpips."
    )
    stride: int = define_field(
        1, "Pixel stride of the rendered views; 1 for full resolution.", ge=1
    )
    crop: float = define_field(
        0.0, "Fraction of each image side excluded from the metrics.", ge=0, le=0.45
    )
    scene: SceneConfig = SceneConfig()
    model: ModelConfig = ModelConfig()
    attack: AttackConfig = AttackConfig()
    defense: DefenseConfig = DefenseConfig()
    train: TrainConfig = TrainConfig()
    audit: AuditConfig = AuditConfig()
    video: VideoConfig = VideoConfig()
    protect: ProtectConfig = ProtectConfig()
    # Not a setting: the `--config` argument and that file's values, for `format_command_line`.
    origin: tuple[str, dict[str, Any]] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        for name, field, value in iterate_fields(self):
            rules.check_field_value(name, field, value)
        check_consistency(self)

    def replace(self, settings: Mapping[str, Any]) -> Config:
        """Returns a validated copy with `settings`, such as {"attack.epsilon": 16}, applied."""
        changes = normalize_settings(Config, settings)
        config = replace_fields(self, clear_size_for_factor(changes))
        fields = find_ineffective_fields(config)
        reject_ineffective_fields({name: fields[name] for name in fields.keys() & changes})
        return config

    @classmethod
    def from_dict(cls, settings: ConfigDict | Mapping[str, Any]) -> Config:
        """Builds a config from the result of `get_config`. Missing fields keep their defaults."""
        return build_section(cls, settings)


def iterate_fields(
    section: Any = Config, prefix: str = ""
) -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """Yields (`prefix` + dotted name, field, value) per setting; the defaults for a class."""
    return flatten_section(section, prefix)
