"""ResNet-50 without torchvision, whose import alone loads dynamo."""

from torch import nn


def unit(inputs, outputs, kernel, stride=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow, self.mix = unit(inputs, width, 1), unit(width, width, 3, stride)
        self.widen = unit(width, 4 * width, 1)
        self.skip = nn.Identity() if inputs == 4 * width else unit(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return (self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.skip(x)).relu_()


def resnet50():
    layers, channels = [unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if width > 64 and not block else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
