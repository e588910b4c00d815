"""For Lightning: a strategy that puts the module under a budget, and checkpoints within one."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from ..errors import UsageError
from ._building import building, heap_for, split_budget
from ._checkpoints import save_pickle, together
from ._heap import Heap
from ._mapped import load_mapped
from ._model import budget_of, place, rewriting
from ._takeover import take_over


def _local(path: str | Path) -> Path:
    if "://" in str(path):
        raise UsageError(f"MappedCheckpointIO needs a local file, not {path}")
    return Path(path)


class MappedCheckpointIO(TorchCheckpointIO):
    """`Trainer(plugins=MappedCheckpointIO())`. The files are Lightning's usual ones."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise UsageError("MappedCheckpointIO takes no storage_options")
        whole = _local(path)
        whole.parent.mkdir(parents=True, exist_ok=True)
        save_pickle(checkpoint, whole)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors stay on the CPU, in the file, until Lightning copies them where they belong."""
        loaded: dict[str, Any] = load_mapped(_local(path), weights_only=weights_only is not False)
        return loaded


class OffloadStrategy(DDPStrategy):
    """`Trainer(strategy=OffloadStrategy(memory="1GiB"))`, on one rank or several.

    It takes the keywords of `offload`, and DDPStrategy's for starting the ranks. A module with an
    offloaded part joins that part's budget.
    """

    strategy_name = "offload"

    def __init__(self, **keywords: Any) -> None:
        self._budget = split_budget(keywords)
        super().__init__(**keywords)
        if self._ddp_kwargs:
            raise UsageError(f"OffloadStrategy has no argument {min(self._ddp_kwargs)}")

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _heap(self) -> Heap:
        return heap_for(budget_of(self._module), self._budget)

    def connect(self, model: LightningModule) -> None:
        """Only by now would Trainer have handed on a plugin of the script's."""
        if self._checkpoint_io is None:
            self.checkpoint_io = MappedCheckpointIO()
        super().connect(model)

    def _configure_launcher(self) -> None:
        if self.num_nodes * self.num_processes > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        if self.world_size > 1:
            super().setup_distributed()

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Around `configure_model`. With no budget yet, that may be about to set its own."""
        known = self._budget or budget_of(self._module)
        with building(self._heap(), None) if known else contextlib.nullcontext():
            yield

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
            self.model = self._layer_sync.apply(self._module)
        if self.world_size == 1:  # that sampler would shuffle what the script has not
            trainer._accelerator_connector.use_distributed_sampler = False
        Strategy.setup(self, trainer)

    def model_to_device(self) -> None:
        place(self._module, self._heap())
        super().model_to_device()

    def _setup_model(self, model: Any) -> Any:
        """No DistributedDataParallel: an offloaded model reduces its own gradients."""
        return model

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for each in self.optimizers:
            take_over(each)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """That of the first rank is whole."""
        return super().optimizer_state(optimizer) if self.is_global_zero else {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        with together():
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        place(self._module, self._heap())
        with rewriting(self._module):
            super().load_model_state_dict(checkpoint, strict)
