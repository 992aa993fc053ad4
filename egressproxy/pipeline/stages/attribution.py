from egressproxy.pipeline.stage import Stage


class Attribution(Stage):
    pass
