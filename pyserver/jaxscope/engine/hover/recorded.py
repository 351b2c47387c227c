from jaxscope.engine.loading.descriptions import describe

__all__ = ["describe"]
