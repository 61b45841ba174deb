import itertools

from averager.swarm.planning.attendance import Attendance


def miss_and_return(attendance, round_number):
    """Returns the next round that waits for the trainer."""
    attendance.missed("a")
    attendance.attended("a", round_number)
    return next(later for later in itertools.count(round_number + 1) if attendance.expects("a", later))


def test_a_trainer_that_missed_is_not_expected_until_it_is_back():
    attendance = Attendance()
    attendance.missed("a")
    assert (attendance.expects("a", 1000), attendance.expects("b", 1000)) == (False, True)


def test_misses_in_a_row_double_the_gap_up_to_a_limit():
    attendance = Attendance()
    gaps = [miss_and_return(attendance, number) - number for number in range(100, 1000, 100)]
    assert gaps == [1, 2, 4, 8, 16, 32, 64, 64, 64]


def test_coming_when_expected_clears_the_record():
    attendance = Attendance()
    miss_and_return(attendance, 10)
    attendance.attended("a", miss_and_return(attendance, 20))
    assert miss_and_return(attendance, 30) == 31


def test_coming_while_excused_does_not():
    attendance = Attendance()
    miss_and_return(attendance, 10)
    attendance.attended("a", miss_and_return(attendance, 20) - 1)
    assert miss_and_return(attendance, 30) == 34


def test_only_trainers_that_have_left_are_forgotten():
    attendance = Attendance()
    attendance.missed("gone")
    attendance.missed("here")
    attendance.keep_only({"here"})
    assert (attendance.expects("gone", 1), attendance.expects("here", 1)) == (True, False)
