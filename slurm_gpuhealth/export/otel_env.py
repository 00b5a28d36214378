"""The OTEL_* variables. Hooks have no environment, so they come from the config."""

from __future__ import annotations

import logging
import os
import re

from slurm_gpuhealth.config.settings import Otel
from slurm_gpuhealth.errors import ExportError
from slurm_gpuhealth.export.secrets import lines_of


def apply(settings: Otel) -> bool:
    """Set the variables in this process, and return whether they leave OpenTelemetry enabled."""
    for line in (*settings.env, *(lines_of(settings.env_file) if settings.env_file else ())):
        if not (variable := re.fullmatch(r"""(?:export +)?(\w+) *= *(["']?)([^\0]*)\2""", line)):
            raise ExportError("each line of otel.env_file must look like OTEL_EXPORTER_OTLP_ENDPOINT=URL")
        os.environ[variable[1]] = variable[3]
    logging.disable()  # the SDK logs a header that it cannot parse
    return os.environ.get("OTEL_SDK_DISABLED", "").lower() != "true"
