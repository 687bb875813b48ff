"""What we need of MONAI's and Ignite's engines that has no public name."""

from typing import Any

from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator


class OpenEvaluator(SupervisedEvaluator):
    """A ``SupervisedEvaluator`` whose steps and events a subclass can take over by public methods."""

    def step(self, batch: Any) -> Any:
        """Run one iteration, and return its output."""
        return self.supervised_step(batch)

    def supervised_step(self, batch: Any) -> Any:
        """Run MONAI's own iteration: the inferer, the decollation and the postprocessing."""
        return super()._iteration(self, batch)

    def on_event(self, event: object, *args: object, **kwargs: object) -> None:
        """Call the handlers of an event. Every event that the engine fires comes through here."""
        self.call_handlers(event, *args, **kwargs)

    def call_handlers(self, event: object, *args: object, **kwargs: object) -> None:
        super()._fire_event(event, *args, **kwargs)

    def _iteration(self, engine: Engine, batch: Any) -> Any:
        return self.step(batch)

    def _fire_event(self, event_name: object, *args: object, **kwargs: object) -> None:
        self.on_event(event_name, *args, **kwargs)


def handlers_of(engine: Engine, event: Events) -> list[object]:
    """Return the objects whose methods handle ``event``, and None for each plain function."""
    return [getattr(method, "__self__", None) for method, *_ in engine._event_handlers[event]]
