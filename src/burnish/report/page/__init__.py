"""Results as pages: each is one HTML file that needs no network."""

from burnish.report.page.optimization import report_page, running_page, waiting_page
from burnish.report.page.rendering import Page
from burnish.report.page.suites import scoring_page, suite_page

__all__ = ["Page", "report_page", "running_page", "scoring_page", "suite_page", "waiting_page"]
