"""What several of the ROCm test files are parametrised by."""

import pytest

# Written out, so that a pipeline cannot vanish from a target without a test noticing.
PIPELINES = {
    "gfx90a": ["compute_v3", "memory", "pingpong", "linalg", "scheduled", "decode"],
    "gfx942": ["compute_v3", "memory", "pingpong", "linalg", "scheduled", "decode"],
    "gfx950": ["compute_v3", "compute_v4", "memory", "pingpong", "linalg", "scheduled", "decode"],
    "gfx1100": ["compute_v3", "memory", "linalg"],
    "gfx1201": ["compute_v3", "memory", "linalg"],
}
WITH_FP8 = ["gfx942", "gfx950", "gfx1201"]

every_pipeline = pytest.mark.parametrize(
    ("target", "pipeline"), [(target, x) for target, names in PIPELINES.items() for x in names]
)


def on(*targets):
    return pytest.mark.parametrize("target", targets)


def slow_unless(is_quick, *values, **options):
    return pytest.param(*values, marks=[] if is_quick else pytest.mark.slow, **options)
