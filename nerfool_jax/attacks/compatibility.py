"""Rejects combinations whose gradient is always zero, under which a model would look robust."""

from collections.abc import Sequence

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from nerfool_jax.attacks.image_objectives import FeatureDistance
from nerfool_jax.attacks.objective_terms import ObjectiveTerms
from nerfool_jax.attacks.objectives import DepthError, Objective
from nerfool_jax.attacks.threat_models import Masked, Poses, Threat
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.models.protocol import Model


def check_compatibility(
    models: Sequence[Model], sources: Views, threat: Threat, objective: Objective
) -> None:
    """Raises a `UserError` if `objective` cannot depend on `threat` through one of the `models`."""
    terms = ObjectiveTerms.split(objective)
    reads_depth = any(isinstance(term, DepthError) for _, term in terms.on_rays)
    reads_features = any(isinstance(term, FeatureDistance) for _, term in terms.on_encodings)
    if isinstance(threat, Masked):
        jax.eval_shape(threat.start, jax.random.key(0), sources)  # Checks the mask's shape.
        threat = threat.threat
    moves_cameras = isinstance(threat, Poses)
    for model in models:
        capabilities = model.get_capabilities(sources)
        if reads_depth and not capabilities.has_depth:
            raise UserError("The depth loss needs a depth, but the model renders only colors.")
        if reads_features and not capabilities.has_features:
            raise UserError(
                "The features loss needs an encoder's output; a wrapped model has none."
            )
        if moves_cameras and not capabilities.has_pose_gradient:
            raise UserError(
                "A pose attack needs a gradient with respect to the source cameras, but the "
                "PyTorch model has none. Remove torch.no_grad from its projection."
            )
        if moves_cameras and reads_features and not _is_encoder_pose_dependent(model, sources):
            raise UserError("A pose attack cannot change the features: the encoder reads no pose.")


def _is_encoder_pose_dependent(model: Model, sources: Views) -> bool:
    def encode_at(poses: jax.Array) -> object:
        cameras = sources.cameras.replace(camera_to_world=poses)
        return model.encode(sources.replace(cameras=cameras)).features

    jaxpr = jax.make_jaxpr(encode_at)(sources.cameras.camera_to_world).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]
