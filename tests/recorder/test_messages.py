"""A user's message is neither dropped nor doubled, however often its job is delivered."""

import pytest

from firstcause import Paused, Refused
from tests.support.agents import Bank, Model, call, loop
from tests.support.remote import backend, db  # noqa: F401


def said(store):
    return [each.data["content"] for each in store.events("r", type="message.added")]


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def chat(store, bank):
    """One turn of a run that has already been greeted."""
    loop(store.start("r", tools=[bank.tool()], message="Hello."), Model("Hi."))
    return lambda message, *answers, **more: loop(
        store.resume("r", tools=[bank.tool()], message=message, **more), Model(*answers)
    )


@pytest.mark.parametrize("opening", ["resume", "start_or_resume"])
def test_a_known_id_is_a_retry_with_its_own_answer_and_a_new_id_is_a_new_message(store, bank, chat, opening):
    def job(message_id, answer):
        run = getattr(store, opening)("r", tools=[bank.tool()], message="Pay.", message_id=message_id)
        return loop(run, Model([call()], answer))

    assert [job("m1", "one"), job("m1", "no"), job("m2", "two"), job("m1", "no")] == [
        "one",
        "one",
        "two",
        "one",
    ]
    assert (said(store), len(bank.paid)) == (["Hello.", "Pay.", "Pay."], 2)


def test_a_known_id_with_other_words_is_refused(chat):
    chat("Pay.", message_id="m1")
    with pytest.raises(Refused, match="id_conflict"):
        chat("Stop.", message_id="m1")


def test_the_only_message_again_is_a_retry(store, chat):
    assert (chat("Hello.", "Hi again."), said(store)) == ("Hi.", ["Hello."])


def test_the_newest_message_again_is_a_retry_while_its_turn_is_unfinished(store, bank, chat):
    with pytest.raises(KeyboardInterrupt):
        chat("Pay.", [call()], KeyboardInterrupt())
    assert (chat("Pay.", "Paid."), said(store), len(bank.paid)) == ("Paid.", ["Hello.", "Pay."], 1)


def test_a_worker_that_died_after_the_answer_left_its_turn_unfinished(store, chat):
    store.resume("r", message="Thanks.").ask(Model("Welcome."))
    assert (chat("Thanks.", take_over=True), said(store)) == ("Welcome.", ["Hello.", "Thanks."])


def test_a_second_yes_opens_a_turn(store, bank, chat):
    chat("yes", [call(cents=1)])
    chat("yes", [call(cents=2)])
    assert (said(store), len(bank.paid)) == (["Hello.", "yes", "yes"], 2)


def test_a_second_yes_opens_a_turn_in_a_chat_that_never_completes(store, chat):
    for _ in range(2):
        with store.resume("r", message="yes") as run:
            run.ask(Model())
    assert said(store) == ["Hello.", "yes", "yes"]


def test_a_job_that_comes_again_after_its_turn_does_not_pay_again(bank, chat):
    chat("Pay.", [call()])
    chat("Pay.")
    with pytest.raises(Paused):
        chat("Pay.", [call()])
    assert len(bank.paid) == 1


def test_say_follows_the_same_rules(store, bank):
    with pytest.raises(Paused), store.start("r", tools=[bank.tool()]) as run:
        assert run.say("Hi.", message_id="m1") == run.say("Hi.", message_id="m1")
        for _ in range(2):
            assert run.say("Pay.") == run.say("Pay.")
            model = Model([call()])
            while run.run_tools():
                run.ask(model)
    assert (said(store), len(bank.paid)) == (["Hi.", "Pay.", "Pay."], 1)


def test_a_new_message_that_is_not_stored_is_refused_and_does_not_pass_for_a_pause(store, bank):
    options = {"tools": [bank.tool(needs_approval=True)], "message": "Pay.", "message_id": "m1"}
    for _ in range(2):
        with pytest.raises(Paused):
            loop(store.start_or_resume("r", **options), Model([call()]))
    with pytest.raises(Refused, match="decision_required"):
        store.start_or_resume("r", **options | {"message_id": "m2"})
    assert said(store) == ["Pay."]
