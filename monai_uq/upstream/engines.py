"""What we need of MONAI's and Ignite's engines that has no public name."""

from typing import Any

from ignite.engine import Engine
from monai.engines import SupervisedEvaluator


class OpenEvaluator(SupervisedEvaluator):
    """A ``SupervisedEvaluator`` whose steps and events a subclass can take over by public methods."""

    def step(self, batch: Any) -> Any:
        """One iteration."""
        return self.supervised_step(batch)

    def supervised_step(self, batch: Any) -> Any:
        """The inferer, the decollation and the postprocessing."""
        return super()._iteration(self, batch)

    def on_event(self, event: Any, *args: Any, **kwargs: Any) -> None:
        """Called for every event that the engine fires."""
        self.call_handlers(event, *args, **kwargs)

    def call_handlers(self, event: Any, *args: Any, **kwargs: Any) -> None:
        super()._fire_event(event, *args, **kwargs)

    def _iteration(self, engine: Any, batch: Any) -> Any:
        return self.step(batch)

    def _fire_event(self, event_name: Any, *args: Any, **kwargs: Any) -> None:
        self.on_event(event_name, *args, **kwargs)


def handlers_of(engine: Engine, event: Any) -> list[Any]:
    """The objects whose methods handle ``event``; None for a plain function."""
    return [getattr(method, "__self__", None) for method, *_ in engine._event_handlers[event]]
