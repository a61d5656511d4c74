class OptimizerParamScheduler:
    """A constant learning rate of 1, so that a step's rate equals trainctl's scale."""

    def __init__(self):
        self.step(increment=0)

    def get_lr(self, param_group):
        return 1.0

    def step(self, increment):
        self.rate = self.get_lr({})
