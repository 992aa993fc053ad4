from egressproxy.pipeline.stage import Stage


class Checkpoints(Stage):
    pass
