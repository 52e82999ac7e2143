"""The victim of an attack: a model with one set of source views, behind any defense."""

from dataclasses import dataclass
from functools import cached_property

import jax

from nerfool_jax.attacks.api import encode_defended_views
from nerfool_jax.defenses.transformations import Defense
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.geometry.cameras import Camera, Views
from nerfool_jax.models.protocol import Encoding, Model, Rendering
from nerfool_jax.rendering.api import encode, render_view
from nerfool_jax.rendering.density_color_mixing import mix
from nerfool_jax.rendering.ray_renderer import ProgressCallback

DEFENSE_STREAM = 2**32 - 1  # Folded into the seed. No attack draws from this random stream.


@dataclass
class Victim:
    """Renders clean and attacked views. Each encoding is computed on first use."""

    model: Model
    source_indices: tuple[int, ...]
    sources: Views  # Clean.
    defense: Defense | None
    surface: str  # As `attack.surface`.
    stride: int
    seed: int
    _adversarial_views: AdversarialViews | None = None

    def set_adversarial_views(self, views: AdversarialViews) -> None:
        """Sets the sources of the attacked renders."""
        if views is not self._adversarial_views:
            self._adversarial_views = views
            vars(self).pop("_attacked_encoding", None)

    @cached_property
    def undefended_encoding(self) -> Encoding:
        """The encoding of the clean sources, which gives the attacker's pseudo ground truth."""
        return encode(self.model, self.sources)

    def render(
        self, kind: str, camera: Camera, progress: ProgressCallback | None = None
    ) -> Rendering:
        """Renders `camera`. `kind` is clean or attacked, or density or color if only that is."""
        model = self.model
        encoding = self._clean_encoding if kind == "clean" else self._attacked_encoding
        if kind == "density":
            model, encoding = mix(model, density=encoding, color=self._clean_encoding)
        elif kind == "color":
            model, encoding = mix(model, density=self._clean_encoding, color=encoding)
        pixels = camera.pixels()[:: self.stride, :: self.stride]
        return render_view(model, encoding, camera, pixels, progress=progress)

    @cached_property
    def _clean_encoding(self) -> Encoding:
        return (
            self._encode(self.sources, self.sources) if self.defense else self.undefended_encoding
        )

    @cached_property
    def _attacked_encoding(self) -> Encoding:
        assert self._adversarial_views
        return self._encode(*self._adversarial_views.apply(self.sources, self.surface))

    def _encode(self, encoder_inputs: Views, color_inputs: Views) -> Encoding:
        key = jax.random.fold_in(jax.random.key(self.seed), DEFENSE_STREAM)
        return encode_defended_views(self.model, encoder_inputs, color_inputs, self.defense, key)
