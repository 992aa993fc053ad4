from egressproxy.pipeline.stage import Stage


class Alerts(Stage):
    pass
