"""Adam (Kingma and Ba, 2015), with AMSGrad and AdamW, and NAdam (Dozat, 2016)."""

from inertial.rules import (
    Buffer,
    Dynamics,
    Namespace,
    Scalar,
    Update,
    Value,
    average,
    maximum,
    rule,
    sqrt,
)


def largest_mean(state: Namespace, options: Namespace) -> Value:
    """By Cauchy-Schwarz, |m| ≤ 7.3√v at the default betas. With β₁² ≥ β₂ there is no bound."""
    beta1, beta2 = options.betas[:2]
    slack = maximum(1 - beta1**2 / maximum(beta2, 1e-12), 1e-12)
    return (1 - beta1) / sqrt((1 - beta2) * slack) * sqrt(state.exp_avg_sq)


MEAN, SQUARE = Buffer(limit=largest_mean), Buffer(signed=False)


def decayed(weight: Value, grad: Value, options: Namespace) -> tuple[Value, Value]:
    """The weight and the gradient to descend, after weight decay of either kind."""
    if options.maximize:
        grad = -grad
    if not options.weight_decay:
        return weight, grad
    if options.decoupled_weight_decay:
        return weight * (1 - options.lr * options.weight_decay), grad
    return weight, grad + options.weight_decay * weight


def scaling(square: Value, state: Namespace, options: Namespace) -> Value:
    """√v̂ + ε, where v̂ is v without its start-up bias."""
    return sqrt(square) * (1 - options.betas[1] ** state.step) ** -0.5 + options.eps


def adam_dynamics(state: Namespace, options: Namespace) -> Dynamics:
    square = state.max_exp_avg_sq if options.amsgrad else state.exp_avg_sq
    scale, decoupled = 1 / scaling(square, state, options), options.decoupled_weight_decay
    return Dynamics("adam", options.betas[0], scale, options.weight_decay, decoupled)


@rule(exp_avg=MEAN, exp_avg_sq=SQUARE, max_exp_avg_sq=SQUARE, dynamics=adam_dynamics)
def adam(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    beta1, beta2 = options.betas
    weight, grad = decayed(weight, grad, options)
    mean = average(state.exp_avg, grad, beta1)
    square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    kept = {"exp_avg": mean, "exp_avg_sq": square}
    if options.amsgrad:
        square = kept["max_exp_avg_sq"] = maximum(state.max_exp_avg_sq, square)
    rate = options.lr / (1 - beta1**state.step)
    return weight - rate * mean / scaling(square, state, options), kept


def nadam_momentum(step: Value, options: Namespace) -> Value:
    """μ, which rises from β₁/2 to β₁ over thousands of steps."""
    return options.betas[0] * (1 - 0.5 * 0.96 ** (step * options.momentum_decay))


def nadam_dynamics(state: Namespace, options: Namespace) -> Dynamics:
    scale, decoupled = 1 / scaling(state.exp_avg_sq, state, options), options.decoupled_weight_decay
    lean = nadam_momentum(state.step + 1, options)
    return Dynamics("nadam", options.betas[0], scale, options.weight_decay, decoupled, lean)


@rule(mu_product=Scalar(start=1.0), exp_avg=MEAN, exp_avg_sq=SQUARE, dynamics=nadam_dynamics)
def nadam(weight: Value, grad: Value, state: Namespace, options: Namespace) -> Update:
    beta1, beta2 = options.betas
    weight, grad = decayed(weight, grad, options)
    mean = average(state.exp_avg, grad, beta1)
    square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
    mu, mu_next = (nadam_momentum(step, options) for step in (state.step, state.step + 1))
    mu_product = state.mu_product * mu
    ahead = (1 - mu) / (1 - mu_product) * grad + mu_next / (1 - mu_product * mu_next) * mean
    weight = weight - options.lr * ahead / scaling(square, state, options)
    return weight, {"mu_product": mu_product, "exp_avg": mean, "exp_avg_sq": square}
