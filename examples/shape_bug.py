"""Find a shape bug without a debugger, data or weights."""

from torch import nn

import fxsum


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(16 * 16 * 16, 10)  # the convolution has no padding

    def forward(self, images):
        return self.head(self.features(images).flatten(1))


try:
    fxsum.summary(Classifier(), (8, 3, 32, 32))
except fxsum.TraceError as error:
    print(error, error.partial.table(), sep="\n\n")
