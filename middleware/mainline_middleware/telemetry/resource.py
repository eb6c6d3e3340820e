"""The OpenTelemetry settings that metrics and traces share."""

import os

from opentelemetry.sdk.resources import SERVICE_NAME, Resource


def sdk_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def resource() -> Resource:
    # Attributes only: with no schema URL of its own, it cannot conflict with another resource's.
    attributes = dict(Resource.create().attributes)
    if str(attributes.get(SERVICE_NAME, "unknown_service")).startswith("unknown_service"):
        attributes[SERVICE_NAME] = "mainline-jobs"
    return Resource(attributes)
