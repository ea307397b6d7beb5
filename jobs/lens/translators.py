"""`Translators` has moved to `tailrace.jobs.core.translators`."""

from tailrace.jobs.core.translators import Translators as Translators
