class RerunStateMachine:
    """Lets each step run once."""

    is_running = False

    def should_run_forward_backward(self, data_iterator):
        self.is_running = not self.is_running
        return self.is_running


_MACHINE = RerunStateMachine()


def get_rerun_state_machine():
    return _MACHINE
