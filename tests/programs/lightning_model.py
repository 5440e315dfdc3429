"""For `libraries.py`. In a module, so that Lightning can pickle it."""

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self, at_end):
        super().__init__()
        self.layer, self.at_end = torch.nn.Linear(4, 1), at_end

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        if self.at_end:
            self.at_end(self)
