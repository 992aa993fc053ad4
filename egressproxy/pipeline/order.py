"""The stages, in the order in which each of their methods is called."""

from egressproxy.pipeline.stage import Stage
from egressproxy.pipeline.stages.alerts import Alerts
from egressproxy.pipeline.stages.approvals import Approvals
from egressproxy.pipeline.stages.attribution import Attribution
from egressproxy.pipeline.stages.budgets import Budgets
from egressproxy.pipeline.stages.checkpoints import Checkpoints
from egressproxy.pipeline.stages.doh import NoDnsOverHttps
from egressproxy.pipeline.stages.packages import Packages
from egressproxy.pipeline.stages.preflight import Preflight
from egressproxy.pipeline.stages.redirects import Redirects
from egressproxy.pipeline.stages.secrets import Secrets
from egressproxy.pipeline.stages.site import SiteChecks

STAGES: tuple[type[Stage], ...] = (
    Attribution,
    Redirects,
    Budgets,
    Approvals,
    Packages,
    Preflight,
    NoDnsOverHttps,
    SiteChecks,
    Secrets,
    Alerts,
    Checkpoints,
)
