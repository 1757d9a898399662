"""The state machine of a membership epoch, and its stored form."""

from dataclasses import replace
from functools import partial

import pytest

from reslice_operator.api.control import Control
from reslice_operator.api.epoch import Idle, Saving, Starting, Training
from reslice_operator.api.resize import Resize
from reslice_operator.plan.epochs.transitions import begin, end_handover, first_step, order_save

AB, ABC = ("a", "b"), ("a", "b", "c")
GROWTH = Resize(time=1, epoch=2, from_=2, cause="Growth", detail="3 slices are ready")
LOSS = Resize(time=2, epoch=3, from_=2, cause="SliceLost", detail="slice 1: it was deleted")
STATES = [
    Idle(),
    Idle(handover=AB, resize=LOSS),
    Starting(members=ABC, handover=AB, resize=GROWTH),
    Training(members=AB),
    Training(members=ABC, handover=AB),
    Saving(members=AB, resize=LOSS),
    Saving(members=AB, has_stepped=True),
]


def test_a_resize_is_open_from_the_beginning_of_an_epoch_until_its_first_step():
    starting = begin(Training(members=AB), ABC, GROWTH, graceful=True)
    assert starting == Starting(members=ABC, handover=AB, resize=GROWTH)
    assert first_step(end_handover(starting)) == Training(members=ABC)


@pytest.mark.parametrize("state", STATES)
def test_an_abrupt_beginning_waits_for_nobody(state):
    assert begin(state, ("a",), None).handover == ()


def test_a_second_graceful_beginning_still_waits_for_the_slices_that_were_training():
    starting = Starting(members=ABC, handover=AB, resize=GROWTH)
    assert begin(starting, ("c",), GROWTH, graceful=True).handover == AB


def test_epochs_with_no_step_between_them_are_one_resize_and_a_failure_is_its_cause():
    merged = begin(Starting(members=ABC, resize=GROWTH), AB, LOSS).resize
    assert merged == replace(GROWTH, cause="SliceLost", detail=LOSS.detail)
    assert begin(Idle(resize=LOSS), ABC, GROWTH).resize == LOSS


def test_a_slice_that_is_lost_during_a_handover_makes_the_resize_a_failure():
    after = end_handover(Starting(members=ABC, handover=AB, resize=GROWTH), slice_lost=True)
    assert (after.handover, after.resize.cause, after.resize.time) == ((), "SliceLost", GROWTH.time)


def test_members_checkpoint_in_their_own_epoch_or_in_one_that_is_formed_for_it():
    assert order_save(Training(members=AB), LOSS) == Saving(members=AB, resize=LOSS, has_stepped=True)
    formed = begin(Training(members=ABC), AB, LOSS, only_to_save=True)
    assert formed == Saving(members=AB, resize=LOSS, has_stepped=False)
    assert begin(formed, (), None) == Idle(resize=LOSS)


@pytest.mark.parametrize(
    ("state", "event"),
    [
        (Idle(), first_step),
        (Idle(), partial(order_save, resize=None)),
        (Training(members=AB), first_step),
        (Saving(members=AB), first_step),
        (Saving(members=AB), partial(order_save, resize=None)),
    ],
)
def test_an_event_that_cannot_happen_in_a_state_is_an_error(state, event):
    with pytest.raises(ValueError, match=f"is {type(state).__name__} cannot take"):
        event(state)


@pytest.mark.parametrize("state", STATES)
def test_every_state_comes_back_from_the_stored_status(state):
    assert Control.from_json(Control(epoch=state).to_json()).epoch == state
