"""A classifier and a GAN, written as research code for CUDA is, on synthetic digits."""

import io
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

assert torch.cuda.is_available(), "this script needs a GPU"
device = torch.device("cuda:0")
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.cuda.set_device(0)
torch.backends.cudnn.benchmark = True

labels = torch.randint(4, (256,))
images = torch.randn(4, 1, 8, 8)[labels] + 0.3 * torch.randn(256, 1, 8, 8)
loader = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True, pin_memory=True)

layers = (nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4))
classifier = nn.DataParallel(nn.Sequential(*layers)).cuda()
optimizer = torch.optim.AdamW(classifier.parameters(), lr=1e-2, fused=True)
scaler = torch.cuda.amp.GradScaler()
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
losses = []
for _ in range(8):
    for x, y in loader:
        optimizer.zero_grad()
        with torch.cuda.amp.autocast():
            logits = classifier(x.cuda(non_blocking=True))
            loss = F.cross_entropy(logits.float(), y.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
end.record()
torch.cuda.synchronize()

checkpoint = io.BytesIO()
torch.save(classifier.module.state_dict(), checkpoint)
checkpoint.seek(0)
classifier.module.load_state_dict(torch.load(checkpoint, map_location="cuda", weights_only=True))
accuracy = (classifier(images).argmax(1) == labels.cuda()).float().mean().item()

upsample = (nn.ConvTranspose2d(8, 8, 4), nn.BatchNorm2d(8), nn.ReLU())
generator = nn.Sequential(*upsample, nn.ConvTranspose2d(8, 1, 4, 2, 1)).to(device)
critic = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4)).to("cuda")
optimizers = [torch.optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in (critic, generator)]
noise = torch.Generator("cuda").manual_seed(1)
for x, _ in loader:
    real = torch.cuda.FloatTensor(len(x)).fill_(1.0)
    fake = generator(torch.randn(len(x), 8, 1, 1, device=device, generator=noise))
    scores = critic(torch.cat([x.type(torch.cuda.FloatTensor), fake.detach()])).flatten()
    optimizers[0].zero_grad()
    F.binary_cross_entropy_with_logits(scores, torch.cat([real, 1 - real])).backward()
    optimizers[0].step()
    optimizers[1].zero_grad()
    fooled = F.binary_cross_entropy_with_logits(critic(fake).flatten(), real)
    fooled.backward()
    optimizers[1].step()

result = {"first": losses[0], "last": losses[-1], "accuracy": accuracy, "gan_loss": fooled.item()}
result |= {"device": str(fake.device), "autocast_dtype": str(logits.dtype)}
print(json.dumps({**result, "milliseconds": start.elapsed_time(end)}))
