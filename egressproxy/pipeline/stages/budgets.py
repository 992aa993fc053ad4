from egressproxy.pipeline.stage import Stage


class Budgets(Stage):
    pass
