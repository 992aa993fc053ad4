"""`trace:` how the trace is signed and how long it is kept."""

from dataclasses import dataclass
from pathlib import Path

from egressproxy.policy.sections.alerts import WEBHOOK_KEYS, Webhook, parse_webhook
from egressproxy.policy.source import Node


@dataclass(frozen=True)
class Checkpoints:
    every: float = 300.0
    file: Path | None = None
    webhook: Webhook | None = None


@dataclass(frozen=True)
class TraceSettings:
    key: Path | None = None
    retain: float | None = None
    checkpoints: Checkpoints = Checkpoints()


def parse(node: Node | None) -> TraceSettings:
    options = node.mapping("key", "retain", "checkpoints") if node else {}
    return TraceSettings(
        options["key"].path() if "key" in options else None,
        _positive(options["retain"]) if "retain" in options else None,
        _checkpoints(options["checkpoints"]) if "checkpoints" in options else Checkpoints(),
    )


def _checkpoints(node: Node) -> Checkpoints:
    options = node.mapping("every", "file", "webhook")
    hook = options.get("webhook")
    return Checkpoints(
        _positive(options["every"]) if "every" in options else Checkpoints.every,
        options["file"].path() if "file" in options else None,
        parse_webhook(hook, hook.mapping(*WEBHOOK_KEYS) if hook.is_mapping else {}) if hook else None,
    )


def _positive(node: Node) -> float:
    if not (seconds := node.duration()):
        raise node.error("this cannot be zero", "write a duration such as 5m or 90d, or remove the line")
    return seconds
