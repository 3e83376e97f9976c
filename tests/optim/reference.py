"""Every update as a plain loop over Python floats, from the papers and torch's documentation."""

import math
from collections import defaultdict


def sgd(w, g, s, t, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, **_):
    g += weight_decay * w
    if momentum:
        s["m"] = momentum * s["m"] + (1 - dampening) * g if "m" in s else g
        g = g + momentum * s["m"] if nesterov else s["m"]
    return w - lr * g


def moments(w, g, s, lr, betas, weight_decay, decoupled_weight_decay, **_):
    if decoupled_weight_decay:
        w -= lr * weight_decay * w
    else:
        g += weight_decay * w
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    return w, g


def adam(w, g, s, t, **o):
    w, g = moments(w, g, s, **o)
    s["peak"] = max(s["peak"], s["v"]) if o["amsgrad"] else s["v"]
    m_hat, v_hat = s["m"] / (1 - o["betas"][0] ** t), s["peak"] / (1 - o["betas"][1] ** t)
    return w - o["lr"] * m_hat / (math.sqrt(v_hat) + o["eps"])


def nadam(w, g, s, t, **o):
    w, g = moments(w, g, s, **o)
    mu = [o["betas"][0] * (1 - 0.96 ** (i * o["momentum_decay"]) / 2) for i in range(1, t + 2)]
    m_hat = mu[t] * s["m"] / (1 - math.prod(mu)) + (1 - mu[t - 1]) * g / (1 - math.prod(mu[:t]))
    return w - o["lr"] * m_hat / (math.sqrt(s["v"] / (1 - o["betas"][1] ** t)) + o["eps"])


def lion(w, g, s, t, lr, betas, weight_decay, **_):
    mix = betas[0] * s["m"] + (1 - betas[0]) * g
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    return w * (1 - lr * weight_decay) - lr * ((mix > 0) - (mix < 0))


def qhm(w, g, s, t, lr, momentum, nu, weight_decay, **_):
    g += weight_decay * w
    s["m"] = momentum * s["m"] + (1 - momentum) * g
    return w - lr * ((1 - nu) * g + nu * s["m"])


def rmsprop(w, g, s, t, lr, alpha, eps, weight_decay, momentum, centered, **_):
    g += weight_decay * w
    s["v"] = alpha * s["v"] + (1 - alpha) * g**2
    s["mean"] = alpha * s["mean"] + (1 - alpha) * g if centered else 0
    s["m"] = momentum * s["m"] + g / (math.sqrt(s["v"] - s["mean"] ** 2) + eps)
    return w - lr * s["m"]


def radam(w, g, s, t, **o):
    w, g = moments(w, g, s, **o)
    beta1, beta2 = o["betas"]
    step, top = o["lr"] * s["m"] / (1 - beta1**t), 2 / (1 - beta2) - 1
    if (rho := top - 2 * t * beta2**t / (1 - beta2**t)) <= 5:
        return w - step
    r = math.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
    return w - step * r * math.sqrt(1 - beta2**t) / (math.sqrt(s["v"]) + o["eps"])


def ademamix(w, g, s, t, alpha, alpha_warmup, beta3_warmup, **o):
    w, g = moments(w, g, s, **o)
    beta1, beta2, beta3 = o["betas"]
    if alpha_warmup and t < alpha_warmup:
        alpha *= t / alpha_warmup
    if beta3_warmup and t < beta3_warmup:
        first, last = (math.log(0.5, beta) if beta else 0 for beta in (beta1, beta3))  # half-lives
        beta3 = 0.5 ** (1 / (first + (last - first) * t / beta3_warmup))
    s["n"] = beta3 * s["n"] + (1 - beta3) * g
    mix = s["m"] / (1 - beta1**t) + alpha * s["n"]
    return w - o["lr"] * mix / (math.sqrt(s["v"] / (1 - beta2**t)) + o["eps"])


UPDATES = {"SGD": sgd, "Adam": adam, "AdamW": adam, "NAdam": nadam, "Lion": lion, "QHM": qhm}
UPDATES |= {"RMSprop": rmsprop, "RAdam": radam, "AdEMAMix": ademamix}


class PlainLoop:
    """Follows an optimizer's parameters and options. Step it just before the optimizer."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.weights, self.counts = {}, defaultdict(int)
        self.states = defaultdict(lambda: defaultdict(float))

    def step(self):
        update = UPDATES[type(self.optimizer).__name__]
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                weights = self.weights.setdefault(param, param.detach().flatten().tolist())
                if param.grad is None:
                    continue
                self.counts[param] += 1
                for i, grad in enumerate(param.grad.flatten().tolist()):
                    grad = -grad if group.get("maximize") else grad
                    state = self.states[id(param), i]
                    weights[i] = update(weights[i], grad, state, self.counts[param], **group)
