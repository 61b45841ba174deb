"""What an organiser asks of a run, in this order: is it learning, is it moving, who holds it up, is it safe on disk."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from averager.monitor.report import CurveReport, RunReport, StatusReport, TrainerReport
from averager.text import count_of, duration, list_names, number, percent, printable, quoted, size

_NOTABLE_WAIT_SECONDS, _NOTABLE_WAITING_SHARE = 1.0, 0.1
_PARTS_OF_A_CURVE = 8  # whose means are compared, since single steps are noisy
_NOTABLE_RISE = 0.1  # of the first part's loss


@dataclass(frozen=True)
class Answer:
    topic: str
    text: str
    detail: str
    alarming: bool = False


def answers_for(name: str, run: RunReport, report: StatusReport, how_to_join: str) -> list[Answer]:
    answers = [
        ("Learning", *_learning(run)),
        ("Moving", *_moving(run)),
        ("Held up by", *_holding_up(run, how_to_join)),
        ("On disk", *_on_disk(name, run, report)),
    ]
    return [Answer(topic, printable(text), printable(detail), alarming) for topic, text, detail, alarming in answers]


def main_metric(run: RunReport) -> str | None:
    names = [*run.curves, *run.metrics]
    return "loss" if "loss" in names else next(iter(names), None)


def figure(value: float) -> str:
    return f"{value:.4g}"


def most_awaited(run: RunReport) -> TrainerReport | None:
    """The trainer that has lately caused most of the waiting, unless the others trained on meanwhile."""
    least = max(sum(trainer.recently_awaited_seconds for trainer in run.trainers) * 2 / 3, _NOTABLE_WAIT_SECONDS)
    slow = next((trainer for trainer in run.trainers if trainer.recently_awaited_seconds >= least), None)
    shares = [trainer.waiting_share for trainer in run.trainers if trainer is not slow]
    is_felt = any(share is None or share >= _NOTABLE_WAITING_SHARE or run.stalled for share in shares)
    return slow if is_felt else None


def _learning(run: RunReport) -> tuple[str, str, bool]:
    if (name := main_metric(run)) is None:
        return "nothing logged", "Trainers show a loss here with optimizer.log(loss=loss).", False
    curve, latest = run.curves.get(name), run.metrics.get(name)
    text = f"no {name} in the last step" if latest is None else f"{name} {figure(latest)}"
    if curve is None or len(curve.steps) < 2:
        return text, "", False
    parts = list(_parts_of(curve))
    (first, _), (last, _), (lowest, at) = parts[0], parts[-1], min(parts)
    if name == "loss" and last > lowest + _NOTABLE_RISE * abs(first):
        return text, f"Up from {figure(lowest)} near step {at:,}.", True
    return text, f"It was {figure(curve.means[0])} at step {curve.steps[0]:,}.", False


def _parts_of(curve: CurveReport) -> Iterator[tuple[float, int]]:
    """The mean and the middle step of each."""
    count, parts = len(curve.steps), min(len(curve.steps), _PARTS_OF_A_CURVE)
    for part in range(parts):
        start, stop = part * count // parts, (part + 1) * count // parts
        yield statistics.fmean(curve.means[start:stop]), curve.steps[(start + stop) // 2]


def _moving(run: RunReport) -> tuple[str, str, bool]:
    unit, count = ("step", run.step) if run.step else ("round", run.rounds)
    facts = [f"{number(run.samples_per_second)} samples a second"]
    if run.idle_seconds is not None:
        facts.append(f"last {unit} {duration(round(run.idle_seconds))} ago")
    if run.lr_scale != 1:
        facts.append(f"learning rate × {run.lr_scale:g}")
    standstill = _standstill(run)
    if count:
        text = f"{standstill} at {unit} {count:,}" if standstill else f"{unit} {count:,}"
    else:
        text = "not started" if run.state == "running" else run.state
    return text, f"{', '.join(facts)}.", run.stalled


def _standstill(run: RunReport) -> str:
    if run.state != "running":
        return run.state
    if not run.trainers:
        return "resting" if run.keepers else "ended"
    return "stalled" if run.stalled else ""


def _holding_up(run: RunReport, how_to_join: str) -> tuple[str, str, bool]:
    lost = f"Lost: {list_names(each.name for each in reversed(run.lost))}. " if run.lost else ""
    if run.state != "running":
        return "its organiser", "`averager run resume` lets it go on.", False
    if not run.trainers:
        return "no trainers", f"{lost}Join with {how_to_join}", False
    if len(run.trainers) < run.min_trainers:
        text = f"too few trainers, {len(run.trainers)} of {run.min_trainers}"
        return text, f"{lost}Join with {how_to_join}", run.stalled
    if slow := most_awaited(run):
        return quoted(slow.name), f"Others have lately waited {duration(slow.recently_awaited_seconds)} for it.", True
    if run.stalled:
        reasons = (reason for trainer in run.trainers for reason in trainer.waiting.values())
        return "no single trainer", f"{lost}{next(reasons, 'None is ready for a round.')}", True
    shares = [trainer.waiting_share for trainer in run.trainers if trainer.waiting_share is not None]
    waiting = f"Trainers wait {percent(statistics.fmean(shares))} of their time." if shares else ""
    return "nobody", f"{lost}{waiting}".strip(), False


def _on_disk(name: str, run: RunReport, report: StatusReport) -> tuple[str, str, bool]:
    if not run.keepers:
        return "no keeper", f"`averager serve --keep {quoted(name)}` holds the model on disk.", False
    best = max(run.keepers, key=lambda keeper: (keeper.saved_step == run.kept_step, keeper.trouble is None))
    where = f"On {quoted(report.name_of(best.peer))}"
    text = f"step {best.saved_step:,}" if best.saved_step else "nothing yet"
    if best.trouble:
        return text, f"{where}, which is stuck: {best.trouble}", True
    behind = f", {count_of(steps, 'step')} behind" if (steps := run.steps_behind(best)) else ""
    return text, f"{where}, in {size(best.disk_bytes)}{behind}.", False
