"""NeRFool in JAX: adversarial attacks on generalizable NeRFs. See docs/python-api.md."""

import lazy_loader

# The exports are listed in __init__.pyi and imported lazily, so that `--help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
