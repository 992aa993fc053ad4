from egressproxy.pipeline.stage import Stage


class Secrets(Stage):
    pass
