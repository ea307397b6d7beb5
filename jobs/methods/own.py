"""The model's own answer: the choice with the highest summed log-probability."""

from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    return Fitted(score=lambda items: task.own[items])


METHOD = Method(name="own", title="The model's own answer", fit=fit, order=0)
