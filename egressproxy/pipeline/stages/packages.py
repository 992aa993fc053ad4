from egressproxy.pipeline.stage import Stage


class Packages(Stage):
    pass
