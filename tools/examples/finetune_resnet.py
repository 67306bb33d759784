"""Fine-tunes a pretrained ResNet-18 on digits in the C++ runner, and checks it against torch.optim.

Needs: pip install huggingface_hub safetensors scikit-learn
"""

import copy

import torch
from huggingface_hub import hf_hub_download
from runner_check import compare, python_losses, runner_losses
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

import scriptoptim as so

BATCH_SIZE, EPOCHS = 16, 4


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Named as in the checkpoint, so that no vision library is needed."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512, 1))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = self.pool(self.bn1(self.conv1(x)).relu())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean([2, 3]))


def pretrained(classes):
    """With a new head."""
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(512, classes)
    return model


def groups(model):
    """The new head learns faster than the pretrained body."""
    body = [param for name, param in model.named_parameters() if not name.startswith("fc.")]
    return [{"params": body}, {"params": model.fc.parameters(), "lr": 0.05}]


def main():
    torch.manual_seed(0)
    model = pretrained(classes=10)
    model.conv1.requires_grad_(False)
    twin = copy.deepcopy(model)

    digits = load_digits()
    images = torch.tensor(digits.images[:32], dtype=torch.float32).unsqueeze(1) / 8 - 1
    images = nn.functional.interpolate(images, size=64, mode="bilinear").repeat(1, 3, 1, 1)
    data = (images, torch.tensor(digits.target[:32]))
    loss = nn.CrossEntropyLoss()

    opt = so.SGD(groups(model), lr=0.005, momentum=0.9, schedule=so.schedules.CosineAnnealingLR(8))
    runner = runner_losses(lambda path: so.save(opt, path, model=model, loss=loss), data, BATCH_SIZE, EPOCHS)

    reference = torch.optim.SGD(groups(twin), lr=0.005, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 8)

    def step():
        reference.step()
        scheduler.step()
        reference.zero_grad()

    compare(runner, python_losses(lambda x, y: loss(twin(x), y), step, data, BATCH_SIZE, EPOCHS))


if __name__ == "__main__":
    main()
