from egressproxy.pipeline.stage import Stage


class Preflight(Stage):
    pass
