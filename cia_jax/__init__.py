"""Control as inference in JAX: planning as message passing, batched and differentiable."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads on first use, so the core never imports
# a table or plotting library and `cia-jax --help` never imports JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
