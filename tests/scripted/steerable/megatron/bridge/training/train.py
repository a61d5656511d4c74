"""The functions of Bridge's training loop that the probe hooks. Each hands its work back to the scripted trainer."""


def train(loop):
    return loop()


def train_step(data_iterator, scheduler, global_state):
    next(data_iterator)
    global_state.note_rate(scheduler.rate)
    scheduler.step(increment=1)
    losses, skipped_iter, should_checkpoint, should_exit, exit_code = {}, 0, False, False, 0
    return losses, skipped_iter, should_checkpoint, should_exit, exit_code


def evaluate_and_print_results():
    raise NotImplementedError("the scripted trainer never evaluates")


def save_checkpoint_and_time(state):
    state.save(state.train_state.step)


def checkpoint_and_decide_exit(state):
    return state.decide(any(state.signal_handler.signals_received()), lambda _: save_checkpoint_and_time(state))
