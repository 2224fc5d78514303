import re

from labkit.inspecting import compile_report
from labkit.inspecting.compiling import _to_cubin


def cubins_for_each_architecture(kernel, args):
    """Require no spills on sm_75, sm_80 and sm_90, and return the report for the first.

    Making the PTX takes most of the time, so the later two assemble the first's, as their drivers would.
    """
    report = compile_report(kernel, args, (7, 5))
    assert report.cubin_bytes > 0 and report.spill_bytes == 0
    for cc in (8, 0), (9, 0):
        log, size = _to_cubin(report.ptx, cc)
        assert size > 0 and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    return report
