import torch


def generate_input(size, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    x, y = (torch.randn(size, device="cuda", generator=generator) for _ in range(2))
    return x, y, torch.empty_like(x)


def ref_kernel(data):
    x, y, out = data
    out[...] = 2 * x + y
    return out
