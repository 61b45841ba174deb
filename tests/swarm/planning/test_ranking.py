"""Which of the histories that trainers and keepers hold is the head."""

import pytest

from averager.swarm.membership.runs import KeeperEntry, Run, TrainerEntry
from averager.swarm.planning.ranking import Ranking
from averager.swarm.state.furthest import FurthestHistories
from averager.wire import pb
from tests.swarm.scenes import history

MODEL, OTHER_MODEL = b"model", b"other model"
RESET = pb.Directive(era=7, ended_origins=[b"old"])
ROLLBACK = pb.Directive(era=7, rollback_step=2)


def trainer(held, lineage=MODEL):
    return TrainerEntry(pb.Trainer(training=pb.Training(lineage=lineage, history=held)), pb.Standing(), host=None)


def keeper(held, keeper_id="organiser's"):
    return KeeperEntry(pb.Keeper(id=keeper_id, lineage=MODEL, history=held), pb.Standing(), host=None)


def rank(*holders, directive=None, furthest=None):
    """The longest-standing trainer comes first."""
    trainers, keepers = ([h for h in holders if isinstance(h, kind)] for kind in (TrainerEntry, KeeperEntry))
    return Ranking(Run("run", trainers, keepers), directive, [furthest] if furthest else [])


def head(*holders, **options):
    return rank(*holders, **options).head_of(MODEL)


def of_first_release(held):
    return pb.History(id=held.id, step=held.step, samples=held.samples)


def test_the_most_samples_win_and_on_a_tie_the_longest_standing_trainer():
    assert head(trainer(history("a", 2)), trainer(history("b", 3)), trainer(history("c", 3))) == history("b", 3)


def test_a_later_era_comes_before_more_samples():
    assert head(trainer(history("a", 9)), trainer(history("a", 2, era=1))) == history("a", 2, era=1)


def test_one_step_outweighs_any_number_of_trainers_without_one():
    assert head(*(trainer(history("a", 0)) for _ in range(3)), trainer(history("b", 1))) == history("b", 1)


def test_a_kept_run_gives_way_to_no_other_origin_however_long():
    assert head(trainer(history("b", 900)), keeper(history("a", 2))) == history("a", 2)


def test_a_trainer_of_the_kept_origin_may_be_ahead_of_the_keeper():
    assert head(trainer(history("a", 3)), keeper(history("a", 2))) == history("a", 3)


def test_a_trainer_cannot_outrank_the_keeper_by_claiming_a_later_era():
    assert head(trainer(history("a", 1, era=5)), keeper(history("a", 2))) == history("a", 2)


def test_a_volunteers_keeper_ranks_as_a_trainer_does():
    volunteers = keeper(history("a", 2), "1@ada")
    assert head(trainer(history("b", 1)), volunteers) == history("a", 2)
    assert head(trainer(history("b", 3)), volunteers) == history("b", 3)


def test_of_two_keepers_the_further_one_says_which_origin_is_kept():
    assert head(trainer(history("a", 9)), keeper(history("a", 2)), keeper(history("b", 3))) == history("b", 3)


@pytest.mark.parametrize(
    ("held", "may_go_on"),
    [(history("a", 5), True), (history("a", 4), False), (history("b", 9), False), (history("b", 0), False)],
    ids=["from the head", "from an older checkpoint", "of another origin", "from the start"],
)
def test_other_settings_go_on_only_from_the_kept_head(held, may_go_on):
    ranking = rank(trainer(held, OTHER_MODEL), keeper(history("a", 5)))
    assert ranking.head_of(OTHER_MODEL) == (held if may_go_on else None)


def test_a_trainer_of_the_first_release_goes_on_with_the_kept_origin():
    assert head(trainer(of_first_release(history("a", 3))), keeper(history("a", 2))) == history("a", 3)


def test_after_a_reset_any_origin_but_the_ended_one_goes_on_in_the_new_era():
    ended = trainer(history("old", 9)), keeper(history("old", 9)), trainer(of_first_release(history("old", 10)))
    assert head(*ended, directive=RESET) is None
    assert head(*ended, trainer(history("new", 0)), directive=RESET) == history("new", 0, era=7)
    assert head(*ended, trainer(history("new", 1)), directive=RESET) == history("new", 1, era=7)


def test_after_a_rollback_there_is_no_head_until_a_keeper_has_restored_the_step():
    trainers = trainer(history("a", 9)), trainer(history("a", 2)), trainer(history("b", 0))
    assert head(*trainers, keeper(history("a", 9)), directive=ROLLBACK) is None
    assert head(*trainers, keeper(restored := history("a", 2, era=7)), directive=ROLLBACK) == restored


@pytest.mark.parametrize("directive", [RESET, ROLLBACK], ids=["reset", "rollback"])
def test_only_an_organisers_keeper_can_show_that_there_was_a_later_directive(directive):
    later = history("old", 4, era=8)
    assert head(trainer(history("old", 9, era=7)), keeper(later), directive=directive) == later
    assert head(trainer(later), keeper(later, "1@ada"), directive=directive) is None


def test_the_furthest_history_is_lost_only_if_nobody_holds_it_and_it_could_be_the_head():
    behind, furthest = trainer(history("old", 2)), history("old", 5)
    assert rank(behind, furthest=furthest).lost() == furthest
    assert rank(behind, keeper(furthest), furthest=furthest).lost() is None
    assert rank(behind, keeper(history("new", 1)), furthest=furthest).lost() is None
    assert rank(behind, directive=RESET, furthest=furthest).lost() is None


def test_a_strangers_longer_history_does_not_hide_the_steps_that_a_kept_run_has_lost():
    furthest = FurthestHistories()
    furthest.replace("run", history("kept", 6))
    furthest.reach("run", history("stranger's", 50))

    assert Ranking(Run("run", [], [keeper(history("kept", 4))]), None, furthest.of("run")).lost() == history("kept", 6)
