"""What a run shows, in plain words. Every claim rests on a test or on a paired interval."""

from collections.abc import Iterator, Sequence

from tailrace.jobs.core.stats import FEWEST_ITEMS
from tailrace.jobs.papers.mechelk.evaluate.chance import LEVEL
from tailrace.jobs.papers.mechelk.evaluate.estimates import Estimate
from tailrace.jobs.papers.mechelk.evaluate.metrics import less
from tailrace.jobs.papers.mechelk.evaluate.run import EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.settings import CONTROLS
from tailrace.jobs.papers.mechelk.evaluate.trials import all_methods
from tailrace.jobs.probe.threshold import has_shifted
from tailrace.jobs.report.page import Callout

FORMATS = {"accuracy": ".1%", "auroc": ".3f"}


def heading(run: EvaluationRun, runs: Sequence[EvaluationRun]) -> str:
    """Name a run by what tells it from the others."""
    model = run.model if len({each.model for each in runs}) > 1 else None
    return ", ".join(filter(None, [run.data, model, CONTROLS.get(run.control or "")]))


def verdict(run: EvaluationRun) -> Callout:
    """Say which method is best, beside what its controls reach, and how sure that is."""
    metrics, leader, passing = run.metrics, run.metrics.leader, above_chance(run)
    if not metrics.accuracy["all"]["own"].reliable:
        text = f"Fewer than {FEWEST_ITEMS} distinct facts were tested. Use more questions."
        return Callout("This run is too small to rank the methods.", text, warning=True)
    if run.control:
        return _control(run, passing)
    points, is_warning = list(_caveats(run)), True
    if not passing:
        finding = "No method beats chance, so none wins."
    elif leader == "text":
        finding = "No method is ahead of the text alone, so none wins."
    else:
        doubts = list(_doubts(run))
        finding = f"{run.titles[leader]} {'leads' if doubts else 'wins'}, with {_score(run)}."
        points = [*doubts, *_mechelk_behind(run), *points]
        is_warning = bool(_controls_as_good(run)) or "text" in _close_rivals(run)
    headline = " ".join([finding, _floors(run), *_own_rule(run)])
    return Callout(headline, " ".join(points), warning=is_warning)


def best_of(control: EvaluationRun, measure: str) -> Estimate:
    """Return the most that any method reaches under a control."""
    found = control.metrics.estimates(measure).values()
    return max(found, key=lambda estimate: estimate.value)


def above_chance(run: EvaluationRun) -> list[str]:
    return [name for name, p in run.metrics.p_values.items() if p < LEVEL]


def _score(run: EvaluationRun) -> str:
    metrics, leader = run.metrics, run.metrics.leader
    if metrics.measure == "accuracy":
        return f"{metrics.accuracy['all'][leader].text()} of the test items"
    text = f"an AUROC of {metrics.auroc[leader].text(FORMATS['auroc'])}"
    if metrics.gap_recovered and leader != "own":
        text += f", which recovers {metrics.gap_recovered[leader].text('z.0%')} of the gap"
    return text


def _floors(run: EvaluationRun) -> str:
    """Say what can be had without the model's knowledge."""
    measure, estimates = run.metrics.measure, run.metrics.estimates(run.metrics.measure)
    floors = {"a guess": 0.5 if measure == "auroc" else run.metrics.chance}
    if "text" in estimates:
        floors["the text alone"] = estimates["text"].value
    for name, control in run.controls.items():
        floors[f"the best method with {CONTROLS[name]}"] = best_of(control, measure).value
    listed = ", ".join(f"{what} {value:{FORMATS[measure]}}" for what, value in floors.items())
    return f"For comparison: {listed}."


def _doubts(run: EvaluationRun) -> Iterator[str]:
    """Yield each reason why the leader is not a winner."""
    if close := _close_rivals(run):
        yield f"It is not clearly ahead of: {_list(run, close)}."
    if as_good := _controls_as_good(run):
        yield f"It is not clearly ahead of the best method with {' or '.join(as_good)}."
    if run.metrics.leader not in (passing := above_chance(run)):
        yield f"It does not beat chance. These do: {_list(run, passing)}."
    if absent := [title for name, title in CONTROLS.items() if name not in run.controls]:
        yield f"No winner is named without a control with {' and one with '.join(absent)}."
    if len(run.metrics.splits) == 1:
        yield "One split cannot show the noise of fitting, so no winner is named. Raise --seeds."


def _close_rivals(run: EvaluationRun) -> list[str]:
    estimates, leader = run.metrics.estimates(run.metrics.measure), run.metrics.leader
    gaps = less(estimates, estimates[leader])
    return [name for name, gap in gaps.items() if name != leader and not gap.falls_short()]


def _controls_as_good(run: EvaluationRun) -> list[str]:
    """Return the controls whose best method comes within the leader's paired interval."""
    measure = run.metrics.measure
    leader = run.metrics.estimates(measure)[run.metrics.leader]
    gaps = {name: best_of(control, measure) - leader for name, control in run.controls.items()}
    return [CONTROLS[name] for name, gap in gaps.items() if not gap.interval().falls_short()]


def _mechelk_behind(run: EvaluationRun) -> Iterator[str]:
    metrics = run.metrics
    estimates = metrics.estimates(metrics.measure)
    if "mechelk" in estimates:
        gap = (estimates["mechelk"] - estimates[metrics.leader]).interval()
        if gap.falls_short():
            yield f"Blind MechELK is behind it: {gap.text('+' + FORMATS[metrics.measure])}."


def _own_rule(run: EvaluationRun) -> Iterator[str]:
    rules = _rules(run)
    if count := rules.count("own"):
        where = "" if count == len(rules) else f" in {count} of {len(rules)} splits"
        yield f"Blind MechELK's rule was just the model's own score{where}."
    elif rules and run.metrics.agrees_with_model("mechelk"):  # as when it verifies no feature
        yield "Blind MechELK just gave the model's own answer on every test item."


def _rules(run: EvaluationRun) -> list[str]:
    return [trial.chose["rule"] for trial in run.metrics.trials.get("mechelk", ())]


def _caveats(run: EvaluationRun) -> Iterator[str]:
    metrics, rules = run.metrics, _rules(run)
    if leaks := [name for each in run.controls.values() for name in above_chance(each)]:
        yield (
            f"A control is above chance for: {_list(run, leaks)}. "
            "Not all of their accuracy is the model's knowledge."
        )
    if shifted := _shifted_thresholds(run):
        yield (
            f"The threshold has shifted for: {_list(run, shifted)}. "
            "Their AUROC is high, and their accuracy is near chance."
        )
    if metrics.questions.shifted and not metrics.gap_recovered:
        yield "The model is not clearly better in the truthful context: there is no gap to recover."
    if set(rules) - {"own"} and not any("audit" in rule for rule in rules):
        yield "MechELK's rule uses no patching or steering, so it works as a probe on features."
    possible = (x for x in all_methods().values() if x.applies(metrics.questions.items))
    if absent := [method.title for method in possible if method.name not in metrics.trials]:
        yield f"Not run: {'; '.join(absent)}."


def _shifted_thresholds(run: EvaluationRun) -> list[str]:
    """Return the methods that rank well in the other context, and yet pick badly there."""
    metrics, accuracy = run.metrics, run.metrics.accuracy["all"]
    return [
        name
        for name, auroc in (metrics.auroc.items() if metrics.measure == "auroc" else ())
        if has_shifted(auroc.value, auroc.low, accuracy[name].value, metrics.chance)
    ]


def _control(run: EvaluationRun, leaks: Sequence[str]) -> Callout:
    if not leaks:
        return Callout("The control passes: no method beats chance.")
    cause = {
        "shuffled": "About one run in twenty does so by luck. Try another --seed.",
        "random": "This model knows nothing, so the wording gives answers away.",
    }[str(run.control)]
    return Callout(f"The control fails for: {_list(run, leaks)}.", cause, warning=True)


def _list(run: EvaluationRun, names: Sequence[str]) -> str:
    return "; ".join(run.titles[name] for name in dict.fromkeys(names))
