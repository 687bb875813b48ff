"""Drawing a shape model during its training."""

from pathlib import Path

from ignite.engine import Engine, Events
from monai.config import PathLike
from monai.engines import SupervisedTrainer

from monai_uq.base.processes import rank
from monai_uq.io.writer import require_free
from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.report.shapes import plot_shape_modes


class ShapeModesPlot:
    """Draw the modes of the trainer's shape model to ``output_dir/modes.png``, after the first epoch."""

    def __init__(self, output_dir: PathLike) -> None:
        self.path = Path(str(output_dir)) / "modes.png"

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.STARTED, lambda: require_free([self.path]))
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), self._plot)

    def _plot(self, trainer: SupervisedTrainer) -> None:
        if rank() == 0:
            plot_shape_modes(find_surface_head(trainer.network).shape_model, self.path)
