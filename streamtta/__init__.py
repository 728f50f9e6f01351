"""streamtta simulates continual test-time adaptation. The names in `__all__` are its public API.

`__init__.pyi` lists those names. Each is imported on first use, because torch takes seconds to
import and many commands do not need it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
