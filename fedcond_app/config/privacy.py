"""Which runs secure aggregation and a privacy budget can protect."""

from fedcond.errors import InputError, require_none
from fedcond.strategies.methods.fedavg import FedAvg
from fedcond_app.config.methods import Choice

# Their clients let out nothing but what `learner.train` gives, and the sums that are noised.
_PRIVATE_METHODS = (
    *("fedavg", "fedprox", "finetune", "local"),
    *("conditional", "conditional-sketch", "conditional-adaptive"),
)
_SERVER_STEPS = ("configure_train", "aggregate_train", "combine")


def check_privacy(choice: Choice) -> None:
    settings, kind = choice.settings, choice.kind
    only_averages = all(
        getattr(kind, step, None) is getattr(FedAvg, step) for step in _SERVER_STEPS
    )
    if settings.secure_aggregation and not only_averages:
        raise InputError(
            f"secure-aggregation gives the server one mean, and method={settings.method} needs "
            "more, or sends no model: use one that only averages, such as fedavg"
        )
    if not settings.private:
        return
    uncovered = {
        f"method={settings.method}, but only {', '.join(_PRIVATE_METHODS)}": (
            settings.method not in _PRIVATE_METHODS
        ),
        f"statistic={choice.statistic}, but only sketch": choice.statistic
        not in ("none", "sketch"),
        "embedding": bool(settings.embedding),
        "model=lora": settings.adapts,
        "class-weight": settings.class_weight != "none",
        "tasks": settings.tasks > 1,
    }
    require_none([name for name, holds in uncovered.items() if holds], "dp-epsilon cannot cover ")
