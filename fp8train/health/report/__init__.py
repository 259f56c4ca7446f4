"""One HTML page about one or more runs."""

from fp8train.health.report.page import write_report as write_report
