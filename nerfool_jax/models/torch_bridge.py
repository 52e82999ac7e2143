"""Runs a PyTorch renderer as an image model, through host callbacks in both passes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera, Views
from nerfool_jax.models.protocol import Capabilities, Encoding, Model, Rendering

Inputs = tuple[Views, Camera]


def wrap_torch_model(render: Callable[..., Any], device: str = "cpu") -> Model:
    """Returns an image model that calls PyTorch. It can be rendered and attacked, but not trained.

    Gradients flow to the source images and cameras. The backward pass calls `render` again, so
    put its modules in evaluation mode. Requires the extra `[torch]`.

    Args:
        render: `render(images, source_cameras, target_camera)` takes tensors and returns `rgb` of
            shape (height, width, 3), or `(rgb, depth)`. The images are (views, height, width, 3) in
            [0, 1], and the cameras have `Camera`'s fields.
        device: The PyTorch device on which `render` receives its tensors.
    """
    return Model(TorchNetwork(render, device), params={})


class TorchNetwork:
    """Hashed by identity. It has no `__dict__`, whose addresses would enter a run's fingerprint."""

    __slots__ = "__weakref__", "_capabilities", "_device", "_modules", "_render"
    is_opaque = True  # JAX sees neither its features nor its parameters.

    def __init__(self, render: Callable[..., Any], device: str) -> None:
        self._render, self._device = render, device
        self._capabilities: dict[tuple[int, ...], Capabilities] = {}
        self._modules: dict[int, Any] = {}  # Those that ran in `get_capabilities`.

    def encode(self, params: Any, sources: Views) -> Views:
        """All of the model counts as its encoder, so both attack surfaces reach it."""
        return sources

    def render_image(
        self, params: Any, encoding: Encoding, camera: Camera, key: Array | None
    ) -> Rendering:
        return _call_torch(self, (encoding.features, camera))

    def get_capabilities(self, sources: Views) -> Capabilities:
        """Renders once per image size, since an error within a callback is hard to read."""
        if (shape := sources.images.shape) not in self._capabilities:
            from torch.nn.modules.module import register_module_forward_pre_hook

            def record_module(module: Any, _: Any) -> None:
                self._modules.setdefault(id(module), module)

            with register_module_forward_pre_hook(record_module):
                inputs = jax.device_get((sources, sources.cameras[0]))
                rgb, depth, leaves = self._run(inputs, with_gradient=True)
            if not _has_gradient(rgb, leaves.images):  # An attack would do nothing.
                raise UserError(
                    "The PyTorch model's rgb has no gradient with respect to the source images. "
                    "Remove any torch.no_grad, detach or NumPy conversion between them."
                )
            has_pose_gradient = _has_gradient(rgb, leaves.cameras.camera_to_world)
            self._capabilities[shape] = Capabilities(depth is not None, False, has_pose_gradient)
        return self._capabilities[shape]

    def list_contents(self) -> tuple[list[Any], list[np.ndarray]]:
        """Returns the code and the tensors that `render` uses, for a run's fingerprint."""
        import torch

        function, values = self._render, list(self._modules.values())
        while isinstance(function, functools.partial):
            values += [*function.args, *function.keywords.values()]
            function = function.func
        if inspect.isroutine(function):
            variables = inspect.getclosurevars(function)
            values += [*variables.nonlocals.values(), *variables.globals.values()]
        values.append(getattr(function, "__self__", function))
        modules = [value for value in values if isinstance(value, torch.nn.Module)]
        tensors = [
            tensor for module in modules for tensor in (*module.parameters(), *module.buffers())
        ]
        tensors += [value for value in values if isinstance(value, torch.Tensor)]
        values += [v for module in modules for k, v in vars(module).items() if k[0] != "_"]
        values += [list(value.items()) for value in values if isinstance(value, dict)]
        code = [function, *values, *map(type, values)]
        return code, [_to_numpy(tensor) for tensor in tensors]

    def compute_outputs(self, inputs: Inputs) -> Any:
        """Without a depth from `render`, the depth is the camera's far bound."""
        rgb, depth, _ = self._run(inputs, with_gradient=False)
        far: Any = np.full(inputs[1].size, inputs[1].depth_range[1], np.float32)
        return Rendering(_to_numpy(rgb), far if depth is None else _to_numpy(depth))

    def compute_gradient(self, inputs: Inputs, cotangent: Rendering) -> Views:
        """Returns the gradient with respect to the source views."""
        import torch

        rgb, depth, sources = self._run(inputs, with_gradient=True)
        with torch.enable_grad():
            total = (rgb * self._to_tensor(cotangent.rgb)).sum()
            if depth is not None:
                total = total + (depth * self._to_tensor(cotangent.depth)).sum()
        leaves, structure = jax.tree.flatten(sources)
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
        return jax.tree.unflatten(structure, map(_to_numpy, gradients))

    def _run(self, inputs: Inputs, with_gradient: bool) -> tuple[Any, Any, Views]:
        import torch

        sources, camera = jax.tree.map(self._to_tensor, inputs)
        sources = jax.tree.map(lambda tensor: tensor.requires_grad_(with_gradient), sources)
        with torch.set_grad_enabled(with_gradient):
            copies = jax.tree.map(torch.clone, sources)  # `render` may modify its arguments.
            result = self._render(copies.images, copies.cameras, camera)
        rgb, depth = result if isinstance(result, tuple | list) else (result, None)
        shapes = [tuple(getattr(x, "shape", ())) for x in (rgb, depth) if x is not None]
        if shapes != [(*camera.size, 3), camera.size][: max(1, len(shapes))]:
            raise UserError(
                f"The PyTorch model returned the shapes {shapes}, but rgb must be "
                f"{(*camera.size, 3)}, and any depth {camera.size}."
            )
        return rgb, depth, sources

    def _to_tensor(self, array: Any) -> Any:
        import torch

        return torch.tensor(np.asarray(array), device=self._device)


def _has_gradient(output: Any, leaf: Any) -> bool:
    import torch

    compute = functools.partial(torch.autograd.grad, allow_unused=True, retain_graph=True)
    return output.requires_grad and compute(output, leaf, torch.ones_like(output))[0] is not None


def _to_numpy(tensor: Any) -> Any:
    return tensor.detach().float().cpu().numpy()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call_torch(network: TorchNetwork, inputs: Inputs) -> Rendering:
    size = inputs[1].size
    shapes: Any = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*size, 3), size)]
    return _call_host(network.compute_outputs, Rendering(*shapes), inputs)


def _call_torch_backward(network: TorchNetwork, inputs: Inputs, cotangent: Rendering) -> Any:
    return ((_call_host(network.compute_gradient, inputs[0], inputs, cotangent), None),)


_call_torch.defvjp(lambda net, inputs: (_call_torch(net, inputs), inputs), _call_torch_backward)


def _call_host(function: Callable[..., Any], result_like: Any, *arguments: Any) -> Any:
    """A callback that ran JAX operations could deadlock, so it receives NumPy arrays."""

    def call_with_numpy(*arguments: Any) -> Any:
        return function(*jax.tree.map(np.asarray, arguments))

    return jax.pure_callback(call_with_numpy, result_like, *arguments, vmap_method="sequential")
