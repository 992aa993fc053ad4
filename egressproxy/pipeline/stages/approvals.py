from egressproxy.pipeline.stage import Stage


class Approvals(Stage):
    pass
