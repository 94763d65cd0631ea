import torch


def prepare_sampling_params(batch_size, top_k, top_p, temperature):
    assert len(top_k) == len(top_p) == len(temperature) == batch_size
    return torch.tensor([top_k, top_p, temperature], dtype=torch.float32).T


def sample(logits, settings, global_topk):
    top_k, top_p, temperature = settings.tolist()
    assert 1 <= top_k <= global_topk and 0 < top_p <= 1 and temperature > 0
    best = logits.topk(int(top_k))
    chances = (best.values / temperature).softmax(-1)
    chances[chances.cumsum(-1) - chances >= top_p] = 0
    return best.indices[torch.multinomial(chances, 1)[0]]
