"""What the user reads: progress while Burnish works, and tables when it is done."""

from burnish.report.assessment import assessment_table
from burnish.report.bench import bench_table
from burnish.report.closing import summary
from burnish.report.profile import profile_table
from burnish.report.progress import progress_display

__all__ = ["assessment_table", "bench_table", "profile_table", "progress_display", "summary"]
