"""Lightning with trainmon's callback.

python examples/lightning_trainer.py
"""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainmon.lightning import TrainmonCallback


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def batches(rows: int) -> DataLoader:
    inputs = torch.randn(rows, 4)
    return DataLoader(
        TensorDataset(inputs, inputs.sum(1, keepdim=True) + 0.3 * torch.randn(rows, 1)), batch_size=32
    )


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=4, callbacks=[TrainmonCallback("line")])
    trainer.fit(Line(), batches(1600), batches(160))
